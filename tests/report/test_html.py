"""report.html: what its first screen says, and that it is complete and self-contained."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_pinball_loss

from lit_linreg import Table
from lit_linreg.engine.report.html import write_report
from tests.report.parsed_page import Page
from tests.support import close, fitted, houses


def page_of(data, **options):
    """Fit a model, write its report into the working folder, and return the parsed page."""
    model = fitted(data, **options)
    write_report(Path(), model.results, model.schema)
    return Page()


@pytest.mark.slow
def test_a_run_has_one_file_with_everything(lit):
    lit("fit --data Boston --run_dir run")
    page = Page("run")
    assert "On 102 rows that the model was not trained on, its predictions" in page.first_screen
    assert "of MEDV have an average error of 4.73." in page.first_screen
    assert "the average of these particular rows would fit them better" in page.first_screen
    assert "When RM is higher by 1, MEDV is higher by 4.76." in page.first_screen
    assert "Test R2 is negative" in page.text
    assert {"22.7784", "32.7999", "-14.9281"} <= set(page.texts)
    assert len(page.links) == len(list(Path("run/figures").iterdir()))
    assert all(link.startswith("data:image/png;base64,") for link in page.links)


def test_names_stay_text():
    name = '</title><script src="x">&amp;'
    frame = houses().rename(columns={"price": name, "area": "<u>area"})
    page = page_of(Table(frame.replace({"South": "<iframe>"}), [name]), solver="analytic")
    assert not {"script", "u", "iframe"} & page.tags
    assert f"instead of <iframe>, {name} is lower" in page.text


def test_a_poor_fit_says_so_first():
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 41))).add_prefix("x")
    assert "no better than that" in page_of(Table(noise, "x0"), solver="analytic").first_screen
    page = page_of(Table(houses(), "price", test_fraction=0), lr=1e-4, tolerance=0.9)
    assert "No rows were held out" in page.first_screen
    assert "not converged" in page.first_screen
    assert "What matters most" not in page.text
    assert "does not list the largest effects, because SGD has not converged." in page.first_screen


def test_a_logarithm_is_judged_in_its_own_units():
    model = fitted(Table(houses(), formula="log(price) ~ log(area) + district"), solver="analytic")
    write_report(Path(), model.results, model.schema)
    miss = model.results.analytic.original_units["test"].mae[0]
    assert f"of price have an average error of {float(f'{miss:.3g}'):,.0f}." in Page().first_screen
    rise = 100 * (1.1 ** model.results.analytic.weight[0, 0] - 1)
    assert f"area is higher by 10%, price is higher by {rise:.3g}%" in Page().first_screen


def test_a_quantile_is_not_judged_as_an_average():
    page = page_of(Table(houses(400), "price"), solver="analytic", loss="quantile", quantile=0.9)
    assert "a value that price stays below in 90% of the rows" in page.first_screen
    assert "that quantile of price is higher" in page.first_screen
    assert "average" not in page.first_screen


def test_a_quantile_of_a_logarithm_is_judged_in_its_own_units():
    frame = houses(401).assign(price=lambda f: np.exp(f.price / 4e4))
    data = Table(frame, formula="log(price) ~ area", test_fraction=0)
    model = fitted(data, solver="analytic", loss="quantile", quantile=0.9)
    write_report(Path(), model.results, model.schema)
    fit = model.results.analytic
    level = np.exp(fit.bias[0] + fit.weight[0, 0] * frame.area)
    loss = mean_pinball_loss(frame.price, level, alpha=0.9)
    constant = mean_pinball_loss(frame.price, [frame.price.quantile(0.9)] * 401, alpha=0.9)
    close(fit.original_units["train"].pinball, loss)
    close(fit.original_units["train"].below, fit.train.below, 0)
    assert f"Its loss is {int(100 * (1 - loss / constant))}% less" in Page().first_screen


def test_a_quantile_that_is_worse_than_a_constant_says_so():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(40, 16))).add_prefix("x")
    model = fitted(Table(frame, "x0"), solver="analytic", loss="quantile", quantile=0.9)
    write_report(Path(), model.results, model.schema)
    assert model.results.analytic.test.pinball[0] > model.results.baseline.test.pinball[0]
    assert "no better than predicting the same value for every row." in Page().first_screen


def test_a_weighted_average_error_is_called_weighted():
    frame = houses()
    data = Table(frame, formula="price ~ area", sample_weight="w", split="ordered")
    model = fitted(data, solver="analytic")
    write_report(Path(), model.results, model.schema)
    test = frame.tail(model.results.rows["test"])
    errors = abs(test.price - model.predict(test).predicted_price)
    error = float(f"{np.average(errors, weights=test.w):.3g}")
    assert f"an average error of {error:,.0f}." in Page().first_screen
    assert "each row counts as much as its sample weight" in Page().first_screen
    assert "sample weight" not in page_of(Table(frame, "price"), solver="analytic").first_screen


def test_a_lasso_names_what_matters_and_what_it_dropped():
    frame = houses(200).drop(columns="sold")
    frame = pd.concat([frame, frame[frame.district == "North"]])
    model = fitted(Table(frame, "price", test_fraction=0), solver="analytic", lasso=1000.0)
    write_report(Path(), model.results, model.schema)
    page = Page()
    weights = dict(zip(model.results.terms, model.results.analytic.weight[0], strict=True))
    dropped = [term for term, weight in weights.items() if weight == 0]
    assert {"w", "street"} <= set(dropped)
    assert f"{len(dropped)} terms that the lasso set to zero: {', '.join(dropped)}." in page.text
    assert "When area is higher by 1,000, price is higher by" in page.first_screen

    # The lasso has no reference level, so a level is compared with the most common one.
    pair = frame.head(2).assign(area=1000, rooms=1, district=["South", "North"])
    south, other = model.predict(pair).predicted_price
    change = float(f"{south - other:.3g}")
    assert f"South instead of North, price is higher by {change:,.0f}." in page.first_screen


@pytest.mark.parametrize(
    ("formula", "reason"),
    [
        ("price ~ area * rooms", "some terms cannot change while the others stay the same"),
        ("price ~ w", "no term has a p-value below 0.05."),
        ("cbind(w, price) ~ area", "no term has a p-value below 0.05 for w."),
        ("exact ~ rooms", "it chooses them by their p-values, and this fit has none."),
    ],
)
def test_a_report_says_why_it_lists_no_effects(formula, reason):
    frame = houses().assign(exact=lambda rows: 2 * rows.rooms + 1)
    page = page_of(Table(frame, formula=formula), solver="analytic")
    assert f"does not list the largest effects, because {reason}" in page.first_screen


@pytest.mark.slow
def test_a_caption_says_which_figures_show_a_logarithm():
    fitted(Table(houses(), formula="log(price) ~ area"), solver="analytic").save("run")
    captions = [text for text in Page("run").texts if "units of log(price), not of price" in text]
    assert [text.split()[1] for text in captions] == ["effect", "residuals"]


def test_every_term_of_every_target_is_listed():
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(400, 202))).add_prefix("x")
    page = page_of(Table(table, "x0,x1"), solver="analytic")
    assert [page.texts.count(f"x{place}") for place in range(2, 202)] == [2] * 200
