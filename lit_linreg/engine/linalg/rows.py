"""Rows as the mathematics sees them: blocks that can be read again, shared among ranks."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.ranks import Ranks as Ranks  # SHIM: import Ranks from ranks

EPSILON = torch.finfo(torch.float64).eps
MIN_BLOCK_ROWS = 2048
CACHED_ENTRIES = 2**17


def block_rows(width: int) -> int:
    """The most rows in a block: about 16 MB, but enough of them to keep a product efficient."""
    return max(2 * MIN_BLOCK_ROWS, 2**21 // max(width, 1))


def zeros(*shape: int, device: torch.device | None = None) -> Tensor:
    return torch.zeros(shape, dtype=torch.float64, device=device)


class Batch(NamedTuple):
    """Some rows. Also the batch that the DataModules yield."""

    x: Tensor  # (n, p) float64
    y: Tensor  # (n, k) float64
    weight: Tensor | None = None  # (n,) positive
    cluster: Tensor | None = None  # (n,) group codes from 0; (n, 2) for two ways of clustering
    row: Tensor | None = None  # (n,) place in the input, among the rows used
    column: Tensor | None = None  # (n,) the raw values, where a formula reads only one column
    levels: Tensor | None = None  # (n, absorbed columns) codes, until their effects are taken out
    offset: Tensor | None = None  # (n, k) what those effects have taken out of y

    def apply(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        parts: list[Any] = [None if part is None else change(part) for part in self]
        return Batch(*parts)

    def take(self, rows: slice | Tensor) -> "Batch":
        return self.apply(lambda part: _take(part, rows))

    def pieces(self) -> Iterator["Batch"]:
        """On a CPU, slices small enough that their temporaries stay in the cache."""
        step = max(256, CACHED_ENTRIES // self.x.shape[1]) if self.x.is_cpu else len(self.x) + 1
        return (self.take(slice(start, start + step)) for start in range(0, len(self.x), step))

    def weighted(self, values: Tensor) -> Tensor:
        """Each row of `values` (n, any) times its weight."""
        return values if self.weight is None else values * self.weight[:, None]


@dataclass(frozen=True)
class Rows:
    """This rank's share of some rows. Each iteration is one pass, in blocks of a good size."""

    read: Callable[[], Iterable[Batch]]
    terms: int
    targets: int
    ranks: Ranks = field(default_factory=Ranks)

    def __iter__(self) -> Iterator[Batch]:
        most = block_rows(self.terms)
        waiting: list[Batch] = []
        count = 0
        for block in self.read():
            for start in range(0, len(block.x), most):
                waiting.append(block.take(slice(start, start + most)))
                count += len(waiting[-1].x)
                if count >= MIN_BLOCK_ROWS:
                    yield join(waiting)
                    waiting, count = [], 0
        if waiting:
            yield join(waiting)

    def pieces(self) -> Iterator[Batch]:
        return (piece for block in self for piece in block.pieces())

    def zeros(self, *shape: int) -> Tensor:
        """An accumulator on the rows' device."""
        return zeros(*shape, device=self.ranks.device)


def _take(part: Tensor, rows: slice | Tensor) -> Tensor:
    if not isinstance(rows, Tensor) or rows.dtype != torch.int64:
        return part[rows]
    rows = rows.to(part.device)
    if part.ndim == 2 and part.stride(0) == 1 < part.shape[1]:
        # By column, as files hold them. Crossing the columns for each row costs six times as much.
        return part.T.gather(1, rows.expand(part.shape[1], -1)).T
    return part.index_select(0, rows)


def join(blocks: list[Batch]) -> Batch:
    if len(blocks) == 1:
        return blocks[0]
    parts: list[Any] = [
        None if same[0] is None else torch.cat(same) for same in zip(*blocks, strict=True)
    ]
    return Batch(*parts)
