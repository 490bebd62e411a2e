"""The statistics of a finished fit: scores, standard errors, diagnostics and convergence.

`engine/build_results.py` puts these modules to work, and is the best place to start.

    scorer.py       running sums for MSE, MAE, R2 and the robust scores
    scoring.py      the pass that scores the fits on every split, and cross-validation
    inference/      standard errors, intervals and hypothesis tests
    diagnostics/    checks of the residuals, of influential rows and of rows to predict
    time_order.py   the sort by unit and period, for Newey-West errors and Durbin-Watson
    convergence.py  whether SGD has reached the analytic solution
    notes.py        remarks on the problem, such as aliased terms
    plot_data.py    the rows and curves that the figures draw
    records.py      the records in results.json

`marginal_effects.py` is used after the fit, on rows that the user gives.

Shapes use n rows, p terms and k targets.
"""
