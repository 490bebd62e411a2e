# SHIM: use lit_linreg.engine.terms.language.formula_parser
from lit_linreg.engine.terms.language.formula_parser import Node as Node
