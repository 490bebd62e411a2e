"""Turning the `Dataset` of a formula with instruments into that of its second stage.

The table is read, and any effects are absorbed, as if the instruments were further terms. After
`use_instruments`, the solvers see the fitted terms, and everything that scores or predicts sees the
actual ones. The mathematics is in `linalg/first_stage.py`, and this module adds the checks.
"""

from collections.abc import Iterable
from dataclasses import replace

import torch

from lit_linreg.engine.linalg.effects.demean import Absorption, WithinTransform
from lit_linreg.engine.linalg.first_stage import FirstStage, StageRows
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.store.batches import Reiterable, changed_batches
from lit_linreg.engine.store.dataset import Dataset, Instrumented
from lit_linreg.engine.terms.formula import MISSING_LEVEL, Formula
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.engine.terms.tensor_expressions import columns_in
from lit_linreg.errors import InputError, Note, counted, listing


def use_instruments(data: Dataset) -> Dataset:
    """Return the second stage's dataset, or `data` itself if its formula has no instruments.

    Raise InputError if the instruments cannot identify the model. Every rank must call this.
    """
    formula = data.schema.formula
    if formula is None or not formula.instruments:
        return data
    schema = data.schema.without_instruments()
    controls = schema.width - sum(formula.widths[":".join(each)] for each in formula.instrumented)
    stage = FirstStage(
        moments=data.moments,
        bias=formula.bias,
        controls=range(controls),
        instrumented=range(controls, schema.width),
        instruments=range(schema.width, data.schema.width),
    )
    _refuse_unidentified(stage, data.schema)
    convert = StageRows(stage, data.train.ranks.device)

    def actual(rows: Rows) -> Rows:
        return rows.map(convert.actual, terms=schema.width)

    absorbed = data.absorbed
    if absorbed is not None:
        absorption = _without_instruments(absorbed.absorption, stage, actual(data.train))
        absorbed = replace(absorbed, absorption=absorption)
    notes = [
        *data.provenance.notes,
        *_aliased_instrument_notes(stage, data.schema),
        *_not_instrumented_notes(formula),
        *_missing_level_notes(data.schema, model_schema=schema),
    ]
    return replace(
        data,
        schema=schema,
        provenance=replace(data.provenance, notes=notes),
        train=data.train.map(convert.second, terms=schema.width),
        val=None if data.val is None else actual(data.val),
        test=None if data.test is None else actual(data.test),
        blocks=Reiterable(lambda: ((name, convert.actual(block)) for name, block in data.blocks)),
        loaders={
            split: changed_batches(batches, convert.second if split == "train" else convert.actual)
            for split, batches in data.loaders.items()
        },
        train_gram=None,
        level_rows=None,
        absorbed=absorbed,
        instrumented=Instrumented(stage, convert, rows=data.train, absorption=data.absorption),
    )


def _without_instruments(absorption: Absorption, stage: FirstStage, train: Rows) -> Absorption:
    """Return the absorption of the model's actual terms and targets, whose rows are `train`."""
    within = absorption.within
    terms = slice(stage.terms)
    variables = torch.tensor(
        [*range(stage.terms), *range(stage.instruments.stop, len(within.mean))]
    )
    on_device = variables.to(within.mean.device)
    return replace(
        absorption,
        within=WithinTransform(
            tables=[table.index_select(1, on_device) for table in within.tables],
            mean=within.mean.index_select(0, on_device),
            explained=None if within.explained is None else within.explained[terms],
        ),
        train=train,
        moments=stage.actual_moments(),
        variance=absorption.variance[variables],
        in_one_row=absorption.in_one_row[terms],
        in_one_cluster=absorption.in_one_cluster[terms],
    )


def _refuse_unidentified(stage: FirstStage, schema: Schema) -> None:
    """Refuse a model whose instruments leave the weight of an instrumented term undetermined."""
    explainers = "the controls and the absorbed effects" if schema.absorbed else "the controls"
    _refuse_explained_instruments(stage, schema, explainers)
    if not stage.instrumented:
        raise InputError(
            "--data.formula has no term to instrument, because the instrumented labels have only "
            "one level."
        )
    independent = stage.independent(list(range(stage.terms)))
    if aliased := [term for term in stage.instrumented if term not in independent]:
        others = ", with the other instrumented terms," if len(stage.instrumented) > 1 else ""
        raise InputError(
            f"--data.formula cannot instrument {_names(schema, aliased)}, which {explainers}"
            f"{others} explain exactly in the training rows. Leave it out."
        )
    used = stage.used_instruments
    if len(used) < len(stage.instrumented):
        raise InputError(
            f"--data.formula has too few instruments: {len(used):,} independent "
            f"({_names(schema, used)}) for {len(stage.instrumented):,} instrumented terms "
            f"({_names(schema, stage.instrumented)}). It needs at least one for each."
        )
    if len(stage.regressors) + stage.bias + stage.moments.absorbed >= stage.moments.rows:
        raise InputError(
            f"--data.formula has too many instruments for {counted(stage.moments.rows, 'row')}. "
            "The first stage would fit every row exactly, which gives plain least squares."
        )
    if unidentified := stage.unidentified():
        raise InputError(
            f"The instruments in --data.formula cannot identify {_names(schema, unidentified)}: "
            "they add nothing to what the other terms already predict of it. Use other instruments."
        )


def _refuse_explained_instruments(stage: FirstStage, schema: Schema, explainers: str) -> None:
    """Refuse an instrument if the controls explain all of its terms. A factor may lose a few."""
    formula = schema.effective_formula
    for name in map(":".join, formula.instruments):
        terms = set(schema.groups[name])
        if terms.isdisjoint(stage.regressors) and terms.isdisjoint(
            stage.independent([*stage.controls, *schema.groups[name]])
        ):
            raise InputError(
                f"--data.formula cannot use {name} as an instrument: it is constant in the "
                f"training rows, or {explainers} explain it exactly. An instrument needs some "
                "variation of its own."
            )


def _aliased_instrument_notes(stage: FirstStage, schema: Schema) -> list[Note]:
    aliased = sorted(set(stage.instruments).difference(stage.regressors))
    if not aliased:
        return []
    message = (
        "These instruments are left out of the first stage, because the controls and the other "
        f"instruments explain them exactly: {_names(schema, aliased)}."
    )
    return [Note("collinear_instruments", message)]


def _not_instrumented_notes(formula: Formula) -> list[Note]:
    """Return a warning for controls and instruments that must be related to the noise.

    Such a term reads every column of an instrumented term or, if it is an instrument, of a target.
    """
    by_factor = {factor.name: columns_in(factor.value) for factor in formula.factors}
    columns = {
        product: {name for factor in product for name in by_factor[factor]}
        for product in formula.products
    }
    targets = [set(columns_in(target.value)) for target in formula.targets]
    suspects = [
        ":".join(product)
        for product in formula.products
        if product not in formula.instrumented
        and any(columns[product] >= columns[other] for other in formula.instrumented)
    ]
    from_target = [
        ":".join(product)
        for product in formula.instruments
        if any(columns[product] >= target for target in targets)
    ]
    if from_target:
        message = (
            "Instruments must be unrelated to the noise, but these are computed from the target: "
            f"{listing(from_target)}. Leave them out."
        )
        return [Note("not_instrumented", message)]
    if not suspects:
        return []
    message = (
        "Controls and instruments must be unrelated to the noise, but these are computed from an "
        f"instrumented term: {listing(suspects)}. Instrument such terms too, as in y ~ x | e + e:x "
        "~ z + z:x."
    )
    return [Note("not_instrumented", message)]


def _missing_level_notes(schema: Schema, model_schema: Schema) -> list[Note]:
    """Return a note if empty cells are a level of an instrument, which the summary cannot show."""
    shown = {column.name for column in model_schema.labels}
    names = [
        column.name
        for column in schema.labels
        if column.name not in shown and MISSING_LEVEL in column.levels
    ]
    if not names:
        return []
    message = (
        f"Whether a cell of {listing(names)} is empty is used as an instrument, because empty "
        "cells count as a separate level. To leave those rows out, use is.na in --data.where."
    )
    return [Note("missing_as_instrument", message)]


def _names(schema: Schema, terms: Iterable[int]) -> str:
    names = schema.terms
    return listing(names[term] for term in terms)
