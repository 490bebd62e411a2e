"""Turning `--optimizer` and `--lr_scheduler` into the factories that the model takes.

The model's layer does not exist until the data has been read, which can take minutes. Each factory
is therefore tried on a dummy layer first, so that a bad value is refused at once.
"""

import pkgutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from jsonargparse import Namespace
from torch.optim.lr_scheduler import ReduceLROnPlateau

from lit_linreg.errors import InputError

Factory = Callable[..., Any]

# These two arguments of the model are top-level flags, as in any LightningCLI, and not --model.*.
OPTIMIZER_FLAGS = ("optimizer", "lr_scheduler")
MAX_TRIAL_EPOCHS = 10_000


def optimizer_factory(option: Namespace) -> Factory:
    """Return a function from parameters to the `--optimizer`, after trying one step with it."""
    make_optimizer = _factory(option)
    with _blame_flag("--optimizer", option):
        optimizer = make_optimizer(_dummy_parameters())
        optimizer.step(lambda: torch.zeros(()))
    return make_optimizer


def scheduler_factory(option: Namespace, make_optimizer: Factory | None, epochs: int) -> Factory:
    """Return a function from an optimizer to the `--lr_scheduler`, after trying its schedule.

    The trial steps through all `epochs`, because some schedulers fail only when they run out.
    """
    make_scheduler = _factory(option)
    with _blame_flag("--lr_scheduler", option):
        optimizer = (make_optimizer or torch.optim.SGD)(_dummy_parameters())
        scheduler = make_scheduler(optimizer)
        # ReduceLROnPlateau needs a metric to step, and never runs out.
        if not isinstance(scheduler, ReduceLROnPlateau):
            for _ in range(min(epochs, MAX_TRIAL_EPOCHS)):
                scheduler.step()
    return make_scheduler


def _factory(option: Namespace) -> Factory:
    arguments = dict(option.get("init_args") or {}) | dict(option.get("dict_kwargs") or {})
    return partial(pkgutil.resolve_name(option.class_path), **arguments)


def _dummy_parameters() -> list[torch.Tensor]:
    """Return a 1 x 1 layer's parameters with zero gradients. No random numbers are drawn."""
    layer = torch.nn.utils.skip_init(torch.nn.Linear, 1, 1).double()
    parameters = list(layer.parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    return parameters


@contextmanager
def _blame_flag(flag: str, option: Namespace) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{flag} {option.class_path} cannot be used: {error}") from None
