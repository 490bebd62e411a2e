# SHIM: use lit_linreg.engine.tables.readers.source
from lit_linreg.engine.tables.readers.source import TableLocation

__all__ = ["TableLocation"]
