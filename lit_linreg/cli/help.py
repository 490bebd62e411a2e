"""The text of `--help`: the most useful flags, on one screen.

It is a plain string, so that showing it imports nothing slow. `--help-all` shows LightningCLI's
complete help, which is generated from the constructors' docstrings.
"""

COMMANDS = ("fit", "validate", "test", "predict", "compare", "check")

_OPENING = """\
lit-linreg: linear regression by SGD, beside the analytic solution.

usage: lit-linreg {fit,validate,test,predict,compare,check} [options]

  lit-linreg fit --data Boston
  lit-linreg fit --data.path houses.csv --data.target price --run_dir runs/houses
  lit-linreg test --ckpt_path runs/houses
  lit-linreg predict --ckpt_path runs/houses --data.path new.csv --output out.csv
"""
_FIT = """
fit
  --data.path PATH          CSV, Parquet, Excel, Stata, .npy and more: a file, folder or glob
  --data.target NAMES       the column to predict, or several: a,b
  --data.features NAMES     the columns to use (all the others); or --data.drop NAMES
  --data.formula TEXT       instead of those two: "log(price) ~ area * district"
  --data.where TEXT         use only these rows: "rooms > 1 and district != 'North'"
  --data.categorical NAMES  further columns to read as labels
  --data.absorb NAMES       columns of fixed effects, with up to millions of levels
  --data.missing MODE       for missing numbers: drop (the default), mean or error
  --data.test_fraction F    the share of rows held out (0.2); --data.folds K cross-validates
  --data NAME               Boston or Synthetic, in place of a path
  --model.solver NAME       sgd (the default), or analytic alone
  --model.ridge ALPHA       a number, or auto; so is --model.lasso
  --model.loss NAME         mse (the default), huber, or quantile with --model.quantile Q
  --trainer.devices N       GPUs or CPU processes (1)
  --run_dir DIR             where results go (runs/<data name>/version_N)
  --config FILE             options from YAML; --print_config shows them all
  --ckpt_path RUN           resume this run
"""
_TRAINED_MODEL = """
validate, test, predict
  --ckpt_path RUN           a run's folder, or its model.ckpt (required)
  --data.path PATH          use every row of this table
  --output FILE             scores as JSON; predictions as CSV or Parquet (predictions.csv)
  --keep NAMES              predict: input columns to copy through
  --interval LEVEL          predict: add prediction intervals, such as 0.95
"""
_COMPARE = """
compare RUN...              runs side by side; a folder of runs stands for all of them
  --output FILE             write the table as .md, .tex, .csv or .html
  --figure FILE             overlay the gap curves, as .png, .pdf or .svg
"""
_CHECK = """
check                       fit a planted answer on every device; exit 1 if anything is amiss
  --expect_gpus N           fail with fewer GPUs than this, over all nodes
  --trainer.devices N       on each node (every GPU, or as the launcher has it)
  --output FILE             write the findings as JSON
"""
_CLOSING = """
Every option: lit-linreg fit --help-all, and for tables lit-linreg fit --data.help Table"""


def short_help(command: str) -> str:
    """Return the help for one command, or for all of them if `command` is not a command's name."""
    sections = {"fit": _FIT, "compare": _COMPARE, "check": _CHECK}
    if command in COMMANDS:
        return _OPENING + sections.get(command, _TRAINED_MODEL) + _CLOSING
    return _OPENING + _FIT + _TRAINED_MODEL + _COMPARE + _CHECK + _CLOSING
