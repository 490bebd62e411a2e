"""Which figures a fit gets, and that each one draws the right points."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import special

import lit_linreg
from lit_linreg import Arrays, Boston, Synthetic, Table
from lit_linreg.engine.report.plots import figures
from tests.support import analytic, close, fitted, houses

ALWAYS = {"predictions", "coefficients", "residuals", "qq"}


@pytest.fixture
def drawn(monkeypatch):
    """Return a function that draws a fit's figures, and returns the axes of each by name."""
    made = []

    def recorded_figure(*args, **kwargs):
        made.append(Figure(*args, **kwargs))
        return made[-1]

    def draw(results):
        names = figures.draw_figures(results)
        return {name: figure.axes[0] for name, figure in zip(names, made, strict=True)}

    monkeypatch.setattr(figures, "Figure", recorded_figure)
    return draw


def style(line):
    """Return the colour and the line style of a drawn line."""
    return line.get_color(), line.get_linestyle()


@pytest.mark.slow
def test_one_feature(drawn):
    axes = drawn(fitted(Synthetic()).results)
    assert set(axes) == ALWAYS | {"fit", "gap", "loss_contours"}
    dots, _, line = axes["fit"].lines
    assert (style(dots), style(line)) == (("green", "None"), ("b", "--"))
    close(dots.get_ydata(), 2 * np.arange(11) + 1)
    close(line.get_xydata(), [[0, 1], [10, 21]], 1e-4)
    close(axes["loss_contours"].lines[0].get_xydata()[-1], [2, 1], 1e-4)


def test_boston(drawn):
    results = analytic(Boston())
    axes = drawn(results)
    assert set(axes) == ALWAYS | {"predicted_vs_actual", "influence"}
    assert axes["predictions"].get_title() == "Boston Housing: Prediction vs True Value"
    true, predicted = axes["predictions"].lines
    assert (style(true), style(predicted)) == (("r", "-"), ("b", "--"))
    close(np.mean((true.get_ydata() - predicted.get_ydata()) ** 2), 32.7998626802)
    close(np.mean(axes["residuals"].lines[0].get_ydata() ** 2), 22.7783795218)


@pytest.mark.slow
def test_many_rows_are_sampled(drawn):
    axes = drawn(analytic(Synthetic(rows=1_000_000, noise=1), ridge=1.0))
    assert set(axes) == ALWAYS | {"fit", "ridge_path"}
    assert max(len(line.get_xdata()) for each in axes.values() for line in each.lines) == 2000
    assert axes["fit"].lines[0].get_xdata().max() > 9.99


@pytest.mark.slow
def test_the_row_that_flattens_the_line_is_drawn(drawn):
    x = np.random.default_rng(0).normal(size=5000)
    y = 2 * x + np.cos(np.arange(5000))
    x[1234] = 999
    axes = drawn(analytic(Arrays(x, y, test_fraction=0)))
    assert axes["fit"].lines[0].get_xdata().max() == 999
    assert "of 5,000 training rows, with the extremes" in axes["fit"].get_xlabel()
    assert "row 1235" in [text.get_text() for text in axes["influence"].texts]


def test_the_worst_residuals_of_a_long_table_are_drawn_at_their_quantiles(drawn):
    random = np.random.default_rng(0)
    x = random.normal(size=(300_000, 3))
    y = random.standard_t(3, 300_000)
    results = analytic(Arrays(x, y, test_fraction=0))
    residuals = np.sort(y - x @ results.analytic.weight[0] - results.analytic.bias[0])
    axes = drawn(results)
    close(
        np.sort(axes["residuals"].lines[0].get_ydata())[[0, 9, -10, -1]], residuals[[0, 9, -10, -1]]
    )
    normal, found = axes["qq"].lines[0].get_data()
    wanted = np.quantile(residuals / residuals.std(), special.ndtr(normal), method="hazen")
    close(found[:10], wanted[:10], 1e-6)
    close(found[100:-100], wanted[100:-100], 0, 0.15)


def test_the_legend_tells_training_rows_from_test_rows(drawn):
    axes = drawn(analytic(Table(houses(), "price", features="area")))["fit"]
    assert axes.get_xlabel() == "area"
    entries = [text.get_text() for text in axes.get_legend().get_texts()]
    assert entries == ["training rows", "fitted line (analytic)", "test rows"]


def test_a_random_split_gets_predicted_against_actual(drawn):
    results = analytic(Table(houses(), "price"))
    actual, predicted = drawn(results)["predictions"].lines[0].get_data()
    close(np.mean((actual - predicted) ** 2), results.analytic.test.mse[0])


@pytest.mark.parametrize("ready_made", [False, True])
def test_levels_give_way_to_the_treatment(drawn, ready_made):
    random = np.random.default_rng(0)
    state = random.integers(0, 40, 900)
    treated = random.integers(0, 2, 900)
    frame = pd.DataFrame({"state": [f"s{n}" for n in state]})
    frame = pd.get_dummies(frame, drop_first=True, dtype=int) if ready_made else frame
    frame["treatment"] = np.where(treated, "yes", "no")
    frame["y"] = 10 * state + 0.1 * treated + random.normal(size=900)
    results = analytic(Table(frame, "y"))
    assert "\ntreatment[yes] " in str(results)
    assert " 39 terms" + ("\n" if ready_made else ": F ") in str(results)
    axes = drawn(results)["coefficients"]
    assert axes.get_yticklabels()[-1].get_text() == "treatment[yes]"
    assert (np.diff(abs(axes.lines[0].get_xdata())) <= 0).all()


def test_a_model_of_one_column_draws_its_curve(drawn):
    frame = houses()
    model = lit_linreg.fit(frame, "price ~ poly(area, 3) + log(area)")
    rows, curve = drawn(model.results)["fit"].lines
    close(rows.get_xdata(), frame.area)
    along = pd.DataFrame({"area": curve.get_xdata()})
    close(curve.get_ydata(), model.predict(along).predicted_price, 1e-8)
    close(along.area.iloc[[0, -1]], [frame.area.min(), frame.area.max()])


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
@pytest.mark.parametrize("target", ["log(price)", "log1p(price)"])
def test_the_predictions_of_a_logarithm_are_drawn_in_the_targets_own_units(drawn, target):
    frame = houses().assign(price=lambda f: f.price / 1e5)
    model = fitted(Table(frame, formula=f"{target} ~ area", split="ordered"), solver="analytic")
    axes = drawn(model.results)
    test = frame.tail(model.results.rows["test"])
    expected = np.c_[test.price, model.predict(test).predicted_price]
    close(axes["predicted_vs_actual"].lines[0].get_xydata(), expected)
    close(np.transpose([line.get_ydata() for line in axes["predictions"].lines]), expected)
    rows, curve, _ = axes["fit"].lines
    close(rows.get_ydata(), frame.price.head(model.results.rows["train"]))
    along = pd.DataFrame({"area": curve.get_xdata()})
    assert len(along) > 100
    close(curve.get_ydata(), model.predict(along).predicted_price, 1e-8)
    assert axes["fit"].get_ylabel() == axes["predictions"].get_ylabel() == "price"
    assert axes["residuals"].get_xlabel().startswith(f"fitted {target}")


def test_the_lasso_paths_legend_covers_no_curve_and_no_label(drawn):
    frame = houses().drop(columns="sold").add_prefix("a rather long name of ")
    axes = drawn(analytic(Table(frame, frame.columns[-1]), lasso="auto"))["lasso_path"]
    legend = axes.get_legend().get_window_extent()
    assert len(axes.get_legend().get_texts()) == 7
    assert not legend.overlaps(axes.get_window_extent())
    assert not legend.overlaps(axes.xaxis.label.get_window_extent())
    assert axes.figure.bbox.count_contains(legend.corners()) == 4


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
def test_a_ridge_path_with_no_scores(drawn):
    assert "ridge_path" in drawn(analytic(Arrays([1.0], [2.0], test_fraction=0), ridge="auto"))
