# SHIM: use lit_linreg.engine.tables.roles
from lit_linreg.engine.tables.roles import Missing as Missing
from lit_linreg.engine.tables.roles import check_split_key as check_split_key
