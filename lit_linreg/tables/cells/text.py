"""Cells of text, made ready to be read as numbers or dates."""

import pyarrow as pa
import pyarrow.compute as pc

MISSING = pa.array(["", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "?", "-", "."])


def plain(array: pa.Array) -> pa.Array:
    """Without dictionary encoding, and with one type for all text."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    return array.cast(pa.string()) if is_text(array.type) else array


def is_text(kind: pa.DataType) -> bool:
    if pa.types.is_dictionary(kind):
        kind = kind.value_type
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def cleaned(cells: pa.Array) -> pa.Array:
    """Trimmed, in lower case and plain characters, and null where the cell says it is missing."""
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    cells = pc.utf8_lower(pc.utf8_trim(cells, " \t\r\n\0"))
    return pc.if_else(pc.is_in(cells, MISSING), None, cells)


def matching(cells: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def count(cells: pa.Array, pattern: str) -> int:
    return int(matching(cells, pattern).true_count)
