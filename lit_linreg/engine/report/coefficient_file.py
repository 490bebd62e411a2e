"""coefficients.parquet, which holds the terms and weights of a wide fit that has very many.

As text, a million weights would make files that take many seconds to write and to read. The Parquet
file has the columns and the rows of coefficients.csv. Nothing here imports torch.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from lit_linreg.engine.files import replacing
from lit_linreg.engine.locations import Location, StoreError, store_errors
from lit_linreg.engine.report.results_fields import BIAS
from lit_linreg.errors import InputError

if TYPE_CHECKING:
    from lit_linreg.engine.results import Results

# This many names are Python strings at one time.
NAMES_PER_CHUNK = 2**16
SCHEMA = pa.schema(
    {
        **dict.fromkeys(("target", "term"), pa.string()),
        **dict.fromkeys(("sgd", "analytic", "se", "t", "p", "lower", "upper"), pa.float64()),
        **dict.fromkeys(("aliased", "unidentified"), pa.bool_()),
    }
)
_WEIGHT_COLUMNS = ["target", "term", "sgd", "analytic"]


def write_coefficients(path: Path, results: Results) -> None:
    """Write the coefficients of a wide fit to `path` as Parquet, one target at a time."""
    with (
        replacing(path) as partial,
        pq.ParquetWriter(partial, SCHEMA, use_dictionary=["target"], compression="zstd") as writer,
    ):
        for table in _tables(results):
            writer.write_table(table)


def read_coefficients(path: Location, terms: Sequence[str]) -> pa.Table:
    """Return the file's rows for these terms, with the target, the term and both weights."""
    try:
        with store_errors(path), path.open("rb") as stream, pq.ParquetFile(stream) as file:
            batches = file.iter_batches(columns=_WEIGHT_COLUMNS)
            return _rows_of(terms, (pa.Table.from_batches([batch]) for batch in batches))
    except StoreError:
        raise
    except (OSError, KeyError, pa.ArrowException):
        raise InputError(f"{path} cannot be read; is it missing, damaged or incomplete?") from None


def select_coefficients(results: Results, terms: Sequence[str]) -> pa.Table:
    """Return what `read_coefficients` would, for a wide fit that is in memory."""
    return _rows_of(terms, _tables(results))


def _rows_of(terms: Sequence[str], tables: Iterator[pa.Table]) -> pa.Table:
    is_wanted = pc.field("term").isin(pa.array(terms, pa.string()))
    schema = pa.schema(map(SCHEMA.field, _WEIGHT_COLUMNS))
    return pa.concat_tables(
        table.select(_WEIGHT_COLUMNS).cast(schema).filter(is_wanted) for table in tables
    )


def _tables(results: Results) -> Iterator[pa.Table]:
    """Yield each target's rows. A wide fit has no standard errors, and drops no term."""
    first = 0 if results.has_bias else 1
    names = _as_arrow(chain([BIAS], results.terms))[first:]
    rows = len(names)
    shared = {
        "term": names,
        **dict.fromkeys(("sgd", "se", "t", "p", "lower", "upper"), pa.nulls(rows, pa.float64())),
        **dict.fromkeys(("aliased", "unidentified"), pa.repeat(False, rows)),
    }
    solutions = {"sgd": results.sgd, "analytic": results.analytic}
    for target, name in enumerate(results.targets):
        weights = {
            solver: np.append(solution.bias[target], solution.weight[target])[first:]
            for solver, solution in solutions.items()
            if solution is not None
        }
        yield pa.table({**shared, "target": pa.repeat(name, rows), **weights}, schema=SCHEMA)


def _as_arrow(names: Iterator[str]) -> pa.ChunkedArray:
    chunks = []
    while chunk := list(islice(names, NAMES_PER_CHUNK)):
        chunks.append(pa.array(chunk, pa.string()))
    return pa.chunked_array(chunks)
