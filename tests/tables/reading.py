"""Reading a table without fitting it, which is quick and shows every value."""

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


@dataclass(frozen=True)
class Read:
    frame: pd.DataFrame  # the terms and the targets of the used rows, in the order of the input
    notes: dict[str, str]
    schema: Schema


def written(content, name="t.csv"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def text_of(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def read(path, target="y", **options):
    data = Table(path, target, test_fraction=0, **options).prepare()
    blocks = list(data.train)
    values = torch.cat([torch.cat([block.x, block.y], dim=1) for block in blocks])
    order = torch.cat([block.row for block in blocks]).argsort()
    names = [*data.schema.terms, *data.schema.targets]
    notes = {note.code: note.message for note in data.provenance.notes}
    return Read(pd.DataFrame(values[order].numpy(), columns=names), notes, data.schema)


def read_for(schema, path, **options):
    """The terms that a model of this schema is given, and the notes."""
    table = Table(path, **options)
    x = torch.cat([query.x for query in table.queries(schema)]).numpy()
    return x, {note.code: note.message for note in table.notes}


def same(found, wanted=PLAIN):
    wanted = wanted.reset_index(drop=True).astype(float)
    pd.testing.assert_frame_equal(found.frame, wanted, check_exact=True)
    return found


def refusal(path, target="y", **options):
    with pytest.raises(InputError) as error:
        read(path, target, **options)
    return str(error.value)
