"""Keeps encoded rows in memory, on disk or in their input files, and serves them in batches.

Read `storage.py` first. The rows pass through the package in three steps:

1. `array_storage.py` or `table_storage.py` puts them in a `Store` or a `Stream` (`storage.py`).
   `shuffle.py` fills a store, and `cache.py` keeps a large one on disk.
2. The store or stream serves each split as batches on the right device (`batches.py`).
3. `prepare.py` collects the splits into a `Dataset` (`dataset.py`), which is all that the model,
   the solvers and the statistics see of the data.

`queries.py` makes the batches for prediction, which need neither a split nor a shuffle.
`identity.py` recognises the rows that a model was fitted on.
"""
