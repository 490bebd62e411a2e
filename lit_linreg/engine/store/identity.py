# SHIM: use lit_linreg.engine.store.dataset
from lit_linreg.engine.store.dataset import same_rows as same_rows
from lit_linreg.engine.store.dataset import same_split as same_split
