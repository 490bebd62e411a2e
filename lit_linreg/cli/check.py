"""check: a planted answer on every device, to show that they train correctly together.

Timing each rank, and collecting its weights, for `lit-linreg check`.
"""

import socket
import statistics
import time
from argparse import ArgumentError
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from jsonargparse import ArgumentParser, Namespace
from lightning import Callback, LightningModule, Trainer
from torch import Tensor

from lit_linreg.callbacks.analytic import AnalyticSolution, our_model
from lit_linreg.cli.arguments import brief
from lit_linreg.cli.launch import check_world, launched, ranks_ended
from lit_linreg.cli.trainer import make_trainer
from lit_linreg.data.arrays import Arrays
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.report.documents import write_json
from lit_linreg.engine.report.folder import is_run_file
from lit_linreg.engine.report.markup import Grid, Paragraph, text_lines
from lit_linreg.engine.report.summary import note_lines
from lit_linreg.engine.results import Results
from lit_linreg.errors import InputError, Note, counted
from lit_linreg.model import LinearRegression
from lit_linreg.training.config import flags_of
from lit_linreg.training.devices import device_name
from lit_linreg.training.quiet import quiet

ALL_REDUCE_NUMBERS = 2**17  # a megabyte
ALL_REDUCES = 15


@dataclass(frozen=True)
class RankReport:
    rank: int
    host: str
    device: str
    step_seconds: float  # its own work in a step, without the wait for the others
    all_reduce_seconds: float | None  # None for a single process
    parameters: list[float]  # the bias, then the weights, as this rank has them


class TimeRanks(Callback):
    """Leaves `reports`, one for each rank, on every rank. The times are medians."""

    def __init__(self) -> None:
        self.reports: list[RankReport] = []
        self._steps: list[float] = []
        self._step_start = 0.0

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # This hook runs when the rank's own gradient is ready, before DDP averages it.
        our_model(pl_module).linear.weight.register_hook(self._end_step)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._step_start = _now(pl_module.device)

    def _end_step(self, gradient: Tensor) -> None:
        self._steps.append(_now(gradient.device) - self._step_start)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        ranks, fit = ranks_of(trainer), our_model(pl_module).current_fit()
        own = RankReport(
            rank=ranks.rank,
            host=socket.gethostname(),
            device=device_name(ranks.device),
            step_seconds=statistics.median(self._steps),
            all_reduce_seconds=_time_all_reduce(trainer) if ranks.size > 1 else None,
            parameters=[*fit.bias.tolist(), *fit.weight.flatten().tolist()],
        )
        self.reports = ranks.collect(own)


def _time_all_reduce(trainer: Trainer) -> float:
    device = trainer.strategy.root_device
    numbers = zeros(ALL_REDUCE_NUMBERS, device=device)
    times = []
    for _ in range(ALL_REDUCES):
        trainer.strategy.barrier()
        start = _now(device)
        torch.distributed.all_reduce(numbers)
        times.append(_now(device) - start)
    return statistics.median(times)


def _now(device: torch.device) -> float:
    """The time, once the device has done what it was asked."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


PAIRS = 10_007  # of rows: a prime, so that the ranks' shares are uneven
PLANTED = np.arange(1.0, 18.0)  # the bias, then the weights
MAX_MISS = 1e-6  # of any of them
MAX_DIFFERENCE = 1e-12  # between two ranks
SLOW_TIMES = 2  # a slow rank takes this many times as long as the others
SLOW_SECONDS = 0.002  # and at least this much longer


def check(words: Sequence[str]) -> None:
    options = _parse(words)
    given = {
        flag: value for flag, value in flags_of(options.as_dict()).items() if value is not None
    }
    solution, timer = AnalyticSolution(), TimeRanks()
    # Every step takes every row, with no variance reduction, which would make up for a bad rank.
    model = LinearRegression(variance_reduction=False, tolerance=1e-10)
    with quiet():
        trainer, notes = make_trainer("check", _trainer_config(options), given, [solution, timer])
        check_world(trainer)
        with ranks_ended(trainer):
            trainer.fit(model, planted_rows())
            failures = _failures(timer.reports, solution.results, options.expect_gpus)
            _report(
                trainer, timer.reports, [*notes, *_slow_ranks(timer.reports)], failures, options
            )
    # A rank that we started must not fail, or Lightning would kill rank 0 before it has left.
    if failures and (trainer.is_global_zero or launched()):
        raise SystemExit(1)


def planted_rows() -> Arrays:
    """Each x comes twice, with opposite noise, so only all the rows together give the answer.

    They are whole numbers, and so the same on every machine.
    """
    random = np.random.default_rng(0)
    x = np.tile(random.integers(-9, 10, size=(PAIRS, len(PLANTED) - 1)), (2, 1))
    noise = random.integers(1, 100, size=PAIRS)
    y = PLANTED[0] + x @ PLANTED[1:] + np.concatenate([noise, -noise])
    return Arrays(x, y, test_fraction=0, batch_size=len(x))


def _parse(words: Sequence[str]) -> Namespace:
    parser = ArgumentParser(prog="lit-linreg check", exit_on_error=False)
    parser.add_argument("--expect_gpus", type=int, default=0)
    parser.add_argument("--output", type=str | None)
    parser.add_argument("--trainer.accelerator", type=str, default="auto")
    parser.add_argument("--trainer.strategy", type=Literal["auto", "ddp"], default="auto")
    parser.add_argument("--trainer.devices", type=int | list[int] | str, default="auto")
    parser.add_argument("--trainer.num_nodes", type=int | None)
    try:
        options: Namespace = parser.parse_args(list(words))
    except ArgumentError as error:
        raise InputError(brief(error)) from None
    if options.output is not None and is_run_file(Path(options.output)):
        raise InputError(f"--output {options.output} would overwrite a run's own file.")
    return options


def _trainer_config(options: Namespace) -> dict[str, Any]:
    return {
        **options.trainer.as_dict(),
        "num_nodes": options.trainer.num_nodes or 1,
        "max_epochs": 100,
        "callbacks": [],
        "plugins": [],
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
    }


def _failures(reports: list[RankReport], results: Results, expected_gpus: int) -> list[str]:
    failures = []
    gpus = len({(each.host, each.device) for each in reports if each.device.startswith("cuda")})
    if gpus < expected_gpus:
        failures.append(f"It ran on {counted(gpus, 'GPU')}, but --expect_gpus is {expected_gpus}.")
    trained = np.array([each.parameters for each in reports])  # (ranks, 1 + terms)
    apart = abs(trained - trained[0]).max(1)
    if differing := np.flatnonzero(~(apart <= MAX_DIFFERENCE)).tolist():
        failures.append(
            f"The ranks' weights differ: those of rank {', '.join(map(str, differing))} are up to "
            f"{apart.max():.1e} from rank 0's."
        )
    solved = np.concatenate([results.analytic.bias, results.analytic.weight[0]])
    for name, found in {"SGD": trained, "The analytic solution": solved}.items():
        if not (miss := abs(found - PLANTED).max()) <= MAX_MISS:
            failures.append(f"{name} misses the planted answer by {miss:.1e}.")
    return failures


def _slow_ranks(reports: list[RankReport]) -> list[Note]:
    notes = []
    for report in reports:
        others = [each.step_seconds for each in reports if each is not report]
        usual = statistics.median(others or [report.step_seconds])
        if report.step_seconds > max(SLOW_TIMES * usual, usual + SLOW_SECONDS):
            message = (
                f"Rank {report.rank} on {report.host} is slow: its step takes "
                f"{report.step_seconds / usual:.1f} times as long as the others'. They all wait."
            )
            notes.append(Note("slow_rank", message))
    return notes


def _report(
    trainer: Trainer,
    reports: list[RankReport],
    notes: list[Note],
    failures: list[str],
    options: Namespace,
) -> None:
    if not trainer.is_global_zero:
        return
    header = ["rank", "host", "device", "step, ms", "all-reduce of 1 MB, ms"]
    rows = [
        [
            str(each.rank),
            each.host,
            each.device,
            _ms(each.step_seconds),
            _ms(each.all_reduce_seconds),
        ]
        for each in reports
    ]
    verdicts = [f"FAILED: {failure}" for failure in failures] or [
        f"Passed: {counted(len(reports), 'rank')} reached the planted answer, with equal weights."
    ]
    lines = [*text_lines([Grid(header, rows, text_columns=3)]), *note_lines(notes)]
    print(*lines, *text_lines([Paragraph(each) for each in verdicts]), sep="\n", flush=True)
    if options.output is not None:
        found = {"passed": not failures, "failures": failures, "notes": notes, "ranks": reports}
        write_json(Path(options.output).expanduser(), found)


def _ms(seconds: float | None) -> str:
    return "-" if seconds is None else f"{1000 * seconds:.2f}"
