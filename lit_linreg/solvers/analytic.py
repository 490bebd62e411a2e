"""The record of a reference solution."""

from dataclasses import dataclass

from torch import Tensor

from lit_linreg.solvers.problem import Fit


@dataclass(frozen=True)
class Analytic:
    fit: Fit
    method: str
    condition_number: float  # of the centred, scaled terms; NaN for a lasso, which allows any
    digits: float  # how many digits of the worst coefficient can be relied on; NaN if iterated
    term_digits: float  # how many the terms' collinearity and offsets leave, whatever the target
    objective: Tensor  # (k,) the least
    constant: Tensor  # (k,) the best constant prediction under the same loss
    baseline: Tensor  # (k,) its objective, which gaps are a share of; 1 where that is 0
    duality_gap: Tensor | None = None  # (k,) a proven bound on its own gap, if it was iterated
    scale: Tensor | None = None  # (k,) Huber's
    unit: Tensor | None = None  # (k,) a typical target's distance from the rest, for a robust loss
    passes: int | None = None  # over the rows, by the slowest target of a robust loss
