"""The losses that a model can be fitted under: squared error, Huber's loss and the pinball loss.

Code that works with any loss asks the `Loss` for a property, such as `is_quadratic`. Only what is
peculiar to one loss, such as the rounding at the pinball loss's corner, tests for its class. The
reference solver of each loss is chosen in `solve.py`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
from torch import Tensor

LossName = Literal["mse", "huber", "quantile"]

# A row is an outlier under Huber's loss if its residual is more than this many scales from zero.
HUBER_THRESHOLD = 1.35


class Loss(ABC):
    """The loss of one row as a function of its residual, y - prediction.

    The methods of this class work element by element, and `scale` is broadcast against `residual`.
    `scale` is the residuals' fitted scale for Huber's loss, and the width of the rounded corner for
    the quantile loss. The squared loss ignores it.

    Attributes:
        name: The value of `--model.loss` that selects this loss.
        description: The name of the regression in words, for use in messages.
        is_quadratic: Whether the loss is a parabola. If it is, the fit predicts the mean, the
            `Moments` of the rows determine it, and the theory of least squares applies.
        has_scale: Whether a scale is fitted together with the weights and reported with them.
        metric_names: The scores that are reported besides MSE, RMSE, MAE and R2. The first of
            them is the mean of this loss.
        converged_gap: The largest gap to the reference solution at which SGD can count as
            converged, if there is no lasso. `judge_convergence` has a further condition.
    """

    name: ClassVar[LossName]
    description: ClassVar[str]
    is_quadratic: ClassVar[bool]
    has_scale: ClassVar[bool]
    metric_names: ClassVar[tuple[str, ...]]
    converged_gap: ClassVar[float]

    @abstractmethod
    def value(self, residual: Tensor, scale: Tensor) -> Tensor:
        """Return the differentiable form of the loss, which is what the optimizers minimise."""

    def exact(self, residual: Tensor, scale: Tensor) -> Tensor:
        """Return the loss that is reported. It equals `value` unless `value` smooths a corner."""
        return self.value(residual, scale)

    @abstractmethod
    def slope(self, residual: Tensor, scale: Tensor) -> Tensor:
        """Return the first derivative of `value` with respect to the residual."""

    @abstractmethod
    def curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        """Return the second derivative of `value` with respect to the residual."""

    @abstractmethod
    def majorising_curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        """Return the second derivative of the parabola that touches `value` from above here.

        This is the row's weight in iteratively reweighted least squares. It stays positive where
        the loss is a straight line and `curvature` is zero.
        """


@dataclass(frozen=True)
class SquaredLoss(Loss):
    """The squared residual, whose mean is the MSE. It ignores `scale`."""

    name = "mse"
    description = "least squares"
    is_quadratic = True
    has_scale = False
    metric_names = ()
    converged_gap = 1e-10

    def value(self, residual: Tensor, scale: Tensor) -> Tensor:
        return residual.square()

    def slope(self, residual: Tensor, scale: Tensor) -> Tensor:
        return 2 * residual

    def curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        return torch.full_like(residual, 2)

    def majorising_curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        return self.curvature(residual, scale)


class RobustLoss(Loss):
    """A loss that gives outliers less influence.

    It is reported with a count of rows: the outliers under Huber's loss, and the rows below the fit
    under the quantile loss.

    Attributes:
        count_is_share: Whether that count is reported as a share of the rows' total weight.
    """

    is_quadratic = False
    count_is_share: ClassVar[bool]

    @abstractmethod
    def count(self, residual: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        """Return the reported count (k,) of rows, from residuals (n, k) and sample weights (n,)."""


@dataclass(frozen=True)
class HuberLoss(RobustLoss):
    """Huber's loss, which is quadratic for small residuals and linear for outliers.

    With s the scale and T the `HUBER_THRESHOLD`, the loss is

        s + s * H(residual / s),  where H(z) = z^2 if |z| <= T, and 2 T |z| - T^2 otherwise.

    This form is jointly convex in the weights and the scale (Owen, 2007), so both are fitted.
    """

    name = "huber"
    description = "Huber regression"
    has_scale = True
    metric_names = ("huber", "outliers")
    count_is_share = False
    converged_gap = 1e-9

    def value(self, residual: Tensor, scale: Tensor) -> Tensor:
        clipped = (residual / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)
        return scale + clipped * (2 * residual - scale * clipped)

    def slope(self, residual: Tensor, scale: Tensor) -> Tensor:
        return 2 * (residual / scale).clamp(-HUBER_THRESHOLD, HUBER_THRESHOLD)

    def curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        return (residual.abs() <= HUBER_THRESHOLD * scale) * (2 / scale)

    def majorising_curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        return 2 * HUBER_THRESHOLD / residual.abs().maximum(HUBER_THRESHOLD * scale)

    def count(self, residual: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        """Count the outliers, whatever their sample weights."""
        return (residual.abs() > HUBER_THRESHOLD * scale).double().sum(0)


@dataclass(frozen=True)
class QuantileLoss(RobustLoss):
    """The pinball loss, whose minimum predicts the given quantile of the target.

    `exact` is the pinball loss itself: `quantile * residual` for a positive residual, and
    `(quantile - 1) * residual` for a negative one. It has no derivative at zero, so the other
    methods describe a smoothed loss, whose corner is rounded as a logarithmic barrier rounds it.
    `scale` is the width of that rounding. It is not fitted: the solvers shrink it towards zero.
    """

    name = "quantile"
    description = "quantile regression"
    has_scale = False
    metric_names = ("pinball", "below")
    count_is_share = True
    converged_gap = 1e-6

    quantile: float = 0.5

    def value(self, residual: Tensor, scale: Tensor) -> Tensor:
        radius = residual.hypot(scale)
        barrier = radius - scale - scale * ((scale + radius) / (2 * scale)).log()
        return (self.quantile - 0.5) * residual + barrier / 2

    def exact(self, residual: Tensor, scale: Tensor) -> Tensor:
        return (self.quantile - 0.5) * residual + residual.abs() / 2

    def slope(self, residual: Tensor, scale: Tensor) -> Tensor:
        return self.quantile - 0.5 + residual / (2 * (scale + residual.hypot(scale)))

    def curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        radius = residual.hypot(scale)
        return scale / radius / (2 * (scale + radius))

    def majorising_curvature(self, residual: Tensor, scale: Tensor) -> Tensor:
        return 1 / (2 * (scale + residual.hypot(scale)))

    def count(self, residual: Tensor, scale: Tensor, weight: Tensor) -> Tensor:
        """Sum the sample weights of the rows that lie more than `scale` below the fit."""
        return weight @ (residual < -scale).double()


# The class of each loss by its name. Code that has only a name can read the class's attributes.
LOSSES: dict[str, type[Loss]] = {"mse": SquaredLoss, "huber": HuberLoss, "quantile": QuantileLoss}


def make_loss(name: str = "mse", quantile: float = 0.5) -> Loss:
    """Return the loss with the given name. Only the quantile loss uses `quantile`."""
    loss_class = LOSSES[name]
    return QuantileLoss(quantile) if loss_class is QuantileLoss else loss_class()
