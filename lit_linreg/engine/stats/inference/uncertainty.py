# SHIM: use lit_linreg.engine.stats.inference.infer
from lit_linreg.engine.stats.inference.infer import Uncertainty as Uncertainty
