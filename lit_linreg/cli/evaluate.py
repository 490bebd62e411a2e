"""validate, test and predict: using the model in a checkpoint.

No output takes the place of an input, of the training data, or of a run's own files.
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from lightning import Callback, LightningDataModule, Trainer

from lit_linreg.callbacks.predictions import PredictionWriter
from lit_linreg.callbacks.printing import PrintScores
from lit_linreg.callbacks.run_folder import house_profiler
from lit_linreg.cli.launch import check_world, ranks_ended
from lit_linreg.cli.parser import OPTIMIZATION, Cli
from lit_linreg.cli.trainer import make_trainer, trainer_config, wants_our_bars
from lit_linreg.data.table import Table
from lit_linreg.engine import progress
from lit_linreg.engine.report.folder import is_run_file
from lit_linreg.engine.report.summary import note_lines
from lit_linreg.engine.tables.readers.chunk import fold, name_list
from lit_linreg.engine.tables.readers.paths import find_files
from lit_linreg.engine.tables.write import table_file
from lit_linreg.engine.terms.schema import without_fills
from lit_linreg.errors import InputError, Note, counted, printable
from lit_linreg.serving.predict import PredictionColumns
from lit_linreg.training.config import is_npy
from lit_linreg.training.options import overridden


def check_output(output: Path, cli: Cli) -> None:
    if output.is_dir():
        raise InputError(f"--output {output} is a folder. Name a file.")
    protected = {"an input": _inputs(cli), "the training data": _training_files(cli)}
    for what, files in protected.items():
        if output.exists() and any(file.exists() and output.samefile(file) for file in files):
            raise InputError(f"--output {output} would overwrite {what}. Choose another name.")
    if is_run_file(output) or is_run_file(output.resolve()):
        raise InputError(
            f"--output {output} would overwrite a run's own file. Choose another name."
        )


def _inputs(cli: Cli) -> list[Path]:
    files = list(cli.config_files)
    if cli.checkpoint_path is not None:
        files.append(cli.checkpoint_path)
    if isinstance(cli.datamodule, Table):
        return files + cli.datamodule.input_files()
    return files + _named_files(cli.flags)


def _training_files(cli: Cli) -> list[Path]:
    files = _named_files(cli.saved)
    target = cli.saved.get("data.target")
    for pattern in (cli.model.trained_on.get("source"), target if is_npy(target) else None):
        with suppress(InputError):  # it is gone
            files += find_files(str(pattern)) if pattern else []
    return files


def _named_files(flags: dict[str, object]) -> list[Path]:
    """Somebody else's DataModule may read any file that its options name."""
    texts = [
        value
        for flag, value in flags.items()
        if flag.startswith("data.") and isinstance(value, str)
    ]
    return [Path(text) for text in texts if os.path.isfile(text)]  # noqa: PTH113  Path raises on long text


SETTLED_GROUPS = ("model", "analytic")
SETTLED_DATA = (
    "folds",
    "features",
    "drop",
    "categorical",
    "sample_weight",
    "cluster",
    "formula",
    "absorb",
)
LIMITS = {
    "validate": "limit_val_batches",
    "test": "limit_test_batches",
    "predict": "limit_predict_batches",
}


def score(cli: Cli) -> None:
    output = None if cli.config.output is None else Path(cli.config.output).expanduser()
    _load(cli, output)
    notes = _cautions(cli)
    with _trainer(cli, [PrintScores(output, notes)], notes) as trainer:
        check_world(trainer)
        evaluate = trainer.test if cli.command == "test" else trainer.validate
        evaluate(cli.model, datamodule=cli.datamodule, verbose=False)


def predict(cli: Cli) -> None:
    model, data = cli.model, cli.datamodule
    output = Path(cli.config.output or "predictions.csv").expanduser()
    _load(cli, output)
    loss = model.hparams.get("loss", "mse")
    columns = PredictionColumns(model.fitted_schema, model.record, cli.config.interval, loss)
    if isinstance(data, Table):
        data.keep = cli.config.keep
    elif cli.config.keep is not None:
        raise InputError("--keep copies columns of a table; name one with --data.path.")
    notes = [*columns.notes, *_cautions(cli)]
    with table_file(output) as sink:
        writer = PredictionWriter(sink, columns)
        with _trainer(cli, [writer], notes) as trainer:
            trainer.predict(model, datamodule=data, return_predictions=False)
    done = f"Wrote {counted(writer.rows, 'row')} to {printable(str(output))}."
    print(*note_lines([*model.evaluation.notes, *notes]), done, sep="\n", flush=True)


def _load(cli: Cli, output: Path | None) -> None:
    """Give the model its weights, and check the options against them."""
    model, data = cli.model, cli.datamodule
    assert cli.checkpoint is not None
    model.on_load_checkpoint(cli.checkpoint)
    model.load_state_dict(cli.checkpoint["state_dict"])
    _refuse_fit_options(cli)
    if cli.command == "predict" and "data.where" in cli.typed:
        raise InputError("predict writes a row for every row, so it takes no --data.where.")
    if cli.given.get("data.missing", "mean") != "mean":  # the flag wins over the way of the fit
        model.schema = without_fills(model.fitted_schema)
    if isinstance(data, Table):
        data.all_rows = "data.path" in cli.given
        _require_files(data)
    _require_loader(cli)
    if output is not None:
        check_output(output, cli)


def _refuse_fit_options(cli: Cli) -> None:
    """A fit's config is welcome, as long as it says what the fit did."""
    changed = [flag for flag in cli.typed if flag in OPTIMIZATION]
    for flag in cli.given:
        group, _, name = flag.partition(".")
        is_settled = group in SETTLED_GROUPS or (group == "data" and name in SETTLED_DATA)
        is_known = flag in cli.saved or flag in cli.typed
        if name and is_settled and is_known and cli.flags.get(flag) != cli.saved.get(flag):
            changed.append(flag)
    if isinstance(cli.datamodule, Table) and _names_other_targets(cli):
        changed.append("data.target")
    if changed:
        raise InputError(
            f"--{changed[0]} was settled by the fit, so {cli.command} cannot change it."
        )


def _names_other_targets(cli: Cli) -> bool:
    targets, target = cli.model.fitted_schema.targets, cli.given.get("data.target")
    if target is None or is_npy(target):
        return False
    return [*map(fold, name_list(target, targets))] != [*map(fold, targets)]


def _require_files(data: Table) -> None:
    try:
        data.input_files()
    except InputError:
        if data.all_rows:
            raise
        raise InputError(
            f"The training data {data.path} is gone. Name the table to use with --data.path."
        ) from None


def _require_loader(cli: Cli) -> None:
    hook = f"{'val' if cli.command == 'validate' else cli.command}_dataloader"
    if overridden(cli.datamodule, LightningDataModule, [hook]) is None:
        raise InputError(f"--data {cli.flags['data']} has no {hook}(), which {cli.command} needs.")


def _cautions(cli: Cli) -> list[Note]:
    notes = cli.model.record.cautions()
    limit = cli.flags[f"trainer.{LIMITS[cli.command]}"]
    if limit == 0:
        raise InputError(f"--trainer.{LIMITS[cli.command]} 0 leaves {cli.command} nothing to do.")
    if limit is not None:
        message = f"Rows may have been left out, as --trainer.{LIMITS[cli.command]} is {limit}."
        notes.append(Note("batches_limited", message))
    return notes


@contextmanager
def _trainer(cli: Cli, callbacks: Sequence[Callback], notes: list[Note]) -> Iterator[Trainer]:
    """What there is to say of its device is added to `notes`."""
    config = trainer_config(cli.command, cli.config_init.trainer.as_dict(), cli.typed)
    config["logger"] = config.get("logger") or False
    trainer, device_notes = make_trainer(cli.command, config, cli.given, callbacks)
    notes += device_notes
    assert cli.checkpoint_path is not None
    house_profiler(trainer, cli.checkpoint_path.parent)
    with progress.shown(wants_our_bars(config) and trainer.is_global_zero), ranks_ended(trainer):
        yield trainer
