"""Two-stage least squares, compared with the textbook formulas in NumPy."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import lit_linreg
from lit_linreg import AnalyticSolution, InputError, LinearRegression, Table
from tests.support import analytic, close, fitted, notes, saved, trainer

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
FORMULA = "y ~ x | e ~ z1 + z2"


def market(rows=400, seed=0):
    """Return a panel in which e and e2 share the noise of y, and z1, z2 and z3 do not."""
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame(draw.normal(1, 1, (rows, 4)), columns=["x", "z1", "z2", "z3"])
    frame["firm"] = np.arange(rows) % 20
    frame["year"] = np.arange(rows) // 20
    frame["g"] = draw.choice(list("abc"), rows)
    frame["w"] = draw.uniform(0.5, 2, rows)
    noise = draw.normal(size=(3, rows))
    frame["e"] = frame.z1 + 0.5 * frame.z2 + 0.3 * frame.x + 0.1 * frame.firm + noise[0] + noise[1]
    frame["e2"] = frame.z3 - frame.z2 + noise[0] + noise[2]
    frame["y"] = 1 + 2 * frame.e - frame.x + 0.1 * frame.firm + noise[0] * (1 + abs(frame.x))
    return frame


def table(frame, formula=FORMULA, **options):
    return Table(frame, formula=formula, **{"test_fraction": 0, **options})


@dataclass
class TwoStages:
    """The textbook estimator of y on x, with q as the controls and the instruments."""

    y: np.ndarray
    x: np.ndarray
    q: np.ndarray
    weight: np.ndarray | float = 1.0

    def __post_init__(self):
        root = np.sqrt(self.weight * np.ones(len(self.y)))[:, None]
        y = np.asarray(self.y, float) * root[:, 0]
        x = np.asarray(self.x, float) * root
        q = np.asarray(self.q, float) * root
        self.fitted = q @ np.linalg.lstsq(q, x)[0]
        self.coefficients = np.linalg.lstsq(self.fitted, y)[0]
        self.residual = y - x @ self.coefficients
        self.second_stage_mse = np.sum((y - self.fitted @ self.coefficients) ** 2) / np.sum(root**2)
        explained = q @ np.linalg.lstsq(q, self.residual)[0]
        self.residual_r2 = explained @ explained / (self.residual @ self.residual)

    def covariance(self, kind="classical", groups=None):
        rows, parameters = self.fitted.shape
        bread = np.linalg.inv(self.fitted.T @ self.fitted)
        if kind == "classical":
            return bread * (self.residual @ self.residual) / (rows - parameters)
        scores = self.fitted * self.residual[:, None]
        factor = rows / (rows - parameters)
        if kind == "cluster":
            scores = pd.DataFrame(scores).groupby(np.asarray(groups)).sum().to_numpy()
            factor = len(scores) / (len(scores) - 1) * (rows - 1) / (rows - parameters)
        meat = scores.T @ scores
        if kind == "hac":  # This has two lags, and takes the rows to be in the order of time.
            for lag in (1, 2):
                products = scores[lag:].T @ scores[:-lag]
                meat += (1 - lag / 3) * (products + products.T)
        return factor * bread @ meat @ bread

    def errors(self, *how):
        return np.sqrt(np.diag(self.covariance(*how)))

    def f_of_last(self, count, *how):
        last = self.coefficients[-count:]
        return last @ np.linalg.solve(self.covariance(*how)[-count:, -count:], last) / count


def columns(frame, names):
    """Return the named columns, where 1 is a constant and `firm` or `g` gives dummies."""
    parts = {"1": np.ones(len(frame))}
    parts |= {name: pd.get_dummies(frame[name]).iloc[:, 1:] for name in ("firm", "g")}
    return np.column_stack([parts.get(name, frame.get(name)) for name in names.split()]) * 1.0


def stages(frame, x="1 x e", q="1 x z1 z2", weight=1.0, y="y"):
    return TwoStages(frame[y], columns(frame, x), columns(frame, q), weight)


# The larger tables go by Cholesky. With 50,000 rows, each stage by itself counts as small.
@pytest.mark.parametrize(
    ("kind", "rows"),
    [("classical", 400), ("hc1", 400), ("hac", 400), ("hc1", 50_000), ("cluster", 70_000)],
)
def test_weights_errors_and_first_stage(kind, rows):
    frame = market(rows).assign(t=np.arange(rows))
    options = {"cluster": {"cluster": "firm"}, "hac": {"time": "t"}}.get(kind, {})
    solution = AnalyticSolution(kind, lags=2) if kind == "hac" else AnalyticSolution(kind)
    data = table(frame.sample(frac=1, random_state=0), sample_weight="w", **options)
    trainer(solution).fit(LinearRegression(solver="analytic"), data)
    results = solution.results
    expected = stages(frame, weight=frame.w.to_numpy())
    assert results.terms == ["x", "e"]
    close(results.params, expected.coefficients)
    close(results.bse, expected.errors(kind, frame.firm))
    close(results.cov_params(), expected.covariance(kind, frame.firm), 1e-8)
    close(results.analytic.f_statistic, expected.f_of_last(2, kind, frame.firm))
    close(results.analytic.train.mse, np.sum(expected.residual**2) / frame.w.sum())
    close(results.analytic.objective, expected.second_stage_mse)
    (test,) = results.analytic.first_stage
    first = stages(frame, x="1 x z1 z2", weight=frame.w.to_numpy(), y="e")
    close(test.f, first.f_of_last(2, kind, frame.firm), 1e-8)
    close(test.p, stats.f.sf(test.f, 2, 19 if kind == "cluster" else rows - 4))
    assert (test.term, test.df, test.conditional_f) == ("e", 2, None)
    assert "weak_instruments" not in notes(results)
    if kind == "classical":
        close(results.analytic.sargan.statistic, rows * expected.residual_r2, 1e-8)
        close(results.analytic.sargan.p, stats.chi2.sf(rows * expected.residual_r2, 1), 1e-8)
    else:
        assert results.analytic.sargan is None
    if kind == "hac":
        changes = np.diff(expected.residual)
        close(results.analytic.durbin_watson, changes @ changes / np.sum(expected.residual**2))


@pytest.mark.parametrize(
    ("formula", "x", "q"),
    [
        ("y ~ 1 | e ~ z1", "1 e", "1 z1"),
        ("y ~ 0 | e ~ z1 + z2", "e", "z1 z2"),
        ("y ~ 0 + x | e ~ z1 + z2", "x e", "x z1 z2"),
        ("y ~ g | e + e2 ~ z1 + z2 + z3", "1 g e e2", "1 g z1 z2 z3"),
        ("y ~ x | e ~ g + z1", "1 x e", "1 x g z1"),
        ("y ~ 0 | g ~ C(firm)", "a g", "1 firm"),
        ("y ~ x | e + e:x ~ z1 + z1:x", "1 x e ex", "1 x z1 zx"),
        ("y ~ x | e ~ z1 + z2 + I(z1 - z2)", "1 x e", "1 x z1 z2"),
        ("y ~ x | e + e2 ~ z1 + I(e + e2)", "1 x e e2", "1 x z1 sum"),
    ],
)
@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_forms(formula, x, q, solver):
    frame = market().eval("ex = e * x \n zx = z1 * x \n sum = e + e2 \n a = g == 'a'")
    results = fitted(table(frame, formula), solver=solver).results
    expected = stages(frame, x, q)
    close(results.params, expected.coefficients)
    close(results.bse, expected.errors())
    assert ("collinear_instruments" in notes(results)) == ("z1 - z2" in formula)
    assert results.converged in (None, True)


def test_a_dot_stands_for_the_controls_and_targets_may_be_several():
    frame = market()
    results = analytic(
        table(frame[["y", "e2", "x", "e", "z1"]], "cbind(y, e2) ~ . | e ~ z1"), "hc1"
    )
    assert results.terms == ["x", "e"]
    for target, name in enumerate(["y", "e2"]):
        expected = stages(frame, q="1 x z1", y=name)
        close(results.analytic.weight[target], expected.coefficients[1:])
        close(results.analytic.weight_se[target], expected.errors("hc1")[1:])


@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_absorbed_effects_are_the_same_as_dummies(solver):
    frame = market()
    new = market(60, seed=1).drop(columns=["z1", "z2"])
    data = table(frame, "y ~ x | firm | e ~ z1 + z2", sample_weight="w", test_path=new)
    model = fitted(data, solver=solver)
    fit = model.results.analytic
    expected = stages(frame, "1 firm x e", "1 firm x z1 z2", frame.w.to_numpy())
    close(fit.weight[0], expected.coefficients[-2:])
    close(fit.weight_se[0], expected.errors()[-2:])
    close(fit.sargan.statistic, (400 - 19) * expected.residual_r2)
    first = stages(frame, "1 firm x z1 z2", "1 firm x z1 z2", frame.w.to_numpy(), y="e")
    close(fit.first_stage[0].f, first.f_of_last(2))
    residual = new.y - columns(new, "1 firm x e") @ expected.coefficients
    close(fit.test.mse, np.average(residual**2, weights=new.w))
    close(model.residuals(new), residual, atol=1e-3 if solver == "sgd" else 1e-9)


def test_conditional_f_finds_terms_that_the_instruments_cannot_tell_apart():
    frame = market()
    frame["e2"] = frame.e + np.random.default_rng(1).normal(size=400)
    results = analytic(table(frame, "y ~ x | e + e2 ~ z1 + z2 + z3"))
    q = "1 x z1 z2 z3"
    for test, other in zip(results.analytic.first_stage, ["e2", "e"], strict=True):
        frame["left"] = stages(frame, f"1 x {other}", q, y=test.term).residual
        close(test.conditional_f, stages(frame, q, q, y="left").f_of_last(3) * 3 / 2, 1e-8)
        assert test.f > 10 > test.conditional_f
    assert "e2 (conditional F" in notes(results)["weak_instruments"]


def test_a_weak_instrument_draws_a_warning():
    with pytest.warns(lit_linreg.FitWarning, match=r"weak for e \(first-stage F"):
        lit_linreg.fit(market(), formula="y ~ x | e ~ z3", solver="analytic")


def test_a_control_that_is_computed_from_an_instrumented_term_draws_a_warning():
    assert "e^2" in notes(analytic(table(market(), "y ~ e^2 | e ~ z1")))["not_instrumented"]
    assert "target" in notes(analytic(table(market(), "y ~ x | e ~ I(y * 2)")))["not_instrumented"]
    assert not notes(analytic(table(market(), "y ~ x | e + e:x ~ z1 + z1:x")))


def test_a_first_stage_without_an_f_draws_a_warning():
    results = analytic(table(market(), "y ~ x | e ~ z1 + z2 + z3", cluster="g"))
    assert np.isnan(results.analytic.first_stage[0].f)
    assert "3 clusters are too few" in notes(results)["weak_instruments"]


def test_a_doubtful_first_stage_draws_a_warning():
    frame = market().eval("near = z1 + 3e-12 * z2 \n once = index == 3")
    assert "first stage" in notes(analytic(table(frame, "y ~ x | e ~ z1 + near")))["few_digits"]
    results = analytic(table(frame, "y ~ x | e ~ once"), "hc1")
    assert "a single row" in notes(results)["weak_instruments"]


def test_a_comparison_shows_the_first_stage():
    models = [lit_linreg.fit(market(), formula=each) for each in (FORMULA, "y ~ x + e")]
    f = stages(market(), x="1 x z1 z2", y="e").f_of_last(2)
    assert re.search(rf"first-stage F +e: {f:.4g} *\n", str(lit_linreg.compare(models)))


def test_a_trainer_scores_held_out_rows_or_a_table_without_instruments():
    frame = market()
    model = fitted(table(frame, test_fraction=0.25), solver="analytic")
    trainer().test(model, Table(frame, "y", test_fraction=0.25))
    close(model.scores["mse"], model.results.analytic.test.mse)
    trainer().test(model, Table(frame[["x", "e", "y"]], "y"))
    close(model.scores["mse"], model.residuals(frame).pow(2).mean())


def test_the_statistics_of_least_squares_are_withheld():
    fit = analytic(table(market())).analytic
    withheld = [fit.llf, fit.aic, fit.bic, fit.vif, fit.breusch_pagan, fit.reset, fit.influential]
    assert all(each is None for each in withheld)


def test_lagged_instruments():
    frame = market()
    frame["before"] = frame.groupby("firm").z2.shift()
    model = fitted(table(frame, "y ~ x | e ~ z1 + lag(z2)", time="year", unit="firm"))
    expected = stages(frame.dropna(), q="1 x z1 before")
    close(model.results.params, expected.coefficients)
    predicted = model.predict(frame[["x", "e"]]).iloc[:, 0]
    close(predicted, columns(frame, "1 x e") @ expected.coefficients, atol=1e-3)


def test_a_stored_run_scores_and_predicts_with_the_actual_terms(lit):
    frame = market()
    frame.loc[::7, "z2"] = np.nan
    frame.to_csv("all.csv", index=False)
    frame[["y", "x", "e"]].to_csv("new.csv", index=False)
    flags = ["--data.formula", FORMULA, "--data.val_fraction", "0.1"]
    said = lit("fit --data.path all.csv --run_dir run", *flags).prose
    assert "Two-stage least squares with 2 instruments. First-stage F: e " in said
    assert "Sargan" in said
    results = saved()
    model = LinearRegression.load_from_checkpoint("run")
    assert model.results.analytic.first_stage[0].f == results["analytic"]["first_stage"][0]["f"]
    lit("test --ckpt_path run --output held_out.json")
    assert repr(results["sgd"]["test"]["mse"][0])[:10] in str(saved(".", "held_out.json"))
    lit("test --ckpt_path run --data.path new.csv")
    lit("predict --ckpt_path run --data.path new.csv --output out.csv")
    expected = frame[["x", "e"]] @ np.array(results["sgd"]["weight"][0]) + results["sgd"]["bias"][0]
    close(pd.read_csv("out.csv").iloc[:, 0], expected)
    effects = model.marginal_effects(frame[["x", "e"]])
    close(effects.se, results["analytic"]["weight_se"][0])


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("y ~ x | e + e2 ~ z1", {}, "too few instruments"),
        ("y ~ x | e + e2 ~ z1 + I(2 * z1)", {}, "too few instruments"),
        ("y ~ x | e ~ z1 + I(2 * x + 1)", {}, r"cannot use I\(2\*x\+1\) as an instrument"),
        ("y ~ x | firm | e ~ I(firm^2)", {}, "absorbed effects explain it"),
        ("y ~ x | I(3 * x) ~ z1", {}, "cannot instrument I"),
        ("y ~ x + e | e ~ z1", {}, "e is both a control and instrumented"),
        ("y ~ x | e ~ x + z1", {}, "x is both a control and an instrument"),
        ("y ~ x | e ~ I(e)", {}, "both instrumented and an instrument"),
        ("y ~ x | e ~ y", {}, "this is the target"),
        ("y ~ x | e ~ 0 + z1", {}, "same bias"),
        ("y ~ x | e ~ .", {}, "only for the controls"),
        ("y ~ 1 | e ~ C(20 * year + firm)", {}, "too many instruments"),
        ("y ~ 1 | firm ~ year", {}, "cannot identify firm"),
        ("g ~ x | e ~ z1", {}, "classes"),
        (FORMULA, {"folds": 3}, "folds"),
        (FORMULA, {"ridge": 1.0}, "not with ridge"),
        (FORMULA, {"lasso": "auto"}, "not with lasso"),
        (FORMULA, {"loss": "huber"}, "not with loss"),
        (FORMULA, {"standard_errors": "hc3"}, "hc3. does not work with instruments"),
        (FORMULA, {"influence": True}, "influence=True does not work with instruments"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(InputError, match=message):
        lit_linreg.fit(market(), formula=formula, test_fraction=0, **options)


def test_a_users_loss_or_batch_hook_is_refused():
    class OwnLoss(LinearRegression):
        def loss(self, prediction, y):
            return torch.abs(prediction - y)

    class Hooked(LinearRegression):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(x=2 * batch.x)

    for model in (OwnLoss(), Hooked()):
        with pytest.raises(InputError, match=f"instruments .* not with .*{type(model).__name__}"):
            trainer().fit(model, table(market()))


def test_empty_labels_that_serve_as_an_instrument_draw_a_note():
    frame = market()
    frame.loc[:19, "g"] = None
    formula = "y ~ x | e ~ z1 + g"
    results = lit_linreg.fit(frame, formula).results
    assert results.analytic.first_stage[0].df == 4
    assert "Whether a cell of g is empty" in notes(results)["missing_as_instrument"]
    results = lit_linreg.fit(frame, formula, where="!is.na(g)").results
    assert results.analytic.first_stage[0].df == 3
    assert "missing_as_instrument" not in notes(results)
