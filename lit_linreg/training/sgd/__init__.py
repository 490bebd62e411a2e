"""The control of SGD, which lets it converge with no tuning.

Start with `descent.py`, which handles least squares and ridge. It gets its learning rate from
`learning_rate.py` and its variance reduction from `svrg.py`. `lasso.py` and `robust.py` adapt it to
the other objectives, and `advice.py` explains a run that has not converged.

In the shapes of tensors, n counts rows, p terms and k targets.
"""
