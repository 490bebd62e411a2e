"""Linear combinations of the coefficients: their estimates, standard errors, t, p and intervals.

A combination is c @ [bias, weight], and its row c is called a contrast. `Estimates` keeps what is
needed to estimate any combination after the fit has ended, and `estimate_combinations` does so.
Tests and marginal effects both use it, so they withhold the same numbers for the same reasons.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress

import pandas as pd
import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.inference.covariance import MIN_SHARE_OF_CLASSICAL, Covariance
from lit_linreg.engine.stats.records import STATISTICS
from lit_linreg.errors import Note, listing

CONFIDENCE_LEVEL = 0.95
# Two directions count as orthogonal if the cosine between them is smaller than this.
ORTHOGONAL = 1e-8

# These reasons for a missing or doubtful number are clauses for a note.
NOT_ESTIMABLE = "it involves terms that are aliased or not identified"
INVALID_ERRORS = "it involves terms that have no valid standard error"
UNDERSTATED_ERRORS = "it involves terms that depend on a single row, cluster or short span of time"
MEAT_TOO_LARGE = "there are too many targets and terms to keep their covariances in memory"
EXACT_FIT = "the fit is exact, up to rounding"
INDEFINITE = (
    "the two-way clustered variance is negative for some combination of the terms, as can happen "
    "with few clusters"
)


@dataclass(frozen=True)
class Estimates:
    """The analytic coefficients, with all that is needed to test them without the training rows.

    Checkpoints store the fields by name.

    Attributes:
        fit: The analytic fit.
        null: (1 + p, directions) The changes of [bias, weight] that change no fitted value. A
            combination is estimable if its contrast is orthogonal to all of them.
        covariance: The covariance of the coefficients, or None if the fit has no whole and valid
            one.
        why_no_covariance: The reason why it is None, as a clause for a note, and otherwise "".
    """

    fit: Fit
    null: Tensor
    covariance: Covariance | None
    why_no_covariance: str = ""

    @classmethod
    def of(cls, covariance: Covariance, null: Tensor) -> "Estimates":
        """Return the estimates of a fit that has standard errors."""
        if covariance.is_sandwich and covariance.meat is None:
            return cls(covariance.fit, null, covariance=None, why_no_covariance=MEAT_TOO_LARGE)
        if covariance.is_indefinite:
            return cls(covariance.fit, null, covariance=None, why_no_covariance=INDEFINITE)
        return cls(covariance.fit, null, covariance)

    @classmethod
    def empty(cls) -> "Estimates":
        """Return the estimates of no targets and no terms."""
        fit = Fit.about(centre=zeros(0), value_at_centre=zeros(0), weight=zeros(0, 0))
        return cls(fit, zeros(1, 0), covariance=None, why_no_covariance="no covariance was given")


@dataclass(frozen=True)
class Statistics:
    """Estimates with their statistics, all of one shape. A number that is withheld is NaN.

    Attributes:
        estimate: The estimates.
        se: Their standard errors.
        t: Each estimate less the value that it is tested against, divided by its standard error.
        p: The two-sided p-values of t.
        lower: The lower ends of the confidence intervals.
        upper: The upper ends of those intervals.
        notes: The reasons why numbers are withheld or should be distrusted.
    """

    estimate: Floats
    se: Floats
    t: Floats
    p: Floats
    lower: Floats
    upper: Floats
    notes: Sequence[Note] = ()

    @classmethod
    def of(
        cls,
        estimate: Tensor,
        se: Tensor,
        t_freedom: float,
        level: float = CONFIDENCE_LEVEL,
        values: Tensor | float = 0.0,
        notes: Sequence[Note] = (),
    ) -> "Statistics":
        """Test each estimate against its entry of `values`, and give its interval at `level`."""
        half_width = float(special.stdtrit(t_freedom, (1 + level) / 2)) * se
        t = ((estimate - values) / se).numpy()
        return cls(
            estimate=estimate.numpy(),
            se=se.numpy(),
            t=t,
            p=2 * special.stdtr(t_freedom, -abs(t)),
            lower=(estimate - half_width).numpy(),
            upper=(estimate + half_width).numpy(),
            notes=notes,
        )

    def to_frame(self, targets: Sequence[str], names: Sequence[str]) -> pd.DataFrame:
        """Return statistics of shape (targets, names) as a table, on the index of `row_index`."""
        columns = {name: getattr(self, name).ravel() for name in ("estimate", *STATISTICS)}
        return pd.DataFrame(columns, index=row_index(targets, names))


def row_index(targets: Sequence[str], names: Sequence[str]) -> pd.Index:
    """Return an index of the names, or of (target, name) if there are several targets."""
    if len(targets) == 1:
        return pd.Index(names)
    return pd.MultiIndex.from_product([list(targets), list(names)], names=["target", None])


def estimate_combinations(
    estimates: Estimates,
    contrasts: Tensor,
    names: Sequence[str],
    level: float = CONFIDENCE_LEVEL,
    values: Tensor | float = 0.0,
    offsets: Tensor | float = 0.0,
) -> Statistics:
    """Return each target's statistics of contrasts @ [bias, weight] + offsets, and notes on NaN.

    A combination that the training rows do not determine has no estimate. One that they do
    determine has a standard error even if its single terms are not identified, because its
    estimate is the same whichever terms were chosen as the aliased ones.

    Args:
        estimates: The coefficients and their covariance.
        contrasts: (r, 1 + p) A row for each combination, in float64 on the CPU.
        names: What the notes call each combination.
        level: The confidence level of the intervals.
        values: (r,) What t compares each combination with.
        offsets: (r,) A constant that is added to each combination.
    """
    covariance = estimates.covariance
    estimable = is_estimable(contrasts, estimates.null, estimates.fit.centre)
    estimate = (combine(estimates.fit, contrasts) + offsets).where(estimable, torch.nan)
    notes = _notes("There is no estimate of", names, ~estimable, NOT_ESTIMABLE)

    if covariance is None:
        se = torch.full_like(estimate, torch.nan)
        notes += _notes(
            "There is no standard error for", names, estimable, estimates.why_no_covariance
        )
        return Statistics.of(estimate, se, t_freedom=torch.nan, notes=notes)

    coordinates = covariance.coordinates
    directions = centre_contrasts(contrasts, coordinates.centre) @ coordinates.basis  # (r, m)
    se = _standard_errors(covariance, contrasts, directions).where(estimable, torch.nan)
    pending = estimable.expand_as(se)
    for reason, applies in _reasons_to_withhold(covariance, contrasts, directions, se).items():
        notes += _notes("There is no standard error for", names, (pending & applies).any(0), reason)
        pending = pending & ~applies
    is_understated = pending.any(0) & _involves(contrasts, covariance.understated)
    notes += _notes("Do not trust the standard error of", names, is_understated, UNDERSTATED_ERRORS)
    return Statistics.of(
        estimate,
        se.where(pending, torch.nan),
        t_freedom=covariance.t_freedom,
        level=level,
        values=values,
        notes=notes,
    )


def is_estimable(contrasts: Tensor, null: Tensor, centre: Tensor) -> Tensor:
    """Return a mask (r,) of the contrasts that are orthogonal to all the `null` directions.

    Those directions let the bias hold whatever is constant, so they count a constant term as 0.
    A combination that gives such a term its value in the training rows is estimable too. It is
    recognised about the `centre`, where no null direction changes the fitted value.
    """
    sizes = contrasts.abs() @ null.abs()
    about_origin = (contrasts @ null).abs() <= ORTHOGONAL * sizes
    centred = centre_contrasts(contrasts, centre)[:, 1:]
    rounding = ORTHOGONAL * (centred.abs() @ null[1:].abs()) + CONSTANT_SPREAD * sizes
    about_centre = (centred @ null[1:]).abs() <= rounding
    return about_origin.all(1) | about_centre.all(1)


def combine(fit: Fit, contrasts: Tensor) -> Tensor:
    """Return contrasts @ [bias, weight], shaped (targets, combinations).

    With terms far from zero, the bias and the other parts of a combination may nearly cancel. The
    same sum is then taken about the fit's centre. Whichever form has the smaller parts is used.
    """
    at_origin = torch.column_stack([fit.bias, fit.weight])
    at_centre = torch.column_stack([fit.value_at_centre, fit.weight])
    centred = centre_contrasts(contrasts, fit.centre)
    cancels_less = at_centre.abs() @ centred.abs().T < at_origin.abs() @ contrasts.abs().T
    return torch.where(cancels_less, at_centre @ centred.T, at_origin @ contrasts.T)


def centre_contrasts(contrasts: Tensor, centre: Tensor) -> Tensor:
    """Restate contrasts of [bias, weight] as contrasts of [value_at_centre, weight]."""
    of_bias = contrasts[:, :1]
    return torch.column_stack([of_bias, contrasts[:, 1:] - of_bias * centre])


def _standard_errors(covariance: Covariance, contrasts: Tensor, directions: Tensor) -> Tensor:
    """Return the standard errors, shaped (targets, combinations), or NaN if only rounding error.

    `directions` (r, m) are the contrasts in the covariance's orthonormal coordinates.
    """
    lengths = norms(directions.T)
    if covariance.meat is None:
        errors = covariance.residual_sd.outer(lengths)
    else:
        axes = directions / lengths[:, None]
        variances = torch.stack([(axes @ meat * axes).sum(1) for meat in covariance.meat])
        is_positive = variances > covariance.negligible_variance[:, None]
        errors = variances.where(is_positive, torch.nan).sqrt() * lengths
    # A single coefficient's error was summed from the rows, which keeps more digits than the meat.
    multiples, coefficients = contrasts.abs().max(1)
    is_single = contrasts.count_nonzero(1) == 1
    return torch.where(is_single, multiples * covariance.errors[:, coefficients], errors)


def _reasons_to_withhold(
    covariance: Covariance, contrasts: Tensor, directions: Tensor, se: Tensor
) -> dict[str, Tensor]:
    """Return a mask for each reason to withhold an error, broadcast as (targets, combinations)."""
    classical = covariance.residual_sd.outer(norms(directions.T))
    vanishes = se < MIN_SHARE_OF_CLASSICAL * classical
    is_invalid = _involves(contrasts, covariance.invalid) | (
        _involves(contrasts, covariance.understated) & vanishes
    )
    # An absorbed bias has a coordinate, but is not estimated.
    takes_absorbed_bias = (contrasts[:, 0] != 0) & covariance.coordinates.basis[0].any()
    takes_absorbed_bias &= ~covariance.estimated[0]
    return {
        "it depends on no coefficient": ~directions.any(1),
        "it involves the bias, which is only the mean of the absorbed effects": takes_absorbed_bias,
        EXACT_FIT: covariance.is_exact_fit[:, None],
        INVALID_ERRORS: is_invalid,
        "its robust variance is only rounding error": se.isnan(),
    }


def _involves(contrasts: Tensor, coefficients: Tensor) -> Tensor:
    """Return which contrasts use any of the coefficients that the mask `coefficients` marks."""
    return contrasts[:, coefficients].any(1)


def _notes(opening: str, names: Sequence[str], mask: Tensor, reason: str) -> list[Note]:
    if not mask.any():
        return []
    affected = listing(compress(names, mask.tolist()))
    return [Note("withheld", f"{opening} {affected}, because {reason}.")]
