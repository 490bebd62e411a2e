# SHIM: use lit_linreg.engine.tables.cells.suspects
from lit_linreg.engine.tables.cells.suspects import id_notes, is_id_or_free_text, looks_like_id

__all__ = ["id_notes", "is_id_or_free_text", "looks_like_id"]
