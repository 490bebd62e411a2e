"""The numerical base of the engine: passes over rows, and the small matrices that summarise them.

Read `rows.py` first, for the form in which all data arrives, and then `moments.py`, which reduces
any number of rows to the few tensors that least squares needs. `ranks.py` spreads a pass over
several processes, `folds.py` summarises the folds of a cross-validation, and `collinearity.py`
finds redundant terms. `first_stage.py` solves the first stage of a fit with instruments. Nothing
here uses Lightning, pandas or files.

Shapes are written with n rows, p terms (the columns of x), k targets, and r terms that are not
aliased (not linear combinations of earlier terms). A pass runs on the device that holds the rows.
Its small results are float64 tensors on the CPU, and `offload.py` lends them that device for any
large decomposition.
"""
