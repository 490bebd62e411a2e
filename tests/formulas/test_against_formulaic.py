"""Random formulas, against formulaic's matrices and statsmodels' fits of them."""

import warnings

import formulaic
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lit_linreg
from tests.support import close, notes

# For each column, its factors: as we write them, and as formulaic does. Its cr is R's ns in
# another basis.
FACTORS = {
    "x": [("x",) * 2, ("log(x)",) * 2, ("x^2", "I(x**2)"), ("sqrt(x)", "np.sqrt(x)")],
    "z": [
        ("poly(z, 3)",) * 2,
        ("exp(z)",) * 2,
        ("I(z > 0)", "I(1.0 * (z > 0))"),
        ("asinh(z)", "np.arcsinh(z)"),
        ("ifelse(z > 0, sqrt(z), z)", "np.where(z > 0, np.sqrt(np.abs(z)), z)"),
    ],
    "u": [("log1p(u)", "np.log1p(u)"), ("abs(u - 1)", "np.abs(u - 1)"), ("I(u / (1 + u))",) * 2],
    "a": [("a",) * 2, ("C(a, 'q')", "C(a, contr.treatment('q'))")],
    "b": [("b",) * 2],
    "k": [("C(k)",) * 2, ("factor(k)", "C(k)"), ("i(k)", "C(k)")],
}


def table(seed, rows):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "x": random.uniform(0.5, 3, rows),
            "z": random.normal(size=rows).clip(-2, 2),
            "u": random.exponential(size=rows),
            "a": random.choice(list("pqr"), rows),
            "b": random.choice(["no", "yes"], rows),
            "k": random.choice([2, 10, 30], rows),
            "w": random.uniform(0.5, 2, rows),
        }
    )
    return frame.assign(y=np.exp(frame.x * (frame.a == "q") / 3 + random.normal(size=rows) / 2))


@st.composite
def right_sides(draw):
    columns = draw(st.lists(st.sampled_from(list(FACTORS)), min_size=1, max_size=4, unique=True))
    parts = [draw(st.sampled_from(FACTORS[column])) for column in columns]
    while len(parts) > 1:
        forms = ["{} + {}", "({}) * ({})", "({}):({})", "({} + {})^2", "{0} + ({0}):({1})"]
        form = draw(st.sampled_from(forms))
        place = draw(st.integers(0, len(parts) - 2))
        parts[place : place + 2] = [tuple(map(form.format, parts[place], parts[place + 1]))]
    ending = draw(st.sampled_from(["", "", " - 1"]))
    return parts[0][0] + ending, parts[0][1] + ending


def fits(frame, ours, theirs, **options):
    with warnings.catch_warnings(action="ignore"):  # of aliased terms and influential rows
        model = lit_linreg.fit(frame, ours, sample_weight="w", **options)
        y, x = formulaic.model_matrix(theirs, frame, context={"np": np})
    reference = sm.WLS(np.array(y), np.array(x), weights=frame.w).fit(method="pinv")
    return model, reference, x.model_spec


@pytest.mark.slow
@settings(max_examples=40)
@given(right=right_sides(), target=st.sampled_from(["y", "log(y)"]), seed=st.integers(0, 9))
def test_random_formulas(right, target, seed):
    frame = table(seed, rows=600)
    new = table(seed + 10, rows=101)
    model, reference, spec = fits(frame, *(f"{target} ~ {side}" for side in right))
    assume(reference.model.rank == len(reference.params))
    fit = model.results.analytic
    if fit.degrees_of_freedom > reference.df_resid:  # R's coding, which then says so
        assert "margin_missing" in notes(model.results)
        return
    assert fit.degrees_of_freedom == reference.df_resid
    close(fit.train.mse, reference.ssr / frame.w.sum(), 1e-9)
    expected = reference.get_prediction(np.array(spec.get_model_matrix(new)), weights=new.w)
    with warnings.catch_warnings(action="ignore", category=lit_linreg.FitWarning):  # far rows
        predicted = model.predict(new.drop(columns="y"), interval=0.9).to_numpy()
    close(predicted[:, 0], expected.predicted_mean, 1e-7, 1e-9)
    close(predicted[:, 1:3], expected.conf_int(obs=True, alpha=0.1), 1e-7, 1e-9)
    if not model.results.aliased and len(model.results.terms) == len(reference.params) - 1:
        close(fit.f_statistic, reference.fvalue, 1e-7)


def test_a_natural_spline_inside_its_knots_and_past_them():
    frame = table(0, rows=200)
    new = pd.DataFrame({"x": np.linspace(-1, 5, 50)})
    knots = np.quantile(frame.x, [0.25, 0.5, 0.75]).tolist()
    model, reference, spec = fits(frame, "y ~ ns(x, 4)", f"y ~ 0 + cr(x, knots={knots})")
    with pytest.warns(lit_linreg.FitWarning, match="weight"):
        predicted = model.predict(new).predicted_y
    close(predicted, reference.predict(np.array(spec.get_model_matrix(new))), 1e-9)
