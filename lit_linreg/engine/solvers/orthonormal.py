# SHIM: use lit_linreg.engine.solvers.problem
from lit_linreg.engine.solvers.problem import Orthonormal as Orthonormal
