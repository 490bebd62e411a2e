"""Resuming a fit from a checkpoint: what must stay the same, and what may change.

The rows, the objective and the classes of the optimizer and scheduler must stay. So must the
scheduler's settings. The optimizer's settings may change, except a rate that a scheduler has set.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from lit_linreg.engine.store.dataset import same_rows, same_split
from lit_linreg.errors import InputError, counted
from lit_linreg.training.checkpoint import (
    ENTRY,
    EXTRA_STATE,
    Checkpoint,
    pack_extra_state,
    unpack_extra_state,
)
from lit_linreg.training.hooked_model import FittedHooks
from lit_linreg.training.option_checks import check_no_sgd_settings
from lit_linreg.training.options import Options
from lit_linreg.training.record import Record
from lit_linreg.training.user_optimizer import (
    Factory,
    FactoryDescription,
    class_name,
    describe_factory,
)

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression


def resume(
    model: LinearRegression,
    checkpoint: Checkpoint,
    make_optimizer: Factory | None,
    make_scheduler: Factory | None,
) -> None:
    """Check that the model's new fit can continue from `checkpoint`, and restore our part of it.

    The checkpoint is amended in place, since Lightning restores the weights and the optimizer from
    it afterwards.
    """
    run = model.run
    _check_same_problem(model, checkpoint)
    _apply_optimizer_changes(checkpoint, run.options, make_optimizer, make_scheduler)
    # The rows are the same, but their file may have moved, so we keep the new description.
    checkpoint["state_dict"][EXTRA_STATE] = pack_extra_state(run.data.schema, model.trained_on)
    has_optimizer = make_optimizer is not None or make_scheduler is not None
    run.resume(Record.from_entry(checkpoint[ENTRY]), has_optimizer=has_optimizer)


def _check_same_problem(model: LinearRegression, checkpoint: Checkpoint) -> None:
    epochs = checkpoint[ENTRY]["epochs"]
    max_epochs = model.trainer.max_epochs
    if max_epochs is not None and 0 <= max_epochs < epochs:
        raise InputError(
            f"--trainer.max_epochs is {max_epochs}, but the run has already finished "
            f"{counted(epochs, 'epoch')}. Raise the limit to resume."
        )

    options = model.run.options.fixed_on_resume()
    for name, saved in Options.of(checkpoint["hyper_parameters"]).fixed_on_resume().items():
        if saved != options[name]:
            raise InputError(f"--model.{name} cannot change on resume: the run has {saved}.")

    schema, trained_on = unpack_extra_state(checkpoint["state_dict"][EXTRA_STATE])
    same_data = same_rows(trained_on, model.trained_on) and same_split(trained_on, model.trained_on)
    # Numbers that were learned from the same rows can differ only by rounding, so we skip them.
    same_schema = schema is not None and schema.unlearned() == model.run.data.schema.unlearned()
    hooks = FittedHooks.of(trained_on).name
    if not same_schema and hooks != model.fitted_hooks.name:
        raise InputError(
            f"The batch hooks cannot change on resume: the run used {hooks or 'none'}. Start a new "
            "run."
        )
    if not (same_data and same_schema):
        raise InputError(
            "The data has changed since the checkpoint: the rows or columns of "
            f"{model.trained_on['name']}, or a --data option that selects or splits them. Start a "
            "new run."
        )
    for split in ("val", "test"):
        if _given_checksum(trained_on, split) != _given_checksum(model.trained_on, split):
            raise InputError(
                f"The data has changed since the checkpoint: the rows of --data.{split}_path. "
                "Start a new run."
            )


def _given_checksum(trained_on: dict[str, Any], split: str) -> str | None:
    """Return the checksum of a held-out split's own table, or None if it has no such table."""
    checksum: str | None = trained_on.get("given", {}).get(split, {}).get("checksum")
    return checksum


def _apply_optimizer_changes(
    checkpoint: Checkpoint,
    options: Options,
    make_optimizer: Factory | None,
    make_scheduler: Factory | None,
) -> None:
    """Write changed optimizer settings into the checkpoint, or refuse those that cannot change.

    Lightning would otherwise restore the old settings over the new ones, in silence.
    """
    entry = checkpoint[ENTRY]
    optimizer = describe_factory(make_optimizer, "optimizer")
    scheduler = describe_factory(make_scheduler, "lr_scheduler")
    _require_same_class("--optimizer", now=optimizer, saved=entry.get("optimizer"))
    _require_same_class("--lr_scheduler", now=scheduler, saved=entry.get("lr_scheduler"))
    if optimizer is None:
        saved = Options.of(checkpoint["hyper_parameters"])
        flag = "--model"
        changes = _changed_settings(
            now={"lr": options.lr, "momentum": options.momentum},
            saved={"lr": saved.lr, "momentum": saved.momentum},
        )
    else:
        check_no_sgd_settings(options)
        flag = "--optimizer"
        changes = _changed_settings(optimizer["init_args"], entry["optimizer"]["init_args"])
    if scheduler is not None:
        changed = _changed_settings(scheduler["init_args"], entry["lr_scheduler"]["init_args"])
        if changed:
            raise InputError(f"--lr_scheduler.{min(changed)} cannot change on resume.")
        if "lr" in changes:
            raise InputError(f"{flag}.lr cannot change on resume: the --lr_scheduler has set it.")
    if changes.get("lr") == "auto":
        del changes["lr"]  # The automatic rate is set before each epoch anyway.
    for state in checkpoint.get("optimizer_states", []):
        for group in state["param_groups"]:
            group.update({name: value for name, value in changes.items() if name in group})


def _require_same_class(
    flag: str, now: FactoryDescription | None, saved: FactoryDescription | None
) -> None:
    name = None if now is None else class_name(now["class_path"])
    saved_name = None if saved is None else class_name(saved["class_path"])
    if name != saved_name:
        raise InputError(f"{flag} cannot change on resume: the run has {saved_name or 'none'}.")


def _changed_settings(now: dict[str, Any] | None, saved: dict[str, Any] | None) -> dict[str, Any]:
    if now is None or saved is None:
        return {}
    return {name: value for name, value in now.items() if saved.get(name) != value}
