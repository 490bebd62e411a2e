"""What a fitted model offers: its weights, predictions, exports and the files of a run.

The public methods of `LinearRegression` call into this package. Start with `predict.py`.
"""
