"""Numbers as people write them: 1,234.5 or 1.234,5 or 1 234,5, with (brackets) or a currency."""

import re
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from lit_linreg.tables.cells.text import cleaned, matching

Mark = Literal[".", ","]
CURRENCY = "[$€£¥₹]"
BOOLEAN = "true|false"
WITH_UNIT = r"^[-+]?\d[\d., ]*?\s?(?P<unit>[%°\pL][^\d\s]{0,7}[23]?)$"


def pattern(decimal: Mark) -> str:
    point, group = re.escape(decimal), re.escape("," if decimal == "." else ".")
    grouped = (
        rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+"
        rf"|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"  # lakhs: 12,34,567
        r"|[1-9]\d{0,2}(?:[ '\x{2019}]\d{3})+"
    )
    digits = rf"(?:\d+|{grouped})(?:{point}\d*)?|{point}\d+"
    return rf"[-+]?(?:(?:{digits})(?:e[-+]?\d+)?|inf|infinity)"


def bare(cells: pa.Array, currency: str) -> pa.Array:
    """Cleaned cells without their currency, and with the sign in front."""
    if currency:
        cells = pc.replace_substring_regex(cells, rf"\s?{currency}\s?", "", max_replacements=1)
    if pc.any(pc.match_substring_regex(cells, r"[)-]$")).as_py():
        cells = pc.replace_substring_regex(cells, r"^(?:\((.*)\)|(.*\d)-)$", r"-\1\2")
    return cells


def as_programs_write(cells: pa.Array) -> pa.Array | None:
    """The fast way, for cells that are all plain numbers or empty. Rounding is correct."""
    try:
        return pc.if_else(pc.equal(cells, ""), None, cells).cast(pa.float64())
    except pa.ArrowInvalid:
        return None


def parse_numbers(cells: pa.Array, decimal: Mark, currency: str) -> tuple[pa.Array, int | None]:
    """The values, null where missing, and the place of the first cell that is not a number."""
    if decimal == "." and (values := as_programs_write(cells)) is not None:
        return values, None
    cells = bare(cleaned(cells), re.escape(currency))
    cells = pc.if_else(
        pc.equal(cells, "true"), "1", pc.if_else(pc.equal(cells, "false"), "0", cells)
    )
    if (stray := pc.index(matching(cells, pattern(decimal)), False).as_py()) >= 0:
        return cells, stray
    cells = pc.replace_substring_regex(cells, rf"[^-+\w{decimal}]", "")
    return pc.replace_substring(cells, ",", ".").cast(pa.float64()), None
