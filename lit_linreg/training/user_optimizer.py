"""A user's own optimizer and scheduler, and how a checkpoint remembers them.

The model takes each as a factory: a callable such as `partial(torch.optim.Adam, lr=0.1)`. A
checkpoint may not hold code, so it stores a description of the factory instead.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NoReturn, TypedDict

import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from lit_linreg.errors import InputError
from lit_linreg.training.checkpoint import is_plain

Factory = Callable[..., Any]
FactoryKind = Literal["optimizer", "lr_scheduler"]

# ReduceLROnPlateau watches this value unless it has a `monitor` of its own.
DEFAULT_MONITOR = "train/loss"

_TORCH_MODULES = {"optimizer": torch.optim, "lr_scheduler": torch.optim.lr_scheduler}
_BASE_CLASSES = {"optimizer": Optimizer, "lr_scheduler": LRScheduler}


class FactoryDescription(TypedDict):
    """A factory as a config names it. `init_args` is None if the arguments are not plain values."""

    class_path: str
    init_args: dict[str, Any] | None


def with_scheduler(optimizer: Optimizer, make_scheduler: Factory) -> dict[str, Any]:
    """Return what `configure_optimizers` must return for a scheduler that steps once an epoch."""
    scheduler = make_scheduler(optimizer)
    config = {"scheduler": scheduler}
    if isinstance(scheduler, ReduceLROnPlateau):
        config["monitor"] = getattr(scheduler, "monitor", DEFAULT_MONITOR)
    return {"optimizer": optimizer, "lr_scheduler": config}


def describe_factory(factory: Factory | None, kind: FactoryKind) -> FactoryDescription | None:
    """Return the description to store for a factory, which is usually a class or its `partial`."""
    if factory is None:
        return None
    if isinstance(factory, _UnavailableFactory):
        return factory.description
    target = factory
    arguments = {}
    if isinstance(factory, partial) and not factory.args:
        target = factory.func
        arguments = factory.keywords
    name = getattr(target, "__name__", type(target).__name__)
    module = getattr(target, "__module__", "")
    if target is _class_in_torch(name, kind):
        module = _TORCH_MODULES[kind].__name__
    return FactoryDescription(
        class_path=f"{module}.{name}", init_args=dict(arguments) if is_plain(arguments) else None
    )


def restore_factory(entry: dict[str, Any], kind: FactoryKind) -> Factory | None:
    """Rebuild the factory that our entry in a checkpoint describes, or return None if it has none.

    Only torch's own classes are rebuilt, because we never import a name from a checkpoint. For any
    other class, or if its arguments could not be stored, calling the result raises an error that
    asks the user to give it again.
    """
    description = entry.get(kind)
    if description is None:
        return None
    module, _, name = description["class_path"].rpartition(".")
    found = _class_in_torch(name, kind) if module == _TORCH_MODULES[kind].__name__ else None
    if found is None or description["init_args"] is None:
        return _UnavailableFactory(description, kind)
    return partial(found, **description["init_args"])


def class_name(class_path: str) -> str:
    """Return a class's name without its module, which may be `__main__` in another run."""
    return class_path.rpartition(".")[2]


def _class_in_torch(name: str, kind: FactoryKind) -> type | None:
    if kind == "lr_scheduler" and name == "ReduceLROnPlateau":
        # Lightning's subclass adds the `monitor` argument. Its module is slow to import.
        from lightning.pytorch.cli import ReduceLROnPlateau as MonitoringScheduler

        return MonitoringScheduler
    found = vars(_TORCH_MODULES[kind]).get(name)
    return found if isinstance(found, type) and issubclass(found, _BASE_CLASSES[kind]) else None


@dataclass(frozen=True)
class _UnavailableFactory:
    """Stands in for a factory that cannot be rebuilt. The model can predict, but not resume."""

    description: FactoryDescription
    kind: FactoryKind

    def __call__(self, *args: Any) -> NoReturn:
        raise InputError(
            f"The run was trained with {self.description['class_path']}, which cannot be rebuilt "
            "from the checkpoint. For safety, only torch's own classes with plain options are "
            f"rebuilt. To resume, give --{self.kind} again, with its options."
        )
