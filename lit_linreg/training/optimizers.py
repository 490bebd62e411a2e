"""A user's optimizer and scheduler: as callables while they run, and as text in a checkpoint."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import is_plain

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
