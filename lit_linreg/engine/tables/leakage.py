# SHIM: use lit_linreg.engine.tables.describe
from lit_linreg.engine.tables.describe import cluster_notes as cluster_notes
