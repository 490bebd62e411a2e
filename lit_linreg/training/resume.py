"""What may change when a run is resumed, and what may not."""

from collections.abc import Callable
from typing import Any

from lightning import Trainer

from lit_linreg.data.module import same_rows, same_split
from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import KEY, Checkpoint
from lit_linreg.training.fit_state import FitState
from lit_linreg.training.optimizers import Description, describe
from lit_linreg.training.options import Options
from lit_linreg.training.overrides import refuse_our_rate
from lit_linreg.training.record import Record
from lit_linreg.training.run import Run
from lit_linreg.training.state_dict import DESCRIPTION, pack_description, unpack_description


def resume(
    checkpoint: Checkpoint,
    run: Run,
    trainer: Trainer,
    make_optimizer: Callable[..., Any] | None,
    make_scheduler: Callable[..., Any] | None,
) -> None:
    """Check the run against its checkpoint, and amend that before Lightning restores the rest."""
    state = run.state
    _check_same_problem(checkpoint, state, trainer)
    _apply_optimizer_changes(checkpoint, state.options, make_optimizer, make_scheduler)
    # The data is the same, but it may have moved.
    checkpoint["state_dict"][DESCRIPTION] = pack_description(state.data.schema, state.trained_on)
    has_optimizer = make_optimizer is not None or make_scheduler is not None
    run.resume(Record.from_entry(checkpoint[KEY]), has_optimizer)


def _check_same_problem(checkpoint: Checkpoint, state: FitState, trainer: Trainer) -> None:
    epochs, most = checkpoint[KEY]["epochs"], trainer.max_epochs
    if most is not None and 0 <= most < epochs:
        raise InputError(f"--trainer.max_epochs is {most}, but {epochs} have been run.")
    saved = Options.of(checkpoint["hyper_parameters"])
    for name, value in saved.structure().items():
        if value != state.options.structure()[name]:
            raise InputError(f"--model.{name} cannot change on resume: the run has {value}.")
    schema, trained_on = unpack_description(checkpoint["state_dict"][DESCRIPTION])
    same_data = same_rows(trained_on, state.trained_on) and same_split(trained_on, state.trained_on)
    # The same rows teach the same numbers, so it is enough that the rest of the schema agrees.
    same_schema = schema is not None and schema.unlearned() == state.data.schema.unlearned()
    if not (same_data and same_schema):
        raise InputError(
            "The data has changed since the checkpoint: the rows or columns of "
            f"{state.trained_on['name']}, or a --data option that selects or splits them. Start a "
            "new run."
        )


def _apply_optimizer_changes(
    checkpoint: Checkpoint,
    options: Options,
    make_optimizer: Callable[..., Any] | None,
    make_scheduler: Callable[..., Any] | None,
) -> None:
    """A restored optimizer brings back its old settings, so new ones go into the checkpoint."""
    entry = checkpoint[KEY]
    optimizer = describe(make_optimizer, "optimizer")
    scheduler = describe(make_scheduler, "lr_scheduler")
    _require_same_class("--optimizer", optimizer, entry.get("optimizer"))
    _require_same_class("--lr_scheduler", scheduler, entry.get("lr_scheduler"))
    if optimizer is None:
        saved = Options.of(checkpoint["hyper_parameters"])
        flag = "--model"
        changes = _changes(
            {"lr": options.lr, "momentum": options.momentum},
            {"lr": saved.lr, "momentum": saved.momentum},
        )
    else:
        refuse_our_rate(options)
        flag = "--optimizer"
        changes = _changes(optimizer["init_args"], entry["optimizer"]["init_args"])
    if scheduler is not None:
        if changed := _changes(scheduler["init_args"], entry["lr_scheduler"]["init_args"]):
            raise InputError(f"--lr_scheduler.{min(changed)} cannot change on resume.")
        if "lr" in changes:
            raise InputError(f"{flag}.lr cannot change on resume: the --lr_scheduler has set it.")
    if changes.get("lr") == "auto":
        del changes["lr"]  # it is set before each epoch
    for state in checkpoint.get("optimizer_states", []):
        for group in state["param_groups"]:
            group.update({name: value for name, value in changes.items() if name in group})


def _require_same_class(flag: str, now: Description | None, then: Description | None) -> None:
    names = [None if each is None else class_name(each["class_path"]) for each in (now, then)]
    if names[0] != names[1]:
        raise InputError(f"{flag} cannot change on resume: the run has {names[1] or 'none'}.")


def class_name(class_path: str) -> str:
    """Without its module, which is `__main__` or not by how the program was started."""
    return class_path.rpartition(".")[2]


def _changes(now: dict[str, Any] | None, then: dict[str, Any] | None) -> dict[str, Any]:
    if now is None or then is None:
        return {}
    return {name: value for name, value in now.items() if then.get(name) != value}
