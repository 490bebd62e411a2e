"""`lit-linreg check`: test that the devices of a machine or a cluster train correctly together.

The command fits rows whose least-squares solution is known exactly (the "planted answer"). It
passes if both solvers find that answer and every rank ends with the same weights. It also times
each rank, to point out one that slows the others down.
"""

import socket
import statistics
import time
from argparse import ArgumentError
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lit_linreg.callbacks.analytic import AnalyticSolution, our_model
from lit_linreg.cli.arguments import short_message
from lit_linreg.cli.exits import FAILED
from lit_linreg.cli.launch import check_world_size, detect_launch, supervise_ranks
from lit_linreg.cli.trainer import TrainerOptions, build_trainer
from lit_linreg.data.arrays import Arrays
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.config import flags_of
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.locations import locate
from lit_linreg.engine.report.documents import write_json
from lit_linreg.engine.report.folder import is_run_file
from lit_linreg.engine.report.markup import Grid, Paragraph, text_lines
from lit_linreg.engine.report.summary import note_lines
from lit_linreg.engine.results import Results
from lit_linreg.errors import InputError, Note, counted
from lit_linreg.model import LinearRegression
from lit_linreg.training.devices import device_name
from lit_linreg.training.quiet import quiet

PLANTED = np.arange(1.0, 18.0)  # The first value is the bias, and the others are the weights.
ROW_PAIRS = 10_007  # With a prime, three or more ranks get unequal numbers of rows.
MAX_COEFFICIENT_ERROR = 1e-6
MAX_DIFFERENCE_BETWEEN_RANKS = 1e-12
# A rank is slow if its step exceeds the others' median both by this factor and by this margin.
SLOW_FACTOR = 2
SLOW_MARGIN_SECONDS = 0.002
ALL_REDUCE_LENGTH = 2**17  # This many float64 numbers take a megabyte.
ALL_REDUCE_REPEATS = 15


@quiet()
def check(args: Sequence[str]) -> None:
    """Run `lit-linreg check`, print a row for each rank, and exit with status 1 on a failure."""
    parsed = _parse(args)
    solution = AnalyticSolution()
    timer = TimeRanks()
    # Variance reduction is off, because it would make up for a rank whose gradients are wrong.
    model = LinearRegression(variance_reduction=False, tolerance=1e-10)
    options = _trainer_options(parsed)
    accelerator, device_notes = options.choose_accelerator()
    trainer = build_trainer(
        options, accelerator=accelerator, logger=False, callbacks=[solution, timer]
    )
    check_world_size(trainer)
    with supervise_ranks(trainer):
        trainer.fit(model, planted_rows())
        failures = _find_failures(timer.reports, solution.results, parsed.expect_gpus)
        notes = [*device_notes, *_slow_rank_notes(timer.reports)]
        if trainer.is_global_zero:
            _report(timer.reports, notes=notes, failures=failures, output=parsed.output)
    # If a rank that Lightning started exited with an error, Lightning would kill rank 0 before
    # rank 0 could exit with its own status.
    if failures and (trainer.is_global_zero or detect_launch() is not None):
        raise SystemExit(FAILED)


def planted_rows() -> Arrays:
    """Return rows whose least-squares solution is exactly `PLANTED`, as a single batch.

    Each x appears twice with opposite noise, so the answer is missed if any rank's rows are lost.
    All values are whole numbers, and are therefore identical on every machine.
    """
    random = np.random.default_rng(0)
    x = np.tile(random.integers(-9, 10, size=(ROW_PAIRS, len(PLANTED) - 1)), (2, 1))
    noise = random.integers(1, 100, size=ROW_PAIRS)
    y = PLANTED[0] + x @ PLANTED[1:] + np.concatenate([noise, -noise])
    return Arrays(x, y, test_fraction=0, batch_size=len(x))


@dataclass(frozen=True)
class RankReport:
    """What `lit-linreg check` measured on one rank. `--output` stores these fields by name.

    Attributes:
        step_seconds: The median time of a step's own work, without the wait for other ranks.
        all_reduce_seconds: The median time to sum a megabyte over all ranks, or None if there is
            only one rank.
        parameters: The bias and then the weights, as this rank holds them after training.
    """

    rank: int
    host: str
    device: str
    step_seconds: float
    all_reduce_seconds: float | None
    parameters: list[float]


class TimeRanks(Callback):
    """Times the training steps. After training, `reports` holds a `RankReport` for every rank."""

    def __init__(self) -> None:
        self.reports: list[RankReport] = []
        self._step_seconds: list[float] = []
        self._step_start = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # The tensor hook runs when this rank's own gradient is ready, before DDP averages it.
        our_model(pl_module).linear.weight.register_hook(self._end_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._step_start = _synchronized_time(pl_module.device)

    def _end_step(self, gradient: Tensor) -> None:
        self._step_seconds.append(_synchronized_time(gradient.device) - self._step_start)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks = ranks_of(trainer)
        fit = our_model(pl_module).current_fit()
        report = RankReport(
            rank=ranks.rank,
            host=socket.gethostname(),
            device=device_name(ranks.device),
            step_seconds=statistics.median(self._step_seconds),
            all_reduce_seconds=_time_all_reduce(trainer) if ranks.size > 1 else None,
            parameters=[*fit.bias.tolist(), *fit.weight.flatten().tolist()],
        )
        self.reports = ranks.collect(report)


def _time_all_reduce(trainer: Trainer) -> float:
    device = trainer.strategy.root_device
    megabyte = zeros(ALL_REDUCE_LENGTH, device=device)
    seconds = []
    for _ in range(ALL_REDUCE_REPEATS):
        trainer.strategy.barrier()
        start = _synchronized_time(device)
        torch.distributed.all_reduce(megabyte)
        seconds.append(_synchronized_time(device) - start)
    return statistics.median(seconds)


def _synchronized_time(device: torch.device) -> float:
    """Wait until the device has finished its queued work, and return the time in seconds."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _parse(args: Sequence[str]) -> Namespace:
    parser = ArgumentParser(prog="lit-linreg check", exit_on_error=False)
    parser.add_argument("--expect_gpus", type=int, default=0)
    parser.add_argument("--output", type=str | None)
    parser.add_argument("--trainer.accelerator", type=str, default="auto")
    parser.add_argument("--trainer.strategy", type=Literal["auto", "ddp"], default="auto")
    parser.add_argument("--trainer.devices", type=int | list[int] | str, default="auto")
    parser.add_argument("--trainer.num_nodes", type=int | None)
    try:
        parsed: Namespace = parser.parse_args(list(args))
    except ArgumentError as error:
        raise InputError(short_message(error)) from None
    if parsed.output is not None and is_run_file(locate(parsed.output, "--output")):
        raise InputError(f"--output {parsed.output} would overwrite a run's own file.")
    return parsed


def _trainer_options(parsed: Namespace) -> TrainerOptions:
    arguments = {
        **parsed.trainer.as_dict(),
        "num_nodes": parsed.trainer.num_nodes or 1,
        "max_epochs": 100,
        "callbacks": [],
        "plugins": [],
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }
    given = {flag: value for flag, value in flags_of(parsed.as_dict()).items() if value is not None}
    return TrainerOptions(command="check", arguments=arguments, given=given)


def _find_failures(reports: list[RankReport], results: Results, expected_gpus: int) -> list[str]:
    """Return a sentence for each test that failed. `not x <= limit` makes NaN a failure too."""
    failures = []
    gpus = len({(each.host, each.device) for each in reports if each.device.startswith("cuda")})
    if gpus < expected_gpus:
        failures.append(
            f"The check ran on {counted(gpus, 'GPU')}, but --expect_gpus is {expected_gpus}."
        )

    trained = np.array([each.parameters for each in reports])  # (ranks, 1 + terms)
    differences = abs(trained - trained[0]).max(1)
    differing_ranks = np.flatnonzero(~(differences <= MAX_DIFFERENCE_BETWEEN_RANKS)).tolist()
    if differing_ranks:
        failures.append(
            f"The ranks' weights differ: those of rank {', '.join(map(str, differing_ranks))} are "
            f"up to {differences.max():.1e} from rank 0's."
        )

    solved = np.concatenate([results.analytic.bias, results.analytic.weight[0]])
    for solver, coefficients in {"SGD": trained, "The analytic solution": solved}.items():
        error = abs(coefficients - PLANTED).max()
        if not error <= MAX_COEFFICIENT_ERROR:
            failures.append(f"{solver} differs from the known answer by {error:.1e}.")
    return failures


def _slow_rank_notes(reports: list[RankReport]) -> list[Note]:
    notes = []
    for report in reports:
        others = [each.step_seconds for each in reports if each is not report]
        usual = statistics.median(others or [report.step_seconds])
        if report.step_seconds > max(SLOW_FACTOR * usual, usual + SLOW_MARGIN_SECONDS):
            message = (
                f"Rank {report.rank} on {report.host} is slow: its step takes "
                f"{report.step_seconds / usual:.1f} times as long as those of the other ranks, "
                "which all have to wait for it."
            )
            notes.append(Note("slow_rank", message))
    return notes


def _report(
    reports: list[RankReport], notes: list[Note], failures: list[str], output: str | None
) -> None:
    """Print the table of ranks, the notes and the verdict, and write them to `output` as JSON."""
    header = ["rank", "host", "device", "step, ms", "all-reduce of 1 MB, ms"]
    rows = [
        [
            str(report.rank),
            report.host,
            report.device,
            _milliseconds(report.step_seconds),
            _milliseconds(report.all_reduce_seconds),
        ]
        for report in reports
    ]
    if failures:
        verdicts = [f"FAILED: {failure}" for failure in failures]
    else:
        ranks = counted(len(reports), "rank")
        verdicts = [f"Passed: {ranks} reached the known answer, with equal weights."]
    lines = [
        *text_lines([Grid(header, rows, text_columns=3)]),
        *note_lines(notes),
        *text_lines([Paragraph(verdict) for verdict in verdicts]),
    ]
    print(*lines, sep="\n", flush=True)
    if output is not None:
        findings = {"passed": not failures, "failures": failures, "notes": notes, "ranks": reports}
        write_json(locate(output).expanduser(), findings)


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.2f}"
