"""The cases of test_pairs.py, and their answers as found without lit-linreg."""
