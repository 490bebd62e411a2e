"""The three functions for use from Python with no Trainer: `fit`, `solve` and `compare`."""
