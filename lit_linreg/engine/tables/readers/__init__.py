"""Reading a table, in any format, as chunks of raw Arrow columns. Read `source.py` first.

    TableLocation  ->  Source  ->  one Reader for each file  ->  Chunks
    (path or frame)    (table)     (CSV, Parquet, Excel, ...)    (rows)

The rest of the package works with a `Source` and its `Chunk`s, and never with a file format. The
readers find the header and cut the rows into cells, but leave the meaning of a cell to `cells/`.
`paths.py` finds the files, and `remote.py` lists and reads those that are at a URL.

To add a format, list its suffixes in `paths.py`, write a `Reader` for it, and choose that reader
in `source.open_reader`.
"""
