"""Reading a column of group ids, for `--data.cluster`, `--data.split_by` or `--data.absorb`.

Such a column may have millions of different ids, far more than a feature has labels. So ids that
are whole numbers stay in integer arrays, and only ids that are text are ever handled one at a time
in Python. Which spellings are one id is decided as for any labels, by `cells/labels.py`.

The groups of `a^b` are built from the groups of `a` and of `b`, so each of those columns is read as
it would be alone.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
import xxhash
from numpy.typing import NDArray

from lit_linreg.engine.array_types import Indices, Integers, Mask
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import (
    Labels,
    LevelCodes,
    Spelling,
    as_checksummed,
    level_of_each,
    may_be_respelled,
)
from lit_linreg.engine.tables.cells.text import says_missing
from lit_linreg.engine.tables.readers.chunk import Chunk
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.terms.fixed_effects import Effects, Offsets
from lit_linreg.engine.terms.formula import UNSEEN, level_name
from lit_linreg.engine.terms.ids import GroupIds, Ids, Pairs, Texts, pair_keys
from lit_linreg.engine.terms.language.formula_parser import quoted_name, where_option, where_without
from lit_linreg.errors import InputError, Note, listing

T = TypeVar("T", bound=np.generic)

# An id with a leading zero is text. One that ends in ".0" is a number, as pandas writes 1 that way.
_WHOLE_NUMBER = r"^(0|-?[1-9]\d{0,17})(\.0+)?$"
_FRACTION = re.compile(r"[-+]?\d*[.,]\d+(e[-+]?\d+)?|[-+]?\de-\d+", re.IGNORECASE)
# These usually mean "missing", but can be real names: Namibia, or the group with no treatment.
_MISSING_OR_NAME = ("na", "none")
# A longer id is never taken to mean "missing", which spares most text ids the test.
_MAX_MISSING_LENGTH = 6


@dataclass(frozen=True)
class Groups:
    """The groups of one column of ids.

    Attributes:
        parser: The column's parser.
        ids: The distinct ids. A group's code is the index of its id among them.
        spellings: The ids as the cells spell them. They are more than `ids` if one has several.
        code_of_spelling: The group of each of the `spellings`, or None if they are just `ids`.
        digest: A checksum of the rows' ids, in the order of the rows.
        missing: The ids that surely stand for a missing value. They are the empty one and, if most
            of the other ids contain digits, words and marks such as NA.
        notes: What to tell the user about ids that look missing or look alike.
    """

    parser: ColumnParser
    ids: Ids
    spellings: Ids
    code_of_spelling: NDArray[np.int32] | None
    digest: str
    missing: list[str]
    notes: list[Note]

    def encode(self, chunk: Chunk, positions: Indices) -> NDArray[np.int32]:
        """Return the group code of the rows at these positions in the chunk."""
        cells = _IdCells.parse(self.parser, chunk.columns[self.parser.name], positions)
        codes = self.spellings.find(cells.numbers, cells.texts)
        if self.code_of_spelling is not None:
            codes = np.where(codes == UNSEEN, UNSEEN, self.code_of_spelling[codes])
        return cells.by_row(codes)

    @property
    def are_dates(self) -> bool:
        """Whether the ids are dates."""
        return Spelling.of(self.ids.texts.tolist()).has_dates

    @property
    def fractions(self) -> list[str]:
        """The ids that are numbers with a fraction, such as 2.5, if every id is a number."""
        fractions = []
        for text in self.ids.texts:
            if _FRACTION.fullmatch(text):
                fractions.append(text)
            elif not all(says_missing([text])):
                return []
        return fractions


@dataclass(frozen=True)
class PairGroups:
    """The groups of `a^b`: the pairs of ids that occur. For `a^b^c`, `first` has those of `a^b`."""

    first: "Groups | PairGroups"
    second: Groups
    ids: Pairs

    @classmethod
    def read(
        cls, first: "Groups | PairGroups", second: Groups, rows: Iterable[tuple[Chunk, Indices]]
    ) -> Self:
        """Collect the pairs in one pass over `rows`, from which both members' groups were read."""
        keys = (
            pair_keys(first.encode(*each), second.encode(*each), len(second.ids)) for each in rows
        )
        distinct = Ids.of((numbers, np.empty(0, object)) for numbers in keys)
        return cls(first, second, Pairs(first=first.ids, second=second.ids, keys=distinct))

    def encode(self, chunk: Chunk, positions: Indices) -> NDArray[np.int32]:
        """Return the group code of the rows at these positions in the chunk."""
        return self.ids.find(
            first=self.first.encode(chunk, positions), second=self.second.encode(chunk, positions)
        )


def lacks_id(parser: ColumnParser, missing: Collection[str], chunk: Chunk) -> Mask:
    """Return which of a chunk's rows have one of a column's `missing` ids, shaped (rows,)."""
    cells = _IdCells.parse(parser, chunk.columns[parser.name], np.arange(chunk.size))
    is_missing = np.array([text in missing for text in cells.texts], bool)
    return cells.by_row(np.append(np.zeros(len(cells.numbers), bool), is_missing))


def read_groups(parser: ColumnParser, rows: Iterable[tuple[Chunk, Indices]], role: Role) -> Groups:
    """Collect the distinct ids of a column, in one pass.

    Args:
        parser: The column's parser.
        rows: Each chunk, with the positions of the rows to read.
        role: The column's role, which decides whether a row with no id is refused.
    """
    digest = xxhash.xxh3_64()
    # For each id that seems to mean "missing", the error that would refuse its first row.
    missing_ids: dict[str, InputError] = {}

    def ids_of_chunks() -> Iterator[tuple[Integers, Texts]]:
        for chunk, positions in rows:
            array = chunk.columns[parser.name]
            cells = _IdCells.parse(parser, array, positions)
            checksummed = as_checksummed(chunk, parser.name)
            hashed = (
                cells if checksummed is array else _IdCells.parse(parser, checksummed, positions)
            )
            digest.update(hashed.hashes().data)
            for text, index in cells.missing_texts().items():
                why = f"is missing, but every row needs a group id ({role.flag})."
                missing_ids.setdefault(
                    text, chunk.cell_error(parser.name, int(positions[index]), why)
                )
            yield cells.numbers, cells.texts

    spellings = Ids.of(ids_of_chunks())
    spelling = Spelling.of(spellings.texts.tolist(), parser.day_first)
    ids, code_of_spelling = _merge_spellings(spellings, spelling)
    has_digits = bool(missing_ids) and _mostly_have_digits(ids, missing_ids)
    notes = [
        *spelling.notes(parser.name),
        *_check_missing_ids(parser.name, ids, missing_ids, role),
        *_leading_zero_notes(parser.name, ids),
    ]
    return Groups(
        parser=parser,
        ids=ids,
        spellings=spellings,
        code_of_spelling=code_of_spelling,
        digest=digest.hexdigest(),
        missing=[text for text in missing_ids if not text or has_digits],
        notes=notes,
    )


def match_effects(
    effects: Effects, table_ids: Sequence[GroupIds], day_first: bool | None, device: torch.device
) -> Offsets:
    """Return a model's effects for a table that has these ids in each absorbed column.

    `day_first` is the order of the table's dates, if the user has given it.
    """
    pairs = zip(effects.ids, table_ids, strict=True)
    found = [_model_codes(known, wanted, day_first) for known, wanted in pairs]
    return effects.offsets(table_ids, found, device)


@dataclass(frozen=True)
class _IdCells:
    """The ids in some rows of a chunk, separated into whole numbers and texts.

    Attributes:
        numbers: The ids that are whole numbers.
        texts: The other ids.
        indices: For each row, the index of its id in `numbers` followed by `texts`. It is None for
            a plain column of whole numbers, where `numbers` has one entry for each row.
    """

    numbers: Integers
    texts: Texts
    indices: NDArray[np.integer[Any]] | None = None

    @classmethod
    def parse(cls, parser: ColumnParser, array: pa.Array, positions: Indices) -> Self:
        """Read the ids at these positions in a chunk's `array` of the parser's column."""
        if array.type == pa.string_view():  # Arrow cannot take rows from this type.
            array = array.cast(pa.string())
        if len(positions) < len(array) or (positions[1:] < positions[:-1]).any():
            array = array.take(positions)
        has_no_missing = not array.null_count and not parser.notation.na_values
        numbers = _as_whole_numbers(array) if has_no_missing else None
        if numbers is not None:
            return cls(numbers=numbers, texts=np.empty(0, object))
        labels = Labels.of(array, parser.notation.na_values)
        return cls._from_dictionary(labels.dictionary, labels.indices)

    @classmethod
    def _from_dictionary(cls, names: pa.Array, indices: NDArray[np.integer[Any]]) -> Self:
        """Build the cells in which row i has the id `names[indices[i]]`."""
        occurs = np.bincount(indices, minlength=len(names)) > 0
        is_whole = pc.match_substring_regex(names, _WHOLE_NUMBER).to_numpy(zero_copy_only=False)
        whole = np.flatnonzero(occurs & is_whole)
        others = np.flatnonzero(occurs & ~is_whole)
        new_index = np.zeros(len(names), np.int64)
        new_index[np.append(whole, others)] = np.arange(len(whole) + len(others))
        digits = pc.replace_substring_regex(names.take(whole), r"\.0+$", "")
        return cls(
            numbers=digits.cast(pa.int64()).to_numpy(),
            texts=names.take(others).to_numpy(zero_copy_only=False),
            indices=new_index[indices],
        )

    def by_row(self, values: NDArray[T]) -> NDArray[T]:
        """Return a value for each row, given a value for each of the numbers and then the texts."""
        return values if self.indices is None else values.take(self.indices)

    def hashes(self) -> Integers:
        """Return a hash of each row's id that does not depend on the chunking or the format."""
        text_hashes = [xxhash.xxh3_64_intdigest(text.encode()) >> 1 for text in self.texts]
        return self.by_row(np.append(self.numbers, np.array(text_hashes, np.int64)))

    def missing_texts(self) -> dict[str, int]:
        """Return the ids that seem to mean "missing", each with the index of its first row."""
        short = [i for i, text in enumerate(self.texts) if len(text) <= _MAX_MISSING_LENGTH]
        first_rows: dict[str, int] = {}
        for i in np.array(short, int)[says_missing(self.texts[short].tolist())]:
            first_row = int(np.argmax(self.indices == len(self.numbers) + i))
            first_rows.setdefault(str(self.texts[i]), first_row)
        return first_rows


def _as_whole_numbers(array: pa.Array) -> Integers | None:
    """Return integers or float64s as int64 if they are all whole and not huge, or else None."""
    is_integer = pa.types.is_integer(array.type)
    if not is_integer and array.type != pa.float64():
        return None
    values = array.to_numpy()
    limit = 1e18 if is_integer else 1e16  # Larger ids are handled as text.
    if not (values.min(initial=0) > -limit and values.max(initial=0) < limit):
        return None
    numbers: Integers = values.astype(np.int64, copy=False)
    return numbers if is_integer or (numbers == values).all() else None


def _merge_spellings(spellings: Ids, spelling: Spelling) -> tuple[Ids, NDArray[np.int32] | None]:
    """Return the ids that remain once each has one spelling, and the code of each spelling.

    The codes are None if no id has several spellings.
    """
    texts = spellings.texts
    # Whole numbers have one spelling already. Apart from dates, that leaves only true and false.
    may_merge = np.array([spelling.has_dates or len(text) <= len("false") for text in texts], bool)
    levels = texts.copy()
    levels[may_merge] = level_of_each(texts[may_merge].tolist(), spelling)
    is_level = levels == texts
    if is_level.all():
        return spellings, None
    ids = Ids(spellings.numbers, texts[is_level])
    return ids, ids.find(spellings.numbers, levels)


def _model_codes(known: GroupIds, wanted: GroupIds, day_first: bool | None) -> NDArray[np.int32]:
    """Return the code among the `known` ids of each of the `wanted` ids, or `UNSEEN`."""
    if isinstance(known, Pairs):
        assert isinstance(wanted, Pairs)
        first, second = wanted.members()
        return known.find(
            first=_model_codes(known.first, wanted.first, day_first)[first],
            second=_model_codes(known.second, wanted.second, day_first)[second],
        )
    assert isinstance(wanted, Ids)
    codes = known.find(wanted.numbers, wanted.texts)
    is_unseen = codes == UNSEEN
    if not is_unseen.any() or not (len(known.texts) or len(wanted.texts)):
        return codes
    unseen = wanted.only(is_unseen).names().to_pylist()
    if not any(map(may_be_respelled, unseen)):
        return codes
    labels = wanted.names().to_pylist()
    return LevelCodes(known.names().to_pylist(), labels, day_first).find(labels)


def _mostly_have_digits(ids: Ids, missing_ids: Collection[str]) -> bool:
    """Return whether most of the ids contain digits, apart from those that seem to be missing."""
    with_digits = len(ids.numbers) + sum(any(map(str.isdigit, text)) for text in ids.texts)
    return 2 * with_digits > len(ids) - len(missing_ids)


def _check_missing_ids(
    column: str, ids: Ids, missing_ids: dict[str, InputError], role: Role
) -> list[Note]:
    """Refuse the ids that seem to mean "missing", or return a note on how they are taken.

    An absorbed column keeps each of them as a level. Other roles refuse them, except that `NA` and
    `None` are accepted as names unless most of the other ids contain digits.
    """
    if not missing_ids:
        return []
    if role.rules.allows_missing_id:
        if set(missing_ids) == {""} or len(ids.texts) == len(missing_ids):
            option = where_option(f"not is.na({quoted_name(column)})")
        else:
            option = where_without(column, list(missing_ids))
        message = (
            f"In {column}, the rows with no id are treated as a separate group: "
            f"{listing(map(level_name, missing_ids))}. To leave them out, use {option}."
        )
        return [Note("level_named_missing", message)]
    mostly_digits = _mostly_have_digits(ids, missing_ids)
    for text, error in missing_ids.items():
        if text.lower() not in _MISSING_OR_NAME or mostly_digits:
            raise error
    message = (
        f"In {column}, {listing(missing_ids)} is treated as the name of a group, not as a missing "
        "value."
    )
    return [Note("cluster_named_missing", message)]


def _leading_zero_notes(column: str, ids: Ids) -> list[Note]:
    """Return a note if two ids differ only in their leading zeros, as 007 and 7 or 07 do."""
    padded = [
        text
        for text in ids.texts
        if text[:1] == "0" and text.isascii() and text.isdigit() and len(text) < 19
    ]
    by_value = defaultdict(list)
    for text in padded:
        by_value[int(text)].append(text)
    for number in np.intersect1d(np.array(list(by_value), np.int64), ids.numbers).tolist():
        by_value[number].append(str(number))
    pairs = [" / ".join(spellings) for spellings in by_value.values() if len(spellings) > 1]
    if not pairs:
        return []
    message = (
        f"Ids that differ only in leading zeros are treated as separate groups: {column} "
        f"({listing(pairs, 3)})."
    )
    return [Note("labels_differ_in_case", message)]
