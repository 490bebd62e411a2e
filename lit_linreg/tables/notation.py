"""What users declare about how cells are written, and what they are told of it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from lit_linreg.errors import Note, listing
from lit_linreg.tables.cells.dates import FIRST_YEAR, LAST_YEAR
from lit_linreg.tables.cells.marks import shown_mark
from lit_linreg.tables.cells.numbers import PERCENT
from lit_linreg.tables.cells.profile import Profile
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.formats.part import cell_text
from lit_linreg.tables.names import Header, name_list
from lit_linreg.terms.schema import Mark, Schema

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


def reading_notes(readings: Sequence[Reading], profiles: Mapping[str, Profile]) -> list[Note]:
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
    readings: Sequence[Reading], profiles: Mapping[str, Profile], schema: Schema, locale: Locale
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
