"""The log-likelihood of a least-squares fit under normal noise, and the criteria AIC and BIC.

The definitions are those of statsmodels. R has the same log-likelihood, but it counts the
noise's variance as one more parameter in AIC and BIC.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.effects.demean import Absorption
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.stats.inference.estimators import residual_rounding


class Likelihood(NamedTuple):
    """The log-likelihood, AIC and BIC of each target, (k,)."""

    llf: Floats
    aic: Floats
    bic: Floats


def likelihood(
    problem: Problem, fit: Fit, mse: Tensor, log_weight_sum: float, absorption: Absorption | None
) -> Likelihood:
    """Return the likelihood of an unpenalised least-squares fit. An exact fit has NaN.

    A row of weight w has noise of variance s^2 / w, and the likelihood is greatest where s^2 is
    the weighted sum of squared residuals divided by the number of rows.

    Args:
        problem: The problem that was solved.
        fit: Its solution.
        mse: (k,) The fit's weighted mean squared error on the training rows.
        log_weight_sum: The sum of the logarithms of the training rows' weights.
        absorption: The absorbed effects, if any. They count as parameters, and include the bias.
    """
    rows = problem.moments.rows
    constants = int(problem.bias) if absorption is None else absorption.counts.parameters
    parameters = int(problem.kept.sum()) + constants
    squared_residuals = mse * problem.moments.total_weight
    llf = (log_weight_sum - rows * ((2 * math.pi * squared_residuals / rows).log() + 1)) / 2
    has_noise = (squared_residuals.sqrt() > residual_rounding(problem, fit)) & (rows > parameters)
    llf = llf.where(has_noise, torch.nan)
    return Likelihood(
        llf=llf.numpy(),
        aic=(2 * parameters - 2 * llf).numpy(),
        bic=(math.log(rows) * parameters - 2 * llf).numpy(),
    )
