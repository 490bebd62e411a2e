"""A fitted model as something to use: predictions, exports and a run's files."""
