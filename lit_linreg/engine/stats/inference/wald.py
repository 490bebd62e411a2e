"""Wald tests: of the whole fit, of each factor, and of the user's own hypotheses."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import eigh, forward_solve, matmul, norms, qr, svd
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.stats.inference.aliased import null_directions
from lit_linreg.engine.stats.inference.combinations import (
    EXACT_FIT,
    INVALID_ERRORS,
    MEAT_TOO_LARGE,
    NOT_ESTIMABLE,
    ORTHOGONAL,
    UNDERSTATED_ERRORS,
    Estimates,
    Statistics,
    centre_contrasts,
    combine,
    estimate_combinations,
    is_estimable,
)
from lit_linreg.engine.stats.inference.covariance import Covariance
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis, Restriction
from lit_linreg.engine.stats.records import FTest
from lit_linreg.errors import Note, counted


@dataclass(frozen=True)
class WaldTest:
    """The outcome of a Wald test for each target.

    Attributes:
        f: (k,) The F statistic, or NaN where there is no test.
        df: The number of restrictions that were tested together.
        why_absent: The reason why there is no test, as a clause for a note. It is empty if the
            test exists, if there is nothing to test, or if the only reason is an exact fit.
    """

    f: Tensor
    df: int
    why_absent: str = ""


def overall_f_test(problem: Problem, covariance: Covariance) -> WaldTest:
    """Test the hypothesis that every weight is zero. The bias is left free."""
    if not problem.kept.any():
        return _no_test(covariance, df=0)
    identity = torch.eye(covariance.coordinates.parameters, dtype=torch.float64)
    return _test_along_axes(
        covariance,
        axes=identity[:, int(problem.bias) :],
        deviations=covariance.fit.weight[:, problem.kept] @ problem.upper.T,
        involved=torch.cat([torch.tensor([False]), problem.kept]),
    )


def f_tests(
    problem: Problem,
    covariance: Covariance,
    hypotheses: Sequence[Hypothesis],
    factors: dict[str, range],
) -> tuple[list[FTest], list[Note]]:
    """Test each of the user's hypotheses, and then that each factor's weights are all zero.

    `factors` has the indices of each factor's terms. A factor with a single term is skipped. The
    notes say why a hypothesis of the user's could not be tested.
    """
    null = null_directions(problem)
    tests = []
    notes = []
    for hypothesis in hypotheses:
        test = _test_hypothesis(covariance, hypothesis, null)
        entry = _with_p_value(test, covariance, hypothesis.text)
        tests.append(_with_estimate(entry, Estimates.of(covariance, null), hypothesis))
        if test.why_absent:
            message = f"There is no test of {hypothesis.text}, because {test.why_absent}."
            notes.append(Note("not_tested", message))
    for factor, terms in factors.items():
        if len(terms) > 1:
            test = _test_contrasts(covariance, _estimable_contrasts(problem, null, terms))
            tests.append(_with_p_value(test, covariance, f"{factor} = 0", factor))
    return tests, notes


def f_test(estimates: Estimates, hypothesis: Hypothesis) -> tuple[FTest, list[Note]]:
    """Test a hypothesis after the fit has ended. The notes say why F is NaN or doubtful."""
    covariance = estimates.covariance
    if covariance is None:
        f = np.full(len(estimates.fit.bias), np.nan)
        entry = FTest(hypothesis=hypothesis.text, f=f, df=len(hypothesis.contrasts), p=f.copy())
        reason = estimates.why_no_covariance
    else:
        test = _test_hypothesis(covariance, hypothesis, estimates.null)
        entry = _with_p_value(test, covariance, hypothesis.text)
        reason = test.why_absent or (EXACT_FIT if covariance.is_exact_fit.any() else "")
    notes = []
    if reason:
        notes.append(Note("withheld", f"There is no test of {hypothesis.text}, because {reason}."))
    is_tested = not np.isnan(entry.f).all()
    if covariance and is_tested and hypothesis.contrasts[:, covariance.understated].any():
        message = f"Do not trust the test of {hypothesis.text}, because {UNDERSTATED_ERRORS}."
        notes.append(Note("withheld", message))
    return _with_estimate(entry, estimates, hypothesis), notes


def zero_weights_test(covariance: Covariance, terms: range) -> WaldTest:
    """Test that the weights of these terms, none of which is aliased, are all zero."""
    identity = torch.eye(len(covariance.estimated), dtype=torch.float64)
    return _test_contrasts(covariance, identity[1 + terms.start : 1 + terms.stop])


def t_tests(estimates: Estimates, restrictions: Sequence[Restriction]) -> Statistics:
    """Return a t test of each equation in the weights, such as `area = 2 * rooms`."""
    return estimate_combinations(
        estimates,
        contrasts=torch.from_numpy(np.array([each.contrast for each in restrictions])),
        names=[each.text for each in restrictions],
        values=torch.tensor([each.value for each in restrictions], dtype=torch.float64),
        offsets=torch.tensor([each.offset for each in restrictions], dtype=torch.float64),
    )


def _with_estimate(entry: FTest, estimates: Estimates, hypothesis: Hypothesis) -> FTest:
    """Add the estimate and its interval to the test of a hypothesis that has one restriction."""
    if entry.df != 1:
        return entry
    found = t_tests(estimates, hypothesis.restrictions)
    is_untested = np.isnan(entry.f)
    return replace(
        entry,
        estimate=found.estimate[:, 0],
        se=np.where(is_untested, np.nan, found.se[:, 0]),
        lower=np.where(is_untested, np.nan, found.lower[:, 0]),
        upper=np.where(is_untested, np.nan, found.upper[:, 0]),
    )


def _test_hypothesis(covariance: Covariance, hypothesis: Hypothesis, null: Tensor) -> WaldTest:
    """Test a hypothesis if it is estimable, which means orthogonal to the `null` directions."""
    contrasts = hypothesis.contrasts
    if not is_estimable(contrasts, null, covariance.fit.centre).all():
        return _no_test(covariance, len(contrasts), NOT_ESTIMABLE)
    return _test_contrasts(covariance, contrasts, hypothesis.values)


def _estimable_contrasts(problem: Problem, null: Tensor, terms: range) -> Tensor:
    """Return a basis of the combinations of these terms' weights that the data determine.

    Each row is one combination, with a column for the bias and one for each term of the model.
    Testing that they are all zero is the same as comparing with a fit that lacks the terms.
    """
    coefficients = slice(1 + terms.start, 1 + terms.stop)
    lengths = norms(problem.factor[:, terms.start : terms.stop])
    lengths = torch.where(lengths > 0, lengths, 1)
    # The null directions that involve these terms, as if every term had length 1.
    undetermined = null[coefficients][:, null[coefficients].any(0)] * lengths[:, None]
    estimable = torch.eye(len(terms), dtype=torch.float64)
    if undetermined.shape[1]:
        axes, singular_values, _ = svd(undetermined / norms(undetermined), full_matrices=True)
        rank = int((singular_values > ORTHOGONAL).sum())
        estimable = axes[:, rank:].T
    contrasts = zeros(len(estimable), len(null))
    contrasts[:, coefficients] = estimable * lengths
    return contrasts


def _test_contrasts(
    covariance: Covariance, contrasts: Tensor, values: Tensor | float = 0.0
) -> WaldTest:
    """Test contrasts @ [bias, weight] = values. The rows of `contrasts` must be independent."""
    if not len(contrasts):
        return _no_test(covariance, df=0)
    coordinates = covariance.coordinates
    axes, upper = qr(matmul(centre_contrasts(contrasts, coordinates.centre), coordinates.basis).T)
    deviations = combine(covariance.fit, contrasts) - values  # (k, df)
    return _test_along_axes(
        covariance,
        axes=axes,
        deviations=forward_solve(upper, deviations.T).T,
        involved=contrasts.any(0),
    )


def _test_along_axes(
    covariance: Covariance, axes: Tensor, deviations: Tensor, involved: Tensor
) -> WaldTest:
    """Test a hypothesis that has been restated in orthonormal coordinates.

    Args:
        covariance: The covariance of the coefficients.
        axes: (m, df) Orthonormal directions that span the restrictions.
        deviations: (k, df) How far the fit is from the hypothesis along each direction.
        involved: (1 + p,) True for each coefficient that the hypothesis mentions.
    """
    df = axes.shape[1]
    is_exact_fit = covariance.is_exact_fit
    if not covariance.is_sandwich:
        f = deviations.square().sum(1) / covariance.residual_sd.square() / df
        return WaldTest(f.where(~is_exact_fit, torch.nan), df)

    meat = covariance.meat
    if meat is None:
        return _no_test(covariance, df, MEAT_TOO_LARGE)
    if covariance.clusters is not None and df >= covariance.clusters:
        clusters = counted(covariance.clusters, "cluster")
        return _no_test(
            covariance, df, f"{clusters} are too few to test {df:,} restrictions at once"
        )
    if (covariance.invalid & involved).any():
        return _no_test(covariance, df, INVALID_ERRORS)

    variances, eigenvectors = eigh(matmul(matmul(axes.T, meat), axes))
    f = ((deviations[:, None] @ eigenvectors)[:, 0].square() / variances).sum(1) / df
    is_singular = variances[:, 0] <= covariance.negligible_variance
    reason = "the covariance is singular" if (is_singular & ~is_exact_fit).any() else ""
    return WaldTest(f.where(~(is_singular | is_exact_fit), torch.nan), df, reason)


def _no_test(covariance: Covariance, df: int, reason: str = "") -> WaldTest:
    return WaldTest(torch.full_like(covariance.residual_sd, torch.nan), df, reason)


def _with_p_value(
    test: WaldTest, covariance: Covariance, text: str, factor: str | None = None
) -> FTest:
    f = test.f.numpy()
    p = special.fdtrc(test.df, covariance.t_freedom, f)
    return FTest(hypothesis=text, f=f, df=test.df, p=p, factor=factor)
