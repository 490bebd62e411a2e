"""Checks of whether a fit can be trusted: on its training rows, and on rows to predict.

Read `checks.py` first. It runs the checks of the training rows, with `influence.py` for single
rows. `serial_correlation.py` checks the residuals over time. `extrapolation.py` finds the rows to
predict that are unlike every training row.

Shapes use n rows, p terms, k targets and m parameters (the bias and the terms that are kept).
"""
