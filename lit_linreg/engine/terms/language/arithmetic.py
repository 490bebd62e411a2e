# SHIM: use lit_linreg.engine.terms.language.compile_expression
from lit_linreg.engine.terms.language.compile_expression import (
    compile_condition as compile_condition,
)

condition = compile_condition
