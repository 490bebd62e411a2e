"""The groups of --data.cluster, --data.split_by or --data.absorb: a code for each id."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import xxhash
from numpy.typing import NDArray

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.tables.cells.ids import IdCells
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.cells.text import says_missing
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.split import Indices
from lit_linreg.terms.factors import level_name
from lit_linreg.terms.ids import Ids

ABSORB = "--data.absorb"
_ALSO_NAMES = ("na", "none")  # as for Namibia, or the group with no treatment
_LONGEST_GAP = 6  # characters, of a text that says "missing"


@dataclass(frozen=True)
class Groups:
    reading: Reading
    ids: Ids
    digest: str  # of the rows' ids, in order
    notes: list[Note]

    def encode(self, chunk: Chunk, chosen: Indices) -> NDArray[np.int32]:
        cells = IdCells.of(self.reading, chunk, chosen)
        return cells.by_row(self.ids.find(cells.numbers, cells.texts))


def read_groups(reading: Reading, rows: Iterable[tuple[Chunk, Indices]], flag: str) -> Groups:
    """From each chunk's chosen rows. Only under --data.absorb may a row lack an id."""
    digest = xxhash.xxh3_64()
    gaps: dict[str, InputError] = {}  # the ids that say "missing", each with its first row

    def chunks() -> Iterator[tuple[Indices, NDArray[np.object_]]]:
        for chunk, chosen in rows:
            cells = IdCells.of(reading, chunk, chosen)
            digest.update(cells.fingerprints().data)
            short = [at for at, text in enumerate(cells.texts) if len(text) <= _LONGEST_GAP]
            for at in np.array(short, int)[says_missing(cells.texts[short].tolist())]:
                row = chosen[np.argmax(cells.places == len(cells.numbers) + at)]
                why = f"is missing, but every row needs a group id ({flag})."
                gaps.setdefault(str(cells.texts[at]), chunk.refuse(reading.name, int(row), why))
            yield cells.numbers, cells.texts

    ids = Ids.of(chunks())
    notes = [*_gap_notes(reading.name, ids, gaps, flag), *_padding_notes(reading.name, ids)]
    return Groups(reading, ids, digest.hexdigest(), notes)


def _gap_notes(column: str, ids: Ids, gaps: dict[str, InputError], flag: str) -> list[Note]:
    """Among ids with digits, NA is a missing one."""
    if not gaps:
        return []
    if flag == ABSORB:
        message = (
            f"In {column}, the rows with no id are a level of their own: "
            f"{listing(map(level_name, gaps))}. --data.where can leave them out."
        )
        return [Note("level_named_missing", message)]
    numbered = len(ids.numbers) + sum(any(map(str.isdigit, text)) for text in ids.texts)
    for label, refusal in gaps.items():
        if label.lower() not in _ALSO_NAMES or 2 * numbered > len(ids) - len(gaps):
            raise refusal
    message = f"In {column}, {listing(gaps)} is taken for a group's name."
    return [Note("cluster_named_missing", message)]


def _padding_notes(column: str, ids: Ids) -> list[Note]:
    padded = [text for text in ids.texts if text[:1] == "0" and text.isascii() and text.isdigit()]
    padded = [text for text in padded if len(text) < 19]
    bare = np.array(list(map(int, padded)), np.int64)
    alike = [f"{padded[at]} / {bare[at]}" for at in np.flatnonzero(np.isin(bare, ids.numbers))]
    if not alike:
        return []
    message = (
        "Ids that differ only in leading zeros are separate groups: "
        f"{column} ({listing(alike, 3)})."
    )
    return [Note("labels_differ_in_case", message)]
