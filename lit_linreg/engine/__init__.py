"""The engine, which needs no Lightning. It is listed in the order in which the data flows.

    tables/            reads files, checks their cells, and splits the rows
    terms/             turns columns into the terms of the model, by a formula or by default
    store/             keeps the encoded rows, and serves them in batches, as a `Dataset`
    solvers/           poses the `Problem`, and finds its reference solution
    stats/             scores, standard errors, diagnostics, and the test of convergence
    build_results.py   gathers all of those into one `Results` (`results.py`)
    report/            shows the results as text, files and figures

The rows of a file take these forms on the way:

    Source        the opened table, which yields
    Chunk         some of its rows as raw columns, which are parsed into
    EncodedRows   arrays of numbers and level codes, which are kept in a
    Store         (or made again on each pass by a `Stream`), which is served as
    Batch         tensors x and y. `Batches` yields them for SGD, and `Rows` for a whole pass.

A `Dataset` holds the `Rows` and the `Batches` of one fit. It is not torch's class of that name.

`linalg/` has the numerical base that the others share: passes over `Rows`, and their `Moments`.
`config.py`, `files.py` and `progress.py` convert options, write files safely and show progress.
`locations.py` turns a path or a URL into a path object.
`array_types.py` has the names that annotations use for NumPy arrays.
"""
