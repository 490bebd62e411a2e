"""Confidence intervals for the mean of the target, which `--interval_for mean` asks for.

The mean at a row is [1, terms] @ [bias, weight]. That is a linear combination of the coefficients,
so its interval is computed, and withheld, as that of a `t_test` is.
"""

import torch
from torch import Tensor

from lit_linreg.engine.results import Results
from lit_linreg.engine.stats.inference.combinations import estimate_combinations
from lit_linreg.errors import InputError, Note, counted


class MeanIntervals:
    """Computes the intervals of one batch after another, and keeps count of the withheld ones.

    Args:
        results: The results of the model's fit. Those without a covariance are refused.
        level: The confidence level, such as 0.95.
    """

    def __init__(self, results: Results | None, level: float) -> None:
        if results is None:
            raise InputError(
                "--interval_for mean needs the results of the fit, which this checkpoint lacks. "
                "Fit the model again."
            )
        if why_not := results.estimates.why_no_covariance:
            raise InputError(
                f"--interval_for mean needs the covariance of the coefficients, but {why_not}."
            )
        self._estimates = results.estimates
        self._level = level
        self._rows = 0
        self._withheld_rows = 0
        self._first_reasons: list[Note] = []

    def __call__(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lower and upper ends (rows, targets) for the terms x, on the CPU."""
        x = x.cpu()
        is_complete = x.isfinite().all(1)
        row_numbers = self._rows + 1 + is_complete.nonzero().flatten()
        statistics = estimate_combinations(
            self._estimates,
            contrasts=torch.nn.functional.pad(x[is_complete], (1, 0), value=1.0),
            names=[f"row {number}" for number in row_numbers.tolist()],
            level=self._level,
        )
        lower = x.new_full((len(x), len(statistics.lower)), torch.nan)
        upper = lower.clone()
        lower[is_complete] = torch.from_numpy(statistics.lower).T
        upper[is_complete] = torch.from_numpy(statistics.upper).T
        self._rows += len(x)
        self._withheld_rows += int(lower[is_complete].isnan().any(1).sum())
        self._first_reasons = self._first_reasons or list(statistics.notes)
        return lower, upper

    @property
    def notes(self) -> list[Note]:
        """How many rows have no interval so far, and the notes of the first batch that had any."""
        if not self._withheld_rows:
            return list(self._first_reasons)
        message = f"There is no interval for the mean of {counted(self._withheld_rows, 'row')}."
        return [Note("rows_not_predicted", message), *self._first_reasons]
