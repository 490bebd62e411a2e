"""The diagnostics of plain least squares: collinearity, uneven noise, curvature and influence.

`FitChecker` runs them all. Their sums are collected during the scoring pass, so they need no pass
of their own. The search for influential rows is in `influence.py`.
"""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from scipy import special
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.decompositions import norms
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.stats.diagnostics.influence import InfluenceTracker
from lit_linreg.engine.stats.inference.aliased import unidentified
from lit_linreg.engine.stats.inference.combinations import Statistics
from lit_linreg.engine.stats.inference.covariance import Covariance, covariance
from lit_linreg.engine.stats.inference.estimators import UndefinedError
from lit_linreg.engine.stats.inference.kinds import KindName
from lit_linreg.engine.stats.plot_data import InfluenceTable
from lit_linreg.engine.stats.records import InfluentialRow, ResidualTest
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.engine.terms.tensor_expressions import columns_in
from lit_linreg.errors import Note, listing

InfluenceOption = bool | Literal["auto"]

# With `influence="auto"`, leverage is computed only if rows x terms^2 is at most this.
MAX_AUTOMATIC_WORK = 1e10
# At this variance inflation factor, a standard error is five times that of an uncorrelated term.
HIGH_VIF = 25


@dataclass(frozen=True)
class Diagnostics:
    """The findings of a `FitChecker`. A check that was not made is None.

    See `AnalyticResult` for the fields that are not listed here.

    Attributes:
        influence_table: The influence of every training row, if the user asked for it.
        notes: A note for each fault that is large enough to matter.
    """

    vif: Floats | None = None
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

    @property
    def leverage_coordinates(self) -> Orthonormal | None:
        """The coordinates that give the leverages for `add`, or None if it needs no leverages."""
        return None if self._influence is None else self._influence.coordinates

    def add(self, block: Batch, fitted: Tensor, leverage: Tensor | None) -> None:
        """Add training rows with their fitted values (n, k) and any leverages (n,)."""
        self._residuals.add(block, fitted)
        if self._influence is not None:
            assert leverage is not None
            self._influence.add(block, fitted, leverage)

    def result(self, mse: Tensor, kind: KindName, reported: Statistics | None) -> Diagnostics:
        """Finish the checks. Every rank must call this.

        The statistics always use classical errors. A note that speaks of standard errors uses those
        that the user sees.

        Args:
            mse: (k,) The fit's MSE on the training rows.
            kind: The kind of standard error that the user chose.
            reported: The coefficients' statistics under that kind, or None if it gave none.
        """
        data = self._data
        problem = self._problem
        try:
            classical = covariance(problem, data.train, self._analytic, "classical", mse=mse)
        except UndefinedError:  # No degrees of freedom remain, so there are no residuals to check.
            return Diagnostics()
        if classical.coordinates.parameters == 0:  # There is no bias, and every term is zero.
            return Diagnostics()

        shown_errors = _shown_errors(reported, classical)
        influence = None
        if self._influence is not None:
            influence = self._influence.result(classical, shown_errors, data.provenance)
        # HC3 is undefined if a row has leverage 1, so it is advised only if that is ruled out.
        allows_hc3 = influence is not None and not influence.has_full_leverage
        robust_kind = _kind_for_uneven_noise(data, allows_hc3=allows_hc3)
        tests = self._residuals.result(
            classical, data.schema, advised_kind=robust_kind if kind == "classical" else None
        )
        vif = _variance_inflation(problem, classical.coordinates)
        vif_notes = _vif_notes(vif, classical, shown_errors, data.schema) if problem.bias else []
        diagnostics = Diagnostics(
            vif=vif.numpy(),
            breusch_pagan=tests.breusch_pagan,
            reset=tests.reset,
            notes=tests.notes + vif_notes,
        )
        if influence is None:
            return diagnostics
        return replace(
            diagnostics,
            influential=influence.influential,
            influence_table=influence.table,
            notes=diagnostics.notes + influence.notes,
        )


def _kind_for_uneven_noise(data: Dataset, allows_hc3: bool) -> KindName:
    """Return the kind of standard error that the note on uneven noise recommends.

    Other notes recommend Newey-West errors for data with time, and clustered errors for data with
    clusters. Both kinds also allow for uneven noise, so this note recommends the same.
    """
    if data.schema.timeline is not None:
        return "hac"
    if data.provenance.clusters:
        return "cluster"
    return "hc3" if allows_hc3 else "hc1"


def _shown_errors(reported: Statistics | None, classical: Covariance) -> Tensor:
    """Return the weights' standard errors (k, p) that the summary shows, and NaN for others."""
    if reported is None:
        return torch.full_like(classical.fit.weight, torch.nan)
    is_withheld = torch.from_numpy(reported.t).isnan()
    return torch.from_numpy(reported.se).masked_fill(is_withheld, torch.nan)[:, 1:]


def _variance_inflation(problem: Problem, coordinates: Orthonormal) -> Tensor:
    """Return each term's VIF (p,), which is 1 / (1 - R2) of its regression on the other terms.

    It is NaN for the terms of an exact linear dependency.
    """
    vif = (coordinates.unit_errors[1:] * norms(problem.factor)).square()
    return vif.where(problem.kept & ~unidentified(problem)[1:], torch.nan)


def _vif_notes(
    vif: Tensor, classical: Covariance, shown_errors: Tensor, schema: Schema
) -> list[Note]:
    """Return a note on the terms whose VIF is high enough to leave their weight in doubt.

    A weight is in doubt if it is within two standard errors of zero for some target. The
    classical error stands in for one that is not shown.
    """
    errors = torch.where(shown_errors.isnan(), classical.errors[:, 1:], shown_errors)
    in_doubt = (classical.fit.weight.abs() < 2 * errors).any(0)
    terms = schema.terms
    plain_columns = _plain_columns(schema)
    names = [
        f"{terms[index]} ({float(vif[index]):,.0f})"
        for index in ((vif > HIGH_VIF) & in_doubt).nonzero()[:, 0].tolist()
        if terms[index] in plain_columns
    ]
    if not names:
        return []
    message = (
        "Some weights are imprecise, because their terms are nearly collinear. Variance inflation "
        f"factors (VIF): {listing(names, 5)}. Drop one of these terms, or try --model.ridge auto."
    )
    return [Note("high_vif", message)]


def _plain_columns(schema: Schema) -> set[str]:
    """Return the names of the columns that only a single product of the formula reads.

    A term with such a name is an untransformed column that no other term is made from. The levels
    of a factor, and the powers and products of a column, are collinear by design.
    """
    formula = schema.effective_formula
    columns_of = {factor.name: columns_in(factor.value) for factor in formula.factors}
    uses = Counter(
        column for product in formula.products for name in product for column in columns_of[name]
    )
    return {column for column, count in uses.items() if count == 1}


# ---- Tests of the residuals
#
# Breusch-Pagan tests for uneven noise, and Ramsey's RESET for curvature. Each is an auxiliary
# regression on the terms. In orthonormal coordinates such a regression needs only inner products
# with the terms, which can be summed a block at a time.
#
# Below, w is a row's weight, e its residual and f its fitted value, each scaled to a size of about
# 1. The weighted squared residual w e^2 is called u.

# A column lies in the span of the terms if they leave less than this fraction of its squares.
SPAN_TOLERANCE = 1e-9

# In a large table every test rejects, so a note needs both a small p-value and a large effect.
WARNING_LEVEL = 1e-3
# Breusch-Pagan's effect is the standard deviation of the rows' fitted variances, over their mean.
MIN_UNEVENNESS = 0.5
# RESET's effect is the fraction of the squared error that powers of the fitted value remove.
MIN_CURVATURE = 0.05


@dataclass(frozen=True)
class ResidualTests:
    """The two tests, and a note for each one that found a fault large enough to matter."""

    breusch_pagan: ResidualTest
    reset: ResidualTest
    notes: list[Note]


class _RowSums(NamedTuple):
    """Sums over the rows, each shaped (k,). For example, `w_f2_e` is the sum of w f^2 e."""

    u: Tensor
    u2: Tensor
    w_f4: Tensor
    w_f5: Tensor
    w_f6: Tensor
    w_f2_e: Tensor
    w_f3_e: Tensor


class ResidualSums:
    """Collects the sums that the Breusch-Pagan and RESET tests of a least-squares fit need."""

    def __init__(self, problem: Problem, rows: Rows, fit: Fit) -> None:
        moments = problem.moments
        device = rows.ranks.device
        self._ranks = rows.ranks
        self._row_count = moments.rows
        self._mean_weight = moments.total_weight / moments.rows
        fitted_sd = norms(problem.factor @ fit.weight.T) / moments.total_weight**0.5
        self._f_unit = torch.where(fitted_sd > 0, fitted_sd, 1)[:, None].to(device)
        self._e_unit = problem.baseline.sqrt()[:, None].to(device)
        self._centre = problem.centre.to(device)
        self._y_centre = problem.y_centre.to(device)
        # The inner products of [sqrt(w), sqrt(w) u, w f^2, w f^3] with [1, x - centre].
        self._products = rows.zeros(1 + 3 * rows.targets, 1 + rows.terms)
        self._sums = rows.zeros(len(_RowSums._fields), rows.targets)

    def add(self, block: Batch, fitted: Tensor) -> None:
        """Add a block of training rows and their fitted values, (n, k)."""
        e = (block.y - fitted).T / self._e_unit  # (k, n)
        f = (fitted - self._y_centre).T / self._f_unit
        f2 = f.square()
        f3 = f2 * f
        if block.weight is None:
            u = e.square()
            w_f2 = f2
            w_f3 = f3
            columns = torch.cat([torch.ones_like(e[:1]), u, w_f2, w_f3])
        else:
            w = block.weight / self._mean_weight
            root_w = w.sqrt()[None]
            u = w * e.square()
            w_f2 = w * f2
            w_f3 = w * f3
            columns = torch.cat([root_w, root_w * u, w_f2, w_f3])

        dot = torch.linalg.vecdot
        block_sums = _RowSums(
            u=u.sum(1),
            u2=dot(u, u),
            w_f4=dot(w_f2, f2),
            w_f5=dot(w_f2, f3),
            w_f6=dot(w_f3, f3),
            w_f2_e=dot(w_f2, e),
            w_f3_e=dot(w_f3, e),
        )
        self._sums += torch.stack(block_sums)

        self._products[:, 0] += columns.sum(1)
        start = 0
        for piece in block.pieces():
            stop = start + len(piece.x)
            self._products[:, 1:] += _short_product(columns[:, start:stop], piece.x - self._centre)
            start = stop

    def result(
        self, classical: Covariance, schema: Schema, advised_kind: KindName | None
    ) -> ResidualTests:
        """Return both tests, given the fit's classical covariance. Every rank must call this.

        The note on uneven noise recommends `advised_kind`. That is None if the fit has robust
        standard errors, which already allow for uneven noise, so that it draws no note.
        """
        products = self._ranks.sum(self._products)
        sums = _RowSums(*self._ranks.sum(self._sums).where(~classical.is_exact_fit, torch.nan))
        # Each column's projection on the weighted terms, in orthonormal coordinates.
        projections = products @ classical.coordinates.basis * self._mean_weight**0.5
        u, f2, f3 = projections[1:].unflatten(0, (3, -1))  # each (k, m)
        breusch_pagan, unevenness = _breusch_pagan(projections[0], u, sums, self._row_count)
        reset, curvature = _reset(torch.stack([f2, f3], 1), sums, classical.degrees_of_freedom)

        notes = []
        evidence = _describe_evidence(breusch_pagan, unevenness > MIN_UNEVENNESS, schema)
        if evidence and advised_kind is not None:
            message = (
                "The noise is larger in some rows than in others, so the standard errors may be "
                f"wrong (Breusch-Pagan test, {evidence}). Try --analytic.standard_errors "
                f"{advised_kind}."
            )
            notes.append(Note("uneven_noise", message))
        evidence = _describe_evidence(reset, curvature > MIN_CURVATURE, schema)
        if evidence:
            message = (
                f"The relationship looks curved, not straight (RESET test, {evidence}). Try other "
                "terms in --data.formula, such as log(), ns() or a*b."
            )
            notes.append(Note("curved_residuals", message))
        return ResidualTests(breusch_pagan=breusch_pagan, reset=reset, notes=notes)


def _short_product(vectors: Tensor, x: Tensor) -> Tensor:
    """Return vectors @ x, for a few vectors (m, n) and rows x (n, p).

    If x is laid out by column, as a table's rows are, BLAS takes half as long over the transposes.
    """
    is_column_major = x.stride(1) > 1
    return (x.T @ vectors.T).T if is_column_major else vectors @ x


def _breusch_pagan(
    projected_ones: Tensor, projected_u: Tensor, sums: _RowSums, row_count: int
) -> tuple[ResidualTest, Tensor]:
    """Return Koenker's form of the Breusch-Pagan test, and the size (k,) of the unevenness.

    The statistic is the number of rows times the R2 of u, the weighted squared residual, on the
    weighted terms and a constant. `projected_ones` (m,) and `projected_u` (k, m) are the
    projections of a column of ones and of u on the weighted terms.
    """
    mean_u = sums.u / row_count
    centred_u = projected_u - mean_u.outer(projected_ones)
    explained = centred_u.square().sum(1)
    df = len(projected_ones) - 1
    unit_constant = projected_ones / row_count**0.5
    constant_outside_span = 1 - float(unit_constant.square().sum())
    if constant_outside_span > SPAN_TOLERANCE:  # The constant is then a regressor of its own.
        explained += (centred_u @ unit_constant).square() / constant_outside_span
        df += 1
    total = sums.u2 - row_count * mean_u.square()
    is_defined = (total > SPAN_TOLERANCE * sums.u2) & (df > 0)
    statistic = torch.where(is_defined, row_count * explained / total, torch.nan).numpy()
    test = ResidualTest(
        statistic=statistic,
        df=torch.full(mean_u.shape, df).numpy(),
        p=special.chdtrc(df, statistic),
    )
    return test, (explained / row_count).sqrt() / mean_u


def _reset(
    projected_powers: Tensor, sums: _RowSums, degrees_of_freedom: int
) -> tuple[ResidualTest, Tensor]:
    """Return Ramsey's F test for adding the square and cube of the fitted values to the terms.

    The second value (k,) is the fraction of the squared error that those two powers remove.
    `projected_powers` (k, 2, m) holds the projections of the two powers on the weighted terms. By
    the Frisch-Waugh-Lovell theorem, only the parts of the powers outside the terms' span matter.
    """
    gram = torch.stack([sums.w_f4, sums.w_f5, sums.w_f5, sums.w_f6]).T.unflatten(1, (2, 2))
    lengths = gram.diagonal(dim1=1, dim2=2).sqrt()  # (k, 2)
    gram_outside_span = gram - projected_powers @ projected_powers.mT
    gram_outside_span = gram_outside_span / (lengths[:, None] * lengths[..., None])
    eigenvalues, eigenvectors = torch.linalg.eigh(gram_outside_span.nan_to_num(0, 0, 0))
    is_new_direction = eigenvalues > SPAN_TOLERANCE
    with_residual = torch.stack([sums.w_f2_e, sums.w_f3_e]).T / lengths
    along_eigenvectors = (with_residual[:, None] @ eigenvectors)[:, 0]
    removed = torch.where(is_new_direction, along_eigenvectors.square() / eigenvalues, 0)
    removed = removed.sum(1).minimum(sums.u)

    df = is_new_direction.sum(1)
    statistic = (removed / df) / ((sums.u - removed) / (degrees_of_freedom - df))
    statistic = statistic.where(df < degrees_of_freedom, torch.nan)
    p = special.fdtrc(df.numpy(), degrees_of_freedom - df.numpy(), statistic.numpy())
    return ResidualTest(statistic=statistic.numpy(), df=df.numpy(), p=p), removed / sums.u


def _describe_evidence(test: ResidualTest, is_large: Tensor, schema: Schema) -> str:
    """Return the text that follows a test's name in its note, or "" if no note is needed.

    The text is the p-value for a single target, and otherwise the names of the targets at fault.
    """
    at_fault = ((test.p < WARNING_LEVEL) & is_large.numpy()).nonzero()[0]
    if not len(at_fault):
        return ""
    if len(schema.targets) > 1:
        return f"for {listing((schema.targets[target] for target in at_fault), 3)}"
    return f"p = {test.p[0]:.0e}" if test.p[0] > 1e-300 else "p < 1e-300"
