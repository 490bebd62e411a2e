"""`Results.plot_coefficients`: what is drawn, and in which order."""

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot

import lit_linreg
from lit_linreg.errors import InputError
from tests.support import close


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


def results_of(formula, **options):
    random = np.random.default_rng(0)
    rows = np.arange(200)
    frame = pd.DataFrame({"year": 8 + rows % 5, "firm": rows // 5, "treat": rows // 100})
    frame["$x^$"] = random.normal(size=200)
    frame["twice"] = 2 * frame["$x^$"]
    frame["y"] = frame.treat * (frame.year > 10) + random.normal(size=200)
    frame["z"] = random.normal(size=200)
    return lit_linreg.fit(frame, formula=formula, solver="analytic", **options).results


def labels(axes):
    return [label.get_text() for label in axes.get_xticklabels()]


def points(axes):
    return [line.get_ydata() for line in axes.lines if line.get_marker() == "o"]


def intervals(axes):
    return [segment[:, 1] for segment in axes.collections[0].get_segments() if len(segment)]


def test_an_event_study_is_in_order_with_its_reference_at_zero():
    results = results_of("y ~ `$x^$` + i(year, treat, ref=10) | firm + year")
    axes = results.plot_coefficients(keep="year")
    assert labels(axes) == [f"treat:year[{year}]" for year in range(8, 13)]
    close(points(axes)[0], np.insert(results.params[2:], 2, 0))
    close(intervals(axes), results.conf_int()[2:])


def test_what_is_withheld_is_not_drawn_and_names_stay_text():
    results = results_of("y ~ `$x^$` + twice + treat")
    axes = results.plot_coefficients()
    axes.figure.canvas.draw()  # As mathematics, the first name would be an error.
    assert labels(axes) == [f"{results.terms[0]} (not identified)", "twice (aliased)", "treat"]
    assert np.isnan(points(axes)[0]).tolist() == [False, True, False]
    close(intervals(axes), results.conf_int().loc[["treat"]])


def test_several_targets_with_a_penalty():
    results = results_of("cbind(y, z) ~ C(year)", ridge=1.0)
    axes = results.plot_coefficients(keep=["(bias)", "year"])
    close(points(axes), results.params.T)
    assert not intervals(axes)
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["y", "z"]
    with pytest.raises(InputError, match="keep 'month' matches no term"):
        results.plot_coefficients("month")


def test_a_withheld_error_is_not_called_doubtful():
    axes = results_of("y ~ C(year)", cluster="year").plot_coefficients(keep="9")
    assert labels(axes) == ["year[9] (no valid error)"]
    assert not intervals(axes)
