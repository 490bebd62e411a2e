"""Leverage and Cook's distance, from the scoring pass, and the rows that they single out."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import Batch, Rows, zeros
from lit_linreg.engine.solvers.problem import Orthonormal, Problem
from lit_linreg.engine.stats.inference.aliased import unidentified
from lit_linreg.engine.stats.inference.covariance import Covariance
from lit_linreg.engine.stats.inference.sandwich import PINNED
from lit_linreg.engine.stats.records import InfluenceTable, InfluentialRow
from lit_linreg.engine.tables.provenance import Provenance
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note

MAX_AUTOMATIC_WORK = 1e10  # rows x terms^2
REPORTED_ROWS = 5
CANDIDATES = 32  # the rows of largest Cook's distance, among which a note's row is looked for
MAX_WATCHED_LEVELS = 10  # a larger factor has rare levels, which single rows are bound to move


class Candidate(NamedTuple):
    """A row's fields, in the order of a table of candidates."""

    size: float  # Cook's distance, but for a factor that all rows share
    row: float
    residual: float
    weight: float
    leverage: float
    term: float  # the weight that the row moves most, in classical standard errors
    pull: float  # that move, for a deleted residual of one standard deviation


@dataclass(frozen=True)
class Influence:
    influential: list[list[InfluentialRow]]  # by target
    table: InfluenceTable | None  # on rank 0, if every row was kept
    notes: list[Note]


class InfluenceSums:
    def __init__(self, rows: Rows, problem: Problem, schema: Schema, keep_every_row: bool) -> None:
        self._ranks, self._schema = rows.ranks, schema
        coordinates = Orthonormal.of(problem)
        self._coordinates = coordinates.to(rows.ranks.device)
        watched = problem.kept & ~unidentified(problem)[1:]
        for places in schema.groups.values():
            watched[places.start : places.stop] &= len(places) <= MAX_WATCHED_LEVELS
        directions = coordinates.to_coefficients[1:] / coordinates.unit_errors[1:, None]
        self._directions = directions.where(watched[:, None], 0).to(rows.ranks.device)
        self._leaders = zeros(0, rows.targets, len(Candidate._fields))
        self._pinned = zeros(0, 1, len(Candidate._fields))  # the one with the greatest pull
        self._every_row = [zeros(0, 3 + rows.targets)] if keep_every_row else None

    def add(self, block: Batch, fitted: Tensor) -> Tensor:
        """Returns the rows' leverages."""
        assert block.row is not None
        lengths = [self._coordinates.squared_lengths(piece.x) for piece in block.pieces()]
        leverage = block.weighted(torch.cat(lengths)[:, None])  # (n, 1)
        residual = block.y - fitted
        size = _cook(residual, block.weight, leverage).nan_to_num_(-1)
        # Only rows that beat the last of the leaders so far are looked at.
        bar = self._leaders[-1, :, 0] if len(self._leaders) == CANDIDATES else zeros(1) - 1
        rising = (size > bar.to(size.device)).any(1).nonzero()[:, 0]
        if len(rising):
            best = rising[size[rising].topk(min(CANDIDATES, len(rising)), dim=0).indices.unique()]
            found = self._candidates(block.take(best), size[best], residual[best], leverage[best])
            self._leaders = _leading(torch.cat([self._leaders, found]), CANDIDATES)
        if len(pinned := (1 - leverage[:, 0] < PINNED).nonzero()[:, 0]):
            blank = torch.zeros_like(leverage[pinned])
            found = self._candidates(block.take(pinned), blank, blank, leverage[pinned])
            found[..., 0] = found[..., -1]
            self._pinned = _leading(torch.cat([self._pinned, found]), 1)
        if self._every_row is not None:
            columns = [block.row, _weights(block), leverage, residual]
            self._every_row.append(torch.column_stack(columns).cpu())
        return leverage[:, 0]

    def result(self, covariance: Covariance, provenance: Provenance) -> Influence:
        """Every rank must call this."""
        leaders = _leading(torch.cat(self._ranks.collect(self._leaders)), CANDIDATES)
        pinned = _leading(torch.cat(self._ranks.collect(self._pinned)), 1)
        sd = covariance.residual_sd.where(~covariance.exact, torch.nan)
        unit = covariance.coordinates.parameters * sd.square()  # (k,)
        by_target = []
        for target, table in enumerate(leaders.transpose(0, 1).tolist()):
            rows = [Candidate(*each) for each in table]
            by_target.append([] if covariance.exact[target] else [r for r in rows if r.size >= 0])

        influential = [
            [
                InfluentialRow(
                    row=int(provenance.input_rows(np.array([int(each.row)]))[0]),
                    residual=each.residual,
                    standardized_residual=_deleted(each, float(sd[target]), power=0.5),
                    leverage=each.leverage,
                    cooks_distance=each.size / float(unit[target]),
                )
                for each in rows[:REPORTED_ROWS]
            ]
            for target, rows in enumerate(by_target)
        ]
        notes = []
        if not covariance.exact.all():
            alone = [Candidate(*each) for each in pinned[:, 0].tolist()]
            notes = self._notes(by_target, alone, sd.tolist(), provenance)
        return Influence(influential, self._table(unit, provenance), notes)

    def _candidates(self, block: Batch, size: Tensor, residual: Tensor, leverage: Tensor) -> Tensor:
        """(n, k, fields), on the CPU."""
        assert block.row is not None
        weight = _weights(block)[:, None]
        pulls = weight.sqrt() * self._coordinates(block.x) @ self._directions.T
        pull, term = pulls.abs().max(1, keepdim=True)
        fields = [size, block.row[:, None], residual, weight, leverage, term, pull]
        return torch.stack([each.double().expand_as(size) for each in fields], dim=2).cpu()

    def _notes(
        self,
        by_target: list[list[Candidate]],
        pinned: list[Candidate],
        sd: list[float],
        provenance: Provenance,
    ) -> list[Note]:
        """Of the one row that moves a weight most, if that is by more than its standard error."""
        terms, targets = self._schema.terms, self._schema.targets
        moves = [
            (each.pull * abs(_deleted(each, sd[target], power=1)), target, each)
            for target, rows in enumerate(by_target)
            for each in rows
        ]
        move, target, row = max(moves, default=(0, 0, None))
        if pinned and pinned[0].pull > 0.5:
            row = pinned[0]
            effect = f"decides the weight of {terms[int(row.term)]} (leverage 1)"
        elif row is not None and move > 1:
            of = f" for {targets[target]}" if len(targets) > 1 else ""
            effect = f"moves {terms[int(row.term)]}{of} by {move:,.1f} standard errors"
        else:
            return []
        place = provenance.describe_row(int(row.row))
        place = place.capitalize() if place.startswith("row ") else f"In {place}"
        message = f"{place} alone {effect}: check it, or omit it with --data.where."
        return [Note("influential_row", message)]

    def _table(self, unit: Tensor, provenance: Provenance) -> InfluenceTable | None:
        if self._every_row is None:
            return None
        parts = self._ranks.gather(torch.cat(self._every_row))
        if not parts:
            return None
        table = torch.cat(parts)
        table = table[table[:, 0].argsort()]
        weight, leverage, residual = table[:, 1], table[:, 2:3], table[:, 3:]
        return InfluenceTable(
            row=provenance.input_rows(table[:, 0].long().numpy()),
            residual=residual.numpy(),
            leverage=leverage[:, 0].clamp(max=1).numpy(),
            cooks_distance=(_cook(residual, weight, leverage) / unit).numpy(),
        )


def _cook(residual: Tensor, weight: Tensor | None, leverage: Tensor) -> Tensor:
    """Cook's distance times the parameters and the residual variance; NaN at leverage 1."""
    slack = 1 - leverage
    gain = torch.where(slack < PINNED, torch.nan, leverage / slack.square())
    return residual.square() * (gain if weight is None else gain * weight[:, None])


def _deleted(row: Candidate, sd: float, power: float) -> float:
    """The weighted residual in standard deviations, over (1 - leverage) to a power."""
    return float(row.residual * row.weight**0.5 / sd / (1 - row.leverage) ** power)


def _leading(table: Tensor, count: int) -> Tensor:
    """For each target, the `count` candidates of greatest size. The earlier row wins a tie."""
    table = table.take_along_dim(table[..., 1:2].argsort(dim=0), dim=0)
    order = table[..., :1].argsort(dim=0, descending=True, stable=True)
    return table.take_along_dim(order[:count], dim=0)


def _weights(block: Batch) -> Tensor:
    return torch.ones_like(block.y[:, 0]) if block.weight is None else block.weight
