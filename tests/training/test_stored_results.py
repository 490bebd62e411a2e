"""The results of a model that was saved and loaded again, by this release or an earlier one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from scipy import sparse

import lit_linreg
from lit_linreg import AnalyticSolution, Arrays, LinearRegression
from lit_linreg.engine.stats.inference import sandwich
from lit_linreg.errors import FitWarning, InputError
from tests.support import close, notes, saved, trainer
from tests.test_results import panel

FORMATS = Path(__file__).parents[1] / "formats"
load = LinearRegression.load_from_checkpoint


def fit(formula, **options):
    frame = panel().assign(
        kind=lambda rows: np.where(rows.y > 1, "high", "low"), wave=lambda rows: rows.index // 40
    )
    return lit_linreg.fit(frame, formula=formula, **{"solver": "analytic", **options})


def as_earlier_release(folder):
    """Take the results out of a run's checkpoint, and the likelihood out of its results.json."""
    stored = saved(folder)
    for name in ["llf", "aic", "bic"]:
        del stored["analytic"][name]
    (folder / "results.json").write_text(json.dumps(stored))
    checkpoint = torch.load(folder / "model.ckpt", weights_only=True)
    del checkpoint["lit_linreg"]["results"]
    torch.save(checkpoint, folder / "model.ckpt")


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y ~ a + b + firm", {"solver": "sgd", "folds": 3, "test": "a = b", "sample_weight": "w"}),
        ("cbind(log(w), z) ~ a + b | firm", {"cluster": "firm"}),
        ("y ~ a + b", {"loss": "huber", "folds": 2}),
        ("kind ~ a + b", {}),
    ],
)
def test_a_loaded_model_has_the_same_results(tmp_path, formula, options):
    model = fit(formula, **options)
    model.save(tmp_path / "run")
    loaded = load(tmp_path / "run" / "model.ckpt")
    assert loaded.results.to_dict() == model.results.to_dict()
    assert loaded.results.summary() == model.results.summary()
    assert loaded.results.t_test("a = b").equals(model.results.t_test("a = b"))
    assert loaded.results.cov_params().equals(model.results.cov_params())

    loaded.save(tmp_path / "again")
    assert saved(tmp_path / "again") == saved(tmp_path / "run")
    assert not (tmp_path / "again" / "report.html").exists()


def test_the_checkpoint_does_not_grow_with_the_rows_or_repeat_the_covariance(tmp_path):
    x = np.random.default_rng(0).normal(size=(3000, 101))
    model = lit_linreg.fit(x[:, 1:], x[:, 0], solver="analytic", influence=True)
    model.save(tmp_path / "run")
    path = tmp_path / "run" / "model.ckpt"
    size = path.stat().st_size
    as_earlier_release(tmp_path / "run")
    assert size - path.stat().st_size < 40_000  # One more covariance would take 81,608 bytes.


def test_a_wide_model_keeps_its_results_without_the_names(tmp_path):
    x = sparse.random(40, 6000, density=0.01, random_state=0, format="csr")
    model = lit_linreg.fit(x, np.arange(40.0), solver="analytic", ridge=1.0)
    model.save(tmp_path / "run")
    assert b"x5998" not in (tmp_path / "run" / "model.ckpt").read_bytes()
    results = load(tmp_path / "run").results
    assert results.summary() == model.results.summary()
    assert results.params.equals(model.results.params)
    with pytest.raises(InputError, match="A wide fit has no covariance: ridge"):
        results.cov_params()


@pytest.mark.filterwarnings("ignore:Checkpoint directory .* is not empty")
def test_only_a_checkpoint_of_the_last_weights_has_the_results(tmp_path):
    frame = panel()
    data = Arrays(frame[["a", "b"]], frame.y, batch_size=16)

    def fit_for(epochs, **resuming):
        model = LinearRegression(tolerance=0, lr=0.01)
        every_epoch = ModelCheckpoint(tmp_path, filename="{epoch}", save_top_k=-1)
        fitter = trainer(
            AnalyticSolution(), every_epoch, max_epochs=epochs, enable_checkpointing=True
        )
        with pytest.warns(FitWarning, match="converged"):
            fitter.fit(model, data, **resuming)

    fit_for(2)
    fit_for(4, ckpt_path=tmp_path / "epoch=1.ckpt")
    assert load(tmp_path / "epoch=0.ckpt").results is None
    assert load(tmp_path / "epoch=1.ckpt").results.sgd.epochs == 2
    assert load(tmp_path / "epoch=2.ckpt").results is None
    assert load(tmp_path / "epoch=3.ckpt").results.sgd.epochs == 4


@pytest.mark.parametrize("run", ["1", "2", "2/effects", "2/quantile"])
def test_an_earlier_run_gives_what_its_files_hold(run):
    results = load(FORMATS / run).results
    stored = saved(FORMATS / run)["analytic"]
    close(results.params[1:], stored["weight"][0])
    assert np.isnan(results.aic)
    if run in ("1", "2"):
        close(results.bse[1:], stored["weight_se"][0])
        close(np.diag(results.cov_params()), results.bse**2)
        assert "earlier release, and its files lack the log-likelihood" in results.summary()
    else:
        with pytest.warns(FitWarning, match="There is no covariance"):
            assert results.cov_params().isna().all(axis=None)
        assert ("earlier_release" in notes(results)) == (run == "2/quantile")


@pytest.mark.parametrize("options", [{}, {"standard_errors": "hc1"}, {"cluster": "firm"}])
def test_an_earlier_run_has_tests_from_its_covariance(tmp_path, options):
    model = fit("cbind(y, z) ~ a + b + c", **options)
    model.save(tmp_path / "run")
    as_earlier_release(tmp_path / "run")
    results = load(tmp_path / "run").results
    close(results.cov_params(), model.results.cov_params())
    close(results.t_test("a = b, bias + c"), model.results.t_test("a = b, bias + c"))
    close(results.f_test("a = b = 0").p, model.results.f_test("a = b = 0").p)


@pytest.mark.parametrize("options", [{"standard_errors": "hc1"}, {"cluster": "firm,wave"}])
def test_the_substitute_covariance_of_an_earlier_run_is_withheld(tmp_path, monkeypatch, options):
    if "standard_errors" in options:
        monkeypatch.setattr(sandwich, "MAX_MEAT_ENTRIES", 1)
    model = fit("y ~ a + b + c + z + w", **options)
    assert model.results.estimates.covariance is None
    model.save(tmp_path / "run")
    as_earlier_release(tmp_path / "run")
    with pytest.warns(FitWarning, match="earlier release"):
        assert load(tmp_path / "run").results.t_test("a = b").se.isna().all()


def test_a_checkpoint_without_results_does_not_take_those_of_an_earlier_fit(tmp_path):
    model = fit("y ~ a + b")
    model.save(tmp_path / "run")
    model.record.results = None
    model.save(tmp_path / "unfinished")
    shutil.copy(tmp_path / "run" / "results.json", tmp_path / "unfinished")
    assert load(tmp_path / "unfinished").results is None


def test_a_results_file_that_is_absent_damaged_or_about_other_weights_is_not_used(tmp_path):
    shutil.copy(FORMATS / "2" / "model.ckpt", tmp_path)
    assert load(tmp_path).results is None
    other = saved(FORMATS / "2")
    other["sgd"]["weight"][0][0] += 0.1
    for text in ["{", "[]", '{"targets": 1}', json.dumps(other)]:
        (tmp_path / "results.json").write_text(text)
        assert load(tmp_path).results is None
