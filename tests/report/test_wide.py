"""What a wide fit shows and stores: its summary, its files, its checkpoint and its comparison."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from scipy import sparse
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from lit_linreg import AnalyticSolution, Arrays, InputError, LinearRegression, compare
from lit_linreg.callbacks.report import Report
from lit_linreg.engine.report import coefficients
from lit_linreg.engine.solvers.wide import conjugate_gradients
from tests import shortcuts
from tests.report.parsed_page import Page
from tests.support import close, fitted, notes, saved, trainer

ALPHA = 2.0
TERMS = 5200
# These terms have all the signal, from the strongest down. They are not among the first terms.
STRONG = [4321, 77, 5100]


def wide_rows(targets=1, rows=90, seed=0):
    """Return sparse x and y. The strongest term is in large units, so its weight is small."""
    random = np.random.default_rng(seed)
    x = random.normal(size=(rows, TERMS)) * (random.random((rows, TERMS)) < 0.002)
    x[:, STRONG] = random.normal(size=(rows, 3)) * [100, 1, 1]
    y = 5 + x[:, STRONG] @ [0.09, -6, 3]
    y = y[:, None] * np.arange(1, targets + 1) + random.normal(size=(rows, targets))
    return sparse.csr_array(x), y


def direct_weights(x, y, alpha=ALPHA):
    """Return the ridge weights (targets, terms), from the kernel form in NumPy."""
    centred = x.toarray() - x.mean(0)
    kernel = centred @ centred.T + alpha * np.eye(len(y))
    return np.linalg.solve(kernel, y - y.mean(0)).T @ centred


def solved(x, y, ridge=ALPHA, **options):
    return fitted(Arrays(x, y, test_fraction=0), ridge=ridge, solver="analytic", **options)


@pytest.fixture(autouse=True)
def figures_only_if_marked(request, monkeypatch):
    if not request.node.get_closest_marker("figures"):
        shortcuts.skip_figures(monkeypatch.setattr)


@pytest.fixture
def low_limit(monkeypatch):
    """Make one target's weights the most that text files list."""
    monkeypatch.setattr(coefficients, "MAX_LISTED_WEIGHTS", TERMS)


def test_the_summary_has_the_largest_terms_and_the_certificate():
    results = solved(*wide_rows()).results
    lines = str(results).splitlines()
    first = next(at for at, line in enumerate(lines) if line.startswith("(bias)")) + 1
    assert [line.split()[0] for line in lines[first : first + 3]] == ["x4321", "x77", "x5100"]
    assert lines[first + 20].startswith("... and 5,180 more, in results.to_frame().")
    assert "Analytic method: conjugate gradients, " in lines[first + 21]
    assert f"Duality gap: {results.analytic.duality_gap[0]:.0e}." in lines[first + 21]
    assert len(lines) < 40
    assert "Analytic method: conjugate gradients, " in str(solved(*wide_rows(targets=4)).results)


def test_the_largest_terms_are_those_of_a_stable_sort():
    sizes = np.random.default_rng(0).integers(-5, 6, 60).astype(float)
    for count in (1, 7, 60, 100):
        expected = np.argsort(-abs(sizes), kind="stable")[:count]
        assert coefficients.largest_terms(sizes, count).tolist() == expected.tolist()


@pytest.mark.figures
def test_tensorboard_and_the_report_follow_the_largest_terms():
    logger = TensorBoardLogger("run", name="", version="")
    model = LinearRegression(ridge="auto")
    trainer(AnalyticSolution(), Report(), logger=logger).fit(model, Arrays(*wide_rows()))
    tags = EventAccumulator("run").Reload().Tags()
    weights = {tag for tag in tags["scalars"] if tag.startswith("weight/")}
    assert len(weights) == 20
    assert {f"weight/x{term}" for term in STRONG} <= weights
    assert "figures/ridge_path" in tags["images"]
    page = Page("run").text
    assert "When x4321 is higher by 100, y is higher by " in page
    assert "... and 5,100 more, in coefficients.csv." in page


def test_up_to_the_limit_the_text_files_list_every_weight(low_limit):
    x, y = wide_rows()
    solved(x, y).save("run")
    results = saved()
    model = saved(name="model.json")
    names = [f"x{term}" for term in range(TERMS)]
    assert (results["format"], model["format"]) == (1, 1)
    assert results["terms"] == model["terms"] == names
    assert model["columns"] == [{"name": name, "kind": "number", "fill": None} for name in names]
    assert results["analytic"]["condition_number"] is results["analytic"]["digits"] is None
    close(model["weight"], direct_weights(x, y), atol=1e-6)
    close(pd.read_csv("run/coefficients.csv").analytic[1:], model["weight"][0], atol=1e-15)


@pytest.mark.parametrize("bias", [True, False])
def test_past_the_limit_the_weights_are_in_parquet(low_limit, bias):
    x, y = wide_rows(targets=2)
    model = solved(x, y, bias=bias)
    model.save("run")
    results = saved()
    assert not Path("run/coefficients.csv").exists()
    assert results == model.results.to_dict()
    assert (
        results["terms"] is results["analytic"]["weight"] is results["baseline"]["weight"] is None
    )
    assert (results["format"], results["term_counts"]) == (2, {"x": TERMS})
    assert results["largest_terms"][:3] == ["x4321", "x77", "x5100"]

    recipe = saved(name="model.json")
    table = pd.read_parquet(Path("run", recipe["coefficients"]))
    pd.testing.assert_frame_equal(table, model.results.to_frame(), check_dtype=False)
    weight = table[recipe["solver"]].to_numpy().reshape(2, -1)[:, -TERMS:]
    close(x @ weight.T + recipe["bias"], model(torch.tensor(x.toarray())).detach())
    assert recipe["columns"] == [{"name": "x", "kind": "vector", "width": TERMS}]


def test_a_later_fit_leaves_no_stale_coefficients(low_limit):
    for targets, kept in [(1, "csv"), (2, "parquet"), (1, "csv")]:
        model = LinearRegression(ridge=ALPHA, solver="analytic")
        trainer(AnalyticSolution(), Report("run")).fit(model, Arrays(*wide_rows(targets)))
        assert [file.name for file in Path("run").glob("coeff*")] == [f"coefficients.{kept}"]


def test_compare_finds_each_runs_weights_wherever_they_are_kept(low_limit, refused):
    x, y = wide_rows(targets=2)
    solved(x, y[:, 0], ridge=50.0).save("listed")
    in_memory = solved(x, y)
    in_memory.save("parquet")
    narrow = solved(x[:, :2].toarray(), y[:, 0])
    with pytest.warns(match="the targets are different"):
        comparison = compare("listed", "parquet", in_memory, narrow)
    table = comparison.to_frame().loc["coefficient"]
    assert len(table) < 64
    expected = np.vstack([direct_weights(x, y[:, :1], 50.0), *[direct_weights(x, y)] * 2])
    for term in (0, *STRONG):
        close(table.loc[f"x{term}"].iloc[:5], expected[:, term], atol=1e-6)
    assert table.loc["x77"].iloc[5] is None
    assert "largest_terms_only" in notes(comparison)

    pd.read_parquet("parquet/coefficients.parquet")[:99].to_parquet("parquet/coefficients.parquet")
    assert "lack terms that its results.json names" in refused("compare listed parquet")
    Path("parquet/coefficients.parquet").write_bytes(b"PAR1")
    assert "coefficients.parquet cannot be read" in refused("compare listed parquet")


def test_a_checkpoint_of_dense_rows_is_small_and_resumes_where_it_stopped():
    x, y = wide_rows(rows=40)
    # A far steeper direction would magnify one rounding error of the weights to about 1e-12.
    x = x.toarray() + np.outer(y, np.linspace(-0.01, 0.01, TERMS))

    def train(epochs, resumed=None):
        model = LinearRegression(ridge=ALPHA)
        run = trainer(max_epochs=epochs)
        run.fit(model, Arrays(x, y, test_fraction=0, batch_size=10), ckpt_path=resumed)
        run.save_checkpoint(f"{epochs}.ckpt")
        return model

    with pytest.warns(match="not converged"):
        stopped, whole = train(2), train(4)
    with pytest.warns(match="not converged"):
        resumed = train(4, resumed="2.ckpt")
    assert len(stopped.scaling.basis) == 100
    assert Path("2.ckpt").stat().st_size < 8 * 8 * TERMS
    close(LinearRegression.load_from_checkpoint("2.ckpt").weight, stopped.weight, atol=1e-15)
    close(resumed.weight, whole.weight, atol=1e-12)
    assert abs(whole.weight - stopped.weight).max() > 1e-6


def test_a_loose_bound_is_not_certified(monkeypatch):
    monkeypatch.setattr(conjugate_gradients, "MAX_PASSES", 3)
    assert "is not proven to be the best" in notes(solved(*wide_rows()).results)["not_certified"]


def test_noise_puts_the_alpha_at_the_edge():
    x, _ = wide_rows()
    y = np.random.default_rng(3).normal(size=90)
    message = notes(solved(x, y, ridge="auto").results)["ridge_at_edge"]
    assert "predict nothing: the best ridge alpha is the largest that was tried" in message


@pytest.mark.parametrize(
    ("data", "analytic", "flag"),
    [
        ({"cluster": np.arange(90) % 9}, {}, "--data.cluster"),
        ({"folds": 3}, {}, "--data.folds"),
        ({}, {"standard_errors": "hc1"}, "--analytic.standard_errors"),
        ({}, {"test": "x1 = 0"}, "--analytic.test"),
        ({}, {"influence": True}, "--analytic.influence"),
    ],
)
def test_what_a_wide_fit_lacks_is_refused_by_name(data, analytic, flag):
    model = LinearRegression(ridge=ALPHA)
    with pytest.raises(InputError, match=flag):
        trainer(AnalyticSolution(**analytic)).fit(model, Arrays(*wide_rows(), **data))


def serve_formula(recipe, products, weight, rows):
    """Predict from a model.json of labels and numbers, as docs/reference/files.md says to."""
    factors = {factor["name"]: factor for factor in recipe["factors"]}
    terms = []
    for product in products:
        is_cross = sum(factors[name]["kind"] == "levels" for name in product) > 1
        term = np.ones(len(rows))
        for name, column in product.items():
            factor = factors[name]
            cells = rows[name].to_numpy()
            if factor["kind"] == "levels":
                unseen = 0 if is_cross else factor["shares"][column]
                is_seen = np.isin(cells, factor["levels"])
                cells = np.where(is_seen, cells == factor["levels"][column], unseen)
            term = term * cells
        terms.append(term)
    return np.column_stack(terms) @ weight + recipe["bias"]


@pytest.mark.parametrize("is_listed", [True, False])
def test_a_wide_formula_is_served_from_its_files(lit, monkeypatch, is_listed):
    random = np.random.default_rng(0)
    labels = {name: [f"{name}{i}" for i in random.integers(0, 90, 300)] for name in ("ad", "site")}
    frame = pd.DataFrame({**labels, "price": random.random(300), "y": random.normal(size=300)})
    frame.to_csv("clicks.csv", index=False)
    new = frame[:4].assign(ad=["new", *frame.ad[1:4]], site=frame.site[[0, 1, 2, 50]].to_numpy())
    new.to_csv("new.csv", index=False)
    if not is_listed:
        monkeypatch.setattr(coefficients, "MAX_LISTED_WEIGHTS", 100)
    options = "--data.path clicks.csv --model.ridge 3 --model.solver analytic --run_dir run"
    out = lit(f"fit {options} --data.formula y~price+ad+price:ad+ad:site").prose
    assert "Largest groups of terms: ad:site (" in out
    lit("predict --ckpt_path run --data.path new.csv")

    recipe = saved(name="model.json")
    assert recipe["format"] == 4
    if is_listed:
        products = recipe["products"]
        weight = recipe["weight"][0]
    else:
        tables = map(pd.DataFrame, recipe["product_columns"])
        products = [product for table in tables for product in table.to_dict("records")]
        weight = pd.read_parquet("run/coefficients.parquet").analytic[1:]
    close(serve_formula(recipe, products, weight, new), pd.read_csv("predictions.csv").predicted_y)
