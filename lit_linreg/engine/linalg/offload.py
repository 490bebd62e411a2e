"""Offloading the large (terms, terms) algebra from the CPU to the fit's GPU.

The solvers and the statistics keep their matrices on the CPU. Inside `offloading`, a function that
is marked `@offloaded` copies large matrices to the GPU, works there, and copies its results back.
The copies take O(p^2) time and the work O(p^3), so this is for decompositions and for products of
two matrices. Small matrices, and products with a few vectors, stay on the CPU.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import Tensor

from lit_linreg.engine.linalg.ranks import Ranks

P = ParamSpec("P")
R = TypeVar("R")

CPU = torch.device("cpu")
# A matrix is large if it has this many rows and columns. A CPU factors a smaller one in
# milliseconds.
MIN_SIDE = 512

_device = ContextVar("offload_device", default=CPU)


@contextmanager
def offloading(ranks: Ranks) -> Iterator[None]:
    """Do the body's large algebra on this rank's device. Every rank must call this.

    Each rank repeats that algebra and acts on its own result, so all must round alike. GPUs of one
    model do. If the ranks have different models, the algebra stays on the CPU.
    """
    token = _device.set(ranks.device if _have_same_gpu_model(ranks) else CPU)
    try:
        yield
    finally:
        _device.reset(token)


def offload_device() -> torch.device:
    """Return the device that does the large algebra, which is the CPU outside `offloading`."""
    return _device.get()


def offloaded(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` run on the `offload_device` if all its matrices are large and on the CPU.

    It must return a tensor or a tuple of tensors, which the caller then gets on the CPU.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        device = offload_device()
        if device == CPU or not _are_worth_moving([*args, *kwargs.values()]):
            return function(*args, **kwargs)
        moved_kwargs = {name: _moved(value, device) for name, value in kwargs.items()}
        return cast(R, _moved(function(*_moved(args, device), **moved_kwargs), CPU))

    return run


def _have_same_gpu_model(ranks: Ranks) -> bool:
    if ranks.device.type != "cuda":
        return False
    return len(set(ranks.collect(torch.cuda.get_device_name(ranks.device)))) == 1


def _are_worth_moving(arguments: list[object]) -> bool:
    matrices = [each for each in arguments if isinstance(each, Tensor) and each.ndim >= 2]
    return bool(matrices) and all(
        matrix.is_cpu and min(matrix.shape[-2:]) >= MIN_SIDE for matrix in matrices
    )


def _moved(value: Any, device: torch.device) -> Any:
    """Return a tensor, or the tensors of a tuple, on `device`. Other values stay as they are."""
    if isinstance(value, tuple):
        return tuple(_moved(each, device) for each in value)
    return value.to(device) if isinstance(value, Tensor) else value
