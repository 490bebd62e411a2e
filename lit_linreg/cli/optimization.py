"""`--optimizer` and `--lr_scheduler`, as the callables that the model takes.

Each is tried on a stand-in for the layer, so that a bad value is refused before the data is read.
"""

import pkgutil
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from jsonargparse import Namespace

from lit_linreg.errors import InputError

Maker = Callable[..., Any]


def optimizer_of(option: Namespace | None) -> Maker | None:
    return None if option is None else _tried(option, "--optimizer", _parameters())


def scheduler_of(option: Namespace | None, make_optimizer: Maker | None) -> Maker | None:
    if option is None:
        return None
    return _tried(option, "--lr_scheduler", (make_optimizer or torch.optim.SGD)(_parameters()))


def _parameters() -> list[torch.Tensor]:
    return [torch.zeros(shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 1), (1,)]]


def _tried(option: Namespace, flag: str, first_argument: Any) -> Maker:
    arguments = dict(option.get("init_args") or {}) | dict(option.get("dict_kwargs") or {})
    make = partial(pkgutil.resolve_name(option.class_path), **arguments)
    try:
        make(first_argument)
    except (ValueError, TypeError, KeyError) as error:
        raise InputError(f"{flag} {option.class_path} cannot be made: {error}") from None
    return make
