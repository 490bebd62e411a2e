"""The groups of --data.cluster, --data.split_by or --data.absorb: a code for each id.

Cells of ids, which may have millions of levels.

Whole numbers stay numbers, and no step handles one id at a time in Python unless it is text.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.tables.cells.labels import Labels, is_text, says_missing
from lit_linreg.engine.tables.cells.parser import ColumnParser
from lit_linreg.engine.tables.readers.chunk import Chunk, tidy
from lit_linreg.engine.tables.split import Indices
from lit_linreg.engine.terms.fixed_effects import Ids, Integers, Texts
from lit_linreg.engine.terms.formula import level_name
from lit_linreg.errors import InputError, Note, listing

T = TypeVar("T", bound=np.generic)
_WHOLE = r"^(0|-?[1-9]\d{0,17})(\.0+)?$"  # with a leading zero it is text; pandas writes 1 as 1.0
_NOT_TIDY = r"^[^!-~]|[^!-~]$|[^ -~]"


@dataclass(frozen=True)
class IdCells:
    """Some rows of a column. Row i has the id at places[i] among the numbers and then the texts."""

    numbers: Integers
    texts: Texts
    places: NDArray[np.integer[Any]] | None = None  # None where each row has its own number

    @classmethod
    def of(cls, reading: ColumnParser, chunk: Chunk, chosen: Integers) -> "IdCells":
        array = chunk.columns[reading.name]
        if len(chosen) < chunk.size or (chosen[1:] < chosen[:-1]).any():
            array = array.take(chosen)
        is_plain = not array.null_count and not reading.notation.na_values
        if is_plain and (numbers := _whole_numbers(array)) is not None:
            return cls(numbers, np.empty(0, object))
        if is_plain and is_text(array.type):
            coded = array if pa.types.is_dictionary(array.type) else array.dictionary_encode()
            names, places = _tidied(coded.dictionary.cast(pa.string())), coded.indices.to_numpy()
        else:
            labels = Labels.of(array, reading.notation.na_values)
            names, places = pa.array(labels.names, pa.string()), labels.places
        present = np.bincount(places, minlength=len(names)) > 0
        is_whole = pc.match_substring_regex(names, _WHOLE).to_numpy(zero_copy_only=False)
        whole, others = np.flatnonzero(present & is_whole), np.flatnonzero(present & ~is_whole)
        order = np.zeros(len(names), np.int64)
        order[np.append(whole, others)] = np.arange(len(whole) + len(others))
        digits = pc.replace_substring_regex(names.take(whole), r"\.0+$", "")
        texts = names.take(others).to_numpy(zero_copy_only=False)
        return cls(digits.cast(pa.int64()).to_numpy(), texts, order[places])

    def by_row(self, values: NDArray[T]) -> NDArray[T]:
        """From a value for each of the numbers and then the texts."""
        return values if self.places is None else values.take(self.places)

    def fingerprints(self) -> Integers:
        """For each row, the same whatever the chunks and the file's format."""
        hashes = [xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in self.texts]
        return self.by_row(np.append(self.numbers, np.array(hashes, np.int64)))


def _whole_numbers(array: pa.Array) -> Integers | None:
    if not pa.types.is_integer(array.type) and array.type != pa.float64():
        return None
    values = array.to_numpy()
    most = 1e16 if array.type == pa.float64() else 1e18  # past these, ids are spelled as text
    if not (values.min(initial=0) > -most and values.max(initial=0) < most):
        return None
    numbers: Integers = values.astype(np.int64, copy=False)
    return numbers if pa.types.is_integer(array.type) or (numbers == values).all() else None


def _tidied(names: pa.Array) -> pa.Array:
    untidy = pc.match_substring_regex(names, _NOT_TIDY)
    if not untidy.true_count:
        return names
    mended = pa.array(map(tidy, names.filter(untidy).to_pylist()), pa.string())
    return pc.replace_with_mask(names, untidy, mended)


ABSORB = "--data.absorb"
_ALSO_NAMES = ("na", "none")  # as for Namibia, or the group with no treatment
_LONGEST_GAP = 6  # characters, of a text that says "missing"


@dataclass(frozen=True)
class Groups:
    reading: ColumnParser
    ids: Ids
    digest: str  # of the rows' ids, in order
    notes: list[Note]

    def encode(self, chunk: Chunk, chosen: Indices) -> NDArray[np.int32]:
        cells = IdCells.of(self.reading, chunk, chosen)
        return cells.by_row(self.ids.find(cells.numbers, cells.texts))


def read_groups(reading: ColumnParser, rows: Iterable[tuple[Chunk, Indices]], flag: str) -> Groups:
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
