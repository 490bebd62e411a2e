"""Profiling a table's columns together, and settling how each is read.

What users declare about how cells are written, and what they are told of it.
"""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from lit_linreg.engine.linalg.threads import map_ahead
from lit_linreg.engine.tables.cells.dates import FIRST_YEAR, LAST_YEAR
from lit_linreg.engine.tables.cells.labels import is_text, without_declared
from lit_linreg.engine.tables.cells.numbers import PERCENT, Marks, lossless_numbers, shown_mark
from lit_linreg.engine.tables.cells.parser import ColumnParser
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.readers.chunk import Chunk, Header, cell_text, name_list
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.terms.schema import Kind, Mark, Notation, Schema
from lit_linreg.errors import Note, listing

NaValues = str | int | float | Sequence[str | int | float] | None


@dataclass(frozen=True)
class Locale:
    """How the user says that numbers and dates are written. None leaves it to the cells."""

    decimal: Mark | None
    day_first: bool | None


def declared_missing(
    na_values: NaValues, header: Header, names: Sequence[str], strict: bool
) -> dict[str, tuple[str, ...]]:
    """By column. Unless `strict`, `column=value` is passed over for a column that is not there."""
    if na_values is None:
        na_values = []
    given = [na_values] if isinstance(na_values, str | int | float) else na_values
    declared: dict[str, list[str]] = {name: [] for name in names}
    for entry in name_list([cell_text(each) for each in given]):
        column, equals, value = (part.strip() for part in entry.partition("="))
        if not equals or not re.search(r"\w", column):  # <=5 is a value
            for values in declared.values():
                values.append(entry.strip())
            continue
        for each in header.listed([column]):
            places = header.places(each, "--data.na_values") if strict else header.matches(each)
            for name in names:
                if set(places) & set(header.matches(name)):
                    declared[name].append(value)
    return {name: tuple(dict.fromkeys(values)) for name, values in declared.items()}


def reading_notes(readings: Sequence[ColumnParser], profiles: Mapping[str, Profile]) -> list[Note]:
    """Where cells of a new fit were read in a way that is not the only one."""
    notes = []
    if percent := [each.name for each in readings if each.notation.unit == PERCENT]:
        message = f"Percentages are read as fractions, so 11% is 0.11: {listing(percent)}."
        notes.append(Note("percentages", message))
    numbers = [each.name for each in readings if each.kind == "number"]
    if padded := [name for name in numbers if profiles[name].has_stray_zeros]:
        message = (
            f"Read as numbers, though a few cells have leading zeros: {listing(padded)}. If they "
            "are codes, name them in --data.categorical."
        )
        notes.append(Note("leading_zeros", message))
    if mixed := [name for name in numbers if profiles[name].has_stray_booleans]:
        message = f"Among other numbers, true and false are read as 1 and 0: {listing(mixed)}."
        notes.append(Note("booleans_among_numbers", message))
    dates = [each.name for each in readings if each.kind == "date"]
    if short := [name for name in dates if profiles[name].tally["short year"]]:
        message = f"Two-digit years are read as {FIRST_YEAR} to {LAST_YEAR}: {listing(short)}."
        notes.append(Note("century_assumed", message))
    return notes


def difference_notes(
    readings: Sequence[ColumnParser],
    profiles: Mapping[str, Profile],
    schema: Schema,
    locale: Locale,
) -> list[Note]:
    """Where a file for a fitted model leans on the training file, or differs from it."""
    orders, marks, currencies, percentages = [], [], [], []
    columns = (*schema.columns, *schema.other_columns)
    trained_orders = {each.name for each in columns if each.day_first is not None}
    any_mark = any(shown_mark(profile.marks.values()) for profile in profiles.values())
    for reading in readings:
        name, unit = reading.name, reading.notation.unit
        if name not in profiles or name not in schema.notations.keys() | trained_orders:
            continue
        profile, trained = profiles[name], schema.notation(name)
        if name in trained_orders and profile.order_doubt and profile.shown_order is None:
            orders.append(name)
        if trained.decimal and not any_mark and any(e.doubt for e in profile.marks.values()):
            marks.append(name)
        if unit == trained.unit or not profile.tally["cells"]:
            continue
        if PERCENT in (unit, trained.unit):
            percentages.append(name)
        elif unit and trained.unit:
            currencies.append(f"{name} ({unit} here, {trained.unit} in the fit)")
    notes = []
    if orders and locale.day_first is None:
        message = (
            f"Dates in {listing(orders)} do not show whether the day comes first, and are read "
            "as in the training file; --data.day_first overrides that."
        )
        notes.append(Note("date_order_assumed", message))
    if marks and locale.decimal is None:
        message = (
            f"Numbers in {listing(marks)} do not show their decimal mark, and are read as in the "
            "training file; --data.decimal overrides that."
        )
        notes.append(Note("decimal_assumed", message))
    if currencies:
        message = f"The currency differs, and is not converted: {listing(currencies)}."
        notes.append(Note("other_currency", message))
    if percentages:
        message = (
            f"Only one of this table and the training file has a % sign in {listing(percentages)}. "
            "11% is read as 0.11, and 11 as 11."
        )
        notes.append(Note("other_unit", message))
    return notes


def readable(kind: pa.DataType) -> bool:
    tests = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary)
    return not any(test(kind) for test in tests) and not isinstance(kind, pa.BaseExtensionType)


def profile_columns(
    source: Source,
    na_values: Mapping[str, tuple[str, ...]],
    *,
    labels: Collection[str],
    verbatim: Sequence[str],
    expect_comma: bool,
    scratch: Path,
) -> dict[str, Profile]:
    """Of the columns in `na_values`. Text files are parsed here once, for all later passes.

    Those passes may also ask for the `verbatim` columns, whose cells keep their spelling.
    """

    def blank_profiles() -> dict[str, Profile]:
        profiles = {}
        for name, declared in na_values.items():
            # A category of pandas or a factor of R, which Arrow holds as a dictionary, is labels.
            coded = any(
                pa.types.is_time(t) or pa.types.is_dictionary(t) for t in source.types(name)
            )
            profiles[name] = Profile(name, as_labels=coded or name in labels, na_values=declared)
        return profiles

    profiles = blank_profiles()
    if source.typed:
        _profile_typed(source, profiles)
        return profiles
    source.spool(_parsed(source, profiles, verbatim), scratch)
    # A chunk of plain numbers has lost its text, which the other cells may show to be needed.
    comma = expect_comma or any(
        shown_mark(each.marks.values()) == "," for each in profiles.values()
    )
    if again := [name for name, profile in profiles.items() if _needs_text(profile, comma)]:
        profiles = blank_profiles()
        source.spool(_parsed(source, profiles, [*verbatim, *again]), scratch)
    return profiles


def _profile_typed(source: Source, profiles: dict[str, Profile]) -> None:
    """Columns that the file already types as numbers or dates are not read."""
    unread = []
    for name, profile in profiles.items():
        types = source.types(name)
        if profile.as_labels or any(map(is_text, types)):
            unread.append(name)
        else:
            for kind in types - {pa.null()}:
                profile.see_type(kind, 1)
    for chunk in source.chunks(unread, "Looking at the columns") if unread else ():
        for name in unread:
            profiles[name].see(chunk)


def _parsed(
    source: Source, profiles: dict[str, Profile], verbatim: Sequence[str]
) -> Iterator[Chunk]:
    """The chunks, each shown to the profiles, with plain numbers converted on all cores."""
    convertible = [p for name, p in profiles.items() if not p.as_labels and name not in verbatim]

    def convert(chunk: Chunk) -> dict[str, pa.Array]:
        converted = {}
        for profile in convertible:
            cells = without_declared(chunk.columns[profile.name], profile.na_values)
            if is_text(cells.type) and (values := lossless_numbers(cells)) is not None:
                converted[profile.name] = values
        return converted

    names = list(dict.fromkeys([*profiles, *verbatim]))
    for chunk, converted in map_ahead(
        convert, source.chunks(names, "Reading"), cores=pa.cpu_count()
    ):
        for name, profile in profiles.items():
            if name in converted:
                profile.see_plain(chunk, converted[name])
            else:
                profile.see(chunk)
        yield replace(chunk, columns=chunk.columns | converted)


def _needs_text(profile: Profile, comma_in_table: bool) -> bool:
    if not profile.tally["plain"]:
        return False
    if profile.kind != "number" or profile.tally["padded"] or profile.unit == PERCENT:
        return True
    has_points = any(each.doubt or each.point > each.comma for each in profile.marks.values())
    return comma_in_table and has_points


def readings(
    source: Source,
    profiles: Mapping[str, Profile],
    kinds: Mapping[str, Kind],
    na_values: Mapping[str, tuple[str, ...]],
    locale: Locale,
    *,
    trained: Schema | None = None,
    free: Collection[str] = (),
) -> dict[str, ColumnParser]:
    """A column whose own cells leave its form open follows the others, or the training file."""
    marks = Marks(
        columns={name: profiles[name].marks for name in kinds if kinds[name] == "number"},
        separators={part.header.file: part.separator for part in source.parts},
    )
    shown_orders = (profiles[name].shown_order for name in kinds if kinds[name] == "date")
    orders = {order for order in shown_orders if order is not None}
    trained_columns = (*trained.columns, *trained.other_columns) if trained else ()
    trained_orders = {each.name: each.day_first for each in trained_columns}
    found = {}
    for name, kind in kinds.items():
        notation, day_first = Notation(na_values=na_values[name]), None
        if kind == "number":
            trained_mark = trained.notation(name).decimal if trained else None
            mark = locale.decimal or marks.of_column(name, trained_mark)
            notation = replace(notation, decimal=mark, unit=profiles[name].unit)
        elif kind == "date" and locale.day_first is not None:
            day_first = locale.day_first
        elif kind == "date":
            trained_order = trained_orders.get(name)
            known = orders or (set() if trained_order is None else {trained_order})
            day_first = profiles[name].day_first(known)
        found[name] = ColumnParser(name, kind, notation, day_first, free=name in free)
    return found
