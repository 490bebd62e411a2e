"""F tests: of the whole fit, of each factor, and of the user's hypotheses."""

from collections.abc import Sequence

import torch
from scipy import special
from torch import Tensor

from lit_linreg.errors import Note
from lit_linreg.linalg.rows import zeros
from lit_linreg.linalg.triangular import norms
from lit_linreg.solvers.problem import Problem
from lit_linreg.stats.covariance import Covariance, Wald
from lit_linreg.stats.findings import FTest
from lit_linreg.stats.hypotheses import Hypothesis
from lit_linreg.stats.identification import null_directions

ORTHOGONAL = 1e-8  # a smaller cosine than this is rounding error


def overall_f(problem: Problem, covariance: Covariance) -> Wald:
    """That every weight is zero."""
    if not problem.kept.any():
        return _absent(covariance)
    effects = covariance.fit.weight[:, problem.kept] @ problem.upper.T
    axes = torch.eye(covariance.coordinates.parameters, dtype=torch.float64)[:, int(problem.bias) :]
    involved = torch.cat([torch.tensor([False]), problem.kept])
    return covariance.wald_along(axes, effects, involved)


def f_tests(
    problem: Problem,
    covariance: Covariance,
    hypotheses: Sequence[Hypothesis],
    groups: dict[str, range],
) -> tuple[list[FTest], list[Note]]:
    """The user's, and then one for each factor of several terms."""
    null, tests, notes = null_directions(problem), [], []

    def record(text: str, wald: Wald, df: int, factor: str | None = None) -> None:
        f = wald.f.numpy()
        tests.append(FTest(text, f, df, special.fdtrc(df, covariance.t_freedom, f), factor))

    for hypothesis in hypotheses:
        contrasts = hypothesis.contrasts
        if ((contrasts @ null).abs() > ORTHOGONAL * (contrasts.abs() @ null.abs())).any():
            wald = _absent(covariance, "it is about terms that are aliased or not identified")
        else:
            wald = covariance.wald(contrasts, hypothesis.values)
        record(hypothesis.text, wald, len(contrasts))
        if wald.obstacle:
            notes.append(Note("not_tested", f"No test of {hypothesis.text}: {wald.obstacle}."))
    for factor, places in groups.items():
        if len(places) > 1:
            contrasts = _identified_contrasts(problem, null, places)
            wald = covariance.wald(contrasts) if len(contrasts) else _absent(covariance)
            record(f"{factor} = 0", wald, len(contrasts), factor)
    return tests, notes


def _identified_contrasts(problem: Problem, null: Tensor, places: range) -> Tensor:
    """All that the data can say of these terms. Its test compares with a fit without them."""
    own = slice(1 + places.start, 1 + places.stop)
    size = norms(problem.factor[:, places.start : places.stop])
    size = torch.where(size > 0, size, 1)
    blocked = null[own][:, null[own].any(0)] * size[:, None]  # with every term of length 1
    free = torch.eye(len(places), dtype=torch.float64)
    if blocked.shape[1]:
        axes, values, _ = torch.linalg.svd(blocked / norms(blocked))
        free = axes[:, int((values > ORTHOGONAL).sum()) :].T
    contrasts = zeros(len(free), len(null))
    contrasts[:, own] = free * size
    return contrasts


def _absent(covariance: Covariance, obstacle: str = "") -> Wald:
    return Wald(torch.full_like(covariance.residual_sd, torch.nan), obstacle)
