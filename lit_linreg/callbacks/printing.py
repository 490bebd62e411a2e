"""The callbacks that print: the loss of each epoch, the layer, a progress bar and the outcome."""

from __future__ import annotations

import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from lightning import Callback, LightningModule, Trainer

from lit_linreg.callbacks.analytic import our_model
from lit_linreg.callbacks.folder_logger import FolderLogger
from lit_linreg.callbacks.report import tensorboard_loggers
from lit_linreg.callbacks.run_folder import RunFolder
from lit_linreg.data.base import RowData
from lit_linreg.engine.files import shell_word
from lit_linreg.engine.locations import Location, locate
from lit_linreg.engine.progress import Bar
from lit_linreg.engine.report.documents import write_json
from lit_linreg.engine.report.summary import note_lines, scores_table, summary
from lit_linreg.engine.stats.records import metrics_record
from lit_linreg.errors import Note, printable


class PrintLoss(Callback):
    """Prints the training loss that each epoch starts from, as the classic loop does."""

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = our_model(pl_module)
        if trainer.is_global_zero:
            print(f"epoch {model.epochs + 1}, loss {model.run.descent.loss:.6g}")

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            print()


class PrintLayer(Callback):
    """Prints the trained `nn.Linear`, its weight and its bias, in the data's units."""

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.is_global_zero:
            layer = our_model(pl_module).to_linear()
            print(layer)
            for name, value in layer.named_parameters():
                print(f"{name}, shape {tuple(value.shape)}:\n{value.detach().numpy().round(4)}")
            print()


class EpochBar(Callback):
    """Shows SGD's progress in one bar that vanishes at the end, unlike Lightning's own."""

    _bar: Bar | None = None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._bar = Bar("SGD", our_model(pl_module).run.data.steps)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = our_model(pl_module)
        if self._bar is not None:
            self._bar.update(0, f"SGD epoch {model.epochs + 1}, loss {model.run.descent.loss:.6g}")

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        if self._bar is not None:
            self._bar.update(batch_idx)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._bar is not None:
            self._bar.close()


class PrintSummary(Callback):
    """Prints the results of a fit, and where they were saved, once everything else is done.

    Before the first epoch, it prints the command that shows the curves in TensorBoard. It is a
    callback so that it also works in a spawned rank.
    """

    def __init__(self, folder: RunFolder | None) -> None:
        self._folder = folder

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        command = self._tensorboard_command(trainer)
        if command and trainer.is_global_zero:
            print(printable(f"To watch the training, run: {command}"), flush=True)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if trainer.is_global_zero:
            results = our_model(pl_module).results
            assert results is not None
            text = summary(results, saved=self._folder is not None)
            print(text, self._where_saved(trainer), sep="\n", flush=True)

    def _where_saved(self, trainer: Trainer) -> str:
        if self._folder is None:
            return "Nothing was saved, under --trainer.fast_dev_run."
        line = f"Saved in {self._folder.path}."
        command = self._tensorboard_command(trainer)
        if command:
            line += f" Curves: {command}"
        lines = [line, self._folder.stopped_replacement()]
        return "\n".join(printable(each) for each in lines if each)

    def _tensorboard_command(self, trainer: Trainer) -> str:
        """Return the command that shows this run beside its siblings, or "" if it has no log."""
        loggers = tensorboard_loggers(trainer)
        if self._folder is None or not loggers:
            return ""
        logger = loggers[0]
        logs = self._folder.path if isinstance(logger, FolderLogger) else locate(logger.log_dir)
        return f"tensorboard --logdir {shell_word(_folder_of_siblings(logs))}"


def _folder_of_siblings(run: Location) -> Location:
    """Return the folder above `run`, or `run` itself if that folder is not one for runs.

    TensorBoard searches every subfolder, so it must not be sent through a whole project, a home
    folder, the temporary folder, a disk or a bucket.
    """
    parent = run.parent
    if not isinstance(parent, Path):
        return run if parent == parent.parent else parent
    resolved = parent.resolve()
    general = [Path.cwd(), Path(tempfile.gettempdir())]
    with suppress(RuntimeError):  # A container's user may have no home folder.
        general.append(Path.home())
    is_general = any(folder.resolve().is_relative_to(resolved) for folder in general)
    return run if is_general or resolved == resolved.parent else parent


class PrintScores(Callback):
    """Prints the `notes` and then the scores of `validate` or `test`.

    Unless `output` is None, the scores are also written to that file as JSON.
    """

    def __init__(self, output: Location | None, notes: list[Note]) -> None:
        self._output = output
        self._notes = notes

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not trainer.is_global_zero:
            return
        model = our_model(pl_module)
        data = trainer.datamodule  # type: ignore[attr-defined]
        schema = model.fitted_schema
        original = model.evaluation.original_scores
        document: dict[str, Any] = {name: value.numpy() for name, value in model.scores.items()}
        if "accuracy" in document:
            document["accuracy"] = document["accuracy"].item()
        names = list(schema.targets)
        shown = model.scores
        if original:
            # Each target that is log(y) gets a further line, with the scores of y itself.
            document["original_units"] = {name: value.numpy() for name, value in original.items()}
            logged = [index for index, each in enumerate(schema.originals) if each is not None]
            names += [each.name for each in schema.originals if each is not None]
            # A robust loss has a value only on the scale that it was fitted on.
            absent = torch.full_like(original["mse"], torch.nan)
            shown = {
                name: torch.cat([values, original.get(name, absent)[logged]])
                for name, values in shown.items()
            }
        if self._output is not None:
            write_json(self._output, document)
        metrics = metrics_record({name: value.numpy() for name, value in shown.items()})
        heading = data.scored if isinstance(data, RowData) else type(data).__name__
        table = scores_table(heading, names, metrics)
        print(*note_lines([*model.evaluation.notes, *self._notes]), table, sep="\n", flush=True)
