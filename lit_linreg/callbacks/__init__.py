"""The Lightning callbacks. Start with `analytic.py`, which compares SGD with the exact solution.

Those that are exported here work with any Trainer. The others serve the command line: they manage
the run's folder, save the model, print its outcome and write predictions.
"""

from lit_linreg.callbacks.analytic import AnalyticSolution
from lit_linreg.callbacks.moving_line import MovingLine
from lit_linreg.callbacks.printing import PrintLayer, PrintLoss
from lit_linreg.callbacks.report import Report

__all__ = ["AnalyticSolution", "MovingLine", "PrintLayer", "PrintLoss", "Report"]
