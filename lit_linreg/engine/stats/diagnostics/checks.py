"""The diagnostics of a plain least-squares fit: residual tests, collinearity and influence.

Their sums are collected during the scoring pass, so they need no pass of their own.
"""

from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.orthonormal import Orthonormal
from lit_linreg.engine.solvers.problem import Problem, ReferenceSolution
from lit_linreg.engine.stats.diagnostics.influence import InfluenceTracker
from lit_linreg.engine.stats.diagnostics.residuals import ResidualSums
from lit_linreg.engine.stats.inference.aliased import unidentified
from lit_linreg.engine.stats.inference.covariance import Covariance, covariance
from lit_linreg.engine.stats.inference.estimators import UndefinedError
from lit_linreg.engine.stats.inference.kinds import KindName
from lit_linreg.engine.stats.metrics import Array
from lit_linreg.engine.stats.plot_data import InfluenceTable
from lit_linreg.engine.stats.records import InfluentialRow, ResidualTest
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing

InfluenceOption = bool | Literal["auto"]

# With `influence="auto"`, leverage is computed only if rows x terms^2 is at most this.
MAX_AUTOMATIC_WORK = 1e10
# At this variance inflation factor, a standard error is five times that of an uncorrelated term.
HIGH_VIF = 25


@dataclass(frozen=True)
class Diagnostics:
    """The findings of a `FitChecker`. A check that was not made is None.

    `AnalyticResult` describes the fields that it has too.

    Attributes:
        influence_table: The influence of every training row, if the user asked for it.
        notes: A note for each fault that is large enough to matter.
    """

    vif: Array | None = None
    breusch_pagan: ResidualTest | None = None
    reset: ResidualTest | None = None
    influential: list[list[InfluentialRow]] | None = None
    influence_table: InfluenceTable | None = None
    notes: list[Note] = field(default_factory=list)


class FitChecker:
    """Collects sums from the training rows of a least-squares fit, and then gives `Diagnostics`.

    Args:
        data: The rows of the fit.
        problem: The problem, which must have the squared loss and no penalty.
        analytic: Its solution.
        influence: Whether to look for influential rows. `auto` does so if it is cheap. True also
            keeps a table of every training row.
    """

    def __init__(
        self,
        data: Dataset,
        problem: Problem,
        analytic: ReferenceSolution,
        influence: InfluenceOption,
    ) -> None:
        self._data = data
        self._problem = problem
        self._analytic = analytic
        self._residuals = ResidualSums(problem, data.train, analytic.fit)
        self._influence = None
        is_cheap = problem.moments.rows * data.train.terms**2 <= MAX_AUTOMATIC_WORK
        if influence is True or (influence == "auto" and is_cheap):
            self._influence = InfluenceTracker(
                data.train, problem, data.schema, keep_every_row=influence is True
            )

    def add(self, block: Batch, fitted: Tensor) -> Tensor | None:
        """Add training rows and their fitted values (n, k).

        Returns the rows' leverages (n,), or None if influence is not being computed.
        """
        self._residuals.add(block, fitted)
        return None if self._influence is None else self._influence.add(block, fitted)

    def result(self, mse: Tensor, kind: KindName) -> Diagnostics:
        """Finish the checks, given the fit's training MSE (k,). Every rank must call this.

        The statistics always use classical errors. The `kind` of errors that the user chose only
        decides whether uneven noise deserves a note.
        """
        data = self._data
        problem = self._problem
        try:
            classical = covariance(problem, data.train, self._analytic, "classical", mse=mse)
        except UndefinedError:  # No degrees of freedom remain, so there are no residuals to check.
            return Diagnostics()
        if classical.coordinates.parameters == 0:  # There is no bias, and every term is zero.
            return Diagnostics()

        tests = self._residuals.result(
            classical, data.schema, has_robust_errors=kind != "classical"
        )
        vif = _variance_inflation(problem, classical.coordinates)
        vif_notes = _vif_notes(vif, classical, data.schema) if problem.bias else []
        diagnostics = Diagnostics(
            vif=vif.numpy(),
            breusch_pagan=tests.breusch_pagan,
            reset=tests.reset,
            notes=tests.notes + vif_notes,
        )
        if self._influence is None:
            return diagnostics
        influence = self._influence.result(classical, data.provenance)
        return replace(
            diagnostics,
            influential=influence.influential,
            influence_table=influence.table,
            notes=diagnostics.notes + influence.notes,
        )


def _variance_inflation(problem: Problem, coordinates: Orthonormal) -> Tensor:
    """Return each term's VIF (p,), which is 1 / (1 - R2) of its regression on the other terms.

    It is NaN for the terms of an exact linear dependency.
    """
    vif = (coordinates.unit_errors[1:] * norms(problem.factor)).square()
    return vif.where(problem.kept & ~unidentified(problem)[1:], torch.nan)


def _vif_notes(vif: Tensor, classical: Covariance, schema: Schema) -> list[Note]:
    """Return a note on the terms whose VIF is high enough to leave their weight in doubt.

    A weight is in doubt if it is within two standard errors of zero for some target.
    """
    in_doubt = (classical.fit.weight.abs() < 2 * classical.errors[:, 1:]).any(0)
    terms = schema.terms
    names = [
        f"{terms[index]} ({float(vif[index]):,.0f})"
        for index in ((vif > HIGH_VIF) & in_doubt).nonzero()[:, 0].tolist()
        if _is_plain_column(terms[index], schema)
    ]
    if not names:
        return []
    message = (
        f"Nearly collinear, so the weights are blurred (VIF): {listing(names, 5)}. Drop one, or "
        "try --model.ridge auto."
    )
    return [Note("high_vif", message)]


def _is_plain_column(term: str, schema: Schema) -> bool:
    """Return whether a term is an untransformed column that no other term is made from.

    The levels of a factor, and the powers and products of a column, are collinear by design.
    """
    if all(column.name != term for column in schema.columns):
        return False
    return schema.formula is None or sum(term in name for name in schema.groups) == 1
