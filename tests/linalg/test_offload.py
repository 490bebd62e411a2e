"""Large algebra runs on the fit's GPU, small algebra on the CPU, and both give the CPU's answer."""

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import fit, solve
from lit_linreg.engine.linalg import decompositions, moments, offload
from lit_linreg.engine.linalg.offload import offload_device, offloading
from lit_linreg.engine.linalg.ranks import Ranks
from tests.pretend_gpu import pretend_gpus
from tests.support import close

pytestmark = pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
GPU = Ranks(device=torch.device("cuda", 0))
SIDE = 12  # The fits below count a matrix of this size as large.
SHORT = {"solver": "sgd", "max_epochs": 2}
ANALYTIC = {"solver": "analytic"}
# Each fit has its options, and some operations that it must leave to the GPU.
FITS = {
    "least squares": (SHORT, {"cholesky_ex", "solve_triangular", "matmul"}),
    "standardized": ({"scaling": "standardize", **SHORT}, {"svdvals"}),
    "collinear": ({"formula": "y ~ . + I(x0 + x1)", **ANALYTIC}, {"qr", "solve_triangular"}),
    "factor": ({"formula": "y ~ x0 + C(firm)", "standard_errors": "hc1", **ANALYTIC}, {"eigh"}),
    "ridge": ({"target": ["y", "noise"], "ridge": "auto", **SHORT}, {"svd", "qr"}),
    "folds": ({"ridge": "auto", "folds": 3, **ANALYTIC}, {"svd", "cholesky_ex"}),
    "lasso": ({"lasso": 0.01, **SHORT}, {"cholesky", "solve_triangular"}),
    "huber": ({"loss": "huber", **SHORT}, {"cholesky", "cholesky_ex", "cholesky_solve"}),
    "clusters": ({"cluster": ["firm", "year"], **ANALYTIC}, {"addmm_", "eigh", "eigvalsh"}),
}


@pytest.fixture
def small_is_large(monkeypatch):
    """Let small data take the paths of large data."""
    monkeypatch.setattr(offload, "MIN_SIDE", SIDE)
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)


def panel(rows=400):
    random = np.random.default_rng(0)
    frame = pd.DataFrame(random.normal(size=(rows, SIDE + 2))).add_prefix("x")
    return frame.assign(
        y=frame.sum(axis=1) + random.normal(size=rows),
        noise=frame.x0 + 5 * random.normal(size=rows),
        firm=random.integers(0, 20, rows),
        year=random.integers(0, 30, rows),
    )


def fit_on(accelerator, options, rows=400):
    target = {} if "formula" in options else {"target": "y"}
    return fit(panel(rows), accelerator=accelerator, **target | options)


def large_algebra(machine, on_gpu):
    """Return the names of the large operations that ran on a GPU, or of those that did not."""
    calls = [call for call in machine.algebra if call.side >= SIDE and call.on_gpu == on_gpu]
    return [call.name.removeprefix("linalg_") for call in calls]


@pytest.mark.parametrize("name", FITS)
def test_no_large_algebra_is_left_on_the_cpu(small_is_large, name):
    options, expected = FITS[name]
    with pretend_gpus() as machine:
        fit_on("cuda", options)
    assert large_algebra(machine, on_gpu=False) == []
    assert expected <= set(large_algebra(machine, on_gpu=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", FITS)
def test_a_fit_has_the_results_of_the_cpu(gpu, small_is_large, name):
    options, _ = FITS[name]
    wanted = fit_on("cpu", options)
    found = fit_on("cuda", options)
    close(found.weight.cpu(), wanted.weight, atol=1e-12)
    for field in ("weight", "weight_se", "f_statistic"):
        if (values := getattr(wanted.results.analytic, field)) is not None:
            close(getattr(found.results.analytic, field), values, atol=1e-12)


@pytest.mark.parametrize("ridge", [1.0, "auto"])
@pytest.mark.parametrize("rows", [30, 200])
def test_solve_uses_the_device_of_x(small_is_large, rows, ridge):
    x = torch.from_numpy(np.random.default_rng(0).normal(size=(rows, 40)))
    with pretend_gpus() as machine:
        solve(x.cuda(), x.sum(1), ridge=ridge)
    assert large_algebra(machine, on_gpu=False) == []
    assert ("cholesky" if rows < 40 else "cholesky_ex") in large_algebra(machine, on_gpu=True)


def test_a_ridge_of_many_terms_agrees_with_numpy(gpu):
    x = np.random.default_rng(0).normal(size=(700, offload.MIN_SIDE))
    y = x.sum(1)
    found = solve(torch.from_numpy(x).cuda(), y, ridge=2.0, bias=False).weight
    assert found.is_cpu
    close(found[0], np.linalg.solve(x.T @ x + 2 * np.eye(x.shape[1]), x.T @ y))


def test_small_singular_values_keep_their_digits(gpu):
    random = np.random.default_rng(0)
    left, right = np.linalg.qr(random.normal(size=(2, offload.MIN_SIDE, offload.MIN_SIDE)))[0]
    planted = np.geomspace(1, 1e-9, offload.MIN_SIDE)
    with offloading(GPU):
        _, values, _ = decompositions.compact_svd(torch.from_numpy(left * planted @ right))
    close(values, planted, rtol=0, atol=1e-14)


def test_only_large_matrices_travel():
    large = torch.eye(offload.MIN_SIDE, dtype=torch.float64)
    with pretend_gpus() as machine:
        with offloading(GPU):
            assert decompositions.qr_r(large).is_cpu
            decompositions.qr_r(large[1:, 1:])
            decompositions.back_solve(large, large[:, :3])
        decompositions.qr_r(large)
    assert [call.on_gpu for call in machine.algebra] == [True, False, False, False]


@pytest.mark.parametrize(("other_model", "device"), [("pretend", "cuda"), ("another", "cpu")])
def test_ranks_offload_only_if_they_round_alike(monkeypatch, other_model, device):
    monkeypatch.setattr(Ranks, "collect", lambda ranks, model: [model, other_model])
    with pretend_gpus(), offloading(GPU):
        assert offload_device().type == device


def test_the_triangle_is_inverted_once(small_is_large):
    with pretend_gpus() as machine:
        fit_on("cuda", SHORT)
    assert large_algebra(machine, on_gpu=True).count("solve_triangular") == 1


def test_more_blocks_take_no_more_copies_of_the_whitening(monkeypatch):
    monkeypatch.setattr("lit_linreg.engine.linalg.rows.block_rows", lambda width: 100)
    copies = []
    for rows in (100, 400):
        with pretend_gpus() as machine:
            terms = fit_on("cuda", {"loss": "huber", **SHORT}, rows).weight.shape[1]
        copies.append(machine.uploads.count((terms, terms)))
    assert copies[0] == copies[1] > 0
