"""The processes (ranks) that share the rows of a distributed fit, and how they communicate.

Every function here is a collective operation: all ranks must call it, in the same order, or the
others wait for ever. A rank that meets bad input therefore cannot simply raise an error and leave.
`raise_on_all_ranks` makes the others raise with it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lit_linreg.errors import InputError

T = TypeVar("T")

# This is true inside `raise_on_all_ranks`, where another rank may have failed and left the block.
_expects_failures = ContextVar("expects_failures", default=False)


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
            self._raise_if_another_failed()
            part = part.to(self.device, copy=True).contiguous()
            dist.all_reduce(part)
        return part

    def collect(self, item: T) -> list[T]:
        """Return every rank's `item`, in rank order. Every rank must call this."""
        self._raise_if_another_failed()
        return self._all_gather(item)

    def gather(self, item: T) -> list[T]:
        """Return every rank's `item` on rank 0, and an empty list on the other ranks.

        Use this in place of `collect` for large items. Every rank must call it.
        """
        items = [item] * self.size if self.rank == 0 else []
        if self.size > 1:
            self._raise_if_another_failed()
            dist.gather_object(item, items or None)
        return items

    def share_failure(self, own: "Failure | None") -> None:
        """Tell the other ranks whether this one has failed, and raise an error if any rank has."""
        failures = [failure for failure in self._all_gather(own) if failure is not None]
        if not failures:
            return
        first = failures[0]
        if own is not None and not first.shared_input:
            error = own.error
        elif first.shared_input:
            error = first.error
        else:
            error = InputError(f"{first.error} (on rank {first.rank})")
        error.was_shared = True
        raise error

    def _raise_if_another_failed(self) -> None:
        # A rank that has failed never reaches the collective operation that follows. It waits in
        # `share_failure`, so the others must meet it there first.
        if self.size > 1 and _expects_failures.get():
            self.share_failure(None)

    def _all_gather(self, item: T) -> list[T]:
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items


class Failure(NamedTuple):
    """The `error` of one `rank`. `shared_input` is as in `raise_on_all_ranks`."""

    error: InputError
    rank: int
    shared_input: bool


@contextmanager
def raise_on_all_ranks(ranks: Ranks, *, shared_input: bool = False) -> Iterator[None]:
    """Raise an `InputError` on every rank if the body raises one on any, so that none waits.

    A rank that failed raises its own error. The others repeat the message of the first rank that
    failed, and name that rank. The body may itself call the methods of `Ranks`, or this function.

    Set `shared_input` if each rank works on some rows of the same input. It then does not matter
    which rank found the fault, so all raise the error of the first rank that failed, unchanged.
    """
    if ranks.size == 1:
        yield
        return
    failure = None
    token = _expects_failures.set(True)
    try:
        yield
    except InputError as error:
        if error.is_on_all_ranks:
            raise
        failure = Failure(error=error, rank=ranks.rank, shared_input=shared_input)
    finally:
        _expects_failures.reset(token)
    ranks.share_failure(failure)


def collect_shares(ranks: Ranks, work_on_share: Callable[[], T]) -> list[T]:
    """Call `work_on_share` on each rank, and return every rank's result, in rank order.

    If the call raises an `InputError` on any rank, every rank raises the same one.
    """
    with raise_on_all_ranks(ranks, shared_input=True):
        result = work_on_share()
    return ranks.collect(result)
