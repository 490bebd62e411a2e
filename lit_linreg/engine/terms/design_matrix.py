"""Computing the design matrix, the model's x, from encoded rows.

Encoded rows keep each label as one integer code, which takes far less room than its dummy columns.
So the terms are computed one batch at a time, on the batch's device. Plain columns and formulas
take the same path, through `Schema.effective_formula`. A formula's tests and computed levels have
been decided already, by `decisions.py`, and are codes too.

A wide model with categorical factors has a sparse x. Each of its rows has the same number of
entries, since a row has only one level of each factor. Only a column of vectors makes them differ.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import accumulate, count, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Mask
from lit_linreg.engine.linalg.rows import Batch, Unseen, block_rows, sparse_block_rows
from lit_linreg.engine.linalg.sparse import as_sparse, csr, merge_entries, parts_of
from lit_linreg.engine.terms.combinations import keys_of
from lit_linreg.engine.terms.decisions import Evaluator, truth_of
from lit_linreg.engine.terms.formula import (
    UNSEEN,
    CodedFactor,
    Factor,
    Formula,
    Levels,
    Number,
    Polynomial,
    ProductTerms,
    Spline,
    Vector,
)
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.engine.terms.tensor_expressions import Test, evaluate

# Computes one factor's columns for some rows, shaped (columns, rows).
FactorColumns = Callable[["_EncodedCells"], Tensor]
# Expands a factor's values (rows,) into its columns (columns, rows).
Basis = Callable[[Tensor], Tensor]
# A product can use a factor with or without its reference level: (name, drops_reference).
FactorKey = tuple[str, bool]


class DesignMatrixBuilder:
    """Turns encoded rows into a `Batch` whose x holds the schema's terms.

    The constructor puts the learned levels and bases on the device once, so that a batch needs no
    transfer.

    Attributes:
        block_rows: The number of rows whose terms are efficient to make and to sum at a time.
    """

    def __init__(self, schema: Schema, device: torch.device) -> None:
        self._keeps_column = schema.is_formula_of_one_column
        # Without any columns, as in y ~ 1, the numbers and the terms are both empty.
        self._needs_no_copy = (schema.formula is None and not schema.labels) or not schema.columns
        # The memory layout decides the order in which later sums add their numbers, and so it
        # affects the last digits of a fit. A user's formula is laid out by column, which suits its
        # arithmetic. Plain columns are laid out by row.
        self._column_major = schema.formula is not None
        self._index = _ColumnIndex.of(schema)
        self._width = schema.width
        self._sparse_terms: _SparseTerms | None = None
        self.block_rows = block_rows(self._width)

        formula = schema.effective_formula
        products = formula.coded_products
        if formula.is_wide and formula.levels:
            self._sparse_terms = _SparseTerms(formula, device)
            self.block_rows = sparse_block_rows(self._sparse_terms.entries_per_row)
        elif self._column_major:
            self._prepare_formula(products, device)
        elif not self._needs_no_copy:
            self._prepare_plain_columns(products, device)

    def _prepare_plain_columns(
        self, products: Sequence[Sequence[CodedFactor]], device: torch.device
    ) -> None:
        """Find each column's terms. Without a formula, each product is a single column."""
        numeric_terms: list[int] = []
        # Each label column has its terms, its place in the codes, and a table of its dummies.
        self._dummies: list[tuple[slice, int, Tensor]] = []
        start = 0
        for (coded,) in products:
            end = start + len(coded.column_indices)
            if isinstance(coded.factor, Number):
                # Writing a row-major matrix one column at a time is slow. Its numeric terms are the
                # numeric columns in their order, so they are all copied in one step.
                numeric_terms.append(start)
            else:
                place = self._index.in_codes[coded.factor.name]
                by_level = dummy_table(coded, device).T.contiguous()
                self._dummies.append((slice(start, end), place, by_level))
            start = end
        self._numeric_terms = torch.tensor(numeric_terms, dtype=torch.long, device=device)

    def _prepare_formula(
        self, products: Sequence[Sequence[CodedFactor]], device: torch.device
    ) -> None:
        """Compile each factor of a user's formula once, however many products use it."""
        self._products: list[list[FactorKey]] = []
        factors: dict[FactorKey, CodedFactor] = {}
        for product in products:
            by_key = {(each.factor.name, each.drops_reference): each for each in product}
            self._products.append(list(by_key))
            factors.update(by_key)
        self._factor_columns = {key: _compile_factor(each, device) for key, each in factors.items()}
        uses = Counter(key for keys in self._products for key in keys)
        self._shared = [key for key, times in uses.items() if times > 1]

    def __call__(self, encoded: dict[str, Tensor]) -> Batch:
        """Return the batch of these encoded rows.

        `encoded` holds "numbers" (rows, numeric and date columns), "y" (rows, targets) and, if
        there are any, the "codes" of `EncodedRows`. Its other arrays, such as "weight" and
        "cluster", are passed on to the batch.
        """
        if self._sparse_terms is None:
            x = self.design_matrix(encoded)
            unseen = None
        else:
            x, unseen = self._sparse_terms(_EncodedCells(encoded, self._index))
        return Batch(
            x=x,
            y=encoded["y"],
            weight=encoded.get("weight"),
            cluster=encoded.get("cluster"),
            row=encoded.get("row"),
            levels=encoded.get("levels"),
            column=encoded["numbers"][:, 0] if self._keeps_column else None,
            unseen=unseen,
            period=encoded.get("period"),
            unit=encoded.get("unit"),
        )

    def design_matrix(self, encoded: dict[str, Tensor]) -> Tensor:
        """Return dense terms (rows, terms). With no formula and no labels, nothing is copied."""
        numbers = encoded["numbers"]
        if self._needs_no_copy:
            return numbers
        if self._column_major:
            return torch.cat(list(self._multiply(_EncodedCells(encoded, self._index)))).T
        x = numbers.new_empty(len(numbers), self._width)
        x.index_copy_(1, self._numeric_terms, numbers)
        codes = encoded["codes"].unbind(1)
        for terms, place, by_level in self._dummies:
            x[:, terms] = by_level[codes[place]]
        return x

    def _multiply(self, cells: "_EncodedCells") -> Iterator[Tensor]:
        """Yield each product's columns, shaped (columns, rows)."""
        # Only a factor that several products use is kept, so the others' memory can be freed.
        shared = {key: self._factor_columns[key](cells) for key in self._shared}
        for keys in self._products:
            factors = [
                shared[key] if key in shared else self._factor_columns[key](cells) for key in keys
            ]
            yield reduce(interact, factors)


class _SparseTerms:
    """Computes the terms of a wide formula as sparse rows."""

    def __init__(self, formula: Formula, device: torch.device) -> None:
        starts = accumulate((each.width for each in formula.product_terms), initial=0)
        # Beside a vector, every product is one column, and the encoded numbers are terms already.
        has_vector = any(isinstance(factor, Vector) for factor in formula.factors)
        self._products = []
        numeric_terms = []
        for terms, start in zip(formula.product_terms, starts, strict=False):
            if has_vector and not terms.categorical:
                numeric_terms.append(torch.arange(start, start + terms.width, dtype=torch.int32))
            elif terms.width:
                self._products.append(_SparseProduct(terms, first_term=start, device=device))
        self._numeric_terms = torch.cat(numeric_terms).to(device) if has_vector else None
        self._width = formula.width
        self._device = device
        self._product_entries = sum(len(each.first_terms) for each in self._products)
        self.entries_per_row = self._product_entries + sum(map(len, numeric_terms))

    def __call__(self, cells: "_EncodedCells") -> tuple[Tensor, Unseen | None]:
        """Return the rows' x, and what their unseen levels add to it, if they have any."""
        entries = [product.entries(cells) for product in self._products]
        terms = torch.cat([each.terms.T for each in entries], dim=1)  # (rows, entries per row)
        values = torch.cat([each.values.T for each in entries], dim=1)
        starts = torch.arange(len(values) + 1, device=self._device) * self._product_entries
        x = csr(starts, terms.flatten(), values.flatten(), width=self._width)
        if self._numeric_terms is not None:
            starts, columns, numbers = parts_of(as_sparse(cells.encoded["numbers"]))
            x = merge_entries(x, csr(starts, self._numeric_terms[columns], numbers, self._width))
        amounts = torch.cat([each.unseen_amounts for each in entries])
        return x, Unseen(amounts.T, self._shares) if amounts.any() else None

    @cached_property
    def _shares(self) -> Tensor:
        """The matrix `Unseen.shares`. It is made only once a row has an unseen level."""
        rows = [row for product in self._products for row in product.shares()]
        starts = accumulate((len(terms) for terms, _ in rows), initial=0)
        return csr(
            starts=torch.tensor(list(starts), device=self._device),
            columns=torch.cat([terms for terms, _ in rows]),
            values=torch.cat([shares for _, shares in rows]),
            width=self._width,
        )


class _Entries(NamedTuple):
    """One product's entries in some sparse rows.

    Attributes:
        terms: The index of each entry's term, as int32 (entries per row, rows).
        values: The entries, in the same shape. They are 0 if no term has the row's levels.
        unseen_amounts: The product's part of `Unseen.amounts`, transposed.
    """

    terms: Tensor
    values: Tensor
    unseen_amounts: Tensor


class _SparseProduct:
    """Computes one product's entries in sparse rows.

    The numeric factors give the values of the entries. The categorical ones decide which terms
    those belong to: the level or combination with code c has the terms `first_terms + step * c`.
    If the product drops a reference level, that level's entries are 0, and c does not count it.
    """

    def __init__(self, terms: ProductTerms, first_term: int, device: torch.device) -> None:
        self._terms = terms
        self._device = device
        numeric = [CodedFactor(each) for each in terms.factors if not isinstance(each, Levels)]
        self._numeric = [_compile_factor(each, device) for each in numeric]
        self._keys = None
        if terms.combinations is not None:
            self._keys = torch.tensor(terms.combinations.keys, device=device)

        # The numeric factors before the first categorical one change faster than its code does.
        faster = takewhile(lambda factor: not isinstance(factor, Levels), terms.factors)
        self._step = math.prod(len(CodedFactor(each).column_indices) for each in faster)
        entries_per_row = math.prod(len(each.column_indices) for each in numeric)
        code_count = terms.width // entries_per_row
        entry = torch.arange(entries_per_row, dtype=torch.int32, device=device)
        within_step = entry % self._step
        self.first_terms = first_term + within_step + (entry - within_step) * code_count

    def entries(self, cells: "_EncodedCells") -> _Entries:
        rows = len(cells.encoded["numbers"])
        ones = torch.ones(1, rows, dtype=torch.float64, device=self._device)
        values = reduce(interact, (columns(cells) for columns in self._numeric), ones)
        codes = self._codes(cells)
        is_unseen = codes == UNSEEN
        has_no_term = is_unseen
        reference = self._terms.dropped_level
        if reference is not None:
            has_no_term = is_unseen | (codes == reference)
            codes = codes - (codes >= reference).int()
        takes_average = len(self._terms.categorical) == 1
        return _Entries(
            terms=self.first_terms[:, None] + self._step * codes.clamp(min=0),
            values=values.masked_fill(has_no_term, 0),
            unseen_amounts=values.masked_fill(~is_unseen, 0) if takes_average else values[:0],
        )

    def shares(self) -> list[tuple[Tensor, Tensor]]:
        """Return the product's rows of `Unseen.shares`, each as its terms and its values.

        A cross has none, because an unseen level makes an unseen combination, which adds nothing.
        """
        if len(self._terms.categorical) != 1:
            return []
        (factor,) = self._terms.categorical
        shares = torch.tensor(factor.shares, dtype=torch.float64, device=self._device)
        reference = self._terms.dropped_level
        if reference is not None:
            shares = torch.cat([shares[:reference], shares[reference + 1 :]])
        steps = self._step * torch.arange(len(shares), dtype=torch.int32, device=self._device)
        return [(first + steps, shares) for first in self.first_terms]

    def _codes(self, cells: "_EncodedCells") -> Tensor:
        """Return the code of each row's level or combination, or `UNSEEN`, as int32 (rows,)."""
        codes = [cells.level_codes(factor) for factor in self._terms.categorical]
        if not codes:
            return self.first_terms.new_zeros(len(cells.encoded["numbers"]))
        if self._keys is None:
            return codes[0]
        keys = keys_of([each.long().clamp(min=0) for each in codes], self._terms.level_counts)
        places = torch.searchsorted(self._keys, keys, out_int32=True).clamp(max=len(self._keys) - 1)
        is_seen = (self._keys[places] == keys) & (torch.stack(codes) != UNSEEN).all(0)
        return places.masked_fill(~is_seen, UNSEEN)


def terms_along(schema: Schema, values: Tensor) -> Tensor:
    """Return the terms (values, terms) of a model of one column, at these values of the column."""
    encoded = {"numbers": values[:, None]}
    codes = Evaluator(_OneColumn(values.cpu().numpy())).codes(schema.effective_formula)
    if codes:
        encoded["codes"] = torch.from_numpy(np.column_stack(codes)).to(values.device, torch.int32)
    return DesignMatrixBuilder(schema, values.device).design_matrix(encoded)


@dataclass(frozen=True)
class _OneColumn:
    """Some values of a model's only column. It implements the `Columns` protocol."""

    numbers: Floats

    @property
    def size(self) -> int:
        return len(self.numbers)

    def values(self, column: str) -> Floats:
        return self.numbers

    exact_values = values

    def is_missing(self, column: str) -> Mask:
        return np.isnan(self.numbers)

    def among(self, column: str, labels: Sequence[str]) -> Mask:
        raise AssertionError("A model of one column has no labels.")


@dataclass(frozen=True)
class _ColumnIndex:
    """Where encoded rows keep each thing that the terms are made from.

    Attributes:
        in_numbers: The place in "numbers" of each column of numbers or dates, by its name.
        in_codes: The place in "codes" of each column of labels, by its name.
        of_computed_levels: The place in "codes" of each factor such as `C(x)`, by its name.
        of_tests: The place in "codes" of each test.
    """

    in_numbers: dict[str, int]
    in_codes: dict[str, int]
    of_computed_levels: dict[str, int]
    of_tests: dict[Test, int]

    @classmethod
    def of(cls, schema: Schema) -> "_ColumnIndex":
        numeric = [column for column in schema.columns if column.kind != "label"]
        formula = schema.effective_formula
        places = count()
        return cls(
            in_numbers={column.name: index for index, column in enumerate(numeric)},
            in_codes={column.name: next(places) for column in schema.labels},
            of_computed_levels={factor.name: next(places) for factor in formula.computed_levels},
            of_tests={test: next(places) for test in formula.tests},
        )


@dataclass(frozen=True)
class _EncodedCells:
    """Gives an expression the columns of some encoded rows. It implements the `Cells` protocol."""

    encoded: dict[str, Tensor]
    index: _ColumnIndex

    @property
    def device(self) -> torch.device:
        return self.encoded["numbers"].device

    def numbers(self, column: str) -> Tensor:
        return self.encoded["numbers"][:, self.index.in_numbers[column]].contiguous()

    def truth(self, test: Test) -> Tensor:
        return truth_of(self.encoded["codes"][:, self.index.of_tests[test]])

    def level_codes(self, factor: Levels) -> Tensor:
        if factor.holds == "label":
            return self.encoded["codes"][:, self.index.in_codes[factor.column]]
        return self.encoded["codes"][:, self.index.of_computed_levels[factor.name]]


def interact(left: Tensor, right: Tensor) -> Tensor:
    """Multiply each column of `left` by each of `right`, with the left one changing fastest.

    Both arguments and the result are shaped (columns, rows).
    """
    return (right[:, None] * left[None]).flatten(0, 1)


def _compile_factor(coded: CodedFactor, device: torch.device) -> FactorColumns:
    """Return the function that computes a factor's columns, with its constants on the device."""
    factor = coded.factor
    if isinstance(factor, Levels):
        table = dummy_table(coded, device)
        return lambda cells: table[:, cells.level_codes(factor)]
    basis = compile_basis(factor, device)
    return lambda cells: basis(evaluate(factor.value, cells))


def compile_basis(factor: Factor, device: torch.device) -> Basis:
    """Return the function that expands the values of a numeric factor into its columns."""
    if isinstance(factor, Polynomial):
        return partial(_raw_powers if factor.raw else _orthogonal_polynomials, factor)
    if isinstance(factor, Spline):
        on_device = partial(torch.tensor, dtype=torch.float64, device=device)
        pieces = on_device(factor.pieces).permute(1, 2, 0).contiguous()  # (4, df, knots + 1)
        return partial(_spline_columns, on_device(factor.knots), pieces)
    assert isinstance(factor, Number)
    return lambda values: values[None]


def dummy_table(coded: CodedFactor, device: torch.device) -> Tensor:
    """Return the table (dummies, levels + 1) in which a level's code looks up its dummies.

    Its last entry holds the levels' shares, and serves an unseen level, whose code is -1.
    """
    factor = coded.factor
    assert isinstance(factor, Levels)
    identity = torch.eye(len(factor.levels), dtype=torch.float64, device=device)
    shares = torch.tensor(factor.shares, dtype=torch.float64, device=device)
    return torch.cat([identity, shares[:, None]], dim=1)[list(coded.column_indices)]


def _raw_powers(factor: Polynomial, values: Tensor) -> Tensor:
    return torch.stack([values.pow(degree) for degree in range(1, factor.degree + 1)])


def _orthogonal_polynomials(factor: Polynomial, values: Tensor) -> Tensor:
    """Run the three-term recurrence that `Polynomial` describes."""
    scales = factor.scales
    columns = [torch.zeros_like(values), torch.full_like(values, 1 / scales[0])]
    for k, centre in enumerate(factor.centres):
        columns.append(((values - centre) * columns[-1] - scales[k] * columns[-2]) / scales[k + 1])
    return torch.stack(columns[2:])


def _spline_columns(knots: Tensor, pieces: Tensor, values: Tensor) -> Tensor:
    """Evaluate the cubic of each value's interval by Horner's rule."""
    interval = torch.searchsorted(knots, values.contiguous(), right=True)
    past_knot = values - knots[(interval - 1).clamp(min=0)]
    columns = pieces[3].index_select(1, interval)
    for power in (2, 1, 0):
        columns = torch.addcmul(pieces[power].index_select(1, interval), columns, past_knot)
    return columns
