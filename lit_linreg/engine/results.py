"""`Results`: the record of a fit that users get, and that every report is written from."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.report.coefficients import largest_terms_of_any_target, lists_weights
from lit_linreg.engine.report.folder import COEFFICIENTS_PARQUET
from lit_linreg.engine.report.frames import (
    ByTarget,
    ByTerm,
    bias_and_weights,
    by_target,
    by_term,
    confidence_intervals,
    covariance_frame,
    r_squared,
    usable_errors,
)
from lit_linreg.engine.report.markup import as_html
from lit_linreg.engine.report.statsmodels_names import refuse_with_our_name
from lit_linreg.engine.report.summary import Summary, summary, summary_sections
from lit_linreg.engine.stats.inference import wald
from lit_linreg.engine.stats.inference.combinations import Estimates
from lit_linreg.engine.stats.inference.hypotheses import parse_hypothesis, parse_restrictions
from lit_linreg.engine.stats.plot_data import Traces
from lit_linreg.engine.stats.records import (
    BIAS,
    STATISTICS,
    AnalyticResult,
    ClassMetrics,
    CrossValidation,
    FTest,
    RanOn,
    Scored,
    SgdResult,
    plain,
)
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, warn_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The versions of the layout of results.json. The second leaves the weights to a file of their own.
FORMAT = 1
FORMAT_WITHOUT_WEIGHTS = 2


@dataclass(frozen=True, repr=False)
class Results:
    """Everything that is known about a finished fit, in the data's own units.

    Print it to see the summary. `to_frame()` gives the coefficients as a table, and `to_dict()`
    gives the contents of results.json.

    `params`, `bse`, `t_test` and the like have the names that statsmodels gives them. They describe
    the analytic solution on the training rows. A number that the summary withholds is NaN, and the
    summary's notes say why.

    Attributes:
        data: The name of the data, such as a file's name.
        solver: `sgd`, or `analytic` if SGD did not run.
        targets: The names of the targets.
        terms: The names of the terms, which are the columns after encoding, in the weights' order.
        columns: How each input column was read: as `number`, `date` or `label`.
        reference_levels: The level that has no term, for each categorical factor that has one.
        aliased: The terms that were given weight 0 because they are constant or collinear.
        has_bias: Whether an intercept was fitted.
        ridge: (targets,) The ridge alpha that was used, or 0 without that penalty.
        rows: The number of rows in `train`, `val` and `test`, and the number `dropped` as unusable.
            With `--data.where`, it also has the number `excluded` by that condition.
        analytic: The analytic solution, with its scores, standard errors and diagnostics.
        sgd: The weights that SGD reached and their scores, or None if SGD did not run.
        baseline: The scores of the best constant prediction under the same loss. For the MSE, that
            constant is the training mean.
        gap: SGD's training objective less the analytic one, as a fraction of the baseline's, for
            the worst target. This and the next two fields are None if SGD did not run.
        coefficient_gap: The largest difference between a weight of SGD and the analytic one, in
            standard deviations of the target per standard deviation of the term.
        converged: Whether SGD has reached the analytic solution, to within a tolerance.
        notes: Warnings and remarks, each with a code for programs and a message for people.
        traces: The data behind the figures. It is left out of results.json.
        ran_on: The hardware that the fit ran on, and its speed.
        unidentified: The terms, and perhaps the bias, that an aliased term is a combination of.
            Their coefficients include part of its effect, so they have no t, p or interval.
        formula: The formula of the model, if one was given.
        where: The condition that selected the rows, if one was given.
        loss: `mse`, `huber` or `quantile`.
        quantile: The quantile that was fitted, or None under the other losses.
        lasso: (targets,) The lasso alpha that was used, or 0 without that penalty.
        cv: The scores of cross-validation, if the user asked for folds.
        absorbed: For each absorbed column, its number of levels in the training rows.
        understated: The terms, and perhaps the bias, whose robust standard errors may be far too
            small. A note says why.
        val_data: The name of the table of `--data.val_path`, or None without that option.
        test_data: The same for `--data.test_path`.
        schema: How the columns became the terms. This and the next are left out of results.json.
        estimates: The analytic coefficients and their covariance, which tests are computed from.
    """

    data: str
    solver: str
    targets: list[str]
    terms: Sequence[str]
    columns: dict[str, str]
    reference_levels: dict[str, str]
    aliased: list[str]
    has_bias: bool
    ridge: Floats
    rows: dict[str, int]
    analytic: AnalyticResult
    sgd: SgdResult | None
    baseline: Scored
    gap: float | None
    coefficient_gap: float | None
    converged: bool | None
    notes: list[Note]
    traces: Traces = field(metadata={"json": False})
    ran_on: RanOn | None = None
    unidentified: list[str] = field(default_factory=list)
    formula: str | None = None
    where: str | None = None
    loss: str = "mse"
    quantile: float | None = None
    lasso: Floats = field(default_factory=lambda: np.zeros(0))
    cv: CrossValidation | None = None
    absorbed: dict[str, int] = field(default_factory=dict)
    understated: list[str] = field(default_factory=list)
    val_data: str | None = None
    test_data: str | None = None
    schema: Schema = field(default_factory=lambda: Schema((), ()), metadata={"json": False})
    estimates: Estimates = field(default_factory=Estimates.empty, metadata={"json": False})

    @property
    def has_classes(self) -> bool:
        """Whether the targets are the indicators of classes, so that the scores have `accuracy`."""
        return isinstance(self.analytic.train, ClassMetrics)

    def to_dict(self) -> dict[str, Any]:
        """Return the contents of results.json as plain values, with None for NaN and infinity.

        A wide fit with over 100,000 weights has None for `terms` and for each `weight`. The
        attributes of those names still have them, and so does `to_frame()`.
        """
        if not self.traces.is_wide:
            return {"format": FORMAT, **plain(self)}
        outline = {
            "term_counts": {name: len(terms) for name, terms in self.traces.groups.items()},
            "largest_terms": largest_terms_of_any_target(self),
        }
        if lists_weights(self):
            return {"format": FORMAT, **plain(self), **outline}
        return {
            "format": FORMAT_WITHOUT_WEIGHTS,
            **plain(self, omitted=("terms", "weight")),
            **outline,
            "coefficients": COEFFICIENTS_PARQUET,
        }

    def to_frame(self) -> pd.DataFrame:
        """Return the coefficients as a table, with one row for each target and term.

        The columns are `target`, `term`, `sgd`, `analytic`, `se`, `t`, `p`, `lower`, `upper`,
        `aliased` and `unidentified`. The last two say whether the term is in the list of that name:
        the 0 of an aliased term is not an estimate. The bias, if there is one, is each target's
        first row. A value that does not exist is NaN.
        """
        shape = (len(self.targets), 1 + len(self.terms))
        names = pd.Index([BIAS, *self.terms], dtype=object)

        columns: dict[str, NDArray[Any]] = {
            "target": np.broadcast_to(np.array(self.targets, dtype=object)[:, None], shape),
            "term": np.broadcast_to(names.to_numpy(), shape),
            "sgd": bias_and_weights(self, self.sgd),
            "analytic": bias_and_weights(self, self.analytic),
            **{name: bias_and_weights(self, self.analytic, f"_{name}") for name in STATISTICS},
            "aliased": np.broadcast_to(names.isin(self.aliased), shape),
            "unidentified": np.broadcast_to(names.isin(self.unidentified), shape),
        }
        first = 0 if self.has_bias else 1
        return pd.DataFrame({name: values[:, first:].ravel() for name, values in columns.items()})

    def summary(self) -> Summary:
        """Return the text that `print(results)` shows."""
        return Summary.of(self)

    # ---- The coefficients: a Series by term, or a DataFrame if there are several targets

    @property
    def params(self) -> ByTerm:
        """The analytic coefficients, with `(bias)` first. An aliased term has 0."""
        return by_term(self, bias_and_weights(self, self.analytic))

    @property
    def bse(self) -> ByTerm:
        """The standard errors of the coefficients."""
        return by_term(self, usable_errors(self))

    @property
    def tvalues(self) -> ByTerm:
        """The coefficients divided by their standard errors."""
        return by_term(self, bias_and_weights(self, self.analytic, "_t"))

    @property
    def pvalues(self) -> ByTerm:
        """The two-sided p-values of the coefficients."""
        return by_term(self, bias_and_weights(self, self.analytic, "_p"))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the `lower` and `upper` ends of each coefficient's interval at level 1 - alpha.

        With several targets, this table and those below are indexed by the target first.
        """
        return confidence_intervals(self, alpha)

    def cov_params(self) -> pd.DataFrame:
        """Return the covariance of the coefficients. If there is none, a warning says why."""
        frame = covariance_frame(self)
        if reason := self.estimates.why_no_covariance:
            message = f"There is no covariance, because {reason}."
            warn_of([Note("withheld", message)], stacklevel=2)
        return frame

    def plot_coefficients(self, keep: str | Sequence[str] | None = None) -> "Axes":
        """Plot the estimates and their 95% intervals, with each reference level at zero.

        Args:
            keep: A regular expression, or a list of them, that chooses the terms. By default every
                term is drawn, and the bias is not.
        """
        # This is imported late, because matplotlib is slow to import.
        from lit_linreg.engine.report.plots.estimates import plot_estimates

        return plot_estimates(self, keep)

    # ---- The whole fit: a number, or a Series with a value for each of several targets

    @property
    def nobs(self) -> int:
        """The number of training rows."""
        return self.rows["train"]

    @property
    def df_resid(self) -> float:
        """The training rows less the parameters, or NaN if the fit has no standard errors."""
        freedom = self.analytic.degrees_of_freedom
        return np.nan if freedom is None else freedom

    @property
    def rsquared(self) -> ByTarget:
        """The training R2. For least squares with no bias, it compares with predicting zero."""
        return by_target(self, r_squared(self))

    @property
    def rsquared_adj(self) -> ByTarget:
        """That R2, corrected for the number of parameters."""
        return by_target(self, self.analytic.adjusted_r2)

    @property
    def llf(self) -> ByTarget:
        """The log-likelihood. Like AIC and BIC, it is NaN but for unpenalised least squares."""
        return by_target(self, self.analytic.llf)

    @property
    def aic(self) -> ByTarget:
        """Akaike's information criterion."""
        return by_target(self, self.analytic.aic)

    @property
    def bic(self) -> ByTarget:
        """The Bayesian information criterion."""
        return by_target(self, self.analytic.bic)

    # ---- Tests, in the notation of `--analytic.test`. A warning says why a number is NaN.

    def t_test(self, expressions: str | Sequence[str]) -> pd.DataFrame:
        """Estimate and test combinations of the coefficients, such as "a + 2*b" or "a = b".

        Several are separated by commas, or given as a list. The table has a row for each, with the
        columns `estimate`, `se`, `t`, `p`, `lower` and `upper`. "a = b + 1" estimates a - b, and
        tests it against 1.
        """
        restrictions = parse_restrictions(expressions, self.schema, self._can_test_bias, "t_test")
        found = wald.t_tests(self.estimates, restrictions)
        warn_of(found.notes, stacklevel=2)
        return found.to_frame(self.targets, names=[each.text for each in restrictions])

    def f_test(self, equations: str | Sequence[str]) -> FTest:
        """Test equations together, such as "a = b = 0" or "a = 0, b = 1".

        The result is like an entry of `analytic.tests`, whose `f` and `p` have a value for each
        target.
        """
        hypothesis = parse_hypothesis(equations, self.schema, self._can_test_bias, "f_test")
        test, notes = wald.f_test(self.estimates, hypothesis)
        warn_of(notes, stacklevel=2)
        return test

    @property
    def _can_test_bias(self) -> bool:
        return self.has_bias and not self.absorbed

    if not TYPE_CHECKING:  # A type checker that saw this method would accept any misspelt name.

        def __getattr__(self, name: str) -> Any:
            """Say what to use in place of a name from statsmodels, or of one that the model has."""
            try:
                return object.__getattribute__(self, name)
            except AttributeError:
                refuse_with_our_name("model.results", name)
                raise

    # ---- Display

    def __repr__(self) -> str:
        return summary(self)

    def _repr_html_(self) -> str:
        """Return the summary as HTML, which a notebook shows in place of the text."""
        return as_html(summary_sections(self))
