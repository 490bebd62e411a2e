"""The moments of every fold, from one pass: each part is summed once, and the sums are merged.

Folds for cross-validation, as the moments of disjoint parts of the training rows.
"""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import qr_r
from lit_linreg.engine.linalg.gram import SAMPLE_ROWS, augmented, block_grams
from lit_linreg.engine.linalg.moments import (
    MAX_GRAM_LOSS,
    QR_ROWS,
    Moments,
    UnusableRowsError,
    by_cholesky,
    measure_moments,
    varying,
)
from lit_linreg.engine.linalg.rows import Batch, Rows, join, zeros

DEFAULT_FOLDS = 5  # for choosing an alpha, where none are asked for


@dataclass(frozen=True)
class FoldMoments:
    parts: list[Moments]
    forward: bool = False  # each fold trains only on earlier parts, as for a time series
    training: list[Moments] = field(default_factory=list)  # of each of `splits`, if measured
    whole: Moments | None = None  # of all the parts together, if Gram matrices were good enough

    @classmethod
    def interleaved(cls, rows: Rows, count: int) -> "FoldMoments":
        """Row i is in part i mod `count`. Each part takes a pass; an empty one is left out."""
        parts = []
        for part in range(count):
            try:
                parts.append(
                    measure_moments(replace(rows, read=partial(_every, rows, count, part)))
                )
            except UnusableRowsError:
                continue
        return cls(parts)

    def splits(self) -> list[tuple[list[int], int]]:
        """For each fold, the parts that it trains on and the part that it is scored on."""
        places = range(len(self.parts))
        if self.forward:
            return [(list(range(held)), held) for held in places[1:]]
        return [([place for place in places if place != held], held) for held in places]


def _every(rows: Rows, count: int, part: int) -> Iterator[Batch]:
    seen = 0
    for block in rows:
        if block.row is None:
            yield block.take(slice((part - seen) % count, None, count))
        else:
            yield block.take(block.row % count == part)
        seen += len(block.x)


MAX_ENTRIES = 2**28  # in the parts' matrices together, which is 2 GB
MAX_WAITING_ENTRIES = 2**24


@dataclass(frozen=True)
class FoldAssignment:
    """How the training rows are divided into parts."""

    parts: int
    part_of: Callable[[Tensor], Tensor]  # from `Batch.row`, both on the CPU
    order: str  # the kind of split
    asked: bool  # by the user, and not only for choosing an alpha

    @property
    def forward(self) -> bool:
        return self.order == "time"

    def blocks_by_part(self, rows: Rows) -> Iterator[tuple[int, Batch]]:
        """One pass, in blocks that each lie in one part."""
        for block in rows:
            assert block.row is not None
            part = self.part_of(block.row.cpu())
            order = None  # random folds need none, as they are stretches of the store
            if (part.diff() < 0).any():
                order = torch.from_numpy(part.to(torch.int16).numpy().argsort(kind="stable"))
                part, order = part[order], order.to(block.x.device)
            present, sizes = part.unique_consecutive(return_counts=True)
            start = 0
            for number, size in zip(present.tolist(), sizes.tolist(), strict=True):
                own = slice(start, start + size)
                yield number, block.take(own if order is None else order[own])
                start += size

    def rows_in(self, rows: Rows, parts: list[int]) -> Rows:
        wanted = set(parts)
        return replace(rows, read=lambda: (b for n, b in self.blocks_by_part(rows) if n in wanted))

    divided = blocks_by_part  # SHIM: use blocks_by_part
    only = rows_in  # SHIM: use rows_in


Folding = FoldAssignment  # SHIM: use FoldAssignment
Folds = FoldMoments  # SHIM: use FoldMoments


class _Sums(NamedTuple):
    """Of the columns [x, y] of some rows. A constant's mean is exact, and its scatter is 0."""

    rows: int
    weight: float
    mean: Tensor  # (p + k,)
    scatter: Tensor  # the centred Gram matrix or, on the way by QR, its factor
    squares: Tensor | float = 0.0  # (p + k,) as summed before centring, which rounding follows


def measure_folds(rows: Rows, folding: FoldAssignment, careful: bool) -> FoldMoments:
    """By Gram matrices, unless `careful` or a fold's would lose digits. For every rank."""
    if not careful:
        parts = _on_all_ranks(rows, folding, _grams(rows, folding), _merged_grams)
        merged = _training(parts, folding.forward, _merged_grams)
        training = [_by_cholesky(each, rows.terms) for each in merged]
        if all(training):
            factored = [_moments(p._replace(scatter=_root(p.scatter)), rows.terms) for p in parts]
            whole = _by_cholesky(reduce(_merged_grams, parts), rows.terms)
            return FoldMoments(factored, folding.forward, list(filter(None, training)), whole)
    parts = _on_all_ranks(rows, folding, _factors(rows, folding), _merged_factors)
    merged = _training(parts, folding.forward, _merged_factors)
    moments = partial(_moments, terms=rows.terms)
    return FoldMoments(list(map(moments, parts)), folding.forward, list(map(moments, merged)))


Merge = Callable[[_Sums, _Sums], _Sums]


def _shift(block: Batch) -> Tensor:
    """Near the block's means, and exactly a constant column's value."""
    sample = block.take(slice(None, None, max(1, len(block.x) // SAMPLE_ROWS)))
    values = torch.cat([sample.x, sample.y], dim=1)
    return values[0] + (values - values[0]).mean(0)


def _joined(divided: Iterator[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
    """Each part's blocks, joined until they are tall enough to repay a Gram matrix of their own."""
    waiting: dict[int, list[Batch]] = {}
    entries = 0
    for part, block in divided:
        waiting.setdefault(part, []).append(block)
        entries += block.x.numel()
        is_tall = sum(len(each.x) for each in waiting[part]) >= block.x.shape[1]
        if is_tall or entries > MAX_WAITING_ENTRIES:
            joined = join(waiting.pop(part))
            entries -= joined.x.numel()
            yield part, joined
    yield from ((part, join(blocks)) for part, blocks in waiting.items())


def _grams(rows: Rows, folding: FoldAssignment) -> dict[int, _Sums]:
    shifts: dict[int, Tensor] = {}
    turns: deque[int] = deque()  # the parts of the blocks that are being multiplied

    def shifted() -> Iterator[tuple[Batch, Tensor]]:
        for part, block in _joined(folding.blocks_by_part(rows)):
            if part not in shifts:
                shifts[part] = _shift(block)
            turns.append(part)
            yield block, shifts[part]

    totals: dict[int, tuple[int, Tensor]] = {}
    for size, gram in block_grams(shifted(), rows):
        part = turns.popleft()
        count, total = totals.get(part, (0, None))
        totals[part] = (count + size, gram if total is None else total.add_(gram))
    found = {}
    for part, (count, total) in totals.items():
        gram = total.cpu()
        weight, sums = float(gram[-1, -1]), gram[-1, :-1]
        centred = torch.addr(gram[:-1, :-1], sums, sums / weight, alpha=-1)
        found[part] = _Sums(
            count, weight, shifts[part].cpu() + sums / weight, centred, gram.diagonal()[:-1].clone()
        )
    return found


def _factors(rows: Rows, folding: FoldAssignment) -> dict[int, _Sums]:
    found: dict[int, _Sums] = {}
    for part, block in folding.blocks_by_part(rows):
        for start in range(0, len(block.x), QR_ROWS):
            piece = block.take(slice(start, start + QR_ROWS))
            shift = _shift(piece)
            upper = qr_r(augmented(piece, shift).roll(1, dims=1)).cpu()  # of [1, x, y]
            mean = shift.cpu() + upper[0, 1:] / upper[0, 0]
            sums = _Sums(len(piece.x), float(upper[0, 0]) ** 2, mean, upper[1:, 1:])
            found[part] = _merged_factors(found[part], sums) if part in found else sums
    return found


def _between(one: _Sums, other: _Sums) -> tuple[_Sums, Tensor]:
    """Chan's update: both together, and the row that the distance between their means adds."""
    weight = one.weight + other.weight
    step = other.mean - one.mean
    both = _Sums(one.rows + other.rows, weight, one.mean + step * (other.weight / weight), zeros(0))
    return both, step * (one.weight * other.weight / weight) ** 0.5


def _merged_grams(one: _Sums, other: _Sums) -> _Sums:
    both, row = _between(one, other)
    scatter = (one.scatter + other.scatter).addr_(row, row)
    return both._replace(scatter=scatter, squares=one.squares + other.squares + row.square())


def _merged_factors(one: _Sums, other: _Sums) -> _Sums:
    both, row = _between(one, other)
    return both._replace(scatter=qr_r(torch.cat([one.scatter, other.scatter, row[None]])))


def _on_all_ranks(
    rows: Rows, folding: FoldAssignment, own: dict[int, _Sums], merge: Merge
) -> list[_Sums]:
    parts = []
    for part in range(folding.parts):
        shares = filter(None, rows.ranks.collect(own.pop(part, None)))
        parts.append(reduce(merge, shares))
    return parts


def _training(parts: list[_Sums], forward: bool, merge: Merge) -> Iterator[_Sums]:
    """Each fold's training rows. Nothing is subtracted, so a held-out outlier leaves no trace."""
    earlier = accumulate(parts[:-1], merge)
    if forward or len(parts) < 2:
        yield from earlier
        return
    later = list(accumulate(reversed(parts[1:]), merge))
    yield later.pop()
    for before in earlier:
        yield merge(before, later.pop()) if later else before


def _root(gram: Tensor) -> Tensor:
    """R with R'R = gram, which may be singular."""
    scale = gram.diagonal().clamp(min=0).sqrt()
    unit = torch.where(scale > 0, scale, 1)
    scaled = gram / unit.outer(unit)
    scaled.diagonal().fill_(1)
    upper, failed = torch.linalg.cholesky_ex(scaled, upper=True)
    if failed:
        values, vectors = torch.linalg.eigh(scaled)
        upper = qr_r(values.clamp(min=0).sqrt()[:, None] * vectors.T)
    root: Tensor = upper * scale
    return root


def _moments(sums: _Sums, terms: int) -> Moments:
    """From sums that hold a factor."""
    upper = sums.scatter * varying(sums.scatter.square().sum(0), sums.mean, sums.weight)
    return Moments(
        rows=sums.rows,
        total_weight=sums.weight,
        x_mean=sums.mean[:terms],
        y_mean=sums.mean[terms:],
        factor=upper[:, :terms],
        projected=upper[:, terms:],
        residual_ss=zeros(len(sums.mean) - terms),
        gram_condition=None,
    )


def _by_cholesky(sums: _Sums, terms: int) -> Moments | None:
    blank = _moments(sums._replace(scatter=zeros(0, len(sums.mean))), terms)
    found = by_cholesky(blank, torch.block_diag(sums.scatter, zeros(1, 1) + sums.weight))
    if found is None or found.gram_condition is None:
        return None
    cancellation = float((sums.squares / sums.scatter.diagonal()).nan_to_num(1).abs().max())
    if found.gram_condition**2 * cancellation > MAX_GRAM_LOSS:
        return None
    return replace(found, cancellation=cancellation)
