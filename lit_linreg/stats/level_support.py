"""What the training rows support beside absorbed effects, and a check of new rows against it."""

import math
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from lit_linreg.errors import listing
from lit_linreg.linalg.aliasing import HARMLESS
from lit_linreg.linalg.effects.absorption import Absorption
from lit_linreg.linalg.rows import zeros
from lit_linreg.solvers.problem import Problem
from lit_linreg.terms.ids import UNSEEN
from lit_linreg.terms.schema import Schema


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
