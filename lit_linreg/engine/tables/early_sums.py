# SHIM: use lit_linreg.engine.tables.encode
from lit_linreg.engine.tables.encode import EarlySums as EarlySums
