"""Where the training rows say something, and a check of new rows against it.

What the training rows support beside absorbed effects, and a check of new rows against it.
"""

import math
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
from lit_linreg.engine.terms.fixed_effects import UNSEEN
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, counted, listing


@dataclass(frozen=True)
class LevelSupport:
    """What a training row's levels tell about the rest of it. The codes are the model's own.

    A tied term is one that the effects and the other terms explain. Its relation takes a number for
    each level, so only one random sum of the relations is kept: breaking any breaks the sum. It is
    (x - centre) @ direction = the sum of the shares of the row's levels.
    """

    tied: list[int]  # places among the terms
    centre: Tensor  # (p,)
    direction: Tensor  # (p,)
    shares: list[Tensor]  # for each absorbed column, (levels,); empty if no term is tied
    slack: float  # by how much a row may miss the sum
    sets: list[dict[int, Tensor]]  # for two columns with several connected sets, each level's set

    @classmethod
    def of(cls, problem: Problem, absorption: Absorption, constant: Tensor) -> "LevelSupport":
        """`constant` (p,) is true for the terms that never varied, which `Support` checks."""
        moments, found = problem.moments, problem.dependencies
        is_tied = ~constant[found.aliased]
        tied = found.aliased[is_tied]
        spread = absorption.variance[tied].sqrt()
        seeded = torch.Generator().manual_seed(0)
        multiples = (1 + torch.rand(len(tied), generator=seeded, dtype=torch.float64)) / spread
        direction = -found.recipes[:, is_tied] @ multiples
        direction[tied] += multiples
        # All of a column's error may be in one row.
        rounding = found.error[is_tied] * math.sqrt(moments.rows / moments.total_weight)
        return cls(
            tied=tied.tolist(),
            centre=problem.centre,
            direction=direction,
            shares=absorption.effects_on(direction) if len(tied) else [],
            slack=float(multiples @ (HARMLESS * spread + rounding)),
            sets=absorption.sets,
        )

    def to(self, device: torch.device) -> "LevelSupport":
        return replace(
            self,
            centre=self.centre.to(device),
            direction=self.direction.to(device),
            shares=[each.to(device) for each in self.shares],
            sets=[{column: each.to(device) for column, each in pair.items()} for pair in self.sets],
        )


class LevelCheck:
    """Finds the rows whose levels do not go with each other, or with their terms."""

    def __init__(self, support: LevelSupport, schema: Schema) -> None:
        self._support = support
        self._schema = schema
        device = support.centre.device
        self._found = torch.zeros(1 + len(support.sets), dtype=torch.bool, device=device)

    def add(self, x: Tensor, levels: Tensor, whole: Tensor) -> Tensor:
        """A flag for each `whole` row, (n,). One with an unseen level has that warning instead."""
        checked = (levels != UNSEEN).all(1) & whole
        faults = [self._untied(x, levels)]
        for pair in self._support.sets:
            one, other = (labels[levels[:, column]] for column, labels in pair.items())
            faults.append(one != other)
        flags = torch.stack(faults, dim=1) & checked[:, None]  # (n, 1 + pairs)
        self._found = self._found | flags.any(0)
        return flags.any(1)

    def _untied(self, x: Tensor, levels: Tensor) -> Tensor:
        expected = zeros(len(x), device=x.device)
        for column, shares in enumerate(self._support.shares):
            expected = expected + shares[levels[:, column]]
        miss = (x - self._support.centre) @ self._support.direction - expected
        return miss.abs() > self._support.slack

    def reasons(self) -> list[str]:
        untied, *apart = self._found.tolist()
        reasons = []
        if untied:
            terms = [self._schema.terms[place] for place in self._support.tied]
            reasons.append(
                f"{'one of ' if len(terms) > 1 else ''}{listing(terms)} was fixed by the absorbed "
                "columns or other terms in the training rows, but is not here"
            )
        for pair in compress(self._support.sets, apart):
            one, other = (self._schema.absorbed[column] for column in pair)
            reasons.append(f"{one} and {other} have levels here that no training rows connect")
        return reasons


FLOAT32_ROUNDING = 1e-7  # a new row may miss a constant by this share of its value
FAR = 100  # standard deviations


@dataclass(frozen=True)
class Support:
    """The a relations that every training row keeps, and the rows' reach.

    Relation j is (x - centre)[aliased[j]] = (x - centre)[sources] @ recipes[:, j]. A constant term
    is one with no recipe.
    """

    centre: Tensor  # (p,)
    reach: Tensor  # (p,) further than this from the centre, a term is far out
    aliased: Tensor  # (a,) places among the terms
    sources: Tensor  # (s,) likewise
    recipes: Tensor  # (s, a)
    slack: Tensor  # (a,) by how much a row may miss each relation
    levels: LevelSupport | None = None  # beside absorbed effects

    @classmethod
    def of(cls, problem: Problem) -> "Support":
        moments, found = problem.moments, problem.dependencies
        size = moments.x_spread.hypot(moments.x_mean - problem.centre)
        recipes = found.recipes * found.involved.any(0)
        sources = recipes.any(1).nonzero()[:, 0]
        harmless = torch.where(size > 0, HARMLESS * size, FLOAT32_ROUNDING * problem.centre.abs())
        # All of a column's error may be in one row.
        rounding = found.error * math.sqrt(moments.rows / moments.total_weight)
        return cls(
            centre=problem.centre,
            reach=_reach(size, moments.rows),
            aliased=found.aliased,
            sources=sources,
            recipes=recipes[sources],
            slack=harmless[found.aliased] + rounding,
        )

    @classmethod
    def beside_effects(cls, problem: Problem, absorption: Absorption) -> "Support":
        """Of the terms before the subtraction. All relations but constants go by the levels."""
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
        if (levels := entry.get("levels")) is not None:
            entry = entry | {"levels": LevelSupport(**levels)}
        return cls(**entry)

    def to(self, device: torch.device) -> "Support":
        parts = {name: part.to(device) for name, part in vars(self).items() if part is not None}
        return Support(**parts)

    def broken(self, x: Tensor) -> Tensor:
        """Which relations each row of terms breaks, (n, a)."""
        centred = x[:, self.sources] - self.centre[self.sources]
        miss = x[:, self.aliased] - self.centre[self.aliased] - centred @ self.recipes
        return miss.abs() > self.slack + ROUNDING * (centred.abs() @ self.recipes.abs())

    def far(self, x: Tensor) -> Tensor:
        """Which terms of each row are far beyond every training row, (n, p)."""
        return (x > self.centre + self.reach) | (x < self.centre - self.reach)


def _reach(size: Tensor, rows: int) -> Tensor:
    """No training row lies more than sqrt(rows) standard deviations out, at equal weights."""
    return torch.where(size > 0, max(FAR, 2 * math.sqrt(rows)) * size, torch.inf)


class SupportCheck:
    """Counts, over the batches of a prediction, the rows that the training rows do not support."""

    def __init__(self, support: Support, schema: Schema, device: torch.device) -> None:
        self._support = support.to(device)
        self._terms = schema.terms
        levels = self._support.levels
        self._by_level = None if levels is None else LevelCheck(levels, schema)
        self._rows = torch.zeros((), dtype=torch.long, device=device)
        self._broken = torch.zeros_like(self._support.aliased, dtype=torch.bool)
        self._far = torch.zeros_like(self._support.centre, dtype=torch.bool)

    def add(self, x: Tensor, levels: Tensor | None = None) -> Tensor:
        """A flag for each row of terms, (n,). A row with a NaN has no prediction, and no flag."""
        whole = ~x.sum(1, keepdim=True).isnan()
        broken = self._support.broken(x) & whole
        far = self._support.far(x) & whole
        flagged = broken.any(1) | far.any(1)
        if self._by_level is not None and levels is not None:
            flagged = flagged | self._by_level.add(x, levels.to(x.device), whole[:, 0])
        self._rows = self._rows + flagged.sum()
        self._broken = self._broken | broken.any(0)
        self._far = self._far | far.any(0)
        return flagged

    def notes(self) -> list[Note]:
        if not (rows := int(self._rows)):
            return []
        aliased = [self._terms[place] for place in self._support.aliased.tolist()]
        constant = ~self._support.recipes.any(0)
        causes = {
            "never varied in the training rows, but does here": compress(
                aliased, (self._broken & constant).tolist()
            ),
            "was fixed by other terms in the training rows, but is not here": compress(
                aliased, (self._broken & ~constant).tolist()
            ),
            f"is over {FAR} standard deviations from the training rows": compress(
                self._terms, self._far.tolist()
            ),
        }
        named = {cause: list(terms) for cause, terms in causes.items()}
        reasons = [
            f"{'each of ' if len(terms) > 1 else ''}{listing(terms)} {cause}"
            for cause, terms in named.items()
            if terms
        ]
        if self._by_level is not None:
            reasons += self._by_level.reasons()
        message = (
            f"The training rows say nothing about {counted(rows, 'row')} to predict: "
            f"{'; '.join(reasons)}. Such a row's prediction and interval cannot be trusted. Check "
            "its values, or fit on rows like it."
        )
        return [Note("beyond_training", message)]
