# SHIM: use lit_linreg.engine.stats.records
from lit_linreg.engine.stats.records import *  # noqa: F403
