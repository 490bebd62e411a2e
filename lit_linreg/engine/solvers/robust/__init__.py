"""The reference solvers of the robust losses: Huber regression and quantile regression.

Neither loss can be computed from moments, so these solvers make repeated passes over the rows.
Read `solve.py` first. It prepares one target at a time as described in `passes.py`, and hands it to
`huber.py` or `quantile.py`. Both finish by proving a lower bound on the objective.
"""
