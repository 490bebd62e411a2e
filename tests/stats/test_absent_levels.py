"""A level that a fold lacks, against fitting each fold by itself and calling `predict`."""

import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from sklearn.model_selection import GroupKFold, KFold

from lit_linreg import FitWarning, fit
from lit_linreg.engine.linalg import moments
from lit_linreg.engine.linalg.folds import FoldAssignment
from tests.support import close, finish, notes, public_table, saved, start

ROWS = 240


def sites():
    """Return rows sorted by `g`, so that consecutive folds lack some levels and part of others."""
    random = np.random.default_rng(0)
    g = np.sort(random.choice(8, ROWS, p=[0.1, 0.2, 0.05, 0.15, 0.1, 0.25, 0.05, 0.1]))
    x = random.normal(3, 1, ROWS)
    h = random.integers(0, 2, ROWS)
    y = (
        x * random.normal(size=8)[g]
        + 3 * random.normal(size=(8, 2))[g, h]
        + random.normal(size=ROWS)
    )
    columns = {
        "g": np.array(list("abcdefgh"))[g],
        "code": g,
        "region": np.array(["east", "west"])[g % 2],
        "h": np.array(["no", "yes"])[h],
        "late": np.where(np.arange(ROWS) < 20, "first", random.choice(["p", "q"], ROWS)),
        "x": x,
        "w": random.uniform(0.5, 2, ROWS),
    }
    return pd.DataFrame(columns).assign(y=y, z=y**2)


SITES = sites()


def check_against_refitting(target, rtol=1e-9, **options):
    results = fit(SITES, target, folds=4, split="ordered", **options).results
    for fold, (train, held) in zip(results.cv.per_fold, KFold(4).split(SITES), strict=True):
        held_out = SITES.iloc[held]
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            predicted = fit(SITES.iloc[train], target, **options).predict(held_out)
        errors = held_out[results.targets].to_numpy() - np.reshape(predicted, (len(held), -1))
        weights = held_out.w if "sample_weight" in options else None
        close(fold.mse, np.average(errors**2, axis=0, weights=weights), rtol)
    return results


@pytest.mark.parametrize(
    "formula",
    [
        "y ~ x + C(code)",
        "y ~ 0 + g + x",
        "y ~ 0 + h + g",
        "y ~ x * g",
        "y ~ x + x:g",
        "y ~ x:g",
        "y ~ x:h + x:g",
        "y ~ g:h",
        "y ~ h + g:h",
        "y ~ x * g * h",
        "y ~ poly(x, 2, raw=True) * g + late",
        "y ~ region + g",
        "cbind(y, z) ~ x + g + late",
    ],
)
def test_each_kind_of_product(formula):
    check_against_refitting(formula, sample_weight="w")


@pytest.mark.parametrize(
    ("options", "rtol"),
    [
        ({}, 1e-9),
        ({"bias": False}, 1e-9),
        ({"ridge": 3.0}, 1e-9),
        ({"lasso": 0.05}, 1e-9),
        ({"loss": "huber"}, 1e-6),
        ({"loss": "quantile", "quantile": 0.71, "sample_weight": "w"}, 1e-6),
    ],
    ids=["plain", "no bias", "ridge", "lasso", "huber", "quantile"],
)
def test_each_objective(options, rtol):
    check_against_refitting("y", rtol, features="x,g,h", **options)


def test_only_the_reference_is_absent_from_a_large_table(monkeypatch):
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)
    results = check_against_refitting("y ~ x + late")
    assert notes(results)["absent_from_folds"] == (
        "In some folds, the training rows lack late[first]. Those folds predict such a level with "
        "the average effect of its column."
    )


def test_folds_that_have_every_level_take_no_further_pass(monkeypatch):
    monkeypatch.setattr(moments, "SMALL_ENTRIES", 0)
    widths = []
    blocks_by_part = FoldAssignment.blocks_by_part

    def counting(self, rows):
        widths.append(rows.terms)
        return blocks_by_part(self, rows)

    monkeypatch.setattr(FoldAssignment, "blocks_by_part", counting)
    fit(SITES, "y ~ x + g", folds=4)
    assert widths == [8, 8]  # One pass sums the folds, and one scores them.


def test_ames_scores_the_same_against_any_reference():
    frame = public_table("modeldata", "ames")
    squared_errors = []
    for train, held in GroupKFold(5).split(frame, groups=frame.Neighborhood):
        training = frame.iloc[train]
        theirs = smf.ols("np.log(Sale_Price) ~ np.log(Gr_Liv_Area) + Neighborhood", training).fit()
        # With each neighbourhood at its share of the rows, the fit passes through their means.
        log_area = np.log(frame.Gr_Liv_Area.iloc[held]) - np.log(training.Gr_Liv_Area).mean()
        predicted = theirs.fittedvalues.mean() + theirs.params["np.log(Gr_Liv_Area)"] * log_area
        squared_errors += list((np.log(frame.Sale_Price.iloc[held]) - predicted) ** 2)
    for reference in ("Bloomington_Heights", "North_Ames", "Meadow_Village"):
        formula = f"log(Sale_Price) ~ log(Gr_Liv_Area) + C(Neighborhood, '{reference}')"
        cv = fit(frame, formula, folds=5, split="group", split_by="Neighborhood").results.cv
        close(cv.mse, np.mean(squared_errors))


@pytest.mark.parametrize("penalty", ["ridge", "lasso"])
def test_an_alpha_is_chosen_by_the_score_that_is_reported(penalty):
    options = {"folds": 4, "split": "group", "split_by": "g"}
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        results = fit(SITES, "y ~ x * g + h", **options, **{penalty: "auto"}).results
    close(results.traces.penalty.scores.min(), results.cv.mse[0], 1e-7)


def test_on_a_gpu(gpu):
    options = {"folds": 4, "split": "ordered", "sample_weight": "w"}
    on_gpu = fit(SITES, "y ~ x * g", accelerator="cuda", **options).results.cv
    close(on_gpu.mse, fit(SITES, "y ~ x * g", accelerator="cpu", **options).results.cv.mse, 1e-9)


@pytest.mark.slow
def test_two_ranks_beyond_memory():
    SITES.to_parquet("t.parquet", row_group_size=50)
    line = (
        "fit --data.path t.parquet --data.formula y~x+x:g --data.folds 4 --data.split ordered "
        "--data.test_fraction 0 --model.solver analytic --data.memory_mb 0.001 --run_dir run "
        "--trainer.devices 2 --trainer.accelerator cpu"
    )
    finish(start(line))
    close(saved()["cv"]["mse"], check_against_refitting("y ~ x + x:g").cv.mse, 1e-9)
