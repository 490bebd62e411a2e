"""What the summary says of cross-validation."""

import numpy as np

from lit_linreg.report.layout import Paragraph, number
from lit_linreg.stats.scores import CrossValidation

_KINDS = {
    "random": "random folds",
    "ordered": "folds of consecutive rows",
    "group": "folds of whole groups",
    "time": "folds in time, each trained on its past",
}


def folds_paragraph(cv: CrossValidation, target: int | None) -> Paragraph:
    """How the folds were made, and how far one target's scores spread over them."""
    text = f"cv: {cv.folds:,} {_KINDS[cv.split]}."
    if target is not None:
        errors = np.array([fold.rmse[target] for fold in cv.per_fold])
        text += f" RMSE by fold: {_spread(errors)}."
        r2 = np.array([fold.r2[target] for fold in cv.per_fold])
        if not np.isnan(r2).any():
            text += f" R2: {_spread(r2)}."
    if cv.optimistic:
        text += " These scores are optimistic, since the same folds chose alpha."
    return Paragraph(text)


def _spread(values: np.ndarray) -> str:
    ends = f"{number(values.min(), 3)} to {number(values.max(), 3)}"
    return f"{ends}, sd {number(values.std(ddof=1), 2)}"
