"""From standard errors to what analysts read: t, p, intervals, adjusted R2 and F."""

from typing import Any

from scipy import special

from lit_linreg.solvers.problem import Problem
from lit_linreg.stats.uncertainty import Uncertainty

LEVEL = 0.95


def inference_fields(problem: Problem, found: Uncertainty) -> dict[str, Any]:
    """The fields of `AnalyticResult` that depend on the uncertainty."""
    moments, freedom = problem.moments, found.t_freedom
    fields: dict[str, Any] = {
        "standard_errors": found.kind,
        "degrees_of_freedom": found.degrees_of_freedom,
        "clusters": found.clusters,
    }
    parts = {"weight": (found.fit.weight, found.weight_se), "bias": (found.fit.bias, found.bias_se)}
    for name, (value, error) in parts.items():
        half, t = found.quantile(LEVEL) * error, (value / error).numpy()
        fields |= {
            f"{name}_se": error.numpy(),
            f"{name}_t": t,
            f"{name}_p": 2 * special.stdtr(freedom, -abs(t)),
            f"{name}_lower": (value - half).numpy(),
            f"{name}_upper": (value + half).numpy(),
        }
    # Without a bias the comparison is with predicting zero, as in R and statsmodels.
    total = moments.total_weight * (
        moments.y_variance + (moments.y_mean - problem.y_centre).square()
    )
    adjusted = 1 - found.residual_sd.square() * (moments.rows - problem.bias) / total
    f_statistic = found.f_statistic.numpy()
    return fields | {
        "residual_sd": found.residual_sd.numpy(),
        "adjusted_r2": adjusted.numpy(),
        "f_statistic": f_statistic,
        "f_p": special.fdtrc(int(problem.kept.sum()), freedom, f_statistic),
    }
