"""--data.where: which rows are fitted and scored."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lit_linreg.errors import InputError
from lit_linreg.tables.cells.profile import Profile
from lit_linreg.tables.cells.reading import Floats, Reading
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.formulas.cells import ChunkCells
from lit_linreg.terms.expressions import Expression, walk
from lit_linreg.terms.factors import MISSING_LEVEL
from lit_linreg.terms.labels import level_hint, meaning
from lit_linreg.terms.language.arithmetic import condition
from lit_linreg.terms.language.tree import Node
from lit_linreg.terms.schema import MOST_TERMS


@dataclass(frozen=True)
class Filter:
    text: str
    condition: Expression
    readings: list[Reading]

    @classmethod
    def of(cls, tree: Node, readings: Mapping[str, Reading]) -> "Filter":
        own = [readings[name] for name in tree.names()]
        return cls(tree.text.typed, condition(tree, {each.name: each.kind for each in own}), own)

    def verdicts(self, chunk: Chunk) -> Floats:
        """For each row: 0 if it is false, NaN if a missing value leaves it open, else true."""
        cells = ChunkCells(self.readings, chunk)
        for name in self._flags:
            values = cells.value(("column", name))
            if len(others := np.flatnonzero((values != 0) & (values != 1) & ~np.isnan(values))):
                why = f"is neither true nor false, so --data.where has to compare it: {name} > 0."
                raise chunk.refuse(name, int(others[0]), why)
        return cells.value(self.condition)

    @cached_property
    def _flags(self) -> list[str]:
        """The columns that stand by themselves for true or false."""
        logic = (part for part in walk(self.condition) if part[0] in ("and", "or", "not"))
        conditions = [self.condition, *(operand for part in logic for operand in part[1:])]
        return [each[1] for each in conditions if isinstance(each, tuple) and each[0] == "column"]


def refuse_absent_labels(
    expression: Expression, profiles: Mapping[str, Profile], flag: str
) -> None:
    """A misspelt label would pass in silence: sex != 'Male' is true of every row."""
    for _, column, *labels in (part for part in walk(expression) if part[0] == "is"):
        present = sorted(profiles[column].labels)
        known = {MISSING_LEVEL, *map(meaning, present)}
        absent = [label for label in labels if meaning(label) not in known]
        if absent and len(present) <= MOST_TERMS:  # past that, a profile no longer lists them
            raise InputError(
                f"{flag}: {column} is never '{absent[0]}'.{level_hint(absent[0], present)}"
            )
