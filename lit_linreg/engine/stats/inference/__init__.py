"""Standard errors, confidence intervals and hypothesis tests of the analytic solution.

Read `covariance.py` first. It estimates the covariance of the coefficients in one of the ways that
`kinds.py` lists, by summing (`sandwich.py`) each row's influence on the fit (`estimators.py`).
`infer.py` turns that covariance into t statistics, p-values and intervals, and `wald.py` into F
tests. `uncertainty.py` keeps what prediction intervals need after the fit.

Shapes use n rows, p terms, k targets and m parameters. The parameters are the bias, if there is
one, and the terms that are not aliased.
"""
