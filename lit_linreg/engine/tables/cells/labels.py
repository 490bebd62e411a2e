# SHIM: use lit_linreg.engine.tables.cells.text
from lit_linreg.engine.tables.cells.text import Labels, LevelCodes, merged_spellings, sorted_levels

__all__ = ["Labels", "LevelCodes", "merged_spellings", "sorted_levels"]
