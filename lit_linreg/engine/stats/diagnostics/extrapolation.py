"""Finding the rows to predict that are too unlike the training rows for the fit to be trusted.

A row is flagged if one of its terms is very far from the training rows, or if it breaks a linear
relation that held in all of them, such as a term that was constant. With absorbed effects it is
also flagged if its levels do not go with its terms or with each other.

`Support` describes the training rows and is stored in the checkpoint. `SupportCheck` compares new
rows with it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lit_linreg.engine.linalg.collinearity import HARMLESS, ROUNDING
from lit_linreg.engine.linalg.effects.demean import Absorption
from lit_linreg.engine.linalg.moments import CONSTANT_SPREAD
from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.terms.formula import UNSEEN
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, counted, listing

# A new row may differ from a constant term by this fraction of its value.
FLOAT32_ROUNDING = 1e-7
# A term is far out only if it is more than this many standard deviations from the training mean.
FAR_STANDARD_DEVIATIONS = 100


@dataclass(frozen=True)
class Support:
    """The region where the training rows lie: their range, and the linear relations that they keep.

    Each aliased term j gives the relation

        (x - centre)[aliased[j]] = (x - centre)[sources] @ recipes[:, j]

    whose recipe is all zeros for a constant term. Checkpoints store the fields by name.

    Attributes:
        centre: (p,) The training means of the terms, or zeros for a model without a bias.
        reach: (p,) The distance from the centre beyond which a term is far out.
        aliased: (relations,) The indices of the aliased terms.
        sources: (sources,) The indices of the terms that the aliased ones are made from.
        recipes: (sources, relations) The multiple of each source in each aliased term.
        slack: (relations,) By how much a row may miss each relation.
        levels: The relations that involve absorbed columns, if the model has any such columns.
    """

    centre: Tensor
    reach: Tensor
    aliased: Tensor
    sources: Tensor
    recipes: Tensor
    slack: Tensor
    levels: "LevelSupport | None" = None

    @classmethod
    def of(cls, problem: Problem) -> "Support":
        """Return the support of a problem's training rows, when no effects are absorbed."""
        moments = problem.moments
        dependencies = problem.dependencies
        size = moments.x_spread.hypot(moments.x_mean - problem.centre)
        recipes = dependencies.recipes * dependencies.involved.any(0)
        sources = recipes.any(1).nonzero()[:, 0]
        harmless = torch.where(size > 0, HARMLESS * size, FLOAT32_ROUNDING * problem.centre.abs())
        return cls(
            centre=problem.centre,
            reach=_reach(size, moments.rows),
            aliased=dependencies.aliased,
            sources=sources,
            recipes=recipes[sources],
            slack=harmless[dependencies.aliased] + _relation_rounding(problem),
        )

    @classmethod
    def beside_effects(cls, problem: Problem, absorption: Absorption) -> "Support":
        """Return the support of the terms as they were before the absorbed effects were taken out.

        Only constant terms are listed as aliased. Every other relation depends on the row's levels,
        and is kept in `levels`.
        """
        moments = absorption.moments
        centre = moments.x_mean
        size = absorption.variance[: len(centre)].sqrt()
        is_constant = size <= CONSTANT_SPREAD * centre.abs()
        constant = is_constant.nonzero()[:, 0]
        return cls(
            centre=centre,
            reach=_reach(size.index_fill(0, constant, 0), moments.rows),
            aliased=constant,
            sources=constant[:0],
            recipes=zeros(0, len(constant)),
            slack=FLOAT32_ROUNDING * centre[constant].abs(),
            levels=LevelSupport.of(problem, absorption, is_constant),
        )

    @classmethod
    def from_entry(cls, entry: dict[str, Any]) -> "Support":
        """Rebuild a support from the dict of its fields that a checkpoint holds."""
        levels = entry.get("levels")
        if levels is not None:
            entry = entry | {"levels": LevelSupport(**levels)}
        return cls(**entry)

    def to(self, device: torch.device) -> "Support":
        """Return this support with its tensors on `device`."""
        parts = {name: part.to(device) for name, part in vars(self).items() if part is not None}
        return Support(**parts)

    def broken_relations(self, x: Tensor) -> Tensor:
        """Return a mask (n, relations) of the relations that each row of terms breaks."""
        centred = x[:, self.sources] - self.centre[self.sources]
        miss = x[:, self.aliased] - self.centre[self.aliased] - centred @ self.recipes
        return miss.abs() > self.slack + ROUNDING * (centred.abs() @ self.recipes.abs())

    def far_terms(self, x: Tensor) -> Tensor:
        """Return a mask (n, p) of each row's terms that are far beyond every training row."""
        return (x > self.centre + self.reach) | (x < self.centre - self.reach)


def _reach(size: Tensor, rows: int) -> Tensor:
    """Return the distance (p,) from the centre beyond which each term counts as far out.

    `size` is each term's root mean square distance from the centre, and a size of 0 gives infinity.
    With equal sample weights, no training row lies more than sqrt(rows) such sizes from the centre.
    The reach is at least twice that.
    """
    standard_deviations = max(FAR_STANDARD_DEVIATIONS, 2 * math.sqrt(rows))
    return torch.where(size > 0, standard_deviations * size, torch.inf)


def _relation_rounding(problem: Problem) -> Tensor:
    """Return by how much one row may miss each aliased term's relation through rounding.

    This allows for the worst case, in which all of a column's rounding error is in a single row.
    """
    moments = problem.moments
    return problem.dependencies.error * math.sqrt(moments.rows / moments.total_weight)


class SupportCheck:
    """Flags the rows that lie outside a `Support`, and remembers why for a note at the end."""

    def __init__(self, support: Support, schema: Schema, device: torch.device) -> None:
        self._support = support.to(device)
        self._terms = schema.terms
        levels = self._support.levels
        self._level_check = None if levels is None else LevelCheck(levels, schema)
        self._flagged_rows = torch.zeros((), dtype=torch.long, device=device)
        self._was_broken = torch.zeros_like(self._support.aliased, dtype=torch.bool)
        self._was_far = torch.zeros_like(self._support.centre, dtype=torch.bool)

    def add(self, x: Tensor, levels: Tensor | None = None) -> Tensor:
        """Check rows of terms (n, p), and return a mask (n,) of those outside the support.

        `levels` (n, absorbed columns) has the index of each row's level in each absorbed column. A
        row with a missing value gets no prediction, and so it is not flagged.
        """
        is_complete = ~x.sum(1, keepdim=True).isnan()
        broken = self._support.broken_relations(x) & is_complete
        far = self._support.far_terms(x) & is_complete
        flagged = broken.any(1) | far.any(1)
        if self._level_check is not None and levels is not None:
            flagged = flagged | self._level_check.add(x, levels.to(x.device), is_complete[:, 0])
        self._flagged_rows = self._flagged_rows + flagged.sum()
        self._was_broken = self._was_broken | broken.any(0)
        self._was_far = self._was_far | far.any(0)
        return flagged

    def notes(self) -> list[Note]:
        """Return a note on how many rows were flagged and why, or no note if none was."""
        flagged_rows = int(self._flagged_rows)
        if not flagged_rows:
            return []
        aliased = [self._terms[index] for index in self._support.aliased.tolist()]
        is_constant = ~self._support.recipes.any(0)
        reasons = [
            *_reason(
                aliased,
                self._was_broken & is_constant,
                "was constant in the training rows, but has another value here",
            ),
            *_reason(
                aliased,
                self._was_broken & ~is_constant,
                "was determined by other terms in the training rows, but breaks that relation here",
            ),
            *_reason(
                self._terms,
                self._was_far,
                f"is over {FAR_STANDARD_DEVIATIONS} standard deviations from the training rows",
            ),
        ]
        if self._level_check is not None:
            reasons += self._level_check.reasons()
        message = (
            f"The predictions and intervals of {counted(flagged_rows, 'row')} cannot be trusted, "
            f"because the model was not trained on similar rows: {'; '.join(reasons)}. Check the "
            "values, or add similar rows to the training data."
        )
        return [Note("beyond_training", message)]


def _reason(terms: Sequence[str], mask: Tensor, fault: str) -> list[str]:
    """Return a clause that says `fault` of the terms in `mask`, or no clause if there are none."""
    names = list(compress(terms, mask.tolist()))
    if not names:
        return []
    return [f"{'each of ' if len(names) > 1 else ''}{listing(names)} {fault}"]


# ---- With absorbed effects


@dataclass(frozen=True)
class LevelSupport:
    """The relations between the training rows' absorbed levels and their terms.

    A term is tied if the absorbed effects and the other terms explain it exactly. Each such
    relation takes a number for every level, which would be too much to store. So only one random
    combination of the relations is kept, and a row that breaks any of them breaks the combination:

        (x - centre) @ direction = the sum of `shares` at the row's levels

    Levels are numbered as in the fitted model. Checkpoints store the fields by name.

    Attributes:
        tied: The indices of the tied terms.
        centre: (p,) The centre of the terms.
        direction: (p,) The multiple of each term in the combination.
        shares: For each absorbed column, what each of its levels adds to the combination,
            (levels,). The list is empty if no term is tied.
        slack: By how much a row may miss the combination.
        sets: An entry for each pair of absorbed columns whose levels fall into several connected
            sets. It maps the index of either column to the set that each of its levels is in.
    """

    tied: list[int]
    centre: Tensor
    direction: Tensor
    shares: list[Tensor]
    slack: float
    sets: list[dict[int, Tensor]]

    @classmethod
    def of(cls, problem: Problem, absorption: Absorption, is_constant: Tensor) -> "LevelSupport":
        """Find the relations of the training rows.

        The terms in the mask `is_constant` (p,) are left out, because `Support` checks those.
        """
        dependencies = problem.dependencies
        is_tied = ~is_constant[dependencies.aliased]
        tied = dependencies.aliased[is_tied]
        spread = absorption.variance[tied].sqrt()
        generator = torch.Generator().manual_seed(0)
        multiples = (1 + torch.rand(len(tied), generator=generator, dtype=torch.float64)) / spread
        direction = -dependencies.recipes[:, is_tied] @ multiples
        direction[tied] += multiples
        rounding = _relation_rounding(problem)[is_tied]
        return cls(
            tied=tied.tolist(),
            centre=problem.centre,
            direction=direction,
            shares=absorption.effects_on(direction) if len(tied) else [],
            slack=float(multiples @ (HARMLESS * spread + rounding)),
            sets=absorption.sets,
        )

    def to(self, device: torch.device) -> "LevelSupport":
        """Return this support with its tensors on `device`."""
        return replace(
            self,
            centre=self.centre.to(device),
            direction=self.direction.to(device),
            shares=[shares.to(device) for shares in self.shares],
            sets=[{column: sets.to(device) for column, sets in pair.items()} for pair in self.sets],
        )


class LevelCheck:
    """Flags the rows whose absorbed levels do not go with their terms, or with each other."""

    def __init__(self, support: LevelSupport, schema: Schema) -> None:
        self._support = support
        self._schema = schema
        # Whether any row has broken a tie, and then whether one has crossed each pair's sets.
        self._faults_seen = torch.zeros(
            1 + len(support.sets), dtype=torch.bool, device=support.centre.device
        )

    def add(self, x: Tensor, levels: Tensor, is_complete: Tensor) -> Tensor:
        """Check rows of terms (n, p) against their levels, and return a mask (n,) of those flagged.

        `levels` is as for `SupportCheck.add`. Only the rows in the mask `is_complete` are checked.
        A row with an unseen level is skipped too, because it gets a warning of its own.
        """
        is_checked = (levels != UNSEEN).all(1) & is_complete
        faults = [self._breaks_a_tie(x, levels)]
        for pair in self._support.sets:
            first_set, second_set = (sets[levels[:, column]] for column, sets in pair.items())
            faults.append(first_set != second_set)
        flags = torch.stack(faults, dim=1) & is_checked[:, None]  # (n, 1 + pairs)
        self._faults_seen = self._faults_seen | flags.any(0)
        return flags.any(1)

    def reasons(self) -> list[str]:
        """Return a clause for each kind of fault that the rows so far have had."""
        broke_a_tie, *crossed_sets = self._faults_seen.tolist()
        reasons = []
        if broke_a_tie:
            terms = [self._schema.terms[index] for index in self._support.tied]
            reasons.append(
                f"{'one of ' if len(terms) > 1 else ''}{listing(terms)} was determined by the "
                "absorbed columns or other terms in the training rows, but breaks that relation "
                "here"
            )
        for pair in compress(self._support.sets, crossed_sets):
            first, second = (self._schema.absorbed[column] for column in pair)
            reasons.append(f"{first} and {second} have levels here that no training rows connect")
        return reasons

    def _breaks_a_tie(self, x: Tensor, levels: Tensor) -> Tensor:
        expected = zeros(len(x), device=x.device)
        for column, shares in enumerate(self._support.shares):
            expected = expected + shares[levels[:, column]]
        miss = (x - self._support.centre) @ self._support.direction - expected
        return miss.abs() > self._support.slack
