"""SHIM: use ids.py and missing_codes.py."""

from lit_linreg.engine.tables.cells.ids import id_notes, is_id_or_free_text, looks_like_id  # SHIM
from lit_linreg.engine.tables.cells.missing_codes import Extremes

names_rows = is_id_or_free_text
__all__ = ["Extremes", "id_notes", "looks_like_id", "names_rows"]
