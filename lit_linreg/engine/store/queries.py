"""Makes the batches for prediction: every row of the input, in the order of the input."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import torch

from lit_linreg.engine.linalg.conversion import Matrix, as_float64, as_tensor
from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import block_rows
from lit_linreg.engine.store.batches import Collator, Query, Reiterable, to_device
from lit_linreg.engine.tables.encode import encode_every_row
from lit_linreg.engine.tables.scan import ScannedTable
from lit_linreg.engine.terms.fixed_effects import Offsets
from lit_linreg.engine.terms.schema import Schema


def array_queries(x: Matrix, device: torch.device) -> Iterator[Query]:
    """Yield the rows of `x`, shaped (rows, terms), as float64 batches on `device`."""
    step = block_rows(x.shape[1])
    for start in range(0, len(x), step):
        yield Query(x=as_float64(x[start : start + step]).to(device), weight=None, kept={})


def table_queries(
    table: ScannedTable, schema: Schema, offsets: Offsets | None, ranks: Ranks
) -> Iterable[Query]:
    """Return every row of a table as batches to predict. Each iteration reads the table again.

    Args:
        table: The table to predict. Its plan names the columns to copy to the output.
        schema: The fitted model's schema, which says how to encode the table.
        offsets: The model's absorbed effects for the table's levels, if it has any.
        ranks: Gives the device. The rows are not divided among the ranks.
    """
    return Reiterable(partial(_read_queries, table, schema, offsets, ranks))


def _read_queries(
    table: ScannedTable, schema: Schema, offsets: Offsets | None, ranks: Ranks
) -> Iterator[Query]:
    collate = Collator(schema, ranks, subtract_effects=offsets)
    step = block_rows(collate.terms)
    for chunk, arrays in encode_every_row(table, schema):
        tensors = arrays.map(as_tensor)
        for start in range(0, chunk.size, step):
            encoded = to_device(tensors.slice(start, start + step), ranks.device)
            batch = collate(encoded)
            if schema.formula is not None:
                # Some factors of a formula turn NaN into a number, so mark those rows again.
                has_missing = encoded.numbers.isnan().any(1, keepdim=True)
                batch.x.masked_fill_(has_missing, np.nan)
            levels = None
            if offsets is not None and encoded.levels is not None:
                levels = offsets.own_codes(encoded.levels)
            yield Query(
                x=batch.x,
                weight=batch.weight,
                kept={name: chunk.columns[name].slice(start, step) for name in table.plan.keep},
                offset=batch.offset,
                levels=levels,
            )
