"""The statistics of instruments: whether they are strong enough, and agree with each other."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.array_types import Mask
from lit_linreg.engine.linalg.decompositions import back_solve, qr_r
from lit_linreg.engine.linalg.first_stage import FirstStage
from lit_linreg.engine.solvers.build import build_problem, rebuild_problem
from lit_linreg.engine.solvers.error_bounds import FEW_DIGITS
from lit_linreg.engine.solvers.least_squares import least_squares
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.problem import Fit, Problem, ReferenceSolution
from lit_linreg.engine.stats.inference.covariance import Covariance
from lit_linreg.engine.stats.inference.estimators import UndefinedError
from lit_linreg.engine.stats.inference.infer import Inference
from lit_linreg.engine.stats.inference.wald import zero_weights_test
from lit_linreg.engine.stats.records import FirstStageTest, ResidualTest
from lit_linreg.engine.store.dataset import Dataset, Instrumented
from lit_linreg.errors import Note, counted, listing

# This is Staiger and Stock's rule of thumb for the first stage's F.
WEAK_F = 10

# This is `covariance` with the kind of standard error, and that kind's settings, already given.
EstimateCovariance = Callable[..., Covariance]


@dataclass(frozen=True)
class InstrumentTests:
    """The fields of `AnalyticResult` about instruments, and their notes. The default has none."""

    first_stage: list[FirstStageTest] | None = None
    sargan: ResidualTest | None = None
    notes: list[Note] = field(default_factory=list)


def check_instruments(
    data: Dataset, fit: Fit, mse: Tensor, inference: Inference, estimate: EstimateCovariance
) -> InstrumentTests:
    """Test the instruments of a fit, if it has any. Every rank must call this.

    A sandwich takes one pass over the rows for all the instrumented terms together.

    Args:
        data: The rows of the fit.
        fit: The analytic fit.
        mse: (k,) Its mean squared error on the training rows, with the actual terms.
        inference: Its standard errors.
        estimate: The function that gave their covariance, which the first stage then uses too.
    """
    instrumented = data.instrumented
    if instrumented is None:
        return InstrumentTests()
    stage = instrumented.stage
    terms = data.schema.terms[stage.instrumented.start :]
    first_stage, notes = _first_stage_tests(instrumented, list(terms), estimate)
    sargan = None
    if inference.standard_errors == "classical" and inference.residual_sd is not None:
        sargan = _sargan_test(stage, fit, mse, is_exact_fit=inference.residual_sd == 0)
    return InstrumentTests(first_stage, sargan, _weakness_notes(first_stage) + notes)


def on_actual_terms(problem: Problem, data: Dataset) -> Problem:
    """Return the problem with the actual terms in place of any fitted ones, to describe them."""
    if data.instrumented is None:
        return problem
    return rebuild_problem(problem, data.instrumented.stage.actual_moments())


def _first_stage_tests(
    instrumented: Instrumented, terms: list[str], estimate: EstimateCovariance
) -> tuple[list[FirstStageTest], list[Note]]:
    """Return the test of each instrumented term, and notes if the tests are missing or doubtful."""
    stage = instrumented.stage
    count = len(terms)
    instruments = len(stage.used_instruments)
    combinations = torch.eye(count, dtype=torch.float64)
    if count > 1:
        combinations = torch.cat([combinations, _conditional_combinations(stage)], dim=1)
    f, p, notes = _test_instruments_on(combinations, instrumented, estimate)
    # Fitting the other instrumented terms uses up one instrument for each of them.
    conditional_f = f[count:] * instruments / (instruments - count + 1)
    tests = [
        FirstStageTest(
            term=term,
            f=float(f[index]),
            df=instruments,
            p=float(p[index]),
            conditional_f=float(conditional_f[index]) if count > 1 else None,
        )
        for index, term in enumerate(terms)
    ]
    return tests, notes


def _conditional_combinations(stage: FirstStage) -> Tensor:
    """Return the matrix (e, e) that turns each instrumented term into its residual on the others.

    That residual is from 2SLS. Sanderson and Windmeijer's conditional F tests whether the
    instruments still predict it. If G is the Gram matrix of the fitted terms beyond the controls,
    column j of G's inverse holds the multiples of the terms in residual j, up to a factor.
    """
    upper = qr_r(stage.explained_by_instruments())
    root = back_solve(upper, torch.eye(len(upper), dtype=torch.float64))
    inverse = root @ root.T
    return inverse / inverse.diagonal()


def _test_instruments_on(
    combinations: Tensor, instrumented: Instrumented, estimate: EstimateCovariance
) -> tuple[Tensor, Tensor, list[Note]]:
    """Regress each column of E @ `combinations` on the controls and the instruments.

    Return Wald's F and p for the hypothesis that the instruments have no weight, and notes on any
    reason to doubt them. F is infinite where the regression is exact.
    """
    stage = instrumented.stage
    on_device = combinations.to(instrumented.rows.ranks.device)
    rows = instrumented.rows.map(
        partial(instrumented.convert.first, combinations=on_device),
        terms=len(stage.regressors),
        targets=combinations.shape[1],
    )
    problem = build_problem(stage.regression_moments(combinations), Objective(bias=stage.bias))
    solution = least_squares(problem, rows, counts_digits=False)
    absorption = instrumented.absorption
    if absorption is not None:
        absorption = replace(
            absorption,
            in_one_row=absorption.in_one_row[stage.regressors],
            in_one_cluster=absorption.in_one_cluster[stage.regressors],
        )
    notes = _few_digits_notes(solution)
    try:
        covariance = estimate(
            problem, rows, solution, mse=solution.objective, absorption=absorption
        )
    except UndefinedError as reason:
        missing = torch.full_like(solution.objective, torch.nan)
        return missing, missing, notes + _untested_notes(str(reason))
    count = len(stage.used_instruments)
    test = zero_weights_test(covariance, range(rows.terms - count, rows.terms))
    f = test.f.masked_fill(covariance.is_exact_fit, torch.inf)
    p = torch.from_numpy(special.fdtrc(test.df, covariance.t_freedom, f.numpy()))
    if f.isnan().any():
        notes += _untested_notes(test.why_absent)
    elif covariance.understated[-count:].any():
        notes += _untested_notes("an instrument depends on a single row, cluster or span of time")
    return f, p, notes


def _sargan_test(
    stage: FirstStage, fit: Fit, mse: Tensor, is_exact_fit: Mask
) -> ResidualTest | None:
    """Return Sargan's test of the spare instruments, or None if there are none to spare.

    The statistic is n R2 from regressing the residuals on the controls and the instruments. Each
    absorbed effect takes one from n, or a short panel would reject valid instruments too often.
    """
    spare = len(stage.used_instruments) - len(stage.instrumented)
    if not spare:
        return None
    moments = stage.moments
    r2 = stage.explained_residual_squares(fit.weight) / (mse * moments.total_weight)
    statistic = np.where(is_exact_fit, np.nan, (moments.rows - moments.absorbed) * r2.numpy())
    return ResidualTest(
        statistic=statistic, df=np.full_like(statistic, spare), p=special.chdtrc(spare, statistic)
    )


def _weakness_notes(tests: list[FirstStageTest]) -> list[Note]:
    weak = []
    for test in tests:
        if test.f < WEAK_F:
            weak.append(f"{test.term} (first-stage F {test.f:.3g})")
        elif test.conditional_f is not None and test.conditional_f < WEAK_F:
            weak.append(f"{test.term} (conditional F {test.conditional_f:.3g})")
    if not weak:
        return []
    message = (
        "The weights, p-values and intervals cannot be trusted, because the instruments are weak "
        f"for {listing(weak)}. With an F under {WEAK_F}, the weights are biased towards those of "
        "ordinary least squares."
    )
    return [Note("weak_instruments", message)]


def _untested_notes(reason: str) -> list[Note]:
    message = (
        f"The instruments may be weak. The first-stage F test cannot check this, because {reason}."
    )
    return [Note("weak_instruments", message)]


def _few_digits_notes(solution: ReferenceSolution) -> list[Note]:
    if not solution.term_digits < FEW_DIGITS:
        return []
    message = (
        f"The first stage is reliable to only about {counted(int(solution.term_digits), 'digit')}. "
        "The controls and the instruments are nearly collinear, or they vary little compared with "
        "their size. Centre or drop some of them."
    )
    return [Note("few_digits", message)]
