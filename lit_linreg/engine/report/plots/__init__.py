"""The figures of a fit, drawn with matplotlib. Read figures.py first: it chooses which to draw.

Each plot is a function of `(axes, results)`. predictions.py plots the rows beside their
predictions, residuals.py holds the diagnostic plots, and solution.py plots the coefficients and
how they were reached. With several targets, every plot shows the first.
"""
