# SHIM: use lit_linreg.engine.linalg.conversion
from lit_linreg.engine.linalg.conversion import (
    LARGEST,
    Matrix,
    Values,
    as_float64,
    as_matrix,
    as_tensor,
    column_names,
)

__all__ = ["LARGEST", "Matrix", "Values", "as_float64", "as_matrix", "as_tensor", "column_names"]
