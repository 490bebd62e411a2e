"""The checks of a least-squares fit. They ride on the scoring pass, and take none of their own."""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

from lit_linreg.errors import Note, listing
from lit_linreg.linalg.rows import Block
from lit_linreg.linalg.triangular import norms
from lit_linreg.solvers.orthonormal import Orthonormal
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.stats.covariance import Covariance, Kind, UndefinedError, estimate_covariance
from lit_linreg.stats.identification import unidentified
from lit_linreg.stats.influence import MOST_AUTOMATIC_WORK, InfluenceSums
from lit_linreg.stats.specification import SpecificationSums
from lit_linreg.stats.traces import InfluenceTable
from lit_linreg.terms.prepared import Prepared
from lit_linreg.terms.schema import Schema

InfluenceOption = bool | Literal["auto"]
HIGH_VIF = 25  # the standard error is then five times what it would be for an unrelated term


@dataclass(frozen=True)
class Checks:
    fields: dict[str, Any] = field(default_factory=dict)  # of `AnalyticResult`
    notes: list[Note] = field(default_factory=list)
    influence: InfluenceTable | None = None


class Diagnostics:
    def __init__(
        self, data: Prepared, problem: Problem, fit: Fit, influence: InfluenceOption
    ) -> None:
        self._data, self._problem, self._fit = data, problem, fit
        self._specification = SpecificationSums(problem, data.train, fit)
        self._influence = None
        affordable = problem.moments.rows * data.train.terms**2 <= MOST_AUTOMATIC_WORK
        if influence is True or (influence == "auto" and affordable):
            self._influence = InfluenceSums(
                data.train, problem, data.schema, keep_every_row=influence is True
            )

    def add(self, block: Block, fitted: Tensor) -> Tensor | None:
        """Take in training rows and their fitted values. Returns their leverages, if wanted."""
        self._specification.add(block, fitted)
        return None if self._influence is None else self._influence.add(block, fitted)

    def result(self, mse: Tensor, kind: Kind) -> Checks:
        """The checks are the classical ones, whatever the `kind` of errors. For every rank."""
        data, problem = self._data, self._problem
        try:
            classical = estimate_covariance(problem, data.train, self._fit, mse, "classical")
        except UndefinedError:  # there are no residuals to check
            return Checks()
        if classical.coordinates.parameters == 0:  # no bias, and every term is zero
            return Checks()
        tests = self._specification.result(classical, data.schema, robust=kind != "classical")
        vif = _variance_inflation(problem, classical.coordinates)
        fields = {"vif": vif.numpy(), "breusch_pagan": tests.breusch_pagan, "reset": tests.reset}
        notes = tests.notes + (_vif_notes(vif, classical, data.schema) if problem.bias else [])
        if self._influence is None:
            return Checks(fields, notes)
        found = self._influence.result(classical, data.provenance)
        return Checks(fields | {"influential": found.influential}, notes + found.notes, found.table)


def _variance_inflation(problem: Problem, coordinates: Orthonormal) -> Tensor:
    """1 / (1 - R2) of each term on the others; NaN for those of an exact dependency."""
    vif = (coordinates.unit_errors[1:] * norms(problem.factor)).square()
    return vif.where(problem.kept & ~unidentified(problem)[1:], torch.nan)


def _vif_notes(vif: Tensor, classical: Covariance, schema: Schema) -> list[Note]:
    """Only where it costs something: the weight is within two standard errors of zero."""
    unsure = (classical.fit.weight.abs() < 2 * classical.errors[:, 1:]).any(0)
    terms = schema.terms
    found = [
        f"{terms[place]} ({float(vif[place]):,.0f})"
        for place in ((vif > HIGH_VIF) & unsure).nonzero()[:, 0].tolist()
        if _stands_alone(terms[place], schema)
    ]
    if not found:
        return []
    message = (
        f"Nearly collinear, so the weights are blurred (VIF): {listing(found, 5)}. Drop one, or "
        "try --model.ridge auto."
    )
    return [Note("high_vif", message)]


def _stands_alone(term: str, schema: Schema) -> bool:
    """A factor's levels, and the powers and products of a column, are collinear by design."""
    if all(column.name != term for column in schema.columns):
        return False
    return schema.formula is None or sum(term in name for name in schema.groups) == 1
