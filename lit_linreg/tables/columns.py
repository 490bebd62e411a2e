"""Profiling a table's columns together, and settling how each is read."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from lit_linreg.tables.cells.marks import Marks, shown_mark
from lit_linreg.tables.cells.numbers import PERCENT, lossless_numbers
from lit_linreg.tables.cells.profile import Profile
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.cells.text import is_text, without_declared
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.tables.formats.source import Source
from lit_linreg.tables.notation import Locale
from lit_linreg.tables.threads import map_ahead
from lit_linreg.terms.schema import Kind, Notation, Schema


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
    for chunk, converted in map_ahead(convert, source.chunks(names, "Reading")):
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
) -> dict[str, Reading]:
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
        found[name] = Reading(name, kind, notation, day_first, free=name in free)
    return found
