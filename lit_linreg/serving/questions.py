"""Questioning a fitted model about some rows: their residuals, and the mean marginal effects.

Questions about the coefficients alone are answered by `Results`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats, Indices
from lit_linreg.engine.linalg.conversion import as_float64, as_matrix, column_names, densified
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import MAX_DENSE_TERMS
from lit_linreg.engine.results import Results
from lit_linreg.engine.stats.inference.combinations import estimate_combinations, row_index
from lit_linreg.engine.stats.marginal_effects import MarginalEffects, average_marginal_effects
from lit_linreg.engine.store.batches import Collator
from lit_linreg.engine.tables.groups import match_effects
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.terms.formula import UNSEEN
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import (
    InputError,
    Note,
    counted,
    listing,
    python_errors,
    python_notes,
    warn_of,
)
from lit_linreg.serving.keywords import check_options
from lit_linreg.serving.predict import (
    array_of_terms,
    dict_as_frame,
    indexed_like,
    is_matched_by_position,
    open_table,
    predict_query,
    read_queries,
)

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression


def fitted_results(model: LinearRegression, method: str) -> Results:
    """Return the model's results, or raise an error that says why `method` has none to use."""
    _ = model.fitted_schema  # This raises an error if the model has no weights.
    if model.results is None:
        raise InputError(
            f"{method} needs the results of the fit, and this model has none. Use lit_linreg.fit, "
            "or let a Trainer finish with AnalyticSolution among its callbacks."
        )
    return model.results


# ---- Residuals


def residuals(
    model: LinearRegression, data: Any, options: dict[str, Any]
) -> pd.Series | pd.DataFrame:
    """Return each row's target less its prediction. This is `model.residuals`."""
    with python_errors(), torch.no_grad():
        check_options("residuals", options)
        hooks = model.fitted_hooks
        if hooks.changes_targets:
            raise InputError(
                f"The model predicts the targets that {hooks.name} returns, and residuals does not "
                "run that hook. Subtract the predictions from those targets yourself."
            )
        if isinstance(data, tuple) and len(data) == 2:
            data, y = data
            values, notes = _residuals_of_pair(model, data, y, options)
        else:
            values, notes = _residuals_of_table(model, dict_as_frame(data), options)
    warn_of(python_notes([*notes, *model.record.cautions()]), stacklevel=3)
    frame = indexed_like(data, pd.DataFrame(values, columns=list(model.fitted_schema.targets)))
    return frame.iloc[:, 0] if frame.shape[1] == 1 else frame


def _residuals_of_table(
    model: LinearRegression, data: Any, options: dict[str, Any]
) -> tuple[Floats, list[Note]]:
    """Return the residuals (rows, targets) of a table that holds the targets, and notes on them."""
    targets = len(model.fitted_schema.targets)
    if is_matched_by_position(data, model.input_schema()):
        raise InputError("Residuals need the targets too. For arrays, write residuals((x, y)).")
    if isinstance(data, pd.DataFrame) and len(data) == 0:
        return np.empty((0, targets)), []
    table, schema = open_table(model, data, options)
    stream = table.whole_stream(schema, with_targets=True)
    notes = [*model.fitted_hooks.notes_on_terms(), *stream.provenance.notes]
    ranks = Ranks()
    offsets = None
    if (effects := model.absorbed_effects()) is not None:
        offsets = match_effects(effects, stream.absorbed_ids, table.day_first, ranks.device)
        notes += offsets.notes

    scanned = stream.table
    places = _places_of_used_rows(scanned)
    values = np.full((scanned.rows, targets), np.nan)
    collate = Collator(schema, ranks, offsets, sparse_entries=stream.sparse_entries)
    for batch in stream.batches(range(scanned.used), collate):
        assert batch.row is not None
        prediction = model.add_unseen(model(batch.x), batch.unseen).cpu()
        # The absorbed effects have been subtracted from `batch.y` already.
        values[places[batch.row.numpy()]] = (batch.y - prediction).numpy()
    return values, [*notes, *_unscored_notes(scanned.dropped)]


def _places_of_used_rows(table: ScannedTable) -> Indices:
    """Return the position of each used row among all the table's rows."""
    masks = table.masks.values()
    starts = accumulate((mask.size for mask in masks), initial=0)
    pairs = zip(starts, masks, strict=False)
    return np.concatenate([start + mask.positions() for start, mask in pairs])


def _residuals_of_pair(
    model: LinearRegression, x: Any, y: Any, options: dict[str, Any]
) -> tuple[Floats, list[Note]]:
    """Return the residuals (rows, targets) of rows to predict and their targets, given apart."""
    targets = _target_values(y, model.fitted_schema)
    indexes = [each.index for each in (x, y) if isinstance(each, pd.DataFrame | pd.Series)]
    if len(indexes) == 2 and not indexes[0].equals(indexes[1]):
        raise InputError("x and y have different indexes. Align them first.")
    queries, notes = read_queries(model, x, options)
    predictions = torch.cat([predict_query(model, query, check=None).cpu() for query in queries])
    if targets.shape != predictions.shape:
        raise InputError(
            f"y must have the shape of the predictions, {tuple(predictions.shape)}, not "
            f"{tuple(targets.shape)}."
        )
    values = targets - predictions
    is_scored = values.isfinite()
    notes = [each for each in notes if each.code != "rows_not_predicted"]
    notes += _unscored_notes(int((~is_scored).any(1).sum()))
    return values.where(is_scored, torch.nan).numpy(), notes


def _unscored_notes(rows: int) -> list[Note]:
    if not rows:
        return []
    message = (
        f"There is no residual for {counted(rows, 'row')} in which a value is missing or the "
        "formula is undefined."
    )
    return [Note("rows_not_predicted", message)]


def _target_values(y: Any, schema: Schema) -> Tensor:
    """Return an array of targets as float64 (rows, targets). Classes become their indicators."""
    if schema.classes is not None:
        labels = np.array(y.cpu() if isinstance(y, Tensor) else y, dtype=object).reshape(-1)
        code_of = {value: code for code, value in enumerate(schema.classes.values)}
        codes = torch.tensor([code_of.get(label, UNSEEN) for label in labels])[:, None]
        return schema.classes.indicators(codes).masked_fill(codes == UNSEEN, torch.nan)
    if list(schema.targets) != schema.target_columns:
        raise InputError(
            f"The formula computes {listing(schema.targets)} from named columns, so residuals "
            "needs one frame or path that has them."
        )
    if sorted(column_names(y)) == sorted(schema.targets):  # Their order may differ.
        y = y[list(schema.targets)]
    return as_float64(densified(as_matrix(y, "y"))).cpu()


# ---- Marginal effects


def marginal_effects(model: LinearRegression, data: Any, options: dict[str, Any]) -> pd.DataFrame:
    """Return each column's mean effect and its statistics. This is `model.marginal_effects`."""
    with python_errors():
        check_options("marginal_effects", options)
        results = fitted_results(model, "marginal_effects")
        _check_has_marginal_effects(model)
        data = dict_as_frame(data)
        if is_matched_by_position(data, model.fitted_schema):
            # An array's columns are the terms, so any one row gives the slopes of all the rows.
            x = array_of_terms(model, data, options)
            data = pd.DataFrame(np.zeros((min(len(x), 1), x.shape[1])), columns=list(results.terms))
        if isinstance(data, pd.DataFrame) and len(data) == 0:
            raise InputError("There is no row to average over: the data is empty.")
        table, schema = open_table(model, data, options)
        # The absorbed effects are held fixed, so their columns need not be read.
        stream = table.whole_stream(replace(schema, absorbed=()), with_targets=False)
        scanned = stream.table
        if not scanned.used:
            missing = scanned.list_dropping_columns()
            raise InputError(f"There is no row to average over: values are missing in {missing}.")
        effects = average_marginal_effects(scanned, schema)
    frame, withheld = _estimate(effects, results)
    notes = [each for each in stream.provenance.notes if each.code != "rows_not_predicted"]
    notes += [*effects.notes, *withheld]
    if scanned.dropped:
        message = (
            f"The means leave out {counted(scanned.dropped, 'row')} with missing values, in "
            f"{scanned.list_dropping_columns()}."
        )
        notes.append(Note("rows_not_predicted", message))
    warn_of(python_notes(notes), stacklevel=3)
    return frame


def _estimate(effects: MarginalEffects, results: Results) -> tuple[pd.DataFrame, Sequence[Note]]:
    """Return the table of the effects, with NaN for undefined ones, and the notes on the others."""
    is_defined = effects.contrasts.isfinite().all(1)
    names = list(compress(effects.names, is_defined.tolist()))
    statistics = estimate_combinations(results.estimates, effects.contrasts[is_defined], names)
    defined = statistics.to_frame(results.targets, names)
    frame = pd.DataFrame(np.nan, row_index(results.targets, effects.names), defined.columns)
    frame.loc[is_defined.repeat(len(results.targets)).numpy()] = defined.to_numpy()
    return frame, statistics.notes


def _check_has_marginal_effects(model: LinearRegression) -> None:
    if model.fitted_schema.is_wide:
        raise InputError(
            f"marginal_effects is for models of at most {MAX_DENSE_TERMS:,} terms. For a wider "
            "one, read model.weight, or compare the predictions for changed rows."
        )
    hooks = model.fitted_hooks
    if hooks.changes_terms:
        raise InputError(
            f"The model takes the terms that {hooks.name} returns, and marginal_effects cannot "
            "tell how that hook makes them. Make the terms with a formula instead."
        )
