"""Writing the files of a finished run: its results, its figures and its checkpoint."""

from __future__ import annotations

from typing import TYPE_CHECKING

import lightning
import torch.distributed as dist

from lit_linreg.engine.config import config_text, config_tree
from lit_linreg.engine.files import is_file, make_folder
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report.documents import write_documents, write_influence
from lit_linreg.engine.report.folder import (
    CHECKPOINT,
    EFFECTS,
    FIGURES,
    OPTIONAL_FILES,
    RESULTS,
    FolderLock,
    check_unused,
    finish_run,
    start_run,
)
from lit_linreg.engine.report.swap import roll_back, staging_folder, swap_in
from lit_linreg.engine.report.tensorboard import Png
from lit_linreg.engine.results import Results
from lit_linreg.engine.tables.write import table_file
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import Checkpoint, write_checkpoint

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

Images = dict[str, Png]


def write_results(
    folder: Location, results: Results, schema: Schema, effects: Effects | None = None
) -> Images:
    """Write a fit's documents, figures and report into `folder`, and return the figures by title.

    Absorbed `effects` are written to effects.csv. The files are first written to a temporary
    folder, so those of an earlier fit are replaced only once all the new ones are whole. Those that
    the earlier fit had and this one lacks are deleted. Results that were loaded from a checkpoint
    have no rows to draw, so they get no figures and no report.
    """
    # These are imported late, because matplotlib is slow to import.
    from lit_linreg.engine.report.html import write_report
    from lit_linreg.engine.report.plots.figures import draw_figures

    has_rows = results.traces.has_rows
    images = {}
    if has_rows:
        images = {title: Png.of(rgb) for title, rgb in draw_figures(results).items()}
        make_folder(folder / FIGURES)
    with staging_folder(folder) as staged:
        write_documents(staged, results, schema)
        write_influence(staged, results)
        if effects is not None:
            with table_file(staged / EFFECTS) as write:
                for table in effects.tables(schema.targets):
                    write(table)
        if has_rows:
            (staged / FIGURES).mkdir()
            for title, image in images.items():
                (staged / FIGURES / f"{title}.png").write_bytes(image.content)
            write_report(staged, results, schema)
        roll_back(folder)
        # Without earlier results, a file of such a name is the user's own.
        stale = OPTIONAL_FILES if is_file(folder / RESULTS) else ()
        swap_in(folder, source=staged, stale=stale)
    return images


def save_model(model: LinearRegression, folder: Location, overwrite: bool) -> None:
    """Write a fitted model's folder as the command line would. This is `model.save`.

    A model that has no results, such as one from the middle of a fit, gets only model.ckpt and
    config.yaml.
    """
    schema = model.fitted_schema
    record = model.record
    if dist.is_available() and dist.is_initialized() and dist.get_rank() > 0:
        return  # Under DDP every rank runs the script and has the same model, so rank 0 writes.
    checkpoint: Checkpoint = {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": model.state_dict(),
        "hyper_parameters": dict(model.hparams),
        "optimizer_states": [],
        "lr_schedulers": [],
    }
    model.on_save_checkpoint(checkpoint)
    flags = {f"model.{name}": value for name, value in checkpoint["hyper_parameters"].items()}
    config = config_text(config_tree(flags | record.options))
    if not isinstance(overwrite, bool):  # The text "false" would count as true.
        raise InputError(f"overwrite must be True or False, not {overwrite!r}.")
    check_unused(folder, flag="The folder", overwrite=overwrite)
    with FolderLock(folder) as lock:
        written = start_run(folder, config=config, flag="The folder", overwrite=overwrite)
        if record.results is not None:
            write_results(written, record.results, schema, record.effects)
        lock.check()
        write_checkpoint(checkpoint, written / CHECKPOINT)
        finish_run(folder, written)
