"""Wide ridge agrees with a direct solve, its certificate is true, and SGD arrives at it."""

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.utils.data import DataLoader, IterableDataset

from lit_linreg import AnalyticSolution, Arrays, InputError, LinearRegression, fit, solve
from lit_linreg.api.solve import problem_of
from lit_linreg.engine.linalg import rows as rows_module
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.solvers.wide import conjugate_gradients
from lit_linreg.engine.store.matrices import Matrices
from tests.support import close, finish, fitted, notes, saved, start, trainer

ROWS = 400
TERMS = 6000


def documents(rows=ROWS, targets=1, seed=0):
    """Return counts of words with Zipf's frequencies, and noisy linear targets."""
    random = np.random.default_rng(seed)
    frequencies = 1 / np.arange(1, TERMS + 1)
    words = random.choice(TERMS, size=30 * rows, p=frequencies / frequencies.sum())
    places = (np.arange(len(words)) // 30, words)
    x = scipy.sparse.csr_array((np.ones(len(words)), places), shape=(rows, TERMS))
    return x, 3 + x @ random.normal(size=(TERMS, targets)) + 3 * random.normal(size=(rows, targets))


def direct(x, y, alpha, sample_weight=None, bias=True, standardize_penalty=False):
    """Return the ridge's weights (k, p) and bias (k,), from the rows x rows system in NumPy."""
    x = x.toarray()
    weight = np.ones(len(x)) if sample_weight is None else sample_weight
    x_mean = np.average(x, axis=0, weights=weight)
    spread = np.sqrt(np.average((x - x_mean) ** 2, axis=0, weights=weight))
    unit = np.where(standardize_penalty & (spread > 1e-12), spread, 1)
    x_centre = bias * x_mean
    y_centre = bias * np.average(y, axis=0, weights=weight)
    root = np.sqrt(weight)[:, None]
    design = root * (x - x_centre) / unit
    dual = np.linalg.solve(design @ design.T + alpha * np.eye(len(x)), root * (y - y_centre))
    slopes = dual.T @ design / unit
    return slopes, y_centre - slopes @ x_centre


def with_column(x, column):
    return scipy.sparse.hstack([x, column[:, None]], format="csr")


OPTIONS = {
    "plain": {},
    "weights": {"sample_weight": np.arange(ROWS) % 4 * 0.7},
    "no bias": {"bias": False},
    "standardised": {"standardize_penalty": True},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_both_solvers_agree_with_a_direct_solve(options):
    x, y = documents(targets=2)
    weight, bias = direct(x, y, 20.0, **options)

    solution = solve(x, y, ridge=20.0, **options)
    close(solution.weight, weight, rtol=0, atol=1e-6)
    close(solution.bias, bias, rtol=0, atol=1e-5)
    assert solution.duality_gap.max() <= 1e-13

    results = fit(x, y, ridge=20.0, solver="sgd", **options).results
    assert results.converged
    assert results.analytic.method == "conjugate_gradients"
    close(results.sgd.weight, weight, rtol=0, atol=2e-5)


@pytest.mark.parametrize("column", [None, 1e3, 1e9], ids=["counts", "price", "timestamp"])
def test_the_certificate_is_never_below_the_true_excess(column):
    x, y = documents()
    random = np.random.default_rng(1)
    if column:
        x = with_column(x, column * random.uniform(1, 2, ROWS))
    problem = problem_of(Matrices.of(x, y, None), Objective(ridge=0.5))
    best = conjugate_gradients.solve_wide(problem).fit.weight
    centred = x.toarray() - x.mean(0)
    for last_term_share in (0, 1, 1000):
        change = 0.01 * random.normal(size=x.shape[1])
        change[-1] *= last_term_share / (column or 1)
        moved = Fit.about(problem.centre, problem.y_centre, best + torch.from_numpy(change))
        half_gradient = problem.error_sums(moved).by_term + moved.weight * problem.term_curvature
        excess = (np.square(centred @ change).sum() + 0.5 * change @ change) / ROWS
        assert problem.certified_excess(half_gradient) >= 0.999 * excess


@pytest.mark.parametrize("unit", [1e9, 1e12], ids=["seconds", "milliseconds"])
def test_a_timestamp_beside_counts_is_certified_and_sgd_arrives(unit):
    x, y = documents()
    time = np.random.default_rng(1).uniform(1.7, 1.73, ROWS)
    y += 200 * time[:, None]
    results = fit(with_column(x, unit * time), y, ridge=20.0, solver="sgd").results
    assert results.analytic.duality_gap.max() <= 1e-13
    assert results.converged
    assert results.sgd.epochs <= 60
    # The penalty on the timestamp's tiny weight is nil, so it can be regressed out by hand.
    free = np.column_stack([np.ones(ROWS), time])
    residuals = np.eye(ROWS) - free @ np.linalg.pinv(free)
    weight, _ = direct(scipy.sparse.csr_array(residuals @ x), residuals @ y, 20.0, bias=False)
    close(results.analytic.weight[:, :-1], weight, rtol=0, atol=1e-6)


def test_a_large_constant_column_gets_no_weight():
    x, y = documents()
    solution = solve(with_column(x, np.full(ROWS, 1e9)), y, ridge=20.0)
    assert solution.weight[0, -1] == 0
    assert solution.duality_gap.max() <= 1e-13
    close(solution.weight[:, :-1], direct(x, y, 20.0)[0], rtol=0, atol=1e-6)


def test_a_solve_that_is_cut_short_says_so(monkeypatch):
    monkeypatch.setattr(conjugate_gradients, "MAX_PASSES", 5)
    results = fitted(Arrays(*documents()), ridge=20.0).results
    assert "not_certified" in notes(results)
    assert not results.converged


def test_auto_comes_close_to_the_best_alpha_on_the_validation_rows():
    x, y = documents(rows=700, targets=2)
    data = Arrays(x, y, val_fraction=0.3, test_fraction=0)
    chosen = fitted(data, ridge="auto", solver="analytic").results
    assert chosen.ridge[0] == chosen.ridge[1]

    def error(results):
        return results.analytic.val.mse.sum()

    grid = [fitted(data, ridge=alpha, solver="analytic").results for alpha in np.logspace(0, 3, 7)]
    assert error(chosen) <= 1.005 * min(map(error, grid))


def test_auto_without_validation_rows_ends_with_a_fit_on_all_rows():
    x, y = documents()
    solution = solve(x, y, ridge="auto")
    alpha = float(solution.ridge[0])
    assert 1 <= alpha <= 100  # The best is the variance of the noise over the weights', which is 9.
    close(solution.weight, direct(x, y, alpha)[0], rtol=0, atol=1e-6)


def test_rows_that_are_not_held_in_memory_give_the_same_answer(monkeypatch):
    monkeypatch.setattr(rows_module, "MAX_HELD_ENTRIES", 1000)
    monkeypatch.setattr(rows_module, "WIDE_BLOCK_ENTRIES", 2000)
    x, y = documents()
    close(solve(x, y, ridge=20.0).weight, direct(x, y, 20.0)[0], rtol=0, atol=1e-6)


class ShufflingStream(IterableDataset):
    def __init__(self):
        self.x, self.y = documents(rows=60)
        self.random = np.random.default_rng(0)

    def __iter__(self):
        for rows in np.split(self.random.permutation(60), 3):
            yield torch.tensor(self.x[rows].toarray()), torch.tensor(self.y[rows])


def test_auto_refuses_a_stream_that_shuffles_itself_unless_it_fits_in_memory(monkeypatch):
    stream = ShufflingStream()
    model = LinearRegression(solver="analytic", ridge="auto")
    trainer(AnalyticSolution()).fit(model, DataLoader(stream, batch_size=None))
    weight, _ = direct(stream.x, stream.y, model.results.ridge[0])
    close(model.weight, weight, rtol=0, atol=1e-6)

    monkeypatch.setattr(rows_module, "MAX_HELD_ENTRIES", 100)
    model = LinearRegression(solver="analytic", ridge="auto")
    with pytest.raises(InputError, match="the loader's order changes"):
        trainer(AnalyticSolution()).fit(model, DataLoader(stream, batch_size=None))


@pytest.mark.parametrize(("alpha", "iterates"), [(10.0, True), (1e-9, False)])
def test_very_sparse_narrow_rows_give_the_dense_answer(alpha, iterates):
    random = np.random.default_rng(0)
    levels = random.integers(300, size=(1500, 2)) + np.array([0, 300])
    x = scipy.sparse.csr_array((np.ones(3000), (np.arange(3000) // 2, levels.ravel())))
    y = x @ random.normal(size=600) + random.normal(size=1500)
    sparse = solve(x, y, ridge=alpha)
    assert (sparse.duality_gap is not None) == iterates
    close(sparse.weight, solve(x.toarray(), y, ridge=alpha).weight, rtol=0, atol=1e-11)


def test_dense_rows_with_steep_directions_converge_quickly():
    random = np.random.default_rng(0)
    inputs = random.normal(size=(150, 60)) / np.arange(1, 61)
    x = np.maximum(inputs @ random.normal(size=(60, 5001)), 0)
    y = inputs[:, :5].sum(1, keepdims=True) + random.normal(size=(150, 1))
    results = fit(x, y, ridge=50.0, solver="sgd").results
    assert results.converged
    assert results.sgd.epochs <= 40
    close(results.sgd.weight, direct(scipy.sparse.csr_array(x), y, 50.0)[0], rtol=0, atol=1e-6)


def test_a_timestamp_in_fewer_dense_rows_than_the_sketch_has_can_be_whitened():
    x, y = documents(rows=60)
    seconds = np.random.default_rng(0).uniform(0, 1000, size=60)
    weight, _ = direct(with_column(x, seconds), y, 20.0)
    results = fit(with_column(x, 1.7e9 + seconds).toarray(), y, ridge=20.0, solver="sgd").results
    assert results.converged
    close(results.sgd.weight, weight, rtol=0, atol=2e-5)


@pytest.mark.filterwarnings("ignore:SGD has not converged")
def test_a_resumed_fit_ends_where_an_unbroken_one_does():
    data = Arrays(*documents())
    whole = fitted(data, ridge=20.0).results
    first = trainer(max_epochs=4)
    first.fit(LinearRegression(ridge=20.0), data)
    first.save_checkpoint("part.ckpt")
    model = LinearRegression(ridge=20.0)
    trainer(AnalyticSolution()).fit(model, data, ckpt_path="part.ckpt")
    assert model.results.sgd.epochs == whole.sgd.epochs
    close(model.results.sgd.weight, whole.sgd.weight, rtol=0, atol=1e-10)


@pytest.mark.filterwarnings("ignore:SGD has not converged")
def test_a_gpu_takes_the_same_steps(gpu):
    x, y = documents(rows=64, targets=2)
    x = with_column(x, np.linspace(1e9, 2e9, 64))
    on_cpu, on_gpu = (
        fit(x, y, ridge="auto", solver="sgd", max_epochs=3, accelerator=accelerator).results
        for accelerator in ("cpu", "cuda")
    )
    close(on_gpu.ridge, on_cpu.ridge)
    close(on_gpu.analytic.weight, on_cpu.analytic.weight, rtol=0, atol=1e-6)
    close(on_gpu.sgd.weight, on_cpu.sgd.weight, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_one_and_three_ranks_agree(lit):
    x, y = documents(rows=401, targets=2)
    scipy.sparse.save_npz("x.npz", with_column(x, np.linspace(1e9, 2e9, 401)))
    np.save("y.npy", y)
    line = "fit --data.path x.npz --data.target y.npy --model.ridge auto --trainer.accelerator cpu"
    three = start(f"{line} --trainer.devices 3 --run_dir three")
    lit(f"{line} --run_dir one")
    finish(three)
    one = saved("one")
    many = saved("three")
    assert many["converged"]
    assert (many["ridge"], many["sgd"]["epochs"]) == (one["ridge"], one["sgd"]["epochs"])
    for solver in ("analytic", "sgd"):
        close(many[solver]["weight"], one[solver]["weight"], rtol=0, atol=1e-7)
        close(many[solver]["test"]["mse"], one[solver]["test"]["mse"], rtol=1e-7)
