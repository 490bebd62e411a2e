"""A learning rate that is safe for the data, worked out instead of tuned.

Gradient descent on a quadratic is stable if its rate is below 2 over the greatest curvature. A
minibatch can curve more than the whole data does, by at most its largest row's squared norm over
the batch size. We take 1 over the sum of the two, which leaves a margin of 2.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_linreg.engine.linalg.decompositions import probes, svdvals
from lit_linreg.engine.linalg.products import centred_squared_norms, linear
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.training.whitening import Coordinates

# Rows with more terms than this are measured along this many random directions.
SKETCH_COLUMNS = 24

# In whitened coordinates, steps whose rates add up to 8 remove all but exp(-8) of the error in one
# epoch. A higher rate would only add noise.
MAX_RATE_PER_EPOCH = 8


def stable_lr(
    curvature: float, largest_row: float, batch_rows: float, steps: int, whitened: bool
) -> float:
    """Return a learning rate at which no batch overshoots, for half of one target's MSE.

    Args:
        curvature: The greatest curvature over all the rows, from `curvature_range`.
        largest_row: The result of `largest_squared_norm`.
        batch_rows: The rows in a batch.
        steps: The batches in an epoch.
        whitened: Whether SGD moves in whitened coordinates.
    """
    batch_curvature = largest_row / batch_rows if steps > 1 else 0
    lr = 1 / (curvature + batch_curvature)
    return min(0.5, MAX_RATE_PER_EPOCH / steps, lr) if whitened else lr


def curvature_range(problem: Problem, coordinates: Coordinates) -> tuple[float, float]:
    """Return the least and the greatest eigenvalue of the Hessian of half the objective.

    The Hessian is taken in the given coordinates. The ratio of the two is its condition number.
    """
    if coordinates.matrix is not None:
        return 1.0, 1.0
    kept = problem.kept
    eigenvalues = []
    # The extremes belong to the targets with the least and the most ridge.
    for target in {int(problem.ridge.argmin()), int(problem.ridge.argmax())}:
        upper = problem.reduced(float(problem.ridge[target])).upper
        root = upper / problem.moments.total_weight**0.5  # The Hessian is root' root.
        if problem.bias:
            root = torch.cat([root, (problem.centre - coordinates.centre)[kept][None]])
        root = root * coordinates.gain[target, kept]
        if problem.bias:
            root = nn.functional.pad(root, (0, 1))
            root[-1, -1] = 1
        eigenvalues += svdvals(root).square().tolist()
    return min(eigenvalues, default=1.0), max(eigenvalues, default=1.0)


def largest_squared_norm(problem: Problem, rows: Rows, coordinates: Coordinates) -> float:
    """Return the largest squared norm of any row in these coordinates, with the bias as a term.

    Each squared norm is multiplied by its row's sample weight over the mean sample weight.

    Whitening every row would cost more than summing the moments did, so long rows are projected on
    a few random directions instead. That estimate is usually too high. For a lone outlier it may be
    too low, but by less than the learning rate's margin of 2. Every rank must call this.
    """
    device = rows.ranks.device
    gain = coordinates.gain.amax(0)
    matrix = None
    if coordinates.matrix is not None:
        matrix = coordinates.matrix * gain
        if rows.terms > SKETCH_COLUMNS and not problem.moments.small:
            matrix = matrix @ probes(rows.terms, SKETCH_COLUMNS) / SKETCH_COLUMNS**0.5
        matrix = matrix.to(device)
    centre = coordinates.centre.to(device)
    gain = gain.to(device)
    basis = coordinates.basis
    if basis is not None:
        basis = basis.to(device)
        # Deflating v takes (2 - |b|^2) (v . b)^2 from its squared norm, for each direction b.
        basis = basis * (2 - basis.square().sum(1, keepdim=True)).sqrt() * gain

    largest = rows.zeros()
    for block in rows.pieces():
        if matrix is None:
            squared_norms = centred_squared_norms(block.x, centre, gain) + problem.bias
        else:
            squared_norms = ((block.x - centre) @ matrix).square_().sum(1) + problem.bias
        if basis is not None:
            squared_norms -= linear(block.x, basis, -(basis @ centre)).square().sum(1)
        largest = torch.maximum(largest, block.weighted(squared_norms[:, None]).max())
    mean_weight = problem.moments.total_weight / problem.moments.rows
    over_all_ranks = max(rows.ranks.collect(float(largest))) / mean_weight
    if matrix is None:
        return over_all_ranks
    # A whitened row's squared norm is the row count times its leverage, which is at most 1.
    return min(over_all_ranks, problem.moments.rows)


@dataclass(frozen=True)
class Preconditioner:
    """Rescales the layer's gradient before each step, so that SGD moves as if it were whitened.

    The Hessian of the MSE never changes, so `Scaling` whitens it once and no preconditioner is
    needed. Under a lasso or a robust loss the Hessian changes, and each epoch gets a new one.

    Attributes:
        roots: A matrix for each target, (k, 1 + p, 1 + p), with the bias first. That target's
            gradient is multiplied by root @ root.T.
    """

    roots: Tensor

    @classmethod
    def of(cls, roots: Tensor, largest_rows: Sequence[float], data: Dataset) -> "Preconditioner":
        """Make a preconditioner that includes each target's own stable learning rate.

        `roots` whiten the Hessians, and `largest_rows` has each target's largest squared row norm
        after that whitening.
        """
        if data.steps == 1:
            return cls(roots.to(data.train.ranks.device))
        rates = [
            min(MAX_RATE_PER_EPOCH / data.steps, 1 / (1 + row / data.batch_rows))
            for row in largest_rows
        ]
        scaled = roots * roots.new_tensor(rates).sqrt()[:, None, None]
        return cls(scaled.to(data.train.ranks.device))

    def apply(self, layer: nn.Linear) -> None:
        """Replace the gradients of the layer's weight and bias by their preconditioned values."""
        weight_gradient = layer.weight.grad
        bias_gradient = None if layer.bias is None else layer.bias.grad
        assert weight_gradient is not None
        first_column = bias_gradient
        if first_column is None:
            first_column = weight_gradient.new_zeros(len(weight_gradient))
        gradient = torch.column_stack([first_column, weight_gradient])[:, None]  # (k, 1, 1 + p)
        step = (gradient @ self.roots @ self.roots.mT)[:, 0]  # (k, 1 + p)
        weight_gradient.copy_(step[:, 1:])
        if bias_gradient is not None:
            bias_gradient.copy_(step[:, 0])
