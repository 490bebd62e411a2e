"""The figures of a fit, drawn with matplotlib. Read figures.py first: it chooses which to draw.

Each plot is a function of `(axes, results)`. predictions.py plots the rows' predictions and
residuals, and solution.py plots the coefficients and how they were reached. axes.py holds what
they share. With several targets, every plot shows the first.

estimates.py stands apart. It draws `Results.plot_coefficients`, with pyplot, for the user to adapt.
"""
