"""Levels that the training rows of a cross-validation fold lack, and how the fold predicts them.

A fitted model predicts a level that it has not seen at the average effect of the levels that it
has. A fold has to do the same, or its score would depend on which level is the reference. But all
folds share the terms of the whole training set. So a fold is solved on those terms, and each absent
level is then given the present levels' weights, averaged by their shares of the fold's rows.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_linreg.engine.linalg.folds import FoldAssignment, FoldMoments
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.linalg.rows import Rows, zeros
from lit_linreg.engine.terms.formula import CodedFactor, Formula, Levels, level_name
from lit_linreg.engine.terms.schema import Schema

_BIAS = -1  # This stands for the bias among the positions of the products.


def indicator_schema(schema: Schema) -> Schema | None:
    """Return a schema with a 0/1 term for each level of each categorical factor, and no others.

    The result is None if there is no such factor.
    """
    formula = schema.effective_formula
    if not formula.levels:
        return None
    indicators = Formula(
        text=formula.text,
        targets=formula.targets,
        factors=tuple(formula.levels.values()),
        products=tuple((name,) for name in formula.levels),
        bias=formula.bias,
        every_level=True,
    )
    return replace(schema, formula=indicators)


def find_absent_levels(
    formula: Formula, indicators: Rows, assignment: FoldAssignment, folds: FoldMoments
) -> dict[int, "AbsentLevels"]:
    """Return the levels that each fold lacks, by the number of the part that the fold holds out.

    A fold that has every level is left out. `indicators` are the training rows under the
    `indicator_schema`, and are read once unless the moments rule out an absent level. Every rank
    must call this.
    """
    if not any(_may_lack_levels(formula, moments) for moments in folds.training):
        return {}
    weight_by_part = indicators.zeros(assignment.parts, indicators.terms)
    for part, block in assignment.blocks_by_part(indicators):
        weight_by_part[part] += block.weighted(block.x).sum(0)
    weight_by_part = indicators.ranks.sum(weight_by_part)

    level_counts = [len(factor.levels) for factor in formula.levels.values()]
    absent = {}
    for training_parts, held_out in folds.splits():
        by_factor = weight_by_part[training_parts].sum(0).split(level_counts)
        shares = {
            name: weights / weights.sum()
            for name, weights in zip(formula.levels, by_factor, strict=True)
            if not weights.all()
        }
        if shares:
            absent[held_out] = AbsentLevels(formula, shares)
    return absent


def _may_lack_levels(formula: Formula, moments: Moments) -> bool:
    """Return whether the moments of a fold's training rows allow for an absent level.

    Such a level's terms are constant. If it is the reference, the other levels' are collinear.
    """
    may_be_collinear = moments.gram_condition is None
    return not moments.x_spread.all() or (may_be_collinear and bool(formula.reference_levels))


@dataclass(frozen=True)
class AbsentLevels:
    """The levels that one fold's training rows lack, and the fold's weights for them.

    The methods work on each product's *grid* of weights, which has an axis for each of the
    product's factors and an entry for every level. The entry of a reference level is 0.

    Attributes:
        formula: The formula that defines the terms.
        shares: For each factor with an absent level, each level's share (levels,) of the fold's
            training rows, by sample weight.
    """

    formula: Formula
    shares: dict[str, Tensor]

    @property
    def names(self) -> list[str]:
        """The absent levels, named as in `district[North]`."""
        return [
            f"{name}[{level_name(level)}]"
            for name, shares in self.shares.items()
            for level, share in zip(self.formula.levels[name].levels, shares.tolist(), strict=True)
            if not share
        ]

    @property
    def unused_terms(self) -> Tensor:
        """A mask (p,) of the terms that a fit of the fold's rows alone would not have.

        They are the terms of the absent levels. If a reference level is absent, they are also those
        of the first level that is present, which takes its place.
        """
        masks = []
        for position, product in enumerate(self.formula.coded_products):
            grid = zeros(1, *map(_width, product))
            for axis, coded in enumerate(product, start=1):
                shares = self.shares.get(coded.factor.name)
                if shares is None:
                    continue
                is_unused = shares == 0
                has_margin = self._margin(position, coded) is not None
                if coded.drops_reference and has_margin and is_unused[_reference_index(coded)]:
                    is_unused[shares.nonzero()[0]] = True
                grid.movedim(axis, 0)[is_unused] = 1
            masks.append(_to_terms(grid, product)[0] > 0)
        return torch.cat(masks)

    def training_moments(self, moments: Moments) -> Moments:
        """Return the fold's moments with its `unused_terms` set to 0, so they get no weight."""
        is_used = ~self.unused_terms
        return replace(moments, factor=moments.factor * is_used, x_mean=moments.x_mean * is_used)

    def held_out_moments(self, moments: Moments) -> Moments:
        """Return the held-out rows' moments, with each absent level encoded as the `shares`.

        A fold's weights have the same error on these as its `averaged` weights have on the rows.
        This is for a penalised fit, in which `averaged` leaves the bias alone.
        """
        encoding, _ = self.averaged(torch.eye(len(moments.x_mean), dtype=torch.float64))
        factor = (encoding.to_sparse() @ moments.factor.T).T  # It is nearly the identity.
        return replace(moments, factor=factor, x_mean=encoding @ moments.x_mean)

    def averaged(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return weights (k, p) that predict the average effect for each absent level.

        They predict as `weight` (k, p) does for every other level, once the second result (k,) has
        been added to the bias.
        """
        products = self.formula.coded_products
        by_product = weight.split(list(self.formula.widths.values()), dim=1)
        grids = [
            _to_grid(each, product) for each, product in zip(by_product, products, strict=True)
        ]
        for grid, product in zip(grids, products, strict=True):
            for axis, coded in enumerate(product, start=1):
                shares = self.shares.get(coded.factor.name)
                if shares is not None:
                    by_level = grid.movedim(axis, -1)
                    by_level[..., shares == 0] = (by_level @ shares)[..., None]
        bias_change = self._zero_the_references(grids)
        terms = [_to_terms(grid, product) for grid, product in zip(grids, products, strict=True)]
        return torch.cat(terms, dim=1), bias_change

    def _zero_the_references(self, grids: list[Tensor]) -> Tensor:
        """Make each reference level's entries 0 again, in place, and return the bias's change (k,).

        A reference level has no term to hold a weight. So its weight is subtracted from every level
        of the factor and added to the margin, which changes no prediction.
        """
        products = self.formula.coded_products
        bias_change = zeros(len(grids[0]))
        for position in reversed(range(len(products))):
            product = products[position]
            for axis, coded in enumerate(product, start=1):
                margin = self._margin(position, coded)
                if not coded.drops_reference or margin is None:
                    continue
                at_reference = grids[position].select(axis, _reference_index(coded)).clone()
                grids[position] -= at_reference.unsqueeze(axis)
                if margin == _BIAS:
                    bias_change += at_reference
                else:
                    rest = [each.factor.name for each in product if each is not coded]
                    grids[margin] += _aligned(at_reference, rest, self.formula.products[margin])
        return bias_change

    def _margin(self, position: int, coded: CodedFactor) -> int | None:
        """Return the position of the product that stands for a factor's reference level.

        For the factor g in `x:g`, that is an earlier product of x and perhaps other categorical
        factors. For g alone it is `_BIAS`, if there is a bias. The result is None if the formula
        has no such product, which its `notes` report. It is also None under a penalty, where moving
        weight to another term would make a different fit.
        """
        if self.formula.every_level:
            return None
        products = self.formula.products
        rest = set(products[position]) - {coded.factor.name}
        if not rest and self.formula.bias:
            return _BIAS
        for earlier, names in enumerate(map(set, products[:position])):
            if rest <= names and names - rest <= self.formula.levels.keys():
                return earlier
        return None


def _width(coded: CodedFactor) -> int:
    """Return the length of a factor's axis in a grid."""
    return len(coded.column_indices) + coded.drops_reference


def _reference_index(coded: CodedFactor) -> int:
    assert isinstance(coded.factor, Levels)
    return coded.factor.levels.index(coded.factor.reference)


def _term_entries(product: tuple[CodedFactor, ...]) -> Tensor:
    """Return the index (terms,) of each of a product's terms in its flattened grid."""
    entries = torch.zeros(1, dtype=torch.long)
    for coded in product:  # Among the terms, an earlier factor changes faster. In a grid, slower.
        indices = torch.tensor(coded.column_indices, dtype=torch.long)
        entries = (indices[:, None] + _width(coded) * entries).flatten()
    return entries


def _to_grid(weight: Tensor, product: tuple[CodedFactor, ...]) -> Tensor:
    grid = zeros(len(weight), *map(_width, product))
    grid.flatten(1)[:, _term_entries(product)] = weight
    return grid


def _to_terms(grid: Tensor, product: tuple[CodedFactor, ...]) -> Tensor:
    return grid.flatten(1)[:, _term_entries(product)]


def _aligned(grid: Tensor, factors: list[str], onto: tuple[str, ...]) -> Tensor:
    """Return a grid over `factors` with its axes arranged to broadcast over the factors `onto`."""
    order = [1 + factors.index(name) for name in onto if name in factors]
    lengths = [grid.shape[1 + factors.index(name)] if name in factors else 1 for name in onto]
    return grid.permute(0, *order).reshape(len(grid), *lengths)
