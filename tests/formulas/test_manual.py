"""The numbers that the manual quotes about formulas are the ones that a fit gives."""

import re

from tests.formulas.test_fitting import fit
from tests.support import ROOT
from tests.test_docs import text_of


def test_the_lesson_on_overfitting():
    wild = "y ~ poly(x, 10, raw=true)"
    lesson = text_of("docs/lessons/README.md")
    assert wild in text_of("configs/overfitting.yaml")
    runs = {"line": "y ~ x", "cubic": "y ~ poly(x, 3)", "wild": wild, "tamed": wild}
    for name, formula in runs.items():
        options = {"split": "ordered", "test_fraction": 0.75}
        options["ridge"] = "auto" if name == "tamed" else 0
        found = fit(ROOT / "data" / "wave.csv", formula, **options).results.analytic
        cells = f"{found.weight.size + 1} | {found.train.rmse[0]:.2f} | {found.test.rmse[0]:.2f}"
        assert f"| `{name}` | {cells} |" in lesson


def test_the_lasso_of_that_lesson():
    lesson = " ".join(text_of("docs/lessons/README.md").split())
    wild = "y ~ poly(x, 10, raw=true)"
    options = {"split": "ordered", "test_fraction": 0.75}
    alpha = float(re.search(r"--model.lasso ([\d.]+)", lesson)[1])
    by_hand = fit(ROOT / "data" / "wave.csv", wild, lasso=alpha, **options).results.analytic
    assert by_hand.weight[0].nonzero()[0].tolist() == [0, 2]
    assert f"Its test RMSE is {by_hand.test.rmse[0]:.2f}." in lesson
    automatic = fit(ROOT / "data" / "wave.csv", wild, lasso="auto", **options).results.analytic
    assert automatic.weight[0].nonzero()[0].tolist() == [0]


def test_the_analysis_of_boston():
    page = text_of("docs/guides/formulas.md")
    formula = re.search(r'"(log\(MEDV\) ~ .*?)"', page)[1]
    options = {"where": "MEDV < 50", "standard_errors": "hc3"}
    results = fit(ROOT / "data" / "boston_data.csv", formula, **options).results
    nox = results.to_frame().set_index("term").loc["NOX"]
    assert f"coefficient {nox.analytic:.3f}, with a standard error of {nox.se:.3f}" in page
    (note,) = results.notes
    assert "Row 381 alone changes the weight of CRIM by 0.77 standard errors" in note.message
    assert "moves `CRIM` by 0.77 standard errors" in page
