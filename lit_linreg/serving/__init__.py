"""What a fitted model offers: weights, predictions, answers to questions, exports and run files.

The public methods of `LinearRegression` call into this package. Start with `predict.py`.
"""
