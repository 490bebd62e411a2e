"""Wide ridge on tables, against a direct solve on a one-hot matrix that pandas and SciPy build."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import lit_linreg
from lit_linreg import InputError, LinearRegression
from tests.support import finish, saved, start

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")

ALPHA = 3.0
FORMULA = "spend ~ price + C(user) + price:site + C(ad):site + site:price:C(ad)"
# Each product's label columns, the number that multiplies it, and the pattern of its terms' names.
PRODUCTS = [
    ([], "price", "price"),
    (["user"], None, "user[{user}]"),
    (["site"], "price", "price:site[{site}]"),
    (["ad", "site"], None, "site[{site}]:ad[{ad}]"),
    (["ad", "site"], "price", "price:site[{site}]:ad[{ad}]"),
]


def clicks(rows=500, users=300, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "price": random.uniform(1, 3, rows),
            "user": (users * random.random(rows) ** 2).astype(int),
            "ad": random.integers(0, 90, rows),
            "site": [f"s{site}" for site in (60 * random.random(rows) ** 2).astype(int)],
            "w": random.uniform(0.5, 2, rows),
        }
    )
    effects = np.cos(frame.user) + 3 * (frame.user < 20) + frame.price * (frame.site == "s0")
    return frame.assign(spend=effects + random.normal(0, 0.3, rows))


@dataclass
class Direct:
    """Ridge on the training rows' own levels and combinations, solved in the kernel form."""

    train: pd.DataFrame
    products: list
    alpha: float = ALPHA

    def terms(self, frame):
        blocks = []
        for labels, number, pattern in self.products:
            names = pd.Series([pattern.format(**row) for row in frame.to_dict("records")])
            trained = [pattern.format(**row) for row in self.train.to_dict("records")]
            shares = self.train.w.groupby(np.array(trained)).sum() / self.train.w.sum()
            block = pd.get_dummies(names, dtype=float).reindex(columns=shares.index, fill_value=0.0)
            if len(labels) == 1:
                block.loc[~names.isin(shares.index)] = shares.to_numpy()
            blocks.append(block.mul(1 if number is None else frame[number].to_numpy(), axis=0))
        return pd.concat(blocks, axis=1)

    def __post_init__(self):
        terms = self.terms(self.train)
        w = self.train.w.to_numpy()
        self.centre = w @ terms.to_numpy() / w.sum()
        self.mean = w @ self.train.spend / w.sum()
        x = terms.to_numpy() - self.centre
        dual = np.linalg.solve(x @ x.T + np.diag(self.alpha / w), self.train.spend - self.mean)
        self.weight = pd.Series(x.T @ dual, terms.columns)

    def predict(self, frame):
        return (self.terms(frame).to_numpy() - self.centre) @ self.weight.to_numpy() + self.mean

    def mse(self, frame):
        return np.average((self.predict(frame) - frame.spend) ** 2, weights=frame.w)


def fit(data, **options):
    defaults = {"formula": FORMULA, "ridge": ALPHA, "sample_weight": "w", "solver": "analytic"}
    return lit_linreg.fit(data, **defaults | {"split": "ordered", "test_fraction": 0.2} | options)


def assert_same_weights(model, direct, tolerance=1e-6):
    weight = pd.Series(model.current_fit().weight[0].numpy(), list(model.schema.terms))
    assert sorted(weight.index) == sorted(direct.weight.index)
    np.testing.assert_allclose(weight[direct.weight.index], direct.weight, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def frame():
    return clicks()


@pytest.fixture(scope="module")
def direct(frame):
    return Direct(frame[:400], PRODUCTS)


@pytest.fixture(scope="module")
def model(frame):
    return fit(frame)


def test_only_the_combinations_in_the_training_rows_have_terms(model, direct):
    assert model.schema.is_wide
    assert model.schema.width < 5000
    assert_same_weights(model, direct)


def test_the_test_rows_take_average_effects(model, direct, frame):
    assert model.results.analytic.test.mse[0] == pytest.approx(direct.mse(frame[400:]), rel=1e-6)


def test_an_unseen_level_takes_the_average_and_an_unseen_combination_nothing(model, direct):
    new = clicks(rows=60, users=600, seed=1)
    new.loc[:5, "site"] = "never"
    new.loc[3:9, "ad"] = 999
    with pytest.warns(lit_linreg.FitWarning, match=r"site \(6 rows: never\)"):
        predicted = model.predict(new).predicted_spend
    np.testing.assert_allclose(predicted, direct.predict(new), atol=1e-6)


def test_a_missing_number_gives_no_prediction(model, frame):
    new = frame[:3].assign(price=[1.0, np.nan, 2.0], ad=999)
    assert model.predict(new).predicted_spend.isna().tolist() == [False, True, False]
    filled = model.predict(new, missing="mean").predicted_spend
    mean = np.average(frame.price[:400], weights=frame.w[:400])
    np.testing.assert_allclose(filled, model.predict(new.fillna(mean)).predicted_spend)


def test_to_terms_gives_what_the_layer_takes(model, direct, frame):
    terms = model.to_terms(frame[400:])
    expected = direct.terms(frame[400:])
    np.testing.assert_allclose(terms[expected.columns].to_numpy(), expected, atol=1e-15)


def test_a_saved_model_predicts_the_same(model, frame, tmp_path):
    model.save(tmp_path / "run")
    loaded = LinearRegression.load_from_checkpoint(tmp_path / "run")
    assert loaded.schema == model.schema
    pd.testing.assert_frame_equal(loaded.predict(frame), model.predict(frame))


def test_sgd_arrives_and_validates_with_average_effects(frame):
    model = fit(frame, solver="sgd", test_fraction=0, val_fraction=0.2, ridge=30.0)
    direct = Direct(frame[:400], PRODUCTS, alpha=30.0)
    assert_same_weights(model, direct, tolerance=1e-3)
    assert float(model.scores["mse"][0]) == pytest.approx(direct.mse(frame[400:]), rel=1e-3)


def test_the_search_for_alpha_scores_validation_rows_with_average_effects(frame):
    model = fit(frame, ridge="auto", test_fraction=0, val_fraction=0.2)
    path = model.results.traces.penalty
    direct = Direct(frame[:400], PRODUCTS, alpha=float(path.alphas[-1]))
    assert path.scores[-1] == pytest.approx(direct.mse(frame[400:]), rel=3e-3)


@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_a_streamed_or_cached_file_gives_the_same(frame, direct, tmp_path, solver):
    frame.to_parquet(tmp_path / "clicks.parquet", row_group_size=70)
    options = {"memory_mb": 0.001, "cache_dir": str(tmp_path / "cache"), "solver": solver}
    for _ in range(1 + (solver == "sgd")):
        model = fit(str(tmp_path / "clicks.parquet"), **options)
    assert model.results.analytic.test.mse[0] == pytest.approx(direct.mse(frame[400:]), rel=1e-6)


def command(frame):
    frame.to_parquet("clicks.parquet", row_group_size=70)
    return (
        f"fit --data.path clicks.parquet --data.formula {FORMULA.replace(' ', '')} "
        f"--data.sample_weight w --data.split ordered --model.ridge {ALPHA} --run_dir run"
    )


def test_a_run_resumes_and_predicts_on_the_gpu(gpu, lit, frame, direct):
    flags = "--data.batch_size 200 --trainer.accelerator gpu"
    lit(f"{command(frame)} {flags} --trainer.max_epochs 1")
    lit("fit --ckpt_path run/model.ckpt --run_dir run --trainer.max_epochs 2")
    lit("predict --ckpt_path run --data.path clicks.parquet --output predicted.csv")
    model = LinearRegression.load_from_checkpoint("run")
    assert model.epochs == 2
    fitted = model.current_fit()
    terms = direct.terms(frame)[list(model.schema.terms)].to_numpy()
    expected = terms @ fitted.weight[0].numpy() + float(fitted.bias)
    np.testing.assert_allclose(pd.read_csv("predicted.csv").predicted_spend, expected, atol=1e-9)


@pytest.mark.slow
def test_three_ranks_that_share_the_scan_give_the_same(frame, direct):
    flags = "--model.solver analytic --data.memory_mb 0.001 --trainer.accelerator cpu"
    finish(start(f"{command(frame)} {flags} --trainer.devices 3"))
    assert_same_weights(LinearRegression.load_from_checkpoint("run"), direct)
    assert saved()["analytic"]["test"]["mse"][0] == pytest.approx(direct.mse(frame[400:]), rel=1e-6)


def test_bases_cross_with_labels_on_either_side(frame):
    formula = "spend ~ poly(price, 2, raw=TRUE):C(ad):ns(w, 2):site + ns(w, 2):C(user)"
    model = fit(frame, formula=formula, sample_weight=None)
    terms = model.to_terms(frame[:20])
    narrow = fit(frame, formula="spend ~ poly(price, 2, raw=TRUE) + ns(w, 2)", sample_weight=None)
    bases = narrow.to_terms(frame[:20])
    for row, cells in frame[:20].iterrows():
        nonzero = terms.loc[row][lambda values: values != 0]
        assert len(nonzero) == 6
        for name, value in nonzero.items():
            parts = name.split(":")
            labels = {f"ad[{cells.ad}]", f"site[{cells.site}]", f"user[{cells.user}]"}
            numeric = [part for part in parts if part not in labels]
            assert value == pytest.approx(bases.loc[row, numeric].prod())


def test_plain_columns_of_labels(tmp_path):
    frame = clicks(rows=8000, users=10**6).drop(columns="w")
    frame.to_csv(tmp_path / "clicks.csv", index=False)
    options = {"formula": None, "sample_weight": None, "target": "spend", "categorical": ["user"]}
    model = fit(str(tmp_path / "clicks.csv"), features=["price", "user"], **options)
    train = frame[:6400]
    users, codes = np.unique(train.user, return_inverse=True)
    assert list(model.schema.terms) == ["price", *(f"user[{user}]" for user in users)]
    dummies = scipy.sparse.csr_array((np.ones(6400), (np.arange(6400), codes)))
    x = scipy.sparse.hstack([train[["price"]].to_numpy(), dummies]).tocsr()
    weight = model.current_fit().weight[0].numpy()
    bias = float(model.current_fit().bias)
    residual = train.spend.to_numpy() - x @ weight - bias
    np.testing.assert_allclose(x.T @ residual, ALPHA * weight, atol=1e-4)
    predicted = model.predict(pd.DataFrame({"price": [2.0], "user": [-1]})).predicted_spend[0]
    assert predicted == pytest.approx(bias + 2 * weight[0] + weight[1:][codes].mean(), abs=1e-12)


def test_a_column_of_many_labels_is_left_out_unless_it_is_named():
    frame = clicks(rows=8000, users=10**6)[["price", "user", "spend"]]
    frame["user"] = "u" + frame.user.astype(str)
    model = fit(frame, formula=None, target="spend", sample_weight=None)
    assert model.schema.terms == ["price"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ridge": 0}, "at most 5,000.*ridge.*auto.*absorb"),
        ({"lasso": 0.1}, "at most 5,000.*no lasso"),
        ({"folds": 3}, "folds.* works with at most 5,000 terms"),
        ({"formula": "spend ~ C(ad):site:C(price) | user"}, "besides the absorbed effects"),
    ],
)
def test_what_a_wide_fit_cannot_have_is_refused(frame, options, words):
    with pytest.raises(InputError, match=words):
        fit(frame, **options)


def test_many_computed_levels_need_a_ridge():
    with pytest.raises(InputError, match=r"user has too many levels.*ridge.*auto.*absorb"):
        fit(clicks(rows=8000, users=10**6), formula="spend ~ C(user)", ridge=0)


@pytest.mark.parametrize(
    ("module", "formula"),
    [
        ("tables.learn_schema", "spend ~ C(ad):site:C(user)"),
        ("tables.learn_factors", "spend ~ C(user)"),
        ("terms.schema", "spend ~ site"),
        ("terms.formula", FORMULA),
    ],
)
def test_too_many_terms_for_any_fit_are_refused(frame, monkeypatch, module, formula):
    monkeypatch.setattr(f"lit_linreg.engine.{module}.MAX_WIDE_TERMS", 50)
    with pytest.raises(InputError, match=r"at most 50\b"):
        fit(frame, formula=formula)


def test_a_cross_with_too_many_possible_combinations_is_refused():
    frame = pd.DataFrame(np.random.default_rng(0).random((500, 9)), columns=list("abcdefghy"))
    formula = "y ~ " + ":".join(f"C({name})" for name in "abcdefgh")
    with pytest.raises(InputError, match="Put fewer columns in the interaction"):
        fit(frame, formula=formula, sample_weight=None)
