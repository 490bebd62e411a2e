"""The processes (ranks) that share the rows of a distributed fit, and how they communicate.

Every function here is a collective operation: all ranks must call it, in the same order, or the
others wait for ever. A rank that meets bad input therefore cannot simply raise an error and leave.
`raise_on_all_ranks` makes the others raise with it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_linreg.errors import InputError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among the processes that share the rows.

    The default is a single process on the CPU, for which no method communicates. The same code
    therefore serves one process and many.

    Attributes:
        rank: The number of this process, from 0.
        size: The number of processes.
        device: The device on which this process works through its rows.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))

    def sum(self, part: Tensor) -> Tensor:
        """Return the sum of every rank's `part`, on the CPU. Every rank must call this."""
        return self.sum_on_device(part).cpu()

    def sum_on_device(self, part: Tensor) -> Tensor:
        """Return the same as `sum`, but leave it on the device. Every rank must call this."""
        if self.size > 1:
            part = part.to(self.device, copy=True).contiguous()
            dist.all_reduce(part)
        return part

    def collect(self, item: T) -> list[T]:
        """Return every rank's `item`, in rank order. Every rank must call this."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items

    def gather(self, item: T) -> list[T]:
        """Return every rank's `item` on rank 0, and an empty list on the other ranks.

        Use this in place of `collect` for large items. Every rank must call it.
        """
        items = [item] * self.size if self.rank == 0 else []
        if self.size > 1:
            dist.gather_object(item, items or None)
        return items


@contextmanager
def raise_on_all_ranks(ranks: Ranks, *, shared_input: bool = False) -> Iterator[None]:
    """Raise an `InputError` on every rank if the body raises one on any, so that none waits.

    A rank that failed raises its own error. The others repeat the message of the first rank that
    failed, and name that rank.

    Set `shared_input` if each rank works on some rows of the same input. It then does not matter
    which rank found the fault, so all raise the error of the first rank that failed, unchanged.
    """
    own_error = None
    try:
        yield
    except InputError as error:
        own_error = error
    errors = ranks.collect(own_error)
    if own_error is not None and not shared_input:
        raise own_error
    for rank, first_error in enumerate(errors):
        if first_error is not None:
            raise first_error if shared_input else InputError(f"{first_error} (on rank {rank})")


def collect_shares(ranks: Ranks, work_on_share: Callable[[], T]) -> list[T]:
    """Call `work_on_share` on each rank, and return every rank's result, in rank order.

    If the call raises an `InputError` on any rank, every rank raises the same one.
    """
    with raise_on_all_ranks(ranks, shared_input=True):
        result = work_on_share()
    return ranks.collect(result)
