"""Interpreting raw cells as numbers, dates or labels, however people write them.

Read `column_parser.py` first: a `ColumnParser` converts one column of a chunk. Its settings are
inferred from a `Profile` (`profile.py`), which counts the forms that the column's cells take.
`numbers.py`, `dates.py` and `labels.py` do the conversions, and share the clean-up in `text.py`.
`decimal_mark.py` decides how to read a number such as 1,234. `ids.py` and `missing_codes.py` spot
columns and values that the user probably does not want to fit.
"""
