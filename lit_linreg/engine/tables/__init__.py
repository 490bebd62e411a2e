"""From a table in files or in a frame to checked, split and encoded rows.

Read `Table._read` in `lit_linreg/data/table.py` first. It runs these steps in order:

1. Open: `readers/` turns any format into chunks of raw columns.
2. Plan: `plan.py` gives each column a role (`roles.py`) and a parser (`cells/`). With
   `--data.time`, `panel.py` then places the rows in time, and adds the lagged columns.
3. Scan: `scan.py` checks every cell and finds the rows that can be used.
4. Split: `split.py` and `split_by.py` divide those rows into training, validation and test rows.
5. Learn: `learn_schema.py` finds the levels and means of the training rows.
6. Encode: `encode.py` turns the rows into arrays, which `engine/store/` keeps.

Each step that needs the cells makes its own pass over the chunks, so a table never has to fit in
memory. The *used rows* are those that remain after rows with missing values, rows of weight zero
and rows that fail `--data.where` are left out. They are numbered from 0, in the order of the input.
"""
