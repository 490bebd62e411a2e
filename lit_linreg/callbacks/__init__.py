"""Callbacks: the analytic solution, reports, checkpoints, predictions and the lessons' prints."""

from lit_linreg.callbacks.analytic import AnalyticSolution
from lit_linreg.callbacks.moving_line import MovingLine
from lit_linreg.callbacks.printing import PrintLayer, PrintLoss
from lit_linreg.callbacks.report import Report

__all__ = ["AnalyticSolution", "MovingLine", "PrintLayer", "PrintLoss", "Report"]
