"""The types that the solvers take and return: a `Problem`, a `Fit` and a `ReferenceSolution`.

`Orthonormal` is the change of coordinates in which a problem's terms are orthonormal.
"""

from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from lit_linreg.engine.linalg.collinearity import Dependencies, find_dependencies, independent_terms
from lit_linreg.engine.linalg.decompositions import inverse, norms, qr_r
from lit_linreg.engine.linalg.kernel import Kernel
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.linalg.products import linear
from lit_linreg.engine.linalg.rows import Unseen, zeros
from lit_linreg.engine.linalg.sparse import is_sparse
from lit_linreg.engine.solvers.losses import Loss

# A converged fit's weights are within this many standard errors of the analytic ones.
STANDARD_ERRORS = 0.01


@dataclass(frozen=True)
class Fit:
    """The coefficients of a linear model in the data's units, from any solver. Call it to predict.

    It is the function `x @ weight.T + bias`, but it is evaluated as

        (x - centre) @ weight.T + value_at_centre

    because the first form loses digits when x is far from zero, as dates are: the product and the
    bias are then both huge, and nearly cancel.

    Attributes:
        weight: The slopes, shaped (k, p) for k targets and p terms, as in `nn.Linear`.
        bias: The prediction at x = 0, shaped (k,).
        centre: A point among the data, shaped (p,). It is usually the mean of the training rows.
        value_at_centre: The prediction at x = centre, shaped (k,).
    """

    weight: Tensor
    bias: Tensor
    centre: Tensor
    value_at_centre: Tensor

    @classmethod
    def about(cls, centre: Tensor, value_at_centre: Tensor, weight: Tensor) -> "Fit":
        """Return the fit with slopes `weight` that predicts `value_at_centre` at `centre`."""
        bias = value_at_centre - weight @ centre
        return cls(weight=weight, bias=bias, centre=centre, value_at_centre=value_at_centre)

    @property
    def height(self) -> Tensor:
        """Another name for `value_at_centre`, kept because it is part of the public interface."""
        return self.value_at_centre

    def __call__(self, x: Tensor, unseen: Unseen | None = None) -> Tensor:
        """Return the predictions (n, k) for the rows x (n, p), which may be sparse.

        For a batch of held-out rows, pass its `unseen` too.
        """
        if is_sparse(x):  # Centring would fill it in.
            predicted = linear(x, self.weight, self.bias)
            return predicted if unseen is None else predicted + unseen.effects(self.weight)
        return (x - self.centre) @ self.weight.T + self.value_at_centre

    def to(self, device: torch.device) -> "Fit":
        """Return the same fit with its tensors on `device`."""
        return Fit(*(part.to(device) for part in vars(self).values()))


@dataclass(frozen=True)
class PenaltyPath:
    """The record of a search for the best strength (alpha) of a penalty.

    `alphas`, `scores` and `weights` describe the first target only.

    Attributes:
        alphas: The a strengths that were tried, in rising order, shaped (a,).
        scores: The estimated MSE on new rows at each alpha, shaped (a,).
        weights: The fitted weights at each alpha, shaped (a, p).
        criterion: How the scores were estimated, in words.
        at_edge: A mask (2, k) of the targets that chose their smallest alpha (first row) or their
            largest alpha (second row).
        terms: The indices of the terms in `weights`, if it has only some of them.
    """

    alphas: Tensor
    scores: Tensor
    weights: Tensor
    criterion: str
    at_edge: Tensor
    terms: Tensor | None = None


@dataclass(frozen=True)
class TriangularForm:
    """Least squares on the kept terms, under one strength of ridge, as the system R w = z.

    Attributes:
        upper: The upper triangular R, shaped (r, r).
        right: The right-hand side z, shaped (r, k).
    """

    upper: Tensor
    right: Tensor

    @cached_property
    def upper_inverse(self) -> Tensor:
        """The inverse (r, r) of `upper`."""
        return inverse(self.upper)


@dataclass(frozen=True)
class Problem:
    """An `Objective` applied to the training rows, with every choice made and nothing yet solved.

    `build_problem` has decided which terms take part and how strong each penalty is. SGD and the
    reference solver receive the same `Problem`, which is what makes their answers comparable.

    Under the squared loss the rows are no longer needed, unless it is a `WideProblem`. The best fit
    predicts `y_centre` at `centre`, and for each target its weights w minimise

        (|factor w - projected|^2 + residual_ss) / W  +  ridge * |penalty * w|^2 / W
                                                      +  2 * lasso * |penalty * w|_1

    where W is the sum of the row weights. The methods `objective` and `excess` are for that loss
    only. The other losses have to read the rows, as `solve.excess` does.

    Attributes:
        moments: The summary of the training rows.
        bias: Whether the model has an intercept.
        centre: The means of the terms (p,), or zeros if there is no bias.
        y_centre: The means of the targets (k,), or zeros if there is no bias.
        factor: A factor (f, p) of the Gram matrix of x - centre. It is `moments.factor`, with one
            more row for the means if there is no bias.
        projected: The matching right-hand side (f, k) for y - y_centre.
        kept: A mask (p,) of the terms that take part. The others are aliased, and get weight 0.
        ridge: The strength of each target's L2 penalty, shaped (k,).
        lasso: The strength of each target's L1 penalty, shaped (k,).
        penalty: The factor (p,) by which each weight is multiplied in both penalties.
        loss: The loss of a row.
        path: The search that chose `ridge` or `lasso`, if one of them was "auto".
        standardized: Whether `penalty` holds the terms' standard deviations, and not ones.
        kernel: The kernel of `factor / penalty`, if a ridge is quicker to solve in that form.
    """

    moments: Moments
    bias: bool
    centre: Tensor
    y_centre: Tensor
    factor: Tensor
    projected: Tensor
    kept: Tensor
    ridge: Tensor
    lasso: Tensor
    penalty: Tensor
    loss: Loss
    path: PenaltyPath | None = field(default=None, repr=False)
    standardized: bool = False
    kernel: Kernel | None = field(default=None, repr=False)

    @property
    def penalised(self) -> bool:
        """Whether any target has a ridge or a lasso penalty."""
        return bool(self.ridge.any() or self.lasso.any())

    @property
    def baseline(self) -> Tensor:
        """The MSE (k,) of predicting the mean, or 1 where that is 0.

        Under the squared loss, gaps are relative to it.
        """
        return torch.where(self.moments.y_variance > 0, self.moments.y_variance, 1)

    @property
    def curvature(self) -> Tensor:
        """The coefficients (k, p) with which the ridge penalty is sum(curvature * w^2)."""
        return self.ridge[:, None] * self.penalty.square() / self.moments.total_weight

    @property
    def threshold(self) -> Tensor:
        """The coefficients (k, p) with which the lasso penalty is 2 * sum(threshold * |w|)."""
        return self.lasso.outer(self.penalty)

    @cached_property
    def gram(self) -> Tensor:
        """The weighted mean (p, p) of (x - centre)(x - centre)' over the training rows."""
        covariance = self.moments.x_covariance
        mean = self.moments.x_mean
        return covariance if self.bias else covariance.addr(mean, mean)

    @cached_property
    def dependencies(self) -> Dependencies:
        """The linear dependencies among the terms in the training rows.

        They are listed even if a penalty keeps the dependent terms in the fit. With a penalty and
        more parameters than rows only the constant terms are listed, because other dependencies
        are then certain, and the penalty is there to resolve them.
        """
        moments = self.moments
        if not self.penalised:
            independent = self.kept
        elif len(self.kept) + self.bias + moments.absorbed > moments.rows:
            independent = norms(self.factor) > 0
        else:
            independent = self.unaliased_terms()
        return find_dependencies(
            self.factor, independent, magnitude=moments.x_length, factor_error=moments.factor_error
        )

    def unaliased_terms(self) -> Tensor:
        """Return a mask (p,) of the terms that are not linear combinations of earlier terms."""
        moments = self.moments
        if self.bias and moments.gram_condition is not None:
            # Cholesky is used only on well-conditioned terms, so only constants can be aliased.
            return moments.x_spread > 0
        return independent_terms(
            self.factor, magnitude=moments.x_length, factor_error=moments.factor_error
        )

    @cached_property
    def upper(self) -> Tensor:
        """The upper triangular R (r, r) with R'R = X'X over the kept terms, without any penalty."""
        return self.reduced(ridge=0).upper

    @cached_property
    def upper_inverse(self) -> Tensor:
        """The inverse (r, r) of `upper`."""
        return self.reduced(ridge=0).upper_inverse

    def reduced(self, ridge: float) -> TriangularForm:
        """Reduce least squares with the given ridge strength to a triangular system.

        The system for the problem's least ridge is kept, because the solver, the whitening and the
        standard errors all need it and its inverse.
        """
        return self._at_least_ridge if ridge == float(self.ridge.min()) else self._reduce(ridge)

    @cached_property
    def _at_least_ridge(self) -> TriangularForm:
        return self._reduce(float(self.ridge.min()))

    def _reduce(self, ridge: float) -> TriangularForm:
        factor = self.factor[:, self.kept]
        rank = factor.shape[1]
        is_triangular = not factor.tril(-1).any()
        if is_triangular and not ridge:
            return TriangularForm(upper=factor[:rank], right=self.projected[:rank])
        system = torch.cat([factor, self.projected], dim=1)
        if ridge:
            # Ridge is least squares with one more row for each term, whose target is zero.
            penalty_rows = zeros(rank, system.shape[1])
            penalty_rows.diagonal().copy_(ridge**0.5 * self.penalty)
            # Householder QR is accurate with rows of very different size if the large ones lead.
            penalty_dominates = bool((penalty_rows.diagonal() > norms(factor)).all())
            blocks = [penalty_rows, system] if penalty_dominates else [system, penalty_rows]
            system = torch.cat(blocks)
        upper = qr_r(system)
        return TriangularForm(upper=upper[:rank, :rank], right=upper[:rank, rank:])

    def objective(self, fit: Fit) -> Tensor:
        """Return each target's MSE plus penalties (k,) for any fit, without reading the rows."""
        misfit = self.factor @ fit.weight.T - self.projected
        squared_error = misfit.square().sum(0) + self.moments.residual_ss
        from_offset = (fit(self.centre) - self.y_centre).square()
        penalty = self._ridge_penalty(fit.weight) + 2 * (self.threshold * fit.weight.abs()).sum(1)
        return squared_error / self.moments.total_weight + from_offset + penalty

    def excess(self, fit: Fit, best: Fit) -> Tensor:
        """Return how far the objective of `fit` lies above that of the minimum `best`, shaped (k,).

        It is computed as a quadratic form in the difference of the two fits. Subtracting their
        objectives would cancel every digit when they are close.
        """
        change = fit.weight - best.weight
        from_slopes = (self.factor @ change.T).square().sum(0) / self.moments.total_weight
        from_offset = (fit(self.centre) - best.value_at_centre).square()
        excess = from_slopes + from_offset + self._ridge_penalty(change)
        if not self.lasso.any():
            return excess
        # At a lasso's minimum the gradient of the squared error is not zero, so there is a linear
        # term too. Minus half that gradient is each term's correlation with the residual. It
        # equals the signed threshold for a nonzero weight, and lies within it for a zero weight.
        misfit = self.projected - self.factor @ best.weight.T
        correlation = misfit.T @ self.factor / self.moments.total_weight
        correlation = torch.where(
            best.weight == 0,
            correlation.clamp(-self.threshold, self.threshold),
            self.threshold * best.weight.sign(),
        )
        return excess + 2 * (self.threshold * fit.weight.abs() - correlation * fit.weight).sum(1)

    def coefficient_gap(self, fit: Fit, best: Fit) -> float:
        """Return the largest difference between the standardised weights of two fits.

        A standardised weight is in standard deviations of the target per standard deviation of the
        term.
        """
        change = (fit.weight - best.weight) * self.moments.x_spread
        return float((change / self.baseline.sqrt()[:, None]).abs().numpy().max(initial=0))

    def _ridge_penalty(self, weight: Tensor) -> Tensor:
        return (self.curvature * weight.square()).sum(1)


@dataclass(frozen=True)
class ReferenceSolution:
    """The minimum of a `Problem`, found without SGD, and the evidence of how accurate it is.

    Attributes:
        fit: The best coefficients.
        method: The name of the method that found them, such as "qr+refinement".
        condition_number: The condition number of the kept terms, scaled, and centred if there is a
            bias. It includes any ridge penalty. It is NaN for a lasso, whose solver copes with any.
        digits: How many digits of the least accurate coefficient can be relied on. It is NaN for
            an iterative solver, which gives a `duality_gap` instead.
        term_digits: How many digits the collinearity and offsets of the terms leave, whatever the
            target is.
        objective: The value (k,) of the objective at `fit`.
        constant: The best constant prediction (k,) under the same loss.
        baseline: The objective (k,) of `constant`, or 1 where that is 0. Gaps are relative to it.
        duality_gap: For an iterative solver, a proven bound (k,) on how far `objective` is above
            the true minimum, relative to `baseline`.
        wanted_gap: The largest `duality_gap` (k,) that certifies it, if not the usual one.
        scale: Under Huber's loss, the fitted scale of the residuals, shaped (k,).
        unit: Under a robust loss, the typical size (k,) of the target's variation, measured so
            that outliers do not affect it.
        passes: For a robust or a wide fit, the most passes over the rows that any target's solver
            took, not counting those that found `constant`.
    """

    fit: Fit
    method: str
    condition_number: float
    digits: float
    term_digits: float
    objective: Tensor
    constant: Tensor
    baseline: Tensor
    duality_gap: Tensor | None = None
    wanted_gap: Tensor | None = None
    scale: Tensor | None = None
    unit: Tensor | None = None
    passes: int | None = None

    def gap(self, excess: Tensor) -> float:
        """Return the worst target's gap, for a fit that lies `excess` (k,) above `objective`."""
        return float((excess / self.baseline).max())


@dataclass(frozen=True)
class Orthonormal:
    """The linear map from a row x to its orthonormal coordinates q.

        q = [1 / sqrt(W), (x - centre) R^-1]

    Here W is the sum of the row weights and R is `Problem.upper`, so the weighted sum of q q' over
    the training rows is the identity. There are m coordinates: one for the bias, if the model has
    one, and one for each kept term.

    The robust solvers and the standard errors work in these coordinates, because the Gram matrix
    never has to be inverted there, and bad conditioning does no further harm.

    Attributes:
        centre: The problem's centre, shaped (p,).
        basis: The matrix (1 + p, m) for which q = [1, x - centre] @ basis.
        to_coefficients: The matrix (1 + p, m) that turns a change in the weights of q into the
            change in the model's [bias, weight].
    """

    centre: Tensor
    basis: Tensor
    to_coefficients: Tensor

    @classmethod
    def of(cls, problem: Problem) -> "Orthonormal":
        """Return the coordinates in which the problem's training rows are orthonormal."""
        kept = problem.kept
        biases = int(problem.bias)
        basis = zeros(1 + len(kept), biases + int(kept.sum()))
        basis[0, :biases] = problem.moments.total_weight**-0.5
        basis[1:][kept, biases:] = problem.upper_inverse
        return cls.with_basis(problem.centre, basis)

    @classmethod
    def with_basis(cls, centre: Tensor, basis: Tensor) -> "Orthonormal":
        """Return the coordinates that have this `centre` and `basis`."""
        at_origin = basis[0] - centre @ basis[1:]
        return cls(centre, basis, torch.cat([at_origin[None], basis[1:]]))

    @property
    def parameters(self) -> int:
        """The number m of coordinates, which is the number of fitted coefficients."""
        return self.basis.shape[1]

    @property
    def unit_errors(self) -> Tensor:
        """The classical standard errors (1 + p,) of [bias, weight] for noise of variance 1."""
        return norms(self.to_coefficients.T)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the coordinates q (n, m) of the rows x (n, p)."""
        return torch.addmm(self.basis[0], x - self.centre, self.basis[1:])

    def squared_lengths(self, centred: Tensor) -> Tensor:
        """Return |q|^2 (n,), given x - centre (n, p). For an unweighted row it is the leverage."""
        # The transposed product (m, n) is faster, because the rows lie along its contiguous axis.
        q = self.basis[1:].T @ centred.T
        # The bias has a coordinate to itself, so its square can be added separately.
        return q.square_().sum(0) + self.basis[0].square().sum()

    def to(self, device: torch.device) -> "Orthonormal":
        """Return the same coordinates with their tensors on `device`."""
        return Orthonormal(*(part.to(device) for part in vars(self).values()))
