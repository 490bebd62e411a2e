# SHIM: use lit_linreg.engine.terms.language.compile_formula
from lit_linreg.engine.terms.language.compile_formula import draft_formula as draft_formula
from lit_linreg.engine.terms.language.compile_formula import parse_formula as parse_formula
from lit_linreg.engine.terms.language.compile_formula import parse_where as parse_where
