"""Where the training rows say something, and a check of new rows against it."""

import math
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from lit_linreg.errors import Note, counted, listing
from lit_linreg.linalg.aliasing import HARMLESS, ROUNDING
from lit_linreg.linalg.effects.absorption import Absorption
from lit_linreg.linalg.moments import CONSTANT_SPREAD
from lit_linreg.linalg.rows import zeros
from lit_linreg.solvers.problem import Problem
from lit_linreg.stats.level_support import LevelCheck, LevelSupport
from lit_linreg.terms.schema import Schema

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
