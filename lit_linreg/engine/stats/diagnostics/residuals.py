"""The checks of a least-squares fit. They ride on the scoring pass, and take none of their own.

Two checks of the residuals, summed in the scoring pass: Breusch-Pagan and RESET.

Each regresses something on the terms. In orthonormal coordinates that takes only its products
with them.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem
from lit_linreg.engine.stats.diagnostics.influence import MAX_AUTOMATIC_WORK, InfluenceSums
from lit_linreg.engine.stats.inference.aliased import unidentified
from lit_linreg.engine.stats.inference.covariance import (
    Covariance,
    Kind,
    UndefinedError,
    estimate_covariance,
)
from lit_linreg.engine.stats.records import InfluenceTable, ResidualTest
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing

SPANNED = 1e-9  # the terms leave less than this of the squares of a column that they explain
# In a large table every test rejects, so a note also needs the fault to be large.
SIGNIFICANT = 1e-3
UNEVEN = 0.5  # the standard deviation of the rows' fitted variances, over their mean
BENT = 0.05  # the share of the squared error that powers of the fitted value remove


@dataclass(frozen=True)
class Specification:
    breusch_pagan: ResidualTest
    reset: ResidualTest
    notes: list[Note]


class SpecificationSums:
    """With w the weights, e the residuals, f the fitted values and u = w e^2, all scaled."""

    def __init__(self, problem: Problem, rows: Rows, fit: Fit) -> None:
        moments, device = problem.moments, rows.ranks.device
        self._ranks, self._rows = rows.ranks, moments.rows
        self._mean_weight = moments.total_weight / moments.rows
        spread = norms(problem.factor @ fit.weight.T) / moments.total_weight**0.5
        self._f_unit = torch.where(spread > 0, spread, 1)[:, None].to(device)
        self._e_unit = problem.baseline.sqrt()[:, None].to(device)
        self._centre, self._y_centre = problem.centre.to(device), problem.y_centre.to(device)
        # Of [sqrt(w), sqrt(w) u, w f^2, w f^3] with [1, x - centre].
        self._products = rows.zeros(1 + 3 * rows.targets, 1 + rows.terms)
        # Of u, u^2, w f^4, w f^5, w f^6, w f^2 e and w f^3 e.
        self._sums = rows.zeros(7, rows.targets)

    def add(self, block: Batch, fitted: Tensor) -> None:
        e = (block.y - fitted).T / self._e_unit  # (k, n)
        f = (fitted - self._y_centre).T / self._f_unit
        square = f.square()
        cube = square * f
        u, root = e.square(), torch.ones_like(e[:1])
        columns = [root, u, square, cube]
        if block.weight is not None:
            weight = block.weight / self._mean_weight
            u, root = weight * u, weight.sqrt()[None]
            columns = [root, root * u, weight * square, weight * cube]
        w_square, w_cube = columns[2:]
        pairs = [(u, u), (w_square, square), (w_square, cube), (w_cube, cube)]
        pairs += [(w_square, e), (w_cube, e)]
        self._sums += torch.stack([u.sum(1), *(torch.linalg.vecdot(a, b) for a, b in pairs)])
        stacked, start = torch.cat(columns), 0
        self._products[:, 0] += stacked.sum(1)
        for piece in block.pieces():
            part = stacked[:, start : start + len(piece.x)]
            self._products[:, 1:] += part @ (piece.x - self._centre)
            start += len(piece.x)

    def result(self, covariance: Covariance, schema: Schema, robust: bool) -> Specification:
        """`robust` errors already allow for uneven noise. Every rank must call this."""
        products, sums = self._ranks.sum(self._products), self._ranks.sum(self._sums)
        along = products @ covariance.coordinates.basis * self._mean_weight**0.5
        u, square, cube = along[1:].unflatten(0, (3, -1))  # each (k, m)
        sums = sums.where(~covariance.exact, torch.nan)
        pagan, unevenness = _breusch_pagan(along[0], u, sums, self._rows)
        reset, bend = _reset(torch.stack([square, cube], 1), sums, covariance.degrees_of_freedom)
        notes = []
        if not robust and (found := _found(pagan, unevenness > UNEVEN, schema)):
            remedy = "try --analytic.standard_errors hc3"
            notes.append(Note("uneven_noise", f"Uneven noise (Breusch-Pagan{found}): {remedy}."))
        if found := _found(reset, bend > BENT, schema):
            remedy = "try log(), ns() or a*b in --data.formula"
            notes.append(Note("curved_residuals", f"The residuals bend (RESET{found}): {remedy}."))
        return Specification(pagan, reset, notes)


def _breusch_pagan(ones: Tensor, u: Tensor, sums: Tensor, rows: int) -> tuple[ResidualTest, Tensor]:
    """Koenker's form: rows x the R2 of u on the weighted terms and a constant."""
    mean = sums[0] / rows
    centred, constant = u - mean.outer(ones), ones / rows**0.5
    explained, df = centred.square().sum(1), len(ones) - 1
    if (outside := 1 - float(constant.square().sum())) > SPANNED:  # the constant adds a column
        explained += (centred @ constant).square() / outside
        df += 1
    total = sums[1] - rows * mean.square()
    defined = (total > SPANNED * sums[1]) & (df > 0)
    statistic = torch.where(defined, rows * explained / total, torch.nan).numpy()
    test = ResidualTest(
        statistic, torch.full(mean.shape, df).numpy(), special.chdtrc(df, statistic)
    )
    return test, (explained / rows).sqrt() / mean


def _reset(powers: Tensor, sums: Tensor, freedom: int) -> tuple[ResidualTest, Tensor]:
    """Ramsey's F for adding f^2 and f^3, by Frisch-Waugh-Lovell. `powers` is (k, 2, m)."""
    gram = sums[[2, 3, 3, 4]].T.unflatten(1, (2, 2))
    length = gram.diagonal(dim1=1, dim2=2).sqrt()  # (k, 2)
    left = (gram - powers @ powers.mT) / (length[:, None] * length[..., None])
    values, vectors = torch.linalg.eigh(left.nan_to_num(0, 0, 0))
    new = values > SPANNED
    along = ((sums[5:].T / length)[:, None] @ vectors)[:, 0]
    removed = torch.where(new, along.square() / values, 0).sum(1).minimum(sums[0])
    df = new.sum(1)
    statistic = (removed / df) / ((sums[0] - removed) / (freedom - df))
    statistic = statistic.where(df < freedom, torch.nan)
    p = special.fdtrc(df.numpy(), freedom - df.numpy(), statistic.numpy())
    return ResidualTest(statistic.numpy(), df.numpy(), p), removed / sums[0]


def _found(test: ResidualTest, large: Tensor, schema: Schema) -> str:
    """What a note says after the test's name, or nothing if no target needs a note."""
    places = ((test.p < SIGNIFICANT) & large.numpy()).nonzero()[0]
    if not len(places):
        return ""
    if len(schema.targets) > 1:
        return f", for {listing((schema.targets[place] for place in places), 3)}"
    return f" p {test.p[0]:.0e}" if test.p[0] > 1e-300 else " p < 1e-300"


InfluenceOption = bool | Literal["auto"]
HIGH_VIF = 25  # the standard error is then five times what it would be for an unrelated term


@dataclass(frozen=True)
class Checks:
    fields: dict[str, Any] = field(default_factory=dict)  # of `AnalyticResult`
    notes: list[Note] = field(default_factory=list)
    influence: InfluenceTable | None = None


class Diagnostics:
    def __init__(
        self, data: Dataset, problem: Problem, fit: Fit, influence: InfluenceOption
    ) -> None:
        self._data, self._problem, self._fit = data, problem, fit
        self._specification = SpecificationSums(problem, data.train, fit)
        self._influence = None
        affordable = problem.moments.rows * data.train.terms**2 <= MAX_AUTOMATIC_WORK
        if influence is True or (influence == "auto" and affordable):
            self._influence = InfluenceSums(
                data.train, problem, data.schema, keep_every_row=influence is True
            )

    def add(self, block: Batch, fitted: Tensor) -> Tensor | None:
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
