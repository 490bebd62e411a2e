"""The command line. Read fit.py first.

`main` looks at the first word and calls that command, which has a file of its own: fit.py,
evaluate.py (`validate` and `test`), predict.py, compare.py or check.py. The other files hold what
the commands share, such as the LightningCLI (lightning_cli.py) and the Trainer (trainer.py).

This module imports neither torch nor Lightning, so `--help` and `--version` answer at once.
"""

import gc
import sys
import threading
from collections.abc import Callable, Sequence
from importlib.util import find_spec

from lit_linreg import __version__
from lit_linreg.cli.exits import exit_on_error, stop_on_signals
from lit_linreg.engine.files import NO_ROOM
from lit_linreg.errors import InputError

Command = Callable[[Sequence[str]], None]

COMMANDS = ("fit", "validate", "test", "predict", "compare", "check")


def main(args: Sequence[str] | None = None) -> None:
    """Run one command, and raise `SystemExit` with the exit status if the command fails.

    Args:
        args: The words after `lit-linreg`. By default they are taken from `sys.argv`.
    """
    words = [str(word) for word in (sys.argv[1:] if args is None else args)]
    if "--version" in words:
        print(f"lit-linreg {__version__}")
    elif not words:
        print(_short_help(command=""))
    elif "-h" in words or "--help" in words:
        print(_short_help(command=words[0]))
    else:
        with stop_on_signals(), exit_on_error():
            command = _import_command(words[0], owns_process=args is None)
            command(words[1:])


def _import_command(name: str, owns_process: bool) -> Command:
    """Return the function that runs a command. All but `compare` take seconds to import.

    With `owns_process`, the garbage collector that `run` paused is restarted after those imports.
    """
    if name not in COMMANDS:
        raise InputError(
            f"The first word must be a command ({', '.join(COMMANDS)}), not '{name}'. "
            "See lit-linreg --help."
        )
    if name == "compare":
        from lit_linreg.cli.compare import compare

        return compare

    from lit_linreg.cli import check, evaluate, fit, predict

    if owns_process and not gc.isenabled():  # `run` has paused the collector for these imports.
        gc.freeze()
        gc.enable()
    commands: dict[str, Command] = {
        "fit": fit.fit,
        "validate": evaluate.validate,
        "test": evaluate.test,
        "predict": predict.predict,
        "check": check.check,
    }
    return commands[name]


def run() -> None:
    """Run `main` as the `lit-linreg` program.

    Unlike `main`, this function changes settings of the whole interpreter, so call it only in a
    process that does nothing else.
    """
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # Importing torch creates a million long-lived objects. Keeping the garbage collector away from
    # them, during the import and again at exit, saves about two seconds.
    gc.disable()
    threading.excepthook = _report_unless_disk_is_full
    if sys.platform == "win32":
        # Lightning starts the other ranks by running __main__ again, which an .exe cannot do.
        sys.modules["__main__"].__spec__ = find_spec("lit_linreg.__main__")
    try:
        main()
    finally:
        gc.freeze()


def _report_unless_disk_is_full(failure: threading.ExceptHookArgs) -> None:
    """Print the traceback of a background thread's exception, unless the disk is full.

    TensorBoard writes in a background thread and raises that thread's error again in the main
    thread, where a full disk is reported in one line.
    """
    if getattr(failure.exc_value, "errno", None) not in NO_ROOM:
        threading.__excepthook__(failure)


def _short_help(command: str) -> str:
    """Return the help for one command, or for all of them if `command` is not a command's name.

    This help fits on one screen. `--help-all` shows LightningCLI's complete help, which is
    generated from the constructors' docstrings and takes seconds to import.
    """
    sections = {"fit": _FIT, "compare": _COMPARE, "check": _CHECK}
    if command in COMMANDS:
        return _OPENING + sections.get(command, _TRAINED_MODEL) + _CLOSING
    return _OPENING + _FIT + _TRAINED_MODEL + _COMPARE + _CHECK + _CLOSING


_OPENING = """\
lit-linreg: linear regression by SGD, beside the analytic solution.

usage: lit-linreg {fit,validate,test,predict,compare,check} [options]

  lit-linreg fit --data Boston
  lit-linreg fit --data.path data/houses.csv --data.target price --run_dir runs/houses --overwrite
  lit-linreg test --ckpt_path runs/houses
  lit-linreg predict --ckpt_path runs/houses --data.path data/new_houses.csv
"""
_FIT = """
fit                         fit a model, and save it with its results
  --data.path PATH          a file, folder, glob or URL: CSV, Parquet, Excel, Stata, .npy and more
  --data NAME               built-in data instead of a path: Boston or Synthetic
  --data.target NAMES       the column to predict, or several columns: a,b
  --data.features NAMES     the columns to predict from (default: the rest); see also --data.drop
  --data.formula TEXT       the target and features as a formula: "log(price) ~ area * district"
  --data.where TEXT         use only these rows: "rooms > 1 and district != 'North'"
  --data.categorical NAMES  read these columns as labels; --data.absorb makes fixed effects
  --data.missing MODE       what to do with missing numbers: drop (default), mean or error
  --data.test_fraction F    the share of rows to test on (default: 0.2); see also --data.folds
  --data.test_path PATH     a separate table of test rows; see also --data.val_path
  --model.solver NAME       sgd (default), or analytic for only the exact solution
  --model.ridge ALPHA       the ridge penalty: a number or auto; see also --model.lasso
  --model.loss NAME         mse (default), huber, or quantile with --model.quantile Q
  --trainer.devices N       the number of GPUs or CPU processes (default: 1)
  --run_dir DIR             where to save the run (default: under runs/); --overwrite replaces it
  --config FILE             read options from a YAML file; --print_config prints them all
  --ckpt_path RUN           resume this run
"""
_TRAINED_MODEL = """
validate, test, predict     score a saved model, or predict with it
  --ckpt_path RUN           a run's folder, or its model.ckpt (required)
  --data.path PATH          use every row of this table
  --output FILE             scores as JSON; predictions as CSV or Parquet (default: predictions.csv)
  --keep NAMES              predict: copy these input columns to the output
  --interval LEVEL          predict: add prediction intervals at this level, such as 0.95
  --interval_for mean       predict: make them confidence intervals for the mean
"""
_COMPARE = """
compare RUN...              show runs side by side; RUN may also be a folder of runs
  --output FILE             write the table as .md, .tex, .csv or .html
  --keep REGEX              show only these terms; see also --drop. --stars marks small p-values
  --figure FILE             plot how SGD converged in each run, as .png, .pdf or .svg
"""
_CHECK = """
check                       test every device on a fit with a known answer; exit 1 on a failure
  --expect_gpus N           fail if all the nodes together have fewer GPUs than this
  --trainer.devices N       the devices on each node (default: every GPU, or the launcher's number)
  --output FILE             write the findings as JSON
"""
_CLOSING = """
For all options, run: lit-linreg fit --help-all, and lit-linreg fit --data.help Table"""
