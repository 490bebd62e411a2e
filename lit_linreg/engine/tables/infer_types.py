"""Inferring how each column of a table is to be parsed.

There are three steps. `na_values_by_column` reads what the user has declared missing.
`profile_columns` reads the table and counts the forms that the cells take. `column_parsers` then
chooses each column's decimal mark, unit and date order. `parsing_notes` and `difference_notes`
tell the user what was assumed.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from lit_linreg.engine.linalg.threads import map_ahead
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.dates import FIRST_YEAR, LAST_YEAR
from lit_linreg.engine.tables.cells.numbers import (
    PERCENT,
    DecimalMarks,
    lossless_numbers,
    majority_mark,
)
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.cells.text import is_text, mask_na_values, value_type
from lit_linreg.engine.tables.readers.chunk import Chunk, cell_text
from lit_linreg.engine.tables.readers.header import Header, name_list
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.terms.schema import ColumnKind, Mark, Notation, Schema
from lit_linreg.errors import InputError, Note, listing

# The value of --data.na_values.
NaValues = str | int | float | Sequence[str | int | float] | None


@dataclass(frozen=True)
class Locale:
    """The decimal mark and the date order that the user has set. None means "infer it"."""

    decimal: Mark | None
    day_first: bool | None


def na_values_by_column(
    na_values: NaValues, header: Header, names: Sequence[str], strict: bool
) -> dict[str, tuple[str, ...]]:
    """Return the cells that --data.na_values declares missing, for each of the columns `names`.

    An entry is either a value for all columns, or `column=value` for one. If that column is not in
    the header, the entry is an error if `strict` is true, and is otherwise ignored.
    """
    if na_values is None:
        na_values = []
    if isinstance(na_values, Mapping):
        raise InputError(
            "--data.na_values takes a list, not a mapping. For one column, write column=value."
        )
    given = [na_values] if isinstance(na_values, str | int | float) else na_values
    declared: dict[str, list[str]] = {name: [] for name in names}
    for entry in name_list([cell_text(each) for each in given]):
        column, equals, value = (part.strip() for part in entry.partition("="))
        # An entry such as <=5 has an equals sign but names no column.
        if not equals or not re.search(r"\w", column):
            for values in declared.values():
                values.append(entry.strip())
            continue
        for each in header.expand([column]):
            found = header.positions(each, "--data.na_values") if strict else header.matches(each)
            for name in names:
                if set(found) & set(header.matches(name)):
                    declared[name].append(value)
    return {name: tuple(dict.fromkeys(values)) for name, values in declared.items()}


def is_readable(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type can be read. Nested, binary and extension types cannot."""
    dtype = value_type(dtype)
    tests = (
        pa.types.is_nested,
        pa.types.is_binary,
        pa.types.is_large_binary,
        pa.types.is_fixed_size_binary,
        pa.types.is_binary_view,
    )
    return not any(test(dtype) for test in tests) and not isinstance(dtype, pa.BaseExtensionType)


def profile_columns(
    source: Source,
    na_values: Mapping[str, tuple[str, ...]],
    *,
    labels: Collection[str],
    verbatim: Sequence[str],
    expect_comma: bool,
    scratch: Path,
) -> dict[str, Profile]:
    """Return a profile of each column in `na_values`.

    For a source without column types, such as a CSV file, this also converts the plain numbers and
    keeps the result in `source` as a temporary copy, the spool. Later passes then need not parse
    the files again, but they can read only the spooled columns.

    Args:
        source: The table.
        na_values: The columns to profile, each with the cells that are declared missing in it.
        labels: The columns that are labels whatever their cells look like.
        verbatim: Columns to spool without converting them, whether they are profiled or not.
        expect_comma: Whether the user or the training file says that there are decimal commas.
        scratch: The folder for the part of the spool that does not fit in memory.
    """
    profiles = _empty_profiles(source, na_values, labels)
    if source.typed:
        _profile_typed(source, profiles)
        return profiles
    source.spool(_profile_and_convert(source, profiles, verbatim), scratch)
    # A chunk that was converted to numbers has lost its text. If other cells have since shown that
    # the text is needed, the table is read again with that column left as it is.
    has_decimal_commas = expect_comma or any(
        majority_mark(profile.mark_evidence.values()) == "," for profile in profiles.values()
    )
    needs_text = [name for name in profiles if _needs_text(profiles[name], has_decimal_commas)]
    if needs_text:
        profiles = _empty_profiles(source, na_values, labels)
        source.spool(_profile_and_convert(source, profiles, [*verbatim, *needs_text]), scratch)
    return profiles


def _empty_profiles(
    source: Source, na_values: Mapping[str, tuple[str, ...]], labels: Collection[str]
) -> dict[str, Profile]:
    profiles = {}
    for name, declared in na_values.items():
        # Times of day are labels. So are pandas' categories and R's factors, which Arrow holds as
        # dictionaries.
        has_label_type = any(
            pa.types.is_time(dtype) or pa.types.is_dictionary(dtype) for dtype in source.types(name)
        )
        as_labels = has_label_type or name in labels
        profiles[name] = Profile(name, as_labels=as_labels, na_values=declared)
    return profiles


def _profile_typed(source: Source, profiles: dict[str, Profile]) -> None:
    """Fill in the profiles, from the cells for text and labels, and else from the column's type."""
    to_read = []
    for name, profile in profiles.items():
        types = source.types(name)
        if profile.as_labels or any(map(is_text, types)):
            to_read.append(name)
        else:
            for dtype in types - {pa.null()}:
                profile.add_typed(dtype, cells=1)
    if not to_read:
        return
    for chunk in source.chunks(to_read, "Looking at the columns"):
        for name in to_read:
            profiles[name].add_chunk(chunk)


def _profile_and_convert(
    source: Source, profiles: dict[str, Profile], verbatim: Sequence[str]
) -> Iterator[Chunk]:
    """Add each chunk to the profiles, and yield it with its columns of plain numbers converted.

    The conversions run on several threads.
    """
    convertible = [
        profile
        for name, profile in profiles.items()
        if not profile.as_labels and name not in verbatim
    ]

    def convert(chunk: Chunk) -> dict[str, pa.Array]:
        converted = {}
        for profile in convertible:
            cells = mask_na_values(chunk.columns[profile.name], profile.na_values)
            values = lossless_numbers(cells) if is_text(cells.type) else None
            if values is not None:
                converted[profile.name] = values
        return converted

    names = list(dict.fromkeys([*profiles, *verbatim]))
    chunks = source.chunks(names, "Reading")
    for chunk, converted in map_ahead(convert, chunks, cores=pa.cpu_count()):
        for name, profile in profiles.items():
            if name in converted:
                profile.add_converted(chunk, converted[name])
            else:
                profile.add_chunk(chunk)
        yield replace(chunk, columns=chunk.columns | converted)


def _needs_text(profile: Profile, has_decimal_commas: bool) -> bool:
    """Return whether a column has chunks that were converted to numbers, yet needs their text."""
    if not profile.counts.converted:
        return False
    if profile.kind != "number" or profile.counts.zero_padded or profile.unit == PERCENT:
        return True
    # The conversion took every point for a decimal point, which it may not be.
    has_points = any(
        evidence.ambiguity or evidence.point > evidence.comma
        for evidence in profile.mark_evidence.values()
    )
    return has_decimal_commas and has_points


def column_parsers(
    source: Source,
    profiles: Mapping[str, Profile],
    kinds: Mapping[str, ColumnKind],
    na_values: Mapping[str, tuple[str, ...]],
    locale: Locale,
    *,
    trained: Schema | None = None,
    optional: Collection[str] = (),
) -> dict[str, ColumnParser]:
    """Return a parser for each column in `kinds`, with its decimal mark, unit and date order.

    The user's `locale` decides first. After it come the column's own cells, the table's other
    columns, and the training file. If a cell is still ambiguous, an `InputError` names it.

    Args:
        source: The table.
        profiles: The profile of at least every column of numbers or dates.
        kinds: Whether each column is to be read as numbers, dates or labels.
        na_values: The cells that are declared missing in each column.
        locale: The decimal mark and the date order, if the user has set them.
        trained: The schema of the fitted model that the table is read for, if there is one.
        optional: The features of a new fit. An error about their cells suggests dropping them.
    """
    marks = DecimalMarks(
        evidence={name: profiles[name].mark_evidence for name in kinds if kinds[name] == "number"},
        separators={reader.header.file: reader.separator for reader in source.readers},
        trained_separator=trained.separator if trained else None,
    )
    shown = (profiles[name].shown_day_first for name in kinds if kinds[name] == "date")
    table_orders = {order for order in shown if order is not None}
    trained_columns = (*trained.columns, *trained.other_columns) if trained else ()
    trained_orders = {column.name: column.day_first for column in trained_columns}

    parsers = {}
    for name, kind in kinds.items():
        notation = Notation(na_values=na_values[name])
        day_first = None
        if kind == "number":
            trained_mark = trained.notation(name).decimal if trained else None
            mark = locale.decimal or marks.of_column(name, trained_mark)
            notation = replace(notation, decimal=mark, unit=profiles[name].unit)
        elif kind == "label" or locale.day_first is not None:
            day_first = locale.day_first
        elif kind == "date":
            trained_order = trained_orders.get(name)
            elsewhere = table_orders or (set() if trained_order is None else {trained_order})
            day_first = profiles[name].day_first(elsewhere)
        parsers[name] = ColumnParser(
            name,
            kind,
            notation=notation,
            day_first=day_first,
            is_optional=name in optional,
            is_exact=trained is None or trained.is_exact,
            vector=source.vector(name),
        )
    return parsers


def parsing_notes(parsers: Sequence[ColumnParser], profiles: Mapping[str, Profile]) -> list[Note]:
    """Return notes on the cells of a new fit that could also have been read in another way."""
    numbers = [parser.name for parser in parsers if parser.kind == "number"]
    dates = [parser.name for parser in parsers if parser.kind == "date"]
    notes = []
    if percent := [parser.name for parser in parsers if parser.notation.unit == PERCENT]:
        message = f"Percentages are read as fractions, so 11% is 0.11: {listing(percent)}."
        notes.append(Note("percentages", message))
    if padded := [name for name in numbers if profiles[name].has_stray_zeros]:
        message = (
            "These columns are read as numbers, although a few cells have leading zeros: "
            f"{listing(padded)}. If they are codes, name them in --data.categorical."
        )
        notes.append(Note("leading_zeros", message))
    if mixed := [name for name in numbers if profiles[name].has_stray_booleans]:
        message = (
            "These columns mix numbers with true and false, which are read as 1 and 0: "
            f"{listing(mixed)}."
        )
        notes.append(Note("booleans_among_numbers", message))
    if short := [name for name in dates if profiles[name].counts.short_years]:
        message = f"Two-digit years are read as {FIRST_YEAR} to {LAST_YEAR}: {listing(short)}."
        notes.append(Note("century_assumed", message))
    labels = [profiles[parser.name] for parser in parsers if parser.kind == "label"]
    if times := [profile for profile in labels if profile.has_clock_times]:
        columns = (f"{profile.name} ({len(profile.labels):,} levels)" for profile in times)
        message = (
            "Times or durations are read as labels, so each value gets its own term: "
            f"{listing(columns)}. For a single slope, write them as numbers, such as 7.5 for 7:30. "
            "If you want labels, name the column in --data.categorical."
        )
        notes.append(Note("times_as_labels", message))
    return notes


def difference_notes(
    parsers: Sequence[ColumnParser],
    profiles: Mapping[str, Profile],
    schema: Schema,
    locale: Locale,
) -> list[Note]:
    """Return notes that compare a table for a fitted model with the model's training file.

    They name the columns whose date order or decimal mark was taken from the training file, and
    those whose currency or percent sign differs from it.
    """
    columns = (*schema.columns, *schema.other_columns)
    has_trained_order = {column.name for column in columns if column.day_first is not None}
    shows_a_mark = any(majority_mark(each.mark_evidence.values()) for each in profiles.values())
    assumed_orders = []
    assumed_marks = []
    currencies = []
    percentages = []
    for parser in parsers:
        name = parser.name
        if name not in profiles or name not in schema.notations.keys() | has_trained_order:
            continue
        profile = profiles[name]
        trained = schema.notation(name)
        order_is_open = profile.order_ambiguity is not None and profile.shown_day_first is None
        if name in has_trained_order and order_is_open:
            assumed_orders.append(name)
        has_ambiguous_cell = any(each.ambiguity for each in profile.mark_evidence.values())
        if trained.decimal and not shows_a_mark and has_ambiguous_cell:
            assumed_marks.append(name)
        unit = parser.notation.unit
        if unit == trained.unit or not profile.counts.present:
            continue
        if PERCENT in (unit, trained.unit):
            percentages.append(name)
        elif unit and trained.unit:
            currencies.append(f"{name} ({unit} here, {trained.unit} in the fit)")

    notes = []
    if assumed_orders and locale.day_first is None:
        message = (
            f"The dates in {listing(assumed_orders)} do not show whether the day or the month "
            "comes first, so they are read as in the training file. To change that, use "
            "--data.day_first."
        )
        notes.append(Note("date_order_assumed", message))
    if assumed_marks and locale.decimal is None:
        message = (
            f"The numbers in {listing(assumed_marks)} do not show whether the decimal mark is a "
            "point or a comma, so they are read as in the training file. To change that, use "
            "--data.decimal."
        )
        notes.append(Note("decimal_assumed", message))
    if currencies:
        message = (
            "The currency differs from that of the training file, and the amounts are not "
            f"converted: {listing(currencies)}."
        )
        notes.append(Note("other_currency", message))
    if percentages:
        message = (
            f"The values of {listing(percentages)} may be on the wrong scale: they have a % sign "
            "in this table or in the training file, but not in both. 11% is read as 0.11, and 11 "
            "as 11."
        )
        notes.append(Note("other_unit", message))
    return notes
