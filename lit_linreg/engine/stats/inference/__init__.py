"""Standard errors, confidence intervals and hypothesis tests of the analytic solution.

Read `covariance.py` first.

    covariance.py   the covariance of the coefficients, for any loss and kind of standard error
    kinds.py        the table of those kinds
    estimators.py   each row's influence on the fit, under each loss
    sandwich.py     the sums of those influences, by row or by cluster
    newey_west.py   their sums over windows of time
    infer.py        t statistics, p-values, confidence intervals and prediction intervals
    combinations.py the same statistics for any linear combination of the coefficients
    wald.py         F tests
    hypotheses.py   the parser of the hypotheses that users write
    aliased.py      the coefficients that the data do not determine
    instruments.py  the tests of a first stage, and Sargan's test

Shapes use n rows, p terms, k targets and m parameters. The parameters are the bias, if there is
one, and the terms that are not aliased.
"""
