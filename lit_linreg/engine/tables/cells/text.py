"""Cells as text: cleaning them, so that they can be parsed as numbers or dates."""

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.engine.terms.formula import MISSING_WORDS

# Like `MISSING_WORDS`, placeholders are missing among numbers or dates. They are cells with no
# letter or digit, such as .. or ***, and the error values of spreadsheets, such as #DIV/0!.
PLACEHOLDER = r"[^\pL\pN∞]+|#\S+[!?]|#n/?[dv]|err:\d{3}"

_MISSING_WORDS = pa.array(MISSING_WORDS)


def is_text(dtype: pa.DataType) -> bool:
    """Return whether an Arrow type is one of the string types, or a dictionary of strings."""
    return value_type(dtype) in (pa.string(), pa.large_string(), pa.string_view())


def value_type(dtype: pa.DataType) -> pa.DataType:
    """Return the type of a dictionary's entries, or any other Arrow type as it is."""
    return dtype.value_type if pa.types.is_dictionary(dtype) else dtype


def decoded(array: pa.Array) -> pa.Array:
    """Return an array without dictionary encoding, and as `pa.string()` if it holds text."""
    if pa.types.is_dictionary(array.type):
        array = decoded(array.dictionary).take(array.indices)
    return array.cast(pa.string()) if is_text(array.type) else array


def mask_na_values(array: pa.Array, na_values: Sequence[str]) -> pa.Array:
    """Return the `decoded` array, with null for each text cell that is one of `na_values`.

    Case and the spaces around a cell are ignored. An array that is not text is not masked.
    """
    array = decoded(array)
    if not na_values or not is_text(array.type):
        return array
    declared = pc.utf8_lower(pa.array(na_values, pa.string()))
    is_declared = pc.is_in(pc.utf8_lower(pc.utf8_trim_whitespace(array)), declared)
    return pc.if_else(is_declared, None, array)


def normalised(cells: pa.Array) -> pa.Array:
    """Return text cells trimmed, in lower case and in Unicode's form NFKC.

    A cell that is one of `MISSING_WORDS` becomes null.
    """
    if not pc.all(pc.string_is_ascii(cells)).as_py():
        # NFKC would turn the footnoted 12¹ into 121. A caret keeps the two apart: 12^1.
        cells = pc.replace_substring_regex(cells, r"\p{No}", r"^\0")
        cells = pc.replace_substring(pc.utf8_normalize(cells, "NFKC"), "\u2212", "-")
    cells = pc.utf8_lower(pc.utf8_trim(cells, " \t\r\n\0"))
    return pc.if_else(pc.is_in(cells, _MISSING_WORDS), None, cells)


def cleaned(cells: pa.Array) -> pa.Array:
    """Return the `normalised` cells, with null also for placeholders such as *** and #DIV/0!."""
    cells = normalised(cells)
    return pc.if_else(fullmatch(cells, PLACEHOLDER), None, cells)


def fullmatch(cells: pa.Array, pattern: str) -> pa.Array:
    """Return for each cell whether all of it matches an RE2 `pattern`. A null cell gives null."""
    return pc.match_substring_regex(cells, f"^(?:{pattern})$")


def says_missing(labels: Sequence[str]) -> list[bool]:
    """Return for each label whether it would be missing in a column of numbers, as NA would."""
    is_missing: list[bool] = cleaned(pa.array(labels, pa.string())).is_null().to_pylist()
    return is_missing
