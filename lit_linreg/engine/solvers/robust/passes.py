"""What the Huber and quantile solvers share: passes over one target's rows, and the dual bound.

These solvers do not see x and y as they are. A row's terms become m orthonormal coordinates q,
scaled so that mean(q q') is the identity, and a typical value is subtracted from the target. The
prediction is q @ theta. So nothing here depends on the data's units or offsets. Every mean is
weighted, and is taken over all the ranks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import cholesky_solve, try_cholesky
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import CACHED_ENTRIES, Rows, zeros
from lit_linreg.engine.solvers.problem import Orthonormal, Problem

# Transformed rows are kept in memory between passes if each rank has at most this many values.
MAX_TRANSFORMED_ENTRIES = 2**23
SAMPLE_ROWS = 20_000
# This share of a Hessian's largest entry is added to its diagonal, so flat directions hardly move.
JITTER = 1e-14


class Piece(NamedTuple):
    """Some transformed rows of one target. `share` is a row's fraction of all sample weight."""

    q: Tensor  # (n, m)
    y: Tensor  # (n,)
    share: Tensor  # (n,)

    def residual(self, theta: Tensor) -> Tensor:
        """Return y - q @ theta, shaped (n,)."""
        return self.y - self.q @ theta.to(self.q.device)


@dataclass
class TargetRows:
    """The transformed training rows of one target, with a count of the passes made over them.

    Attributes:
        read: A function that starts a new pass over this rank's rows.
        parameters: The number m of columns in `Piece.q`.
        rows: The number of training rows, over all ranks.
        ranks: The processes that share the rows.
        passes: How many passes have been made so far.
    """

    read: Callable[[], Iterable[Piece]]
    parameters: int
    rows: int
    ranks: Ranks
    passes: int = 0

    @classmethod
    def of(
        cls,
        problem: Problem,
        rows: Rows,
        target: int,
        origin: float,
        coordinates: Orthonormal | None,
    ) -> "TargetRows":
        """Transform `rows` to `coordinates`, and subtract `origin` from the given target.

        Without `coordinates` the only term is a constant. Small data is transformed once and kept,
        and large data is transformed again in every pass.
        """
        moments = problem.moments
        device = rows.ranks.device
        parameters = 1 if coordinates is None else coordinates.parameters
        to_q = None if coordinates is None else coordinates.to(device)
        # A CPU works fastest on pieces that fit in its cache, and a GPU on whole blocks.
        step = max(1024, CACHED_ENTRIES // (parameters + 8)) if device.type == "cpu" else 2**62

        def transform() -> Iterator[Piece]:
            for whole in rows:
                for start in range(0, len(whole.x), step):
                    block = whole.take(slice(start, start + step))
                    y = block.y[:, target] - origin
                    ones = torch.ones_like(y)
                    if to_q is None:
                        q = ones[:, None]
                    else:
                        q = to_q(block.x).mul_(math.sqrt(moments.total_weight))
                    weight = ones if block.weight is None else block.weight
                    yield Piece(q=q, y=y, share=weight / moments.total_weight)

        if moments.rows * (parameters + 2) > MAX_TRANSFORMED_ENTRIES * rows.ranks.size:
            return cls(read=transform, parameters=parameters, rows=moments.rows, ranks=rows.ranks)
        held = list(transform())
        return cls(read=lambda: held, parameters=parameters, rows=moments.rows, ranks=rows.ranks)

    def pieces(self) -> Iterable[Piece]:
        """Start a pass over this rank's rows, and count it."""
        self.passes += 1
        return self.read()

    def sum(self, summand: Callable[[Piece], Tensor], shape: tuple[int, ...]) -> Tensor:
        """Return the sum of `summand(piece)` over one pass, on the CPU. Every rank must call it."""
        total = zeros(*shape, device=self.ranks.device)
        for piece in self.pieces():
            total += summand(piece)
        return self.ranks.sum(total)


@dataclass(frozen=True)
class Start:
    """Where a robust solver begins.

    Attributes:
        theta: The first parameters, shaped (m,).
        scale: The rough size of the residuals at `theta`.
        unit: The typical size of the target's variation, to which the tolerances are relative.
    """

    theta: Tensor
    scale: float
    unit: float


@dataclass(frozen=True)
class Minimum:
    """Where a robust solver ends, with the proof of how close to optimal that is.

    Attributes:
        theta: The final parameters, shaped (m,).
        objective: The mean loss at `theta`.
        lower_bound: A value below which no parameters can bring the objective.
        scale: Huber's fitted scale, or the final smoothing of the pinball loss.
    """

    theta: Tensor
    objective: float
    lower_bound: float
    scale: float

    @property
    def duality_gap(self) -> float:
        """The most by which `objective` can exceed the true minimum."""
        return self.objective - self.lower_bound


@dataclass(frozen=True)
class Dual:
    """The summary of a dual point u, which has one value for each row and is orthogonal to q.

    Attributes:
        objective: The mean loss at the parameters that u was made from.
        value: mean(u * y). Since u is orthogonal to q, this is mean(u * residual) for any theta.
        mean_square: mean(u^2).
        overshoot: The most by which making u orthogonal can have pushed it outside its bounds.
    """

    objective: float
    value: float
    mean_square: float
    overshoot: float


def project_dual(
    data: TargetRows, theta: Tensor, loss_and_dual: Callable[[Piece, Tensor], tuple[Tensor, Tensor]]
) -> Dual:
    """Make a candidate dual point exactly orthogonal to the terms, and summarise it, in one pass.

    `loss_and_dual(piece, residual)` returns each row's loss (n,) and its candidate u (n,), which
    must lie within the bounds of the dual problem. Every rank must call this.
    """
    largest_square = zeros(device=data.ranks.device)  # It becomes the largest |q|^2 on this rank.

    def summand(piece: Piece) -> Tensor:
        nonlocal largest_square
        residual = piece.residual(theta)
        loss, u = loss_and_dual(piece, residual)
        largest_square = largest_square.maximum(piece.q.square().sum(1).max())
        means = torch.stack([loss, u * residual, u.square()]) @ piece.share
        along_q = torch.stack([u, residual]) * piece.share @ piece.q  # (2, m)
        return torch.cat([means, along_q.flatten()])

    sums = data.sum(summand, shape=(3 + 2 * data.parameters,))
    objective, value, mean_square = sums[:3].tolist()
    # The orthogonal point is u - q @ u_along_q, and its summary follows from these sums.
    u_along_q, residual_along_q = sums[3:].view(2, -1)
    correction = float(u_along_q.norm())
    longest_row = math.sqrt(max(data.ranks.collect(float(largest_square))))
    return Dual(
        objective=objective,
        value=value - float(u_along_q @ residual_along_q),
        mean_square=mean_square - correction**2,
        overshoot=correction * longest_row,
    )


def newton_solve(hessian: Tensor, right: Tensor) -> Tensor:
    """Solve hessian @ x = right, for a positive semi-definite `hessian` that may be singular.

    A small multiple of the identity is added, and raised until the Cholesky decomposition succeeds.
    """
    identity = torch.eye(len(hessian), dtype=hessian.dtype)
    jitter = JITTER * float(hessian.diagonal().max()) or 1.0
    for _ in range(30):
        factor, failed = try_cholesky(hessian + jitter * identity)
        if not failed:
            break
        jitter *= 10
    return cholesky_solve(factor, right.reshape(len(right), -1)).reshape(right.shape)


def spaced_sample(rows: Rows, count: int, values: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return `values(x, y)`, shaped (n, k), for up to about `SAMPLE_ROWS` evenly spaced rows.

    `count` is the number of rows over all ranks. Rows are chosen by their number in the input, so
    any number of ranks choose the same ones. Rows without a `Batch.row` are numbered as each rank
    reads them. This takes one pass, and every rank must call it.
    """
    stride = math.ceil(count / SAMPLE_ROWS)
    seen = 0
    sampled = [zeros(0, rows.targets)]
    for block in rows:
        number = block.row
        if number is None:
            number = seen + torch.arange(len(block.x), device=block.x.device)
        chosen = block.take(number % stride == 0)
        sampled.append(values(chosen.x, chosen.y).cpu())
        seen += len(block.x)
    return torch.cat(rows.ranks.collect(torch.cat(sampled)))
