"""Linear regression as the textbook has it: a layer, a loss and an optimizer."""

from typing import Any

import torch
from torch import Tensor, nn

from lit_linreg.data.foreign import as_block
from lit_linreg.solvers.problem import Ridge
from lit_linreg.solvers.whitening import Method
from lit_linreg.training.descent import TOLERANCE, Options, Rate, Solver
from lit_linreg.training.regressor import Regressor


class LinearRegression(Regressor):
    """An `nn.Linear` trained by SGD on the mean squared error. It takes its size from the data.

    Args:
        solver: `sgd`, or `analytic` to skip SGD and store the analytic weights.
        lr: The learning rate. `auto` works out a stable one from the data.
        momentum: Of SGD.
        scaling: `whiten` makes the loss equally steep in every direction, `standardize` only
            along each term, and `none` leaves the data as it is.
        variance_reduction: Cancel minibatch noise (SVRG). False is textbook SGD.
        tolerance: Stop once the scaled gradient is this small; the gap is its square.
            0 runs every epoch.
        bias: Whether to fit an intercept.
        ridge: The `alpha` of scikit-learn's Ridge; the bias is not penalised. `auto` picks one for
            each target.
        standardize_penalty: Penalise standardised coefficients, so that units do not matter.
    """

    def __init__(
        self,
        solver: Solver = "sgd",
        lr: Rate = "auto",
        momentum: float = 0.0,
        scaling: Method = "whiten",
        variance_reduction: bool = True,
        tolerance: float = TOLERANCE,
        bias: bool = True,
        ridge: Ridge = 0.0,
        standardize_penalty: bool = False,
    ) -> None:
        super().__init__(
            Options(
                solver,
                lr,
                momentum,
                scaling,
                variance_reduction,
                tolerance,
                bias,
                ridge,
                standardize_penalty,
            )
        )

    def forward(self, x: Tensor) -> Tensor:
        """Raw features (rows, terms) in, float64 predictions (rows, targets) out."""
        x = self.as_features(x) - self.scaling.centre
        weight = self.scaling(self.linear.weight)  # (targets, terms), in the data's units
        return nn.functional.linear(x, weight, self.linear.bias) + self.scaling.offset

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        rows, descent = as_block(batch), self.descent
        weight = self.scaling(self.linear.weight)
        height = self.scaling.offset + (0 if self.linear.bias is None else self.linear.bias)
        x = rows.x - self.scaling.centre

        if not self.options.variance_reduction:
            error = nn.functional.linear(x, weight, height) - rows.y  # (rows, targets)
            loss = descent.row_share * rows.weighted(error.square()).sum(0)
        else:
            # The MSE is a parabola: its slope at the snapshot, known over all the rows, plus the
            # squared change in the predictions. Only that last part is left to the minibatch, so
            # the noise dies away as SGD settles.
            then = descent.snapshot
            change = nn.functional.linear(
                x, weight - then.fit.weight, height - then.fit.value_at_centre
            )
            loss = descent.row_share * rows.weighted(change.square()).sum(0)
            loss = loss + (then.weight_gradient * weight).sum(1) + then.height_gradient * height

        if self.options.ridge:
            loss = loss + (descent.curvature * weight.square()).sum(1)
        mean: Tensor = loss.mean()  # over the targets
        return mean

    def configure_optimizers(self) -> torch.optim.SGD:
        rate = 0.0 if self.options.solver == "analytic" else self.descent.rate(epoch=0)
        return torch.optim.SGD(self.linear.parameters(), rate, self.options.momentum)
