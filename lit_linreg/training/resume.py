"""What may change when a run is resumed, and what may not.

A user's optimizer and scheduler: as callables while they run, and as text in a checkpoint.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

import torch
from lightning import Trainer
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_linreg.data.base import same_rows, same_split
from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import (
    DESCRIPTION,
    KEY,
    Checkpoint,
    is_plain,
    pack_description,
    unpack_description,
)
from lit_linreg.training.options import Options, refuse_our_rate
from lit_linreg.training.record import Record
from lit_linreg.training.run import Run
from lit_linreg.training.setup import FitState

Kind = Literal["optimizer", "lr_scheduler"]
Description = dict[str, Any]  # `class_path` and `init_args`, as in a config
MONITORED = "train/loss"  # by ReduceLROnPlateau, unless it is told otherwise
_HOMES = {"optimizer": torch.optim, "lr_scheduler": torch.optim.lr_scheduler}
_BASES = {"optimizer": Optimizer, "lr_scheduler": LRScheduler}


def with_schedule(optimizer: Optimizer, make_scheduler: Callable[[Optimizer], Any]) -> Any:
    """What `configure_optimizers` returns for a scheduler that steps once an epoch."""
    scheduler = make_scheduler(optimizer)
    config = {"scheduler": scheduler}
    if isinstance(scheduler, ReduceLROnPlateau):
        config["monitor"] = getattr(scheduler, "monitor", MONITORED)
    return {"optimizer": optimizer, "lr_scheduler": config}


def describe(make: Callable[..., Any] | None, kind: Kind) -> Description | None:
    """Of a class, or of a `partial` of one. `init_args` is None if they cannot be stored."""
    if make is None:
        return None
    if isinstance(make, _Unavailable):
        return make.description
    target, arguments = make, {}
    if isinstance(make, partial) and not make.args:
        target, arguments = make.func, make.keywords
    name = getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", "")
    if target is _class_in_torch(name, kind):
        module = _HOMES[kind].__name__
    stored = dict(arguments) if is_plain(arguments) else None
    return {"class_path": f"{module}.{name}", "init_args": stored}


def restore(entry: dict[str, Any], kind: Kind) -> Callable[..., Any] | None:
    """Only a class within torch.optim comes back. No name from a checkpoint is ever imported."""
    if (description := entry.get(kind)) is None:
        return None
    module, _, name = description["class_path"].rpartition(".")
    found = _class_in_torch(name, kind) if module == _HOMES[kind].__name__ else None
    if found is None or description["init_args"] is None:
        return _Unavailable(description, kind)
    return partial(found, **description["init_args"])


def _class_in_torch(name: str, kind: Kind) -> type | None:
    if kind == "lr_scheduler" and name == "ReduceLROnPlateau":
        from lightning.pytorch.cli import ReduceLROnPlateau as Monitoring  # slow to import

        return Monitoring  # torch's own, with a `monitor`
    found = vars(_HOMES[kind]).get(name)
    return found if isinstance(found, type) and issubclass(found, _BASES[kind]) else None


@dataclass(frozen=True)
class _Unavailable:
    """Stands in for what a checkpoint only names. The model can be used, but not trained on."""

    description: Description
    kind: Kind

    def __call__(self, *args: Any) -> NoReturn:
        raise InputError(
            f"The run was trained with {self.description['class_path']}, and no code is imported "
            f"on a checkpoint's word. To resume, give --{self.kind} again, with its options."
        )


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
