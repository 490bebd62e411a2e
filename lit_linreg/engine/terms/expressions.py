# SHIM: use lit_linreg.engine.terms.tensor_expressions
from lit_linreg.engine.terms.tensor_expressions import CALENDAR as CALENDAR
from lit_linreg.engine.terms.tensor_expressions import Expression as Expression
from lit_linreg.engine.terms.tensor_expressions import columns_in as columns_in
from lit_linreg.engine.terms.tensor_expressions import evaluate as evaluate
from lit_linreg.engine.terms.tensor_expressions import walk as walk
