"""The functions that Python programs call: `solve` for arrays, and `fit` for anything."""
