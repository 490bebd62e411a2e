"""The table of coefficients, and the line under it."""

from lit_linreg.report.layout import Grid, Paragraph, Section, number
from lit_linreg.stats.findings import BIAS, Findings

MOST_TERMS = 30


def coefficient_section(results: Findings, place: int) -> Section:
    frame, size = results.to_frame(), len(results.terms) + results.has_bias
    frame = frame.iloc[place * size : (place + 1) * size]
    columns = {"sgd": "SGD"} if results.sgd else {}
    columns["analytic"] = "analytic"
    if results.analytic.weight_se is not None:
        columns |= {"se": "std error", "t": "t", "p": "p", "lower": "95% from", "upper": "to"}
    digits = {"sgd": 6, "analytic": 6, "t": 3, "p": 2}
    header = ["term" if len(results.targets) == 1 else results.targets[place], *columns.values()]
    is_level = ~frame.term.isin([BIAS, *results.columns])  # these must not crowd out the others
    shown = is_level.sort_values(kind="stable").index[: MOST_TERMS + 1].sort_values()
    rows = []
    for row in frame.loc[shown].to_dict("records"):
        cells = [number(row[name], digits.get(name, 4)) for name in columns]
        aliased = row["term"] != BIAS and row["term"] in results.aliased
        rows.append([row["term"] + " (aliased)" * aliased, *cells])
    if (more := len(frame) - MOST_TERMS - 1) > 0:
        rows.append([f"... and {more:,} more, in coefficients.csv."])
    return [Grid(header, rows), *map(Paragraph, _fit_statistics(results, place))]


def _fit_statistics(results: Findings, place: int) -> list[str]:
    fit = results.analytic
    if results.ridge.any():
        return [f"Ridge alpha {results.ridge[place]:.4g}."]
    if fit.residual_sd is None or fit.adjusted_r2 is None or fit.f_statistic is None:
        return []
    assert fit.f_p is not None
    kind = f"{fit.clusters:,} clusters" if fit.clusters else fit.standard_errors
    unit = "" if (results.traces.train.weight == 1).all() else " at weight 1"
    return [
        f"Errors: {kind}. Residual sd {number(fit.residual_sd[place], 4)}{unit} on "
        f"{fit.degrees_of_freedom:,} df, adjusted R2 {number(fit.adjusted_r2[place], 4)}, "
        f"F {number(fit.f_statistic[place], 4)} (p {number(fit.f_p[place], 2)})."
    ]
