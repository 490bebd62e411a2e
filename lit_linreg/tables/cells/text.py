"""Cells of text, made ready to be read as numbers or dates."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "."])
# No letter or digit, such as .. or ***; or a spreadsheet's error, such as #DIV/0! or #WERT!
MARK_OF_MISSING = r"[^\pL\pN∞]+|#\S+[!?]|#n/?[dv]|err:\d{3}"


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding, and with one type for all text."""
    if pa.types.is_dictionary(array.type):
        array = plain(array.dictionary).take(array.indices)
    return array.cast(pa.string()) if is_text(array.type) else array


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def without_declared(array: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """A plain array, whose text is null where it is one of `na_values`, in any case."""
    array = plain(array)
    if not na_values or not is_text(array.type):
        return array
    declared = pc.utf8_lower(pa.array(na_values, pa.string()))
    return pc.if_else(
        pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(array)), declared), None, array
    )


def normalised(cells: pa.Array) -> pa.Array:
    """Trimmed, in lower case and plain characters, and null where the cell says it is missing."""
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        # Normalising would make one more digit of a footnote's raised number.
        cells = pc.replace_substring_regex(cells, r"\p{No}", r"^\0")
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    cells = pc.utf8_lower(pc.utf8_trim(cells, " \t\r\n\0"))
    return pc.if_else(pc.is_in(cells, MISSING), None, cells)


def cleaned(cells: pa.Array) -> pa.Array:
    """Normalised, and null also for the marks that among numbers and dates mean missing."""
    cells = normalised(cells)
    return pc.if_else(matching(cells, MARK_OF_MISSING), None, cells)


def matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def says_missing(labels: Sequence[str]) -> list[bool]:
    """For each label, whether among numbers it would be missing."""
    gaps: list[bool] = cleaned(pa.array(labels, pa.string())).is_null().to_pylist()
    return gaps
