"""Everything that needs no Lightning, in the order in which the data flows through it.

    tables/            reads files, checks their cells, and splits the rows
    terms/             turns columns into the terms of the model, by a formula or by default
    store/             keeps the encoded rows, and serves them in batches, as a `Dataset`
    solvers/           poses the `Problem`, and finds its reference solution
    stats/             scores, standard errors, diagnostics, and the test of convergence
    build_results.py   gathers all of those into one `Results` (`results.py`)
    report/            shows the results as text, files and figures

`linalg/` has the numerical base that the others share: passes over `Rows`, and their `Moments`.
`config.py`, `files.py` and `progress.py` convert options, write files safely and show progress.
`array_types.py` has the names that annotations use for NumPy arrays.
"""
