# SHIM: use engine.build_results.build_results, then delete this file and its layer in pyproject
from lit_linreg.engine.build_results import build_results

conclude = build_results
