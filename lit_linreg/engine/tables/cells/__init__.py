"""Interpreting raw cells as numbers, dates or labels, however people write them.

Read `column_parser.py` first: a `ColumnParser` converts one column of a chunk. Its settings are
inferred from a `Profile` (`profile.py`), which counts the forms that the column's cells take.
`numbers.py`, `dates.py` and `labels.py` do the conversions, and `text.py` cleans text for them.
`suspects.py` spots columns and values that the user probably does not want to fit.
"""
