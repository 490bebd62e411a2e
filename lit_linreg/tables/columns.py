"""Profiling a table's columns together, and settling how each is read."""

import re
from dataclasses import dataclass

import pyarrow as pa

from lit_linreg.tables.cells.numbers import Mark
from lit_linreg.tables.cells.profile import Profile
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.cells.text import is_text
from lit_linreg.tables.formats.source import Source
from lit_linreg.terms.schema import MOST_TERMS, Kind

MOST_LEVELS = 500  # unless the user names the column
_ID = re.compile(r"(?i:id|.*[_ .]id)|.*[a-z]I[Dd]")


@dataclass(frozen=True)
class Locale:
    """How the user says that numbers and dates are written. None leaves it to the cells."""

    decimal: Mark | None
    day_first: bool | None


def readable(kind: pa.DataType) -> bool:
    tests = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary)
    return not any(test(kind) for test in tests) and not isinstance(kind, pa.BaseExtensionType)


def profile_columns(source: Source, names: list[str], labels: list[str]) -> dict[str, Profile]:
    """Columns that the file already types as numbers or dates are not read.

    A category of pandas or a factor of R, which Arrow holds as a dictionary, is labels.
    """
    profiles = {name: Profile(name, as_labels=name in labels) for name in names}
    unread = []
    for name, profile in profiles.items():
        types = source.types(name)
        profile.as_labels |= any(pa.types.is_time(t) or pa.types.is_dictionary(t) for t in types)
        if profile.as_labels or any(map(is_text, types)):
            unread.append(name)
        else:
            for kind in types - {pa.null()}:
                profile.see_type(kind, 1)
    for chunk in source.chunks(unread, "Looking at the columns") if unread else ():
        for name in unread:
            profiles[name].tally["rows"] += chunk.size
            profiles[name].see(chunk)
    return profiles


def names_rows(source: Source, profile: Profile) -> bool:
    """Whether a column names rows rather than describing them."""
    levels, rows = len(profile.labels), profile.tally["rows"]
    if profile.kind == "label":
        return levels > min(MOST_LEVELS, max(10, rows // 2)) or levels == rows > 3
    if profile.kind != "number" or not _ID.fullmatch(profile.name):
        return False
    first = next(source.chunks([profile.name], "Looking at the columns"), None)
    ids = [] if first is None else first.columns[profile.name][:MOST_TERMS].to_pylist()
    whole = all(re.fullmatch(r"\s*\d+(\.0)?\s*", str(each)) for each in ids)
    return whole and len(set(ids)) == len(ids) > 3


def readings(
    source: Source,
    profiles: dict[str, Profile],
    kinds: dict[str, Kind],
    locale: Locale,
    trained_orders: dict[str, bool],
    free: set[str],
) -> dict[str, Reading]:
    """A column whose own cells leave its form open follows the table's other columns."""
    marks = {profiles[name].shown_mark for name in kinds if kinds[name] == "number"}
    orders = {profiles[name].shown_order for name in kinds if kinds[name] == "date"}
    found = {}
    for name, kind in kinds.items():
        found[name] = Reading(name, kind)
        if kind == "number":
            profile, separator = profiles[name], source.parts[0].separator
            mark = locale.decimal or profile.decimal({m for m in marks if m}, separator)
            found[name] = Reading(name, kind, mark, profile.currency, free=name in free)
        elif kind == "date":
            known = {order for order in orders if order is not None}
            if not known and name in trained_orders:
                known = {trained_orders[name]}
            order = (
                profiles[name].day_first(known) if locale.day_first is None else locale.day_first
            )
            found[name] = Reading(name, kind, day_first=order, free=name in free)
    return found
