"""The kinds of standard error that `--analytic.standard_errors` chooses from.

To add a kind, add its name to `KindName` and an entry to `KINDS`. The option's choices, the checks
of which options go together, and `covariance` all read this table. `errors._CHOICES` needs the
name too, so that messages in Python quote it; a test checks that.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from lit_linreg.engine.stats.inference import newey_west, sandwich
from lit_linreg.engine.stats.inference.estimators import Estimator, UndefinedError
from lit_linreg.errors import InputError

KindName = Literal["classical", "hc0", "hc1", "hc2", "hc3", "cluster", "hac"]
KindOption = Literal["auto", KindName]


@dataclass(frozen=True)
class SampleSize:
    """The counts that a small-sample correction is computed from.

    Attributes:
        rows: The training rows, less any that have an absorbed effect to themselves.
        degrees_of_freedom: The rows less the parameters.
        clusters: The clusters that have training rows, or None if the errors are not clustered.
    """

    rows: int
    degrees_of_freedom: int
    clusters: int | None


@dataclass(frozen=True, kw_only=True)
class Kind:
    """A kind of standard error, and what it needs from the data and the model.

    Attributes:
        title: The kind's name in a sentence, such as "HC3".
        needs_clusters: Whether every row must have a cluster id.
        needs_time: Whether every row must have a period. Such a kind also takes a number of lags.
        needs_leverage: Whether it divides the residuals by a power of 1 - leverage. Leverage is
            computed only for least squares without absorbed effects.
        needs_least_squares: Whether it is undefined for Huber and quantile regression.
    """

    title: str
    needs_clusters: bool = False
    needs_time: bool = False
    needs_leverage: bool = False
    needs_least_squares: bool = False


@dataclass(frozen=True, kw_only=True)
class SandwichKind(Kind):
    """A kind that estimates the noise from the individual residuals, by a sandwich estimator.

    Attributes:
        sum_meat: The function that reads the training rows and sums the sandwich.
        correction: The function that returns the small-sample factor of the variances.
    """

    sum_meat: Callable[[Estimator], sandwich.Sandwich]
    correction: Callable[[SampleSize], float]


def _no_correction(size: SampleSize) -> float:
    return 1


def _degrees_of_freedom_correction(size: SampleSize) -> float:
    return size.rows / size.degrees_of_freedom


def _cluster_correction(size: SampleSize) -> float:
    """Return the factor that Stata, statsmodels and fixest use for clustered errors.

    With fewer than two clusters there is none, and this raises `UndefinedError`.
    """
    if size.clusters is None or size.clusters < 2:
        raise UndefinedError("the training rows all belong to a single cluster")
    return size.clusters / (size.clusters - 1) * (size.rows - 1) / size.degrees_of_freedom


KINDS: dict[KindName, Kind] = {
    "classical": Kind(title="classical", needs_least_squares=True),
    "hc0": SandwichKind(title="HC0", sum_meat=sandwich.sum_by_row, correction=_no_correction),
    "hc1": SandwichKind(
        title="HC1",
        sum_meat=sandwich.sum_by_row,
        correction=_degrees_of_freedom_correction,
    ),
    "hc2": SandwichKind(
        title="HC2",
        needs_leverage=True,
        needs_least_squares=True,
        sum_meat=partial(sandwich.sum_squared_residuals, leverage_power=0.5),
        correction=_no_correction,
    ),
    "hc3": SandwichKind(
        title="HC3",
        needs_leverage=True,
        needs_least_squares=True,
        sum_meat=partial(sandwich.sum_squared_residuals, leverage_power=1),
        correction=_no_correction,
    ),
    "cluster": SandwichKind(
        title="cluster-robust",
        needs_clusters=True,
        sum_meat=sandwich.sum_by_cluster,
        correction=_cluster_correction,
    ),
    "hac": SandwichKind(
        title="Newey-West",
        needs_time=True,
        sum_meat=newey_west.sum_over_time,
        correction=_degrees_of_freedom_correction,
    ),
}


def find_kind(text: object) -> KindOption | None:
    """Return the option that `text` names in any letter case, such as "hc3" for "HC3", or None."""
    options: tuple[KindOption, ...] = get_args(KindOption)
    return next((option for option in options if option == str(text).lower()), None)


def parse_kind(text: object) -> KindOption:
    """Return the option that `find_kind` finds, and raise `InputError` if there is none."""
    option = find_kind(text)
    if option is None:
        options = ", ".join(get_args(KindOption))
        raise InputError(f"--analytic.standard_errors must be one of {options}.")
    return option


def resolve_kind(option: KindOption, has_clusters: bool) -> KindName:
    """Return the kind that an option stands for. `auto` uses the clusters if the data has any."""
    if option != "auto":
        return option
    return "cluster" if has_clusters else "classical"
