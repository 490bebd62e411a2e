"""Finding the margins of a formula's products that its fixed effects stand for.

A *margin* is a product without one of its categorical factors. By R's rule, that factor drops its
reference level only if the margin is in the model. In the event study
`treat:C(year, 2003) | unit + year`, the margin `treat` is no term, but each unit is either treated
or not, so the effects of `unit` hold it. The year 2003 must then be the one that is left out.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Indices
from lit_linreg.engine.tables.chunk_expressions import ChunkCells, factor_codes
from lit_linreg.engine.tables.groups import Groups, PairGroups
from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.formula import Factor, Formula, Levels

Margin = tuple[str, ...]  # The names of a margin's factors.


class MarginSearch:
    """Looks, chunk by chunk, for margins that are constant within the groups of an absorbed column.

    Args:
        formula: The formula, with its levels learned.
        named: The factors whose reference level the user has named. Only the products that have
            one of them are searched. In any other, the level that is aliased is as good as any.
        absorbed: The groups of each absorbed column.
    """

    def __init__(
        self, formula: Formula, named: Collection[str], absorbed: Sequence[Groups | PairGroups]
    ) -> None:
        self._absorbed = absorbed
        self._margins: list[Margin] = []
        for product, coded in zip(formula.products, formula.coded_products, strict=True):
            if len(product) == 1 or set(product).isdisjoint(named):
                continue
            for factor, drops_reference in coded:
                if isinstance(factor, Levels) and not drops_reference:
                    self._margins.append(tuple(name for name in product if name != factor.name))
        names = {name for margin in self._margins for name in margin}
        self._factors = [factor for factor in formula.factors if factor.name in names]
        # For each absorbed column: by factor, the first value in each group, while it is constant.
        self._constants = [
            {name: np.full(len(groups.ids), np.nan) for name in names} for groups in absorbed
        ]

    @property
    def is_needed(self) -> bool:
        """Whether the effects could stand for any margin, so that the rows have to be seen."""
        return bool(self._margins and self._absorbed)

    def see(self, cells: ChunkCells, evaluator: Evaluator, train: Indices) -> None:
        """Take the rows at the positions `train` among `cells`."""
        values = {each.name: _values(each, cells, evaluator)[train] for each in self._factors}
        for groups, constants in zip(self._absorbed, self._constants, strict=True):
            codes = groups.encode(cells.chunk, cells.positions[train])
            for name, first_values in list(constants.items()):
                is_new = np.isnan(first_values[codes])
                first_values[codes[is_new]] = values[name][is_new]
                if (first_values[codes] != values[name]).any():
                    del constants[name]

    def absorbed_margins(self) -> tuple[Margin, ...]:
        """Return the margins whose factors are all constant within one column's groups."""
        return tuple(
            margin
            for margin in dict.fromkeys(self._margins)
            if any(constants.keys() >= set(margin) for constants in self._constants)
        )


def _values(factor: Factor, cells: ChunkCells, evaluator: Evaluator) -> NDArray[Any]:
    """Return a number for each row. Rows with the same number have the same terms of the factor."""
    if isinstance(factor, Levels):
        return factor_codes(factor, cells, evaluator)
    return evaluator.evaluate(factor.value)
