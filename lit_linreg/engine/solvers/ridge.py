# SHIM: use lit_linreg.engine.solvers.ridge_path
from lit_linreg.engine.solvers.ridge_path import search_ridge as search_ridge
