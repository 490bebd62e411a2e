from lit_linreg.cli import run

run()
