"""Leverage and Cook's distance: finding the training rows that move a least-squares fit most.

The rows arrive a block at a time, so only a short list of the most influential ones is kept for
each target, unless the user asks for a table of every row.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.solvers.problem import Orthonormal, Problem
from lit_linreg.engine.stats.inference.aliased import unidentified
from lit_linreg.engine.stats.inference.covariance import Covariance
from lit_linreg.engine.stats.inference.sandwich import FULL_LEVERAGE_TOLERANCE
from lit_linreg.engine.stats.plot_data import InfluenceTable
from lit_linreg.engine.stats.records import InfluentialRow
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note

# The results list this many rows for each target.
REPORTED_ROWS = 5
# The note's row is chosen from this many rows of greatest Cook's distance for each target.
CANDIDATES = 32
# The note ignores a factor with more terms than this. Single rows are bound to move rare levels.
MAX_WATCHED_LEVELS = 10
# A row of leverage 1 is said to decide a weight if its `Candidate.sensitivity` is above this.
DECISIVE_SENSITIVITY = 0.5


@dataclass(frozen=True)
class Influence:
    """The influential rows of a fit.

    Attributes:
        influential: For each target, the rows of greatest Cook's distance, the greatest first.
        table: The influence of every row. It is None unless it was asked for and this is rank 0.
        notes: A note on the one row that moves a weight most, if it moves it far.
        has_full_leverage: Whether any training row has leverage 1.
    """

    influential: list[list[InfluentialRow]]
    table: InfluenceTable | None
    notes: list[Note]
    has_full_leverage: bool


class Candidate(NamedTuple):
    """A row that may be influential for one target.

    Tables of candidates are tensors (rows, k, fields), so every field is a float.

    Attributes:
        priority: What the table is sorted by. It is Cook's distance times a factor that all rows
            share, or -1 where that is undefined. In the table of rows of leverage 1, it is the
            sensitivity.
        row: The row's index among the input rows that were not dropped or excluded.
        residual: The target less its fitted value.
        weight: The row's sample weight.
        leverage: The row's leverage.
        term: The index of the term whose coefficient the row moves most, in classical standard
            errors. Terms that are aliased, not identified or in a long factor are ignored.
        sensitivity: How many classical standard errors that coefficient moves if the row is left
            out, for a leave-one-out residual of one standard deviation.
    """

    priority: float
    row: float
    residual: float
    weight: float
    leverage: float
    term: float
    sensitivity: float

    def standardized_residual(self, residual_sd: float) -> float:
        """Return the residual divided by its own standard error (internally studentised)."""
        return float(self.residual * self.weight**0.5 / residual_sd / (1 - self.leverage) ** 0.5)

    def standard_errors_moved(self, residual_sd: float) -> float:
        """Return how many classical errors the weight of `term` moves if this row is left out."""
        leave_one_out = self.residual * self.weight**0.5 / residual_sd / (1 - self.leverage)
        return float(self.sensitivity * abs(leave_one_out))


_PRIORITY = Candidate._fields.index("priority")
_ROW = Candidate._fields.index("row")
_SENSITIVITY = Candidate._fields.index("sensitivity")


class InfluenceTracker:
    """Follows the most influential rows while the training rows are read.

    Args:
        rows: The training rows, of which only the shape and the ranks are used here.
        problem: The least-squares problem on those rows.
        schema: The names of the terms and targets.
        keep_every_row: Whether to keep an `InfluenceTable` of all the rows too.

    Attributes:
        coordinates: The coordinates, on the rows' device, that give the leverages for `add`.
    """

    def __init__(self, rows: Rows, problem: Problem, schema: Schema, keep_every_row: bool) -> None:
        self._ranks = rows.ranks
        self._schema = schema
        coordinates = Orthonormal.of(problem)
        self.coordinates = coordinates.to(rows.ranks.device)

        is_watched = problem.kept & ~unidentified(problem)[1:]
        for terms in schema.groups.values():
            is_watched[terms.start : terms.stop] &= len(terms) <= MAX_WATCHED_LEVELS
        # This turns a change of the orthonormal parameters into each weight's change in standard
        # errors, (p, m).
        to_weights = coordinates.to_coefficients[1:] / coordinates.unit_errors[1:, None]
        self._to_weights = to_weights.where(is_watched[:, None], 0).to(rows.ranks.device)

        self._top = zeros(0, rows.targets, len(Candidate._fields))
        # Rows of leverage 1 have no Cook's distance, so the most sensitive one is kept separately.
        self._top_full_leverage = zeros(0, 1, len(Candidate._fields))
        # Each block's [row, weight, leverage, residuals].
        self._every_row = [zeros(0, 3 + rows.targets)] if keep_every_row else None

    def add(self, block: Batch, fitted: Tensor, leverage: Tensor) -> None:
        """Add numbered training rows with their fitted values (n, k) and their leverages (n,)."""
        assert block.row is not None
        leverage = leverage[:, None]
        residual = block.y - fitted
        self._update_top(block, residual, leverage)
        self._update_top_full_leverage(block, leverage)
        if self._every_row is not None:
            columns = [block.row, _row_weights(block), leverage, residual]
            self._every_row.append(torch.column_stack(columns).cpu())

    def result(
        self, classical: Covariance, shown_errors: Tensor, provenance: Provenance
    ) -> Influence:
        """Return the influential rows of all ranks. Every rank must call this.

        `shown_errors` (k, p) has the weights' standard errors as the user sees them, or else NaN.
        """
        top = _top_candidates(torch.cat(self._ranks.collect(self._top)), CANDIDATES)
        full_leverage = _top_candidates(torch.cat(self._ranks.collect(self._top_full_leverage)), 1)
        residual_sd = classical.residual_sd.where(~classical.is_exact_fit, torch.nan)
        cook_divisor = classical.coordinates.parameters * residual_sd.square()  # (k,)

        by_target = []
        influential = []
        for target, table in enumerate(top.transpose(0, 1).tolist()):
            candidates = [Candidate(*values) for values in table if values[_PRIORITY] >= 0]
            if classical.is_exact_fit[target]:
                candidates = []
            by_target.append(candidates)
            sd = float(residual_sd[target])
            divisor = float(cook_divisor[target])
            influential.append(
                [_reported_row(row, sd, divisor, provenance) for row in candidates[:REPORTED_ROWS]]
            )

        notes = []
        if not classical.is_exact_fit.all():
            deciding = [Candidate(*values) for values in full_leverage[:, 0].tolist()]
            notes = self._notes(by_target, deciding, classical, shown_errors, provenance)
        return Influence(
            influential=influential,
            table=self._table(cook_divisor, provenance),
            notes=notes,
            has_full_leverage=len(full_leverage) > 0,
        )

    def _update_top(self, block: Batch, residual: Tensor, leverage: Tensor) -> None:
        priority = _unscaled_cooks_distance(residual, block.weight, leverage).nan_to_num_(-1)
        # Once the list is full, only a row that beats its last entry needs a closer look.
        is_full = len(self._top) == CANDIDATES
        threshold = self._top[-1, :, _PRIORITY] if is_full else zeros(1) - 1
        above = (priority > threshold.to(priority.device)).any(1).nonzero()[:, 0]
        if not len(above):
            return
        best = above[priority[above].topk(min(CANDIDATES, len(above)), dim=0).indices.unique()]
        table = self._candidates(block.take(best), priority[best], residual[best], leverage[best])
        self._top = _top_candidates(torch.cat([self._top, table]), CANDIDATES)

    def _update_top_full_leverage(self, block: Batch, leverage: Tensor) -> None:
        chosen = (1 - leverage[:, 0] < FULL_LEVERAGE_TOLERANCE).nonzero()[:, 0]
        if not len(chosen):
            return
        zero = torch.zeros_like(leverage[chosen])
        table = self._candidates(
            block.take(chosen), priority=zero, residual=zero, leverage=leverage[chosen]
        )
        table[..., _PRIORITY] = table[..., _SENSITIVITY]
        self._top_full_leverage = _top_candidates(torch.cat([self._top_full_leverage, table]), 1)

    def _candidates(
        self, block: Batch, priority: Tensor, residual: Tensor, leverage: Tensor
    ) -> Tensor:
        """Return the block's rows as a table of candidates (n, k, fields), on the CPU."""
        assert block.row is not None
        weight = _row_weights(block)[:, None]
        sensitivities = weight.sqrt() * self.coordinates(block.x) @ self._to_weights.T  # (n, p)
        # A last column of zeros gives a model without terms a maximum too.
        sensitivity, term = pad(sensitivities.abs(), (0, 1)).max(1, keepdim=True)
        fields = [priority, block.row[:, None], residual, weight, leverage, term, sensitivity]
        return torch.stack([field.double().expand_as(priority) for field in fields], dim=2).cpu()

    def _notes(
        self,
        by_target: list[list[Candidate]],
        full_leverage: list[Candidate],
        classical: Covariance,
        shown_errors: Tensor,
        provenance: Provenance,
    ) -> list[Note]:
        """Return a note on a row that decides a weight, or moves one by over a classical error.

        Robust errors cannot choose the row, because it widens them itself: no row moves a weight by
        more than its HC3 error.
        """
        residual_sd = classical.residual_sd.tolist()
        terms = self._schema.terms
        targets = self._schema.targets
        moves = [
            (candidate.standard_errors_moved(residual_sd[target]), target, candidate)
            for target, candidates in enumerate(by_target)
            for candidate in candidates
        ]
        move, target, row = max(moves, default=(0, 0, None))
        if full_leverage and full_leverage[0].sensitivity > DECISIVE_SENSITIVITY:
            row = full_leverage[0]
            effect = f"decides the weight of {terms[int(row.term)]} (leverage 1)"
        elif row is not None and move > 1:
            for_target = f" for {targets[target]}" if len(targets) > 1 else ""
            term = int(row.term)
            distance = _describe_move(
                move,
                classical_error=float(classical.errors[target, 1 + term]),
                shown_error=float(shown_errors[target, term]),
            )
            effect = f"changes the weight of {terms[term]}{for_target} by {distance}"
        else:
            return []
        location = provenance.describe_row(int(row.row))
        location = location.capitalize() if location.startswith("row ") else f"In {location}"
        message = f"{location} alone {effect}. Check this row for mistakes."
        return [Note("influential_row", message)]

    def _table(self, cook_divisor: Tensor, provenance: Provenance) -> InfluenceTable | None:
        if self._every_row is None:
            return None
        by_rank = self._ranks.gather(torch.cat(self._every_row))
        if not by_rank:  # Only rank 0 receives the rows.
            return None
        table = torch.cat(by_rank)
        table = table[table[:, 0].argsort()]
        weight = table[:, 1]
        leverage = table[:, 2:3]
        residual = table[:, 3:]
        cooks_distance = _unscaled_cooks_distance(residual, weight, leverage) / cook_divisor
        return InfluenceTable(
            row=provenance.input_rows(table[:, 0].long().numpy()),
            residual=residual.numpy(),
            leverage=leverage[:, 0].clamp(max=1).numpy(),
            cooks_distance=cooks_distance.numpy(),
        )


def _describe_move(move: float, classical_error: float, shown_error: float) -> str:
    """Describe a weight's move of `move` classical errors, in the errors that the user sees.

    A robust error grows with the move, which can then look harmless, so its own size is given too.
    """
    if shown_error == classical_error:
        return f"{move:,.1f} standard errors"
    change = move * classical_error
    if math.isnan(shown_error):
        return f"{change:.3g}"
    return f"{change / shown_error:,.2f} standard errors, or {change:.3g} in its own units"


def _unscaled_cooks_distance(residual: Tensor, weight: Tensor | None, leverage: Tensor) -> Tensor:
    """Return Cook's distance (n, k) before its division by parameters x residual variance.

    It is NaN for a row of leverage 1.
    """
    one_minus_leverage = 1 - leverage
    factor = leverage / one_minus_leverage.square()
    factor = torch.where(one_minus_leverage < FULL_LEVERAGE_TOLERANCE, torch.nan, factor)
    return residual.square() * (factor if weight is None else factor * weight[:, None])


def _top_candidates(table: Tensor, count: int) -> Tensor:
    """Return each target's `count` candidates of highest priority. An earlier row wins a tie."""
    table = table.take_along_dim(table[..., _ROW, None].argsort(dim=0), dim=0)
    order = table[..., _PRIORITY, None].argsort(dim=0, descending=True, stable=True)
    return table.take_along_dim(order[:count], dim=0)


def _reported_row(
    candidate: Candidate, residual_sd: float, cook_divisor: float, provenance: Provenance
) -> InfluentialRow:
    return InfluentialRow(
        row=int(provenance.input_rows(np.array([int(candidate.row)]))[0]),
        residual=candidate.residual,
        standardized_residual=candidate.standardized_residual(residual_sd),
        leverage=candidate.leverage,
        cooks_distance=candidate.priority / cook_divisor,
    )


def _row_weights(block: Batch) -> Tensor:
    return torch.ones_like(block.y[:, 0]) if block.weight is None else block.weight
