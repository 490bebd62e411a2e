"""Keeps encoded rows in memory, on disk or in their input files, and serves them in batches.

Read `storage.py` first. The rows pass through the package in three steps:

1. They are put in a `Store` or a `Stream` (`storage.py`). For a table, `table_storage.py` chooses
   which, and `cache.py` keeps a large store on disk. `sparse_store.py` shuffles its sparse rows,
   and `narrow_floats.py` keeps its float32 features at that width. Arrays are checked by
   `matrices.py`, and `array_storage.py` either copies them into a store or reads them in place.
   `waiting.py` lets the other ranks wait while one builds the cache.
2. The store or stream serves each split as batches on the right device (`batches.py`).
3. `prepare.py` collects the splits into a `Dataset` (`dataset.py`), which is all that the model,
   the solvers and the statistics see of the data. If the formula has instruments,
   `instruments.py` turns it into the dataset of the second stage.
"""
