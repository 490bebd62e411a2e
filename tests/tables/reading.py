"""Small tables, and helpers that read one without fitting it, which is quick and exact."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import InputError, Table
from lit_linreg.engine.terms.schema import Schema

RANDOM = np.random.default_rng(0)
PLAIN = pd.DataFrame(RANDOM.uniform(1, 90, (24, 3)).round(2), columns=["a", "b", "y"])
TEXT = PLAIN.to_csv(index=False, lineterminator="\n")
HALVES = (PLAIN[:10], PLAIN[10:])
# PLAIN with a column of labels that tells the halves apart, before and after it is encoded.
SIDES = PLAIN.assign(g=["east"] * 10 + ["west"] * 14)[["a", "b", "g", "y"]]
WITH_DUMMY = SIDES.assign(g=SIDES.g == "west").rename(columns={"g": "g[west]"})


@dataclass(frozen=True)
class Read:
    """The terms and targets of the used rows in input order, the notes by code, and the schema."""

    frame: pd.DataFrame
    notes: dict[str, str]
    schema: Schema


def written(content, name="t.csv"):
    """Write text or bytes to a file, and return the file's name."""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def text_of(frame, **options):
    """Return a frame as CSV text, without its index."""
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def with_cells(cells, column="a", frame=PLAIN, **options):
    """Write `frame` as a CSV file, with some cells of one column replaced. `cells` is by row."""
    frame = frame.astype({column: object})
    for row, cell in cells.items():
        frame.loc[row, column] = cell
    return written(text_of(frame, **options))


def column_of(cells, **options):
    """Write a CSV file whose column `a` has these cells, and return its name."""
    return written(text_of(pd.DataFrame({"a": cells, "y": range(len(cells))}), **options))


def read(path, target="y", **options):
    """Read a table as a new fit would, with no rows held out."""
    data = Table(path, target, test_fraction=0, **options).prepare()
    blocks = list(data.train)
    values = torch.cat([torch.cat([block.x, block.y], dim=1) for block in blocks])
    order = torch.cat([block.row for block in blocks]).argsort()
    names = [*data.schema.terms, *data.schema.targets]
    notes = {note.code: note.message for note in data.provenance.notes}
    return Read(pd.DataFrame(values[order].numpy(), columns=names), notes, data.schema)


def read_for(schema, path, **options):
    """Read a table as a model with this schema would, and return its terms and the notes."""
    table = Table(path, **options)
    x = torch.cat([query.x for query in table.queries(schema)]).numpy()
    return x, {note.code: note.message for note in table.notes}


def same(found, wanted=PLAIN):
    """Assert that the table that was read has exactly the `wanted` values, and return it."""
    wanted = wanted.reset_index(drop=True).astype(float)
    pd.testing.assert_frame_equal(found.frame, wanted, check_exact=True)
    return found


def refusal(path, target="y", **options):
    """Return the message with which reading the table is refused."""
    with pytest.raises(InputError) as error:
        read(path, target, **options)
    return str(error.value)
