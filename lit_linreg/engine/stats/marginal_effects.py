"""Average marginal effects, written as linear combinations of a model's coefficients.

A prediction is terms(row) @ weight. So a column's mean slope is mean(d terms / d column) @ weight,
and the mean contrast of a level with the reference is

    mean(terms(row with that level) - terms(row with the reference)) @ weight.

This module computes the means, which are the combinations' multipliers. An effect is linear in the
weights, so the delta method gives its standard error exactly.

Each product of the formula adds to the effects of the columns that it reads, and to no others.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Indices, Mask
from lit_linreg.engine.linalg.rows import block_rows, zeros
from lit_linreg.engine.tables.cells.labels import LevelCodes
from lit_linreg.engine.tables.chunk_expressions import ChunkCells, factor_codes
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.terms.decisions import Columns, Evaluator
from lit_linreg.engine.terms.derivatives import (
    basis_derivative,
    derivative,
    smooth_columns,
    stepped_columns,
)
from lit_linreg.engine.terms.design_matrix import Basis, compile_basis, dummy_table, interact
from lit_linreg.engine.terms.formula import (
    MISSING_LEVEL,
    CodedFactor,
    Factor,
    Formula,
    Levels,
    level_name,
)
from lit_linreg.engine.terms.schema import Column, Schema
from lit_linreg.engine.terms.tensor_expressions import Expression, columns_in
from lit_linreg.errors import Note, listing

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class MarginalEffects:
    """The average marginal effects of a model's columns over some rows.

    Attributes:
        names: The name of each effect, such as `area` or `district[South]`.
        contrasts: (effects, 1 + p) Each effect's multipliers of [bias, weight]. They are NaN for an
            effect that is not defined.
        notes: Why those effects are not defined, and what else a reader of the means must know.
    """

    names: list[str]
    contrasts: Tensor
    notes: list[Note]


def average_marginal_effects(table: ScannedTable, schema: Schema) -> MarginalEffects:
    """Return the effect of each column as a mean over the table's used rows, in one pass."""
    products = _products_by_column(schema)
    undefined = _why_undefined(schema, products)
    effects = {
        column.name: _effect_of(column, products[column.name])
        for column in schema.columns
        if column.name not in undefined
    }
    levels = table.level_codes(schema)
    for chunk, positions, _ in table.read(table.plan.names, "Averaging the effects"):
        if len(positions):
            rows = _Rows(ChunkCells(table.plan.features, levels, chunk, positions), schema.fills)
            for effect in effects.values():
                effect.add(rows)

    names = []
    contrasts = [zeros(0, 1 + schema.width)]
    for column in schema.columns:
        if column.name not in effects:
            names.append(column.name)
            contrasts.append(zeros(1, 1 + schema.width) + torch.nan)
            continue
        effect = effects[column.name]
        means = effect.sums(schema.width) / table.used
        is_finite = means.isfinite().all(1, keepdim=True)
        if not is_finite.all():
            undefined[column.name] = effect.why_not_finite
        names += effect.names
        contrasts.append(torch.nn.functional.pad(means, (1, 0)).where(is_finite, torch.nan))
    slopes = [name for name, effect in effects.items() if isinstance(effect, _Slope)]
    notes = [
        *_undefined_notes(undefined),
        *_partial_effect_notes(schema, {name: products[name] for name in effects}),
        *_missing_value_notes(table, schema, slopes),
    ]
    return MarginalEffects(names, torch.cat(contrasts), notes)


# ---- The products that a column enters, and whether it has an effect


class _Product:
    """One product of the formula.

    Attributes:
        coded: Its factors, each with whether it drops its reference level.
        factors: The factors alone.
        terms: The place of its terms among the model's.
    """

    def __init__(self, coded: Sequence[CodedFactor], terms: range) -> None:
        self.coded = coded
        self.factors = [each.factor for each in coded]
        self.terms = slice(terms.start, terms.stop)

    @cached_property
    def bases(self) -> list[Basis]:
        """For each factor, the function that expands its values or codes into its columns."""
        return [
            partial(_dummies, dummy_table(each, _CPU))
            if isinstance(each.factor, Levels)
            else compile_basis(each.factor, _CPU)
            for each in self.coded
        ]

    def spans(self, column: str) -> bool:
        """Return whether the terms add up to a function of this column alone.

        They do if any other factor has all its levels, because those indicators add up to 1.
        """
        others = [each for each in self.coded if columns_in(each.factor.value) != [column]]
        has_own_factor = len(others) < len(self.coded)
        return has_own_factor and all(
            isinstance(each.factor, Levels) and not each.drops_reference for each in others
        )

    def sum_over_rows(self, parts: Sequence[tuple[Basis, Tensor]], weights: Tensor) -> Tensor:
        """Return the weighted sum over the rows of the terms that some factors make.

        Each part is a factor's basis and its values (rows,). They are expanded a block at a time.
        """
        step = block_rows(self.terms.stop - self.terms.start)
        sums = []
        for start in range(0, len(weights), step):
            block = slice(start, start + step)
            columns = (basis(values[block]) for basis, values in parts)
            sums.append(reduce(interact, columns, weights[None, block]).sum(1))
        return torch.stack(sums).sum(0)


def _dummies(table: Tensor, codes: Tensor) -> Tensor:
    return table[:, codes]


def _products_by_column(schema: Schema) -> dict[str, list[_Product]]:
    products = defaultdict(list)
    coded_products = schema.effective_formula.coded_products
    for coded, terms in zip(coded_products, schema.groups.values(), strict=True):
        product = _Product(coded, terms)
        for name in {name for factor in product.factors for name in columns_in(factor.value)}:
            products[name].append(product)
    return products


def _factors_that_read(column: str, products: Iterable[_Product]) -> list[Factor]:
    factors = (factor for product in products for factor in product.factors)
    return [factor for factor in factors if column in columns_in(factor.value)]


def _levels_of(column: Column, factors: Sequence[Factor]) -> Levels | None:
    """Return the column's levels if it holds labels or is used as `C(x)`, and otherwise None."""
    own = [each for each in factors if each.value == ("column", column.name)]
    return next((each for each in [*own, column.as_factor()] if isinstance(each, Levels)), None)


def _why_undefined(schema: Schema, products: Mapping[str, list[_Product]]) -> dict[str, str]:
    """Return, for each column whose effect the formula does not define, the reason as a clause."""
    absorbed = set(schema.absorbed_columns)
    if absorbed:
        absorbed |= _columns_of_missing_margins(schema.effective_formula)
    in_targets = set(schema.target_columns)
    reasons = {}
    for column in schema.columns:
        if column.name in in_targets:
            reasons[column.name] = "it is on both sides of the formula"
        elif column.name in absorbed:
            reasons[column.name] = "the absorbed effects include a part of its effect"
        elif reason := _why_terms_give_no_effect(column, products[column.name]):
            reasons[column.name] = reason
    return reasons


def _columns_of_missing_margins(formula: Formula) -> set[str]:
    """Return the columns whose effect at a reference level has no term.

    In `i(year, treat, ref=2003) | unit`, the effects of `unit` hold the effect of `treat` in 2003.
    The coefficients are only differences from it, so their mean is not the effect of `treat`.
    """
    products = [set(product) for product in formula.products]
    columns = set()
    for position, coded in enumerate(formula.coded_products):
        for factor in (each.factor for each in coded if each.drops_reference):
            margin = products[position] - {factor.name}
            if not any(margin <= earlier for earlier in products[:position]):
                others = [each.factor for each in coded if each.factor.name in margin]
                columns |= {name for other in others for name in columns_in(other.value)}
    return columns


def _why_terms_give_no_effect(column: Column, products: Sequence[_Product]) -> str:
    """Return why a column has neither a slope nor contrasts, or "" if it has one of them."""
    factors = _factors_that_read(column.name, products)
    categorical = [each for each in factors if isinstance(each, Levels)]
    numeric = [each for each in factors if not isinstance(each, Levels)]
    is_smooth = any(column.name in smooth_columns(each.value) for each in numeric)
    if _levels_of(column, factors) is not None and not is_smooth:
        shares_levels = any(len(columns_in(each.value)) > 1 for each in categorical)
        return "its levels are defined together with another column" if shares_levels else ""
    if categorical or any(column.name in stepped_columns(each.value) for each in numeric):
        return "a comparison, C(x) or a part of a date makes the prediction jump as it changes"
    return "" if is_smooth else "the formula uses only whether it is missing"


def _undefined_notes(reasons: Mapping[str, str]) -> list[Note]:
    notes = []
    for reason in dict.fromkeys(reasons.values()):
        names = listing(name for name in reasons if reasons[name] == reason)
        message = f"There is no marginal effect for {names}, because {reason}."
        notes.append(Note("no_marginal_effect", message))
    return notes


def _partial_effect_notes(schema: Schema, products: Mapping[str, list[_Product]]) -> list[Note]:
    """Return a note on the columns whose own term may have been left to the absorbed effects."""
    names = [name for name in products if not any(each.spans(name) for each in products[name])]
    if not schema.absorbed or not names:
        return []
    message = (
        f"The marginal effect of {listing(names)} may be incomplete. It covers only the terms "
        "shared with other columns. Any part that is in the absorbed effects is unknown, and is "
        "left out."
    )
    return [Note("no_marginal_effect", message)]


def _missing_value_notes(table: ScannedTable, schema: Schema, slopes: Sequence[str]) -> list[Note]:
    """Return a note if a column's mean slope may take in rows in which it is missing."""
    conditional = schema.effective_formula.conditional_columns
    names = [name for name in slopes if name in conditional and table.columns[name].missing]
    if not names:
        return []
    message = (
        f"The slope of {listing(names)} counts as 0 in rows where it is missing and ifelse does "
        "not use it. To get the mean slope of the other rows, select those rows first."
    )
    return [Note("no_marginal_effect", message)]


# ---- Summing over the rows


class _Rows:
    """Some rows of a table, on which factors and other expressions are evaluated."""

    def __init__(self, cells: ChunkCells, fills: Mapping[str, float]) -> None:
        self.cells = cells
        self.fills = fills
        self.evaluator = Evaluator(cells, fills)
        self._factor_values: dict[str, Tensor] = {}

    def values(self, factor: Factor) -> Tensor:
        """Return a factor's value in each row, or the code of its level, shaped (rows,)."""
        if factor.name not in self._factor_values:
            values: NDArray[Any]
            if isinstance(factor, Levels):
                values = factor_codes(factor, self.cells, self.evaluator)
            else:
                values = self.evaluator.evaluate(factor.value)
            self._factor_values[factor.name] = torch.tensor(values)
        return self._factor_values[factor.name]


def _effect_of(column: Column, products: Sequence[_Product]) -> "_Slope | _Contrasts":
    levels = _levels_of(column, _factors_that_read(column.name, products))
    return _Slope(column.name, products) if levels is None else _Contrasts(levels, products)


class _SlopePart(NamedTuple):
    """One summand of the product rule, in which one factor of a product is differentiated.

    Attributes:
        product: The product.
        bases: Its factors' bases, with the derivative in place of that one factor's.
        inner: The derivative of that factor's value by the column.
        total: The sum of the summand over the rows so far, for each of the product's terms.
    """

    product: _Product
    bases: list[Basis]
    inner: Expression
    total: Tensor


class _Slope:
    """Sums the derivative of each term by a column of numbers or dates."""

    why_not_finite = (
        "the formula has no slope in some rows (for example, abs(x) and sqrt(x) have none at 0)"
    )

    def __init__(self, column: str, products: Sequence[_Product]) -> None:
        self.names = [column]
        self._parts = []
        for product in products:
            for position, factor in enumerate(product.factors):
                inner = derivative(factor.value, column)
                if inner != 0:
                    bases = list(product.bases)
                    bases[position] = basis_derivative(factor)
                    total = zeros(product.terms.stop - product.terms.start)
                    self._parts.append(_SlopePart(product, bases, inner, total))

    def add(self, rows: _Rows) -> None:
        for product, bases, inner, total in self._parts:
            parts = list(zip(bases, map(rows.values, product.factors), strict=True))
            total.add_(product.sum_over_rows(parts, torch.tensor(rows.evaluator.evaluate(inner))))

    def sums(self, width: int) -> Tensor:
        """Return the sums (1, terms) over all the rows that were added."""
        sums = zeros(1, width)
        for part in self._parts:
            sums[:, part.product.terms] += part.total
        return sums


class _Contrasts:
    """Sums how each term changes when a column goes from its reference level to each other one."""

    why_not_finite = "the formula is undefined in some rows when it is set to another of its levels"

    def __init__(self, factor: Levels, products: Sequence[_Product]) -> None:
        levels = factor.levels
        self._reference = 0 if factor.reference is None else levels.index(factor.reference)
        self._others = [code for code in range(len(levels)) if code != self._reference]
        self.names = [f"{factor.column}[{level_name(levels[code])}]" for code in self._others]
        self._products = [_ProductByLevel(product, factor) for product in products]

    def add(self, rows: _Rows) -> None:
        for product in self._products:
            product.add(rows)

    def sums(self, width: int) -> Tensor:
        """Return the sums (levels - 1, terms) over all the rows that were added."""
        sums = zeros(len(self._others), width)
        for each in self._products:
            by_level = each.sums()
            sums[:, each.product.terms] = by_level[self._others] - by_level[self._reference]
        return sums


class _ProductByLevel:
    """Sums one product's terms as if every row had one level of a column, for each of its levels.

    A factor that reads only that column is then the same in every row, so it is taken out of the
    sum. The other factors are summed just once, unless one mixes the column with others, as
    `ifelse(district == 'North', area, 0)` does.
    """

    def __init__(self, product: _Product, levels: Levels) -> None:
        self.product = product
        self._levels = levels
        reads = [columns_in(factor.value) for factor in product.factors]
        self._fixed = [place for place, read in enumerate(reads) if read == [levels.column]]
        self._varying = [place for place in range(len(reads)) if place not in self._fixed]
        self._mixed = [place for place in self._varying if levels.column in reads[place]]
        self._total = zeros(1, 1)  # It grows to (levels or 1, terms of the varying factors).

    def add(self, rows: _Rows) -> None:
        codes = range(len(self._levels.levels) if self._mixed else 1)
        self._total = self._total + torch.stack([self._sum_at(code, rows) for code in codes])

    def _sum_at(self, code: int, rows: _Rows) -> Tensor:
        size = rows.cells.size
        changed = Evaluator(_AtLevels(self._levels, np.full(size, code), rows.cells), rows.fills)
        parts = []
        for place in self._varying:
            factor = self.product.factors[place]
            if place in self._mixed:
                values = torch.tensor(changed.evaluate(factor.value))
            else:
                values = rows.values(factor)
            parts.append((self.product.bases[place], values))
        return self.product.sum_over_rows(parts, weights=zeros(size) + 1)

    def sums(self) -> Tensor:
        """Return the sums (levels, the product's terms) over all the rows that were added."""
        grid = self._on_axes(self._total, self._varying)
        for place in self._fixed:
            columns = self.product.bases[place](self._value_by_level(self.product.factors[place]))
            grid = grid * self._on_axes(columns.T, [place])
        return grid.flatten(1)

    def _value_by_level(self, factor: Factor) -> Tensor:
        """Return the value or code (levels,) at each level, of a factor of the column alone."""
        codes = np.arange(len(self._levels.levels))
        if isinstance(factor, Levels) and factor.value == self._levels.value:
            return torch.tensor(codes)
        evaluator = Evaluator(_AtLevels(self._levels, codes))
        if isinstance(factor, Levels):
            return torch.tensor(evaluator.level_codes(factor))
        return torch.tensor(evaluator.evaluate(factor.value))

    def _on_axes(self, terms: Tensor, places: Sequence[int]) -> Tensor:
        """Reshape some factors' terms (any, terms) to have an axis for each of the product's.

        The first factor changes fastest among the terms, so its axis is the last.
        """
        lengths = [
            len(coded.column_indices) if place in places else 1
            for place, coded in enumerate(self.product.coded)
        ]
        return terms.reshape(len(terms), *reversed(lengths))


@dataclass(frozen=True)
class _AtLevels:
    """Rows in which one column is set to given levels. It implements the `Columns` protocol.

    Attributes:
        factor: The levels of that column.
        codes: The index of each row's level.
        others: The rows' other columns, if any will be read.
    """

    factor: Levels
    codes: Indices
    others: Columns | None = None

    @property
    def size(self) -> int:
        return len(self.codes)

    def values(self, column: str) -> Floats:
        if others := self._others_with(column):
            return others.values(column)
        return self.factor.number_array[self.codes]

    def exact_values(self, column: str) -> NDArray[Any]:
        if others := self._others_with(column):
            return others.exact_values(column)
        dtype = object if self.factor.has_long_ids else np.float64
        return np.array(self.factor.numbers, dtype)[self.codes]

    def is_missing(self, column: str) -> Mask:
        if others := self._others_with(column):
            return others.is_missing(column)
        return self.among(column, [MISSING_LEVEL])

    def among(self, column: str, labels: Sequence[str]) -> Mask:
        if others := self._others_with(column):
            return others.among(column, labels)
        levels = LevelCodes(self.factor.levels)
        return np.isin(self.codes, [code for label in labels for code in levels.codes_of(label)])

    def _others_with(self, column: str) -> Columns | None:
        return None if column == self.factor.column else self.others
