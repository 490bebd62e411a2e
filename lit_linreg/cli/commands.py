# SHIM: use lit_linreg.cli.fit, lit_linreg.cli.evaluate and lit_linreg.cli.predict
from lit_linreg.cli import evaluate, fit, predict  # noqa: F401
