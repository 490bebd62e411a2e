"""One target's rows as the robust solvers see them, and the dual bound that they share.

The terms are orthonormal, with mean(q q') = I, and the target is less a typical value. So nothing
here depends on the data's units or offsets. Every mean is weighted, and over all the ranks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import CACHED_ENTRIES, Ranks, Rows, zeros
from lit_linreg.engine.solvers.problem import Orthonormal, Problem

MAX_HELD_ENTRIES = 2**23  # up to here the transformed rows are kept between passes
SAMPLE_ROWS = 20_000
SINGULAR = 1e-14  # of a Hessian's largest entry: directions flatter than this hardly move


class Piece(NamedTuple):
    q: Tensor  # (n, m)
    y: Tensor  # (n,)
    share: Tensor  # (n,) of the total weight

    def residual(self, theta: Tensor) -> Tensor:
        return self.y - self.q @ theta.to(self.q.device)


@dataclass
class OneTarget:
    read: Callable[[], Iterable[Piece]]
    parameters: int
    rows: int
    ranks: Ranks
    passes: int = 0

    @classmethod
    def of(
        cls, problem: Problem, rows: Rows, target: int, origin: float, basis: Orthonormal | None
    ) -> "OneTarget":
        """Without a `basis` the only term is a constant."""
        moments = problem.moments
        parameters = 1 if basis is None else basis.parameters
        local = None if basis is None else basis.to(rows.ranks.device)
        on_cpu = rows.ranks.device.type == "cpu"
        step = max(1024, CACHED_ENTRIES // (parameters + 8)) if on_cpu else 2**62

        def read() -> Iterator[Piece]:
            for whole in rows:
                for start in range(0, len(whole.x), step):
                    block = whole.take(slice(start, start + step))
                    y = block.y[:, target] - origin
                    ones = torch.ones_like(y)
                    q = ones[:, None]
                    if local is not None:
                        q = local(block.x).mul_(math.sqrt(moments.total_weight))
                    weight = ones if block.weight is None else block.weight
                    yield Piece(q, y, weight / moments.total_weight)

        if moments.rows * (parameters + 2) > MAX_HELD_ENTRIES * rows.ranks.size:
            return cls(read, parameters, moments.rows, rows.ranks)
        held = list(read())
        return cls(lambda: held, parameters, moments.rows, rows.ranks)

    def pieces(self) -> Iterable[Piece]:
        self.passes += 1
        return self.read()

    def sums(self, of: Callable[[Piece], Tensor], *shape: int) -> Tensor:
        """One pass. The result is on the CPU, and the same on every rank."""
        total = zeros(*shape, device=self.ranks.device)
        for piece in self.pieces():
            total += of(piece)
        return self.ranks.sum(total)


class Solved(NamedTuple):
    theta: Tensor  # (m,) the weights of q
    objective: float
    bound: float  # no weights have a lower objective than this
    scale: float


class Dual(NamedTuple):
    """A dual point u, made orthogonal to the terms."""

    objective: float  # the mean loss at the point that u was made for
    value: float  # mean(u y), which is mean(u residual) for any weights
    mean_square: float
    overshoot: float  # by at most this much, the projection has pushed u out of its bounds


def project_dual(
    data: OneTarget, theta: Tensor, rowwise: Callable[[Piece, Tensor], tuple[Tensor, Tensor]]
) -> Dual:
    """One pass. `rowwise` gives, from the residuals, each row's loss and a u within its bounds."""
    width, longest = data.parameters, zeros(device=data.ranks.device)

    def of(piece: Piece) -> Tensor:
        nonlocal longest
        residual = piece.residual(theta)
        loss, u = rowwise(piece, residual)
        longest = longest.maximum(piece.q.square().sum(1).max())
        scalars = torch.stack([loss, u * residual, u.square()]) @ piece.share
        return torch.cat([scalars, (torch.stack([u, residual]) * piece.share @ piece.q).flatten()])

    sums = data.sums(of, 3 + 2 * width)
    objective, value, mean_square = sums[:3].tolist()
    along, residual_along = sums[3:].view(2, -1)
    length = float(along.norm())
    return Dual(
        objective=objective,
        value=value - float(along @ residual_along),
        mean_square=mean_square - length**2,
        overshoot=length * math.sqrt(max(data.ranks.collect(float(longest)))),
    )


def newton_solve(hessian: Tensor, right: Tensor) -> Tensor:
    """H^-1 right, for a Hessian that may be singular."""
    identity = torch.eye(len(hessian), dtype=hessian.dtype)
    jitter = SINGULAR * float(hessian.diagonal().max()) or 1.0
    for _ in range(30):
        factor, failed = torch.linalg.cholesky_ex(hessian + jitter * identity)
        if not failed:
            break
        jitter *= 10
    return torch.cholesky_solve(right.reshape(len(right), -1), factor).reshape(right.shape)


def spaced_sample(rows: Rows, count: int, values: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """`values(x, y)`, shaped (n, k), of evenly spaced rows: the same on any number of ranks."""
    stride, seen = -(-count // SAMPLE_ROWS), 0
    found = [zeros(0, rows.targets)]
    for block in rows:
        place = block.row
        if place is None:
            place = seen + torch.arange(len(block.x), device=block.x.device)
        chosen = block.take(place % stride == 0)
        found.append(values(chosen.x, chosen.y).cpu())
        seen += len(block.x)
    return torch.cat(rows.ranks.collect(torch.cat(found)))
