"""SHIM: use column_parser.py."""

from lit_linreg.engine.tables.cells.column_parser import ColumnParser, Floats  # SHIM

__all__ = ["ColumnParser", "Floats"]
