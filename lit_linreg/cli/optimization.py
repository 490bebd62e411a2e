"""`--optimizer` and `--lr_scheduler`, as the callables that the model takes.

Each is tried on a stand-in for the layer, so that a bad value is refused before the data is read.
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

Maker = Callable[..., Any]
MOST_TRIED_EPOCHS = 10_000


def optimizer_of(option: Namespace | None) -> Maker | None:
    if option is None:
        return None
    make = _maker(option)
    with _trying("--optimizer", option):
        make(_parameters()).step(lambda: torch.zeros(()))
    return make


def scheduler_of(
    option: Namespace | None, make_optimizer: Maker | None, epochs: int
) -> Maker | None:
    if option is None:
        return None
    make = _maker(option)
    with _trying("--lr_scheduler", option):
        scheduler = make((make_optimizer or torch.optim.SGD)(_parameters()))
        if not isinstance(scheduler, ReduceLROnPlateau):  # which needs a metric, and has no end
            for _ in range(min(epochs, MOST_TRIED_EPOCHS)):
                scheduler.step()
    return make


def _maker(option: Namespace) -> Maker:
    arguments = dict(option.get("init_args") or {}) | dict(option.get("dict_kwargs") or {})
    return partial(pkgutil.resolve_name(option.class_path), **arguments)


def _parameters() -> list[torch.Tensor]:
    parameters = list(torch.nn.utils.skip_init(torch.nn.Linear, 1, 1).double().parameters())
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    return parameters


@contextmanager
def _trying(flag: str, option: Namespace) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"{flag} {option.class_path} cannot be used: {error}") from None
