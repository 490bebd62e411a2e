import numpy as np
import pytest

from lit_linreg import Boston, Synthetic
from lit_linreg.report import figures
from tests.support import analytic, close, fitted

ALWAYS = {"predictions", "coefficients", "residuals", "qq"}


@pytest.fixture
def drawn(monkeypatch):
    """Draws the figures, and gives the axes of each by name."""
    made, figure = [], figures.Figure
    monkeypatch.setattr(figures, "Figure", lambda *a, **k: made.append(figure(*a, **k)) or made[-1])
    return lambda results: dict(
        zip(figures.draw_figures(results), (each.axes[0] for each in made), strict=True)
    )


def style(line):
    return line.get_color(), line.get_linestyle()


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
    assert set(axes) == ALWAYS
    assert axes["predictions"].get_title() == "Boston Housing: Prediction vs True Value"
    true, predicted = axes["predictions"].lines
    assert (style(true), style(predicted)) == (("r", "-"), ("b", "--"))
    close(np.mean((true.get_ydata() - predicted.get_ydata()) ** 2), 32.7998626802)
    close(np.mean(axes["residuals"].lines[0].get_ydata() ** 2), 22.7783795218)


def test_many_rows_are_sampled(drawn):
    axes = drawn(analytic(Synthetic(rows=1_000_000, noise=1), ridge=1.0))
    assert set(axes) == ALWAYS | {"fit", "ridge_path"}
    assert max(len(line.get_xdata()) for each in axes.values() for line in each.lines) == 2000
    assert axes["fit"].lines[0].get_xdata().max() > 9.99
