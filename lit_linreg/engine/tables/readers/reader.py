# SHIM: use lit_linreg.engine.tables.readers.chunk
from lit_linreg.engine.tables.readers.chunk import Layout

__all__ = ["Layout"]
