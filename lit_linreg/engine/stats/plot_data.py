"""The data behind a fit's figures and influence.csv. None of it is in results.json.

`Traces` holds it all. A figure cannot draw millions of rows, so a `Sampler` picks about 2,000 from
each split during the scoring pass: evenly spaced ones, and the extremes that spacing would miss.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.linalg.rows import Batch, Rows, select_rows, zeros
from lit_linreg.engine.linalg.sparse import is_sparse
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.solvers.ridge_path import search_ridge
from lit_linreg.engine.solvers.wide.problem import WideProblem
from lit_linreg.engine.stats.convergence import Training, converged_gap
from lit_linreg.engine.terms.design_matrix import terms_along
from lit_linreg.engine.terms.schema import Schema

# The most rows in the sample of one split.
SAMPLE_ROWS = 2000
# A sample includes this many rows from each end of every quantity that is drawn.
EXTREMES = 10
# The number of evenly spaced points on a fitted curve.
CURVE_POINTS = 500


@dataclass(frozen=True)
class Sample:
    """Some rows of one split, in the order of the input. A small split is here in full.

    Attributes:
        split: The name of the split.
        x: (rows,) The model's only column if it has just one, and otherwise its first term. It is
            zero for sparse rows.
        y: (rows, targets) The targets.
        weight: (rows,) The sample weights, which are 1 if the data has none.
        analytic: (rows, targets) The predictions of the analytic solution.
        model: (rows, targets) SGD's predictions, or the analytic ones if SGD did not run.
        row: (rows,) Each row's index among the input rows that were not dropped or excluded.
        leverage: (rows,) The rows' leverages, or zeros where they were not computed.
        even: (rows,) False for a row that is in the sample only because it is extreme.
        y_mean: (targets,) The weighted mean of each target over the whole split.
        mean_weight: The mean sample weight over the whole split.
    """

    split: str
    x: Floats
    y: Floats
    weight: Floats
    analytic: Floats
    model: Floats
    row: Floats
    leverage: Floats
    even: NDArray[np.bool_]
    y_mean: Floats
    mean_weight: float

    @classmethod
    def empty(cls, split: str, targets: int) -> "Sample":
        """Return a sample of no rows."""
        by_row = np.zeros(0)
        by_row_and_target = np.zeros((0, targets))
        return cls(
            split=split,
            x=by_row,
            y=by_row_and_target,
            weight=by_row,
            analytic=by_row_and_target,
            model=by_row_and_target,
            row=by_row,
            leverage=by_row,
            even=by_row.astype(bool),
            y_mean=np.full(targets, np.nan),
            mean_weight=np.nan,
        )


@dataclass(frozen=True)
class Curve:
    """The first target's predictions over the range of the model's only column.

    Attributes:
        column: The name of the column.
        x: (points,) Values of the column, in rising order.
        analytic: (points,) The predictions of the analytic solution.
        model: (points,) SGD's predictions, or the analytic ones if SGD did not run.
    """

    column: str
    x: Floats
    analytic: Floats
    model: Floats


@dataclass(frozen=True)
class PenaltyTrace:
    """How the first target's weights and error change with the strength of the penalty.

    Attributes:
        alphas: (alphas,) The strengths, in rising order.
        weights: (alphas, terms) The weights at each strength.
        scores: (alphas,) The error that each strength is expected to have on new rows.
        criterion: The name of the method that estimated those errors.
        terms: The indices of the terms in `weights`. A wide fit keeps the paths of only a few.
    """

    alphas: Floats
    weights: Floats
    scores: Floats
    criterion: str
    terms: NDArray[np.int64]


@dataclass(frozen=True)
class InfluenceTable:
    """The influence of every training row, in the order of the input, as influence.csv has it.

    Attributes:
        row: (rows,) Each row's number in the input, counted from 1.
        residual: (rows, targets) The targets less their fitted values.
        leverage: (rows,) The diagonal of the hat matrix.
        cooks_distance: (rows, targets) Cook's distance, or NaN for a row of leverage 1.
    """

    row: NDArray[np.int64]
    residual: Floats
    leverage: Floats
    cooks_distance: Floats


@dataclass(frozen=True)
class Traces:
    """Everything that the summary, the figures and influence.csv need besides results.json.

    Attributes:
        train: A sample of the training rows.
        held_out: A sample of the test rows, or else of the validation rows, or else None.
        gaps: (epochs + 1,) SGD's gap at the start and after each epoch. It is empty without SGD.
        converged_gap: The largest gap that counts as converged.
        path: (epochs + 1, 2) The first target's first weight and its bias, at the same moments.
        x_mean: (terms,) The means of the terms in the training rows.
        x_spread: (terms,) Their standard deviations.
        curvature: The ridge penalty of that first weight is curvature * weight^2.
        penalty: The path over the penalty's strengths, if there is one to show.
        groups: The indices of the terms that belong to each column, or to each product of columns.
        originals: For each target, the column that it is the logarithm of, or None.
        curve: The fitted curve, if the model has one term or is a formula of one numeric or date
            column. A model with absorbed effects has none.
        influence: The influence of every training row, if the user asked for it. Only rank 0 has
            it.
        is_wide: Whether the fit is wide. Reports then show only its largest terms.
        is_weighted: Whether the training rows have weights other than 1.
        shift: If the first target is log(y + shift), that shift, and otherwise 0.
    """

    train: Sample
    held_out: Sample | None
    gaps: Floats
    converged_gap: float
    path: Floats
    x_mean: Floats
    x_spread: Floats
    curvature: float
    penalty: PenaltyTrace | None
    groups: dict[str, range]
    originals: list[str | None]
    curve: Curve | None = None
    influence: InfluenceTable | None = None
    is_wide: bool = False
    is_weighted: bool = False
    shift: float = 0.0

    @classmethod
    def without_rows(
        cls, schema: Schema, gaps: Floats, x_mean: Floats, x_spread: Floats, is_weighted: bool
    ) -> "Traces":
        """Return the traces of a model that was loaded. They serve the summary, but no figure."""
        return cls(
            train=Sample.empty("train", targets=len(schema.targets)),
            held_out=None,
            gaps=gaps,
            converged_gap=np.nan,
            path=np.zeros((0, 2)),
            x_mean=x_mean,
            x_spread=x_spread,
            curvature=np.nan,
            penalty=None,
            groups=schema.groups,
            originals=_original_names(schema),
            is_wide=schema.is_wide,
            is_weighted=is_weighted,
        )

    @property
    def has_rows(self) -> bool:
        """Whether there is a sample of the rows to draw."""
        return len(self.train.y) > 0


def make_traces(
    problem: Problem,
    schema: Schema,
    samples: dict[str, Sample],
    analytic: Fit,
    training: Training | None,
    influence: InfluenceTable | None,
) -> Traces:
    """Gather what the figures draw. `samples` is by split, and `training` is None without SGD."""
    history = np.array([] if training is None else training.history).reshape(-1, 3)
    model = analytic if training is None else training.fit
    return Traces(
        train=samples["train"],
        held_out=samples.get("test") or samples.get("val"),
        gaps=history[:, 0],
        converged_gap=converged_gap(problem),
        path=history[:, 1:],
        x_mean=problem.moments.x_mean.numpy(),
        x_spread=problem.moments.x_spread.numpy(),
        curvature=float(problem.curvature[0, 0]) if schema.width else 0.0,
        penalty=_penalty_trace(problem),
        groups=schema.groups,
        originals=_original_names(schema),
        curve=_curve(schema, samples, analytic, model),
        influence=influence,
        is_wide=schema.is_wide,
        is_weighted=bool((samples["train"].weight != 1).any()),
        shift=0.0 if schema.originals[0] is None else schema.originals[0].shift,
    )


def _original_names(schema: Schema) -> list[str | None]:
    return [None if original is None else original.name for original in schema.originals]


def _penalty_trace(problem: Problem) -> PenaltyTrace | None:
    """Return the weights and errors at each alpha that was tried, or None if there was no search.

    Ridge's search is cheap, so it is run here if the user gave a ridge alpha and no lasso,
    unless the problem is wide.
    """
    path = problem.path
    is_cheap = not problem.lasso.any() and not isinstance(problem, WideProblem)
    if path is None and problem.ridge.any() and is_cheap:
        _, path = search_ridge(problem)
    if path is None:
        return None
    return PenaltyTrace(
        alphas=path.alphas.numpy(),
        weights=path.weights.numpy(),
        scores=path.scores.numpy(),
        criterion=path.criterion,
        terms=np.arange(path.weights.shape[1]) if path.terms is None else path.terms.numpy(),
    )


def _curve(schema: Schema, samples: dict[str, Sample], analytic: Fit, model: Fit) -> Curve | None:
    """Return the fitted curve over the range of all splits, for a model of one column or term."""
    sampled = np.concatenate([sample.x for sample in samples.values()])
    if schema.is_formula_of_one_column:
        column = schema.columns[0].name
        grid = np.linspace(sampled.min(), sampled.max(), CURVE_POINTS)
        # Some of the rows' own values are added, since a skewed column has most of its shape there.
        x = np.union1d(grid, sampled[:: 1 + len(sampled) // 200])
        terms = terms_along(schema, torch.from_numpy(x))
    elif schema.width == 1 and not schema.absorbed and not schema.is_wide:
        column = schema.terms[0]
        x = np.array([sampled.min(), sampled.max()])
        terms = torch.from_numpy(x)[:, None]
    else:
        return None
    return Curve(
        column=column,
        x=x,
        analytic=analytic(terms)[:, 0].numpy(),
        model=model(terms)[:, 0].numpy(),
    )


# ---- Choosing the rows to draw

# A `Sampler` keeps its rows in one table. The first columns are the keys, whose extremes are kept:
# x, the leverage, and the first target's value, fitted value and weighted residual. The row's index
# and weight follow, and then three groups of k columns: the targets and both fits' predictions.
_X_COLUMN = 0
_LEVERAGE_COLUMN = 1
_KEY_COLUMNS = 5
_ROW_COLUMN = 5
_WEIGHT_COLUMN = 6
_FIRST_TARGET_COLUMN = 7


class Sampler:
    """Picks the `Sample` of one split from blocks of its rows, in bounded memory.

    Args:
        like: Any rows with the same targets and ranks as the split.
        row_count: The number of rows in the split, over all ranks.
    """

    def __init__(self, like: Rows, row_count: int) -> None:
        self._ranks = like.ranks
        self._row_count = row_count
        self._stride = -(-row_count // SAMPLE_ROWS)  # rounded up
        self._sums = like.zeros(1 + like.targets)  # [weight, weight * y]
        no_rows = zeros(0, _FIRST_TARGET_COLUMN + 3 * like.targets)
        self._spaced = [no_rows]
        self._extreme = no_rows

    def add(self, block: Batch, predicted: Tensor, leverage: Tensor | None) -> None:
        """Consider a block of numbered rows for the sample.

        `predicted` (n, 2k) has the analytic fit's predictions and then the model's. `leverage` (n,)
        is None where it was not computed.
        """
        row = block.row
        assert row is not None
        y = block.y[:, 0]
        fitted = predicted[:, 0]
        weight = torch.ones_like(y) if block.weight is None else block.weight
        residual = y - fitted if block.weight is None else (y - fitted) * weight.sqrt()
        x = block.column
        if x is None:
            has_dense_term = block.x.shape[1] > 0 and not is_sparse(block.x)
            x = block.x[:, 0] if has_dense_term else torch.zeros_like(y)
        leverage = torch.zeros_like(y) if leverage is None else leverage
        keys = torch.stack([x, leverage, y, fitted, residual])  # (keys, n)
        self._sums[0] += weight.sum()
        self._sums[1:] += weight @ block.y

        def table_of(chosen: Tensor) -> Tensor:
            columns = [row[chosen], weight[chosen], block.y[chosen], predicted[chosen]]
            return torch.column_stack([keys[:, chosen].T, *columns]).cpu()

        self._spaced.append(table_of((row % self._stride == 0).nonzero()[:, 0]))
        if self._stride == 1:  # Every row is kept, and the extremes are among them.
            return
        candidates = self._more_extreme_than_so_far(keys)
        if len(candidates):
            candidate_keys = select_rows(keys.T, candidates).T
            block_extremes = table_of(candidates[_extreme_indices(candidate_keys)])
            self._extreme = _extreme_rows(torch.cat([self._extreme, block_extremes]))

    def sample(self, split: str) -> Sample:
        """Return the sample of all ranks' rows, labelled `split`. Every rank must call this."""
        all_spaced = torch.cat(self._ranks.collect(torch.cat(self._spaced)))
        spaced = all_spaced[all_spaced[:, _ROW_COLUMN].argsort()].numpy()
        extreme = _extreme_rows(torch.cat(self._ranks.collect(self._extreme))).numpy()

        # Keep each row once, and thin out the spaced rows to make room for the extreme ones.
        extreme_is_spaced = np.isin(extreme[:, _ROW_COLUMN], spaced[:, _ROW_COLUMN])
        spaced = spaced[~np.isin(spaced[:, _ROW_COLUMN], extreme[:, _ROW_COLUMN])]
        room = min(len(spaced), SAMPLE_ROWS - len(extreme))
        spaced = spaced[np.arange(room) * len(spaced) // max(room, 1)]
        table = np.concatenate([spaced, extreme])
        is_spaced = np.concatenate([np.ones(room, dtype=bool), extreme_is_spaced])

        order = table[:, _ROW_COLUMN].argsort()
        table = table[order]
        y, analytic, model = np.split(table[:, _FIRST_TARGET_COLUMN:], 3, axis=1)
        sums = self._ranks.sum(self._sums).numpy()
        return Sample(
            split=split,
            x=table[:, _X_COLUMN],
            y=y,
            weight=table[:, _WEIGHT_COLUMN],
            analytic=analytic,
            model=model,
            row=table[:, _ROW_COLUMN],
            leverage=table[:, _LEVERAGE_COLUMN],
            even=is_spaced[order],
            y_mean=sums[1:] / sums[0],
            mean_weight=sums[0] / self._row_count,
        )

    def _more_extreme_than_so_far(self, keys: Tensor) -> Tensor:
        """Return the indices of the rows in `keys` (keys, n) that would displace a kept extreme.

        Comparing with the kept rows first is quicker than ranking the whole block.
        """
        if len(self._extreme) < EXTREMES:
            return torch.arange(keys.shape[1], device=keys.device)
        ranked = self._extreme[:, :_KEY_COLUMNS].T.sort().values.to(keys.device)
        low = ranked[:, EXTREMES - 1, None]
        high = ranked[:, -EXTREMES, None]
        return ((keys < low) | (keys > high)).any(0).nonzero()[:, 0]


def _extreme_rows(table: Tensor) -> Tensor:
    return table[_extreme_indices(table[:, :_KEY_COLUMNS].T)]


def _extreme_indices(keys: Tensor) -> Tensor:
    """Return the indices of the rows that are among the largest or smallest of any key."""
    count = min(EXTREMES, keys.shape[1])
    largest = keys.topk(count, largest=True).indices
    smallest = keys.topk(count, largest=False).indices
    indices: Tensor = torch.cat([largest, smallest]).unique()
    return indices
