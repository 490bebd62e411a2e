# SHIM: use lit_linreg.engine.tables.cells.suspects
from lit_linreg.engine.tables.cells.suspects import Extremes

__all__ = ["Extremes"]
