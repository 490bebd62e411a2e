"""What statsmodels' names are called here, for the `AttributeError` of a model or its results."""

_ON_RESULTS = (
    *("params", "bse", "tvalues", "pvalues", "conf_int", "cov_params", "t_test", "f_test"),
    *("nobs", "df_resid", "rsquared", "rsquared_adj", "llf", "aic", "bic", "plot_coefficients"),
)
_ON_MODEL = ("predict", "residuals", "marginal_effects", "weight", "bias", "save")
_RESIDUAL_VARIANCE = "model.results.analytic.residual_sd ** 2"

# For each name that people ask of a fitted model or of its results, what to use here.
_OUR_NAMES = {
    **{name: f"model.results.{name}" for name in _ON_RESULTS},
    **{name: f"model.{name}" for name in _ON_MODEL},
    **{
        f"HC{number}_se": f'model.results.bse, after a fit with standard_errors="hc{number}"'
        for number in range(4)
    },
    "resid": "model.residuals(data)",
    "fittedvalues": "model.predict(data)",
    "get_prediction": 'model.predict(data, interval=0.95), with interval_for="mean" or "row"',
    "get_margeff": "model.marginal_effects(data)",
    "get_influence": "model.results.analytic.influential",
    "get_robustcov_results": "a new fit with standard_errors= or cluster=",
    "cov_type": "model.results.analytic.standard_errors",
    "wald_test": "model.results.f_test",
    "wald_test_terms": "model.results.analytic.tests",
    "compare_f_test": "model.results.f_test, on the larger model",
    "fvalue": "model.results.analytic.f_statistic",
    "f_pvalue": "model.results.analytic.f_p",
    "condition_number": "model.results.analytic.condition_number",
    "scale": _RESIDUAL_VARIANCE,
    "mse_resid": _RESIDUAL_VARIANCE,
    "ssr": f"{_RESIDUAL_VARIANCE} * model.results.df_resid",
    "df_model": "model.results.nobs - model.results.df_resid - model.results.has_bias",
    "summary2": "model.summary()",
}


def refuse_with_our_name(owner: str, name: str) -> None:
    """Raise an `AttributeError` that says what to use in place of `name`, if we know that.

    `owner` is what lacks the attribute, as the subject of a sentence: "The model".
    """
    if name in _OUR_NAMES:
        message = f"{owner} has no attribute '{name}'. Use {_OUR_NAMES[name]}."
        raise AttributeError(message) from None
