# SHIM: use lit_linreg.engine.store.batches
from lit_linreg.engine.store.batches import table_queries as table_queries
