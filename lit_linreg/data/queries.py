"""A table's rows as batches to predict: every one of them, in the order of the input."""

from collections.abc import Iterator

import numpy as np

from lit_linreg.data.batches import Query
from lit_linreg.data.preparation import expansion
from lit_linreg.data.store import tensors
from lit_linreg.linalg.rows import Ranks, block_rows
from lit_linreg.tables.cells.labels import Codes
from lit_linreg.tables.encoding import Surveyed
from lit_linreg.terms.effects import Offsets
from lit_linreg.terms.schema import Schema


def table_queries(
    table: Surveyed, schema: Schema, keep: list[str], offsets: Offsets | None, ranks: Ranks
) -> Iterator[Query]:
    """`keep` are the columns that go along with the rows."""
    expand, step = expansion(schema, ranks, then=offsets), block_rows(len(schema.terms))
    codes = [Codes(each.levels) for each in schema.labels]
    names = list(dict.fromkeys([*table.plan.names, *keep]))
    for chunk in table.plan.source.chunks(names, "Predicting"):
        packed = tensors(table.encode(schema, codes, chunk, np.arange(chunk.size)))
        for start in range(0, chunk.size, step):
            rows = slice(start, start + step)
            piece = {key: part[rows].to(ranks.device) for key, part in packed.items()}
            block = expand(piece)
            if schema.formula is not None:  # not every factor hands a missing value on
                block.x.masked_fill_(piece["numbers"].isnan().any(1, keepdim=True), np.nan)
            kept = {name: chunk.columns[name].slice(start, step) for name in keep}
            levels = None if offsets is None else offsets.own_codes(piece["levels"])
            yield Query(block.x, block.weight, kept, offset=block.offset, levels=levels)
