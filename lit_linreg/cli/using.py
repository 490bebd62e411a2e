"""validate, test and predict: using the model in a checkpoint."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from lit_linreg.callbacks.predictions import PredictionWriter
from lit_linreg.cli.arguments import flattened
from lit_linreg.data.module import RowData
from lit_linreg.data.table import Table
from lit_linreg.errors import InputError, Note, counted, printable
from lit_linreg.model import LinearRegression
from lit_linreg.report.documents import write_json
from lit_linreg.report.terminal import note_lines, scores_table
from lit_linreg.stats.findings import Metrics
from lit_linreg.tables.formats.source import find_files
from lit_linreg.tables.names import fold, name_list
from lit_linreg.tables.writing import table_file
from lit_linreg.training.checkpoint import KEY

if TYPE_CHECKING:
    from lit_linreg.cli.commands import Cli

FIT_ONLY = ("features", "drop", "categorical", "sample_weight", "cluster")


def use_model(cli: "Cli") -> str:
    """Run the command, and return what to print."""
    model, data, checkpoint = cli.model, cli.datamodule, cli.checkpoint
    assert checkpoint is not None
    model.on_load_checkpoint(checkpoint)
    model.load_state_dict(checkpoint["state_dict"])
    _refuse_fit_options(cli)
    if "data.missing" in cli.given:
        _set_fills(model, cli.given["data.missing"] == "mean")
    if isinstance(data, Table):
        data.all_rows = "data.path" in cli.given
        _check_files(cli, data)
    lines = [_predict(cli) if cli.command == "predict" else _score(cli)]
    notes = list(data.notes) if isinstance(data, RowData) else []
    if checkpoint[KEY].get("unconverged"):
        message = "These weights are from a run of SGD that was stopped or has not converged."
        notes.append(Note("not_converged", message))
    return "\n".join([*note_lines(notes), *lines])


def _refuse_fit_options(cli: "Cli") -> None:
    flags, schema = dict(flattened(cli.flags)), cli.model.schema
    assert schema is not None
    fixed = [k for k in cli.given if k.startswith(("model.", "analytic.")) or k[5:] in FIT_ONLY]
    changed = [k for k in fixed if k in flags and flags[k] != cli.saved.get(k)]
    target = flags.get("data.target") if "data.target" in cli.given else None
    named = [] if str(target).lower().endswith(".npy") else name_list(target, schema.targets)
    if named and [*map(fold, named)] != [*map(fold, schema.targets)]:
        changed.append("data.target")
    if changed:
        raise InputError(
            f"--{changed[0]} was settled by the fit, so {cli.command} cannot change it."
        )


def _set_fills(model: LinearRegression, filled: bool) -> None:
    """--data.missing wins over the way that the model was fitted."""
    assert model.schema is not None
    means = dict(zip(model.schema.terms, model.trained_on["means"].tolist(), strict=True))
    columns = [
        each if each.kind == "label" else replace(each, fill=means[each.name] if filled else None)
        for each in model.schema.columns
    ]
    model.schema = replace(model.schema, columns=tuple(columns))


def _check_files(cli: "Cli", data: Table) -> None:
    try:
        inputs = find_files(str(data.path))
    except InputError:
        if data.all_rows:
            raise
        raise InputError(
            f"The training data {data.path} is gone. Name the table to use with --data.path."
        ) from None
    output = cli.options.output or "predictions.csv" * (cli.command == "predict")
    if output and Path(output).resolve() in {
        p.resolve() for p in [*inputs, Path(cli.options.ckpt_path)]
    }:
        raise InputError(f"--output {output} would overwrite an input. Choose another name.")


def _score(cli: "Cli") -> str:
    getattr(cli.trainer, cli.command)(cli.model, datamodule=cli.datamodule, verbose=False)
    metrics = Metrics(**{name: value.numpy() for name, value in cli.model.scores.items()})
    if cli.options.output and cli.trainer.is_global_zero:
        write_json(Path(cli.options.output), metrics)
    assert cli.model.schema is not None
    heading = cli.datamodule.scored if isinstance(cli.datamodule, RowData) else ""
    return scores_table(heading, cli.model.schema.targets, metrics)


def _predict(cli: "Cli") -> str:
    level, data = cli.options.interval, cli.datamodule
    if level is not None and not 0 < level < 1:
        raise InputError(f"--interval is a level between 0 and 1, such as 0.95, not {level:g}.")
    if level is not None and cli.model.uncertainty is None:
        raise InputError(
            "--interval needs standard errors, and this model has none: it uses ridge, has no "
            "degrees of freedom or a single cluster, or its fit did not finish."
        )
    if isinstance(data, Table):
        data.keep = cli.options.keep
    elif cli.options.keep is not None:
        raise InputError("--keep copies columns of a table; name one with --data.path.")
    output = Path(cli.options.output or "predictions.csv")
    with table_file(output) as sink:
        writer = PredictionWriter(sink, level)
        cli.trainer.callbacks.append(writer)  # type: ignore[attr-defined]
        cli.trainer.predict(cli.model, datamodule=data, return_predictions=False)
    return f"Wrote {counted(writer.rows, 'row')} to {printable(str(output))}."
