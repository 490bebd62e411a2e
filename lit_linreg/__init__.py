"""Linear regression with Lightning: SGD beside the analytic solution, and the gap between them.

The project is five pieces, which are best read in this order:

    data/synthetic.py       a DataModule that makes y = 2x + 1
    data/boston.py          a DataModule for the Boston housing data
    model.py                the LightningModule: `nn.Linear`, the mean squared error and SGD
    callbacks/analytic.py   the callback that solves the normal equation and compares
    cli/fit.py              the command that joins them with LightningCLI and a Trainer

The solvers, the statistics and the table readers are under `engine/`, which needs no Lightning.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit_linreg.api.compare import compare
    from lit_linreg.api.fit import fit
    from lit_linreg.api.solve import Solution, solve
    from lit_linreg.callbacks.analytic import AnalyticSolution
    from lit_linreg.data.arrays import Arrays
    from lit_linreg.data.boston import Boston
    from lit_linreg.data.synthetic import Synthetic
    from lit_linreg.data.table import Table
    from lit_linreg.engine.results import Results
    from lit_linreg.errors import DivergedError, FitWarning, InputError
    from lit_linreg.model import LinearRegression

__version__ = "0.3.0"
__all__ = [
    "AnalyticSolution",
    "Arrays",
    "Boston",
    "DivergedError",
    "FitWarning",
    "InputError",
    "LinearRegression",
    "Results",
    "Solution",
    "Synthetic",
    "Table",
    "compare",
    "fit",
    "solve",
]

# Names load on first use: Lightning takes seconds to import, and `--help` and `solve` do without.
_MODULES = {
    "AnalyticSolution": "callbacks.analytic",
    "Arrays": "data.arrays",
    "Boston": "data.boston",
    "DivergedError": "errors",
    "FitWarning": "errors",
    "InputError": "errors",
    "LinearRegression": "model",
    "Results": "engine.results",
    "Solution": "api.solve",
    "Synthetic": "data.synthetic",
    "Table": "data.table",
    "compare": "api.compare",
    "fit": "api.fit",
    "solve": "api.solve",
}

if not TYPE_CHECKING:

    def __getattr__(name):
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)

    def __dir__():
        return [*__all__, "__version__"]
