"""Targets of classes, from tables and arrays, against scikit-learn's `RidgeClassifier`."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import RidgeClassifier
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lit_linreg
from lit_linreg import Arrays, FitWarning, InputError, LinearRegression, Table
from tests.report.parsed_page import Page
from tests.support import analytic, close, finish, fitted, notes, saved, start, trainer

FEATURES = ["a", "b", "c"]
NAMES = np.array(["cat", "dog", "emu", "fox", "gnu"])
ORDERED = {"split": "ordered", "test_fraction": 0.25}


def animals(classes=3, rows=120, seed=0):
    """Return a frame in which `species` depends on a, b and c, with sample weights `w`."""
    random = np.random.default_rng(seed)
    codes = random.integers(classes, size=rows)
    x = random.normal(size=(classes, 3))[codes] + random.normal(size=(rows, 3))
    frame = pd.DataFrame(x, columns=FEATURES)
    return frame.assign(species=NAMES[codes], w=random.uniform(0.5, 2, rows))


def decision_function(scores):
    """Convert scores of 0/1 indicators to those of scikit-learn, whose indicators are -1 and 1."""
    signed = 2 * np.asarray(scores) - 1
    return signed[:, 1] if signed.shape[1] == 2 else signed


@pytest.mark.parametrize("classes", [2, 5])
@pytest.mark.parametrize("form", ["target", "formula", "arrays"])
def test_predictions_scores_and_accuracy_are_those_of_scikit_learn(classes, form):
    frame = animals(classes)
    train = frame[:90]
    reference = RidgeClassifier(alpha=3).fit(train[FEATURES], train.species, train.w)
    options = {"ridge": 3, **ORDERED}
    if form == "arrays":
        model = lit_linreg.fit(frame[FEATURES], frame.species, sample_weight=frame.w, **options)
    else:
        target = "species" if form == "target" else "species ~ a + b + c"
        model = lit_linreg.fit(frame, target, sample_weight="w", **options)
    name = "y" if form == "arrays" else "species"
    assert model.results.targets == [f"{name}[{each}]" for each in NAMES[:classes]]

    predicted = model.predict(frame.drop(columns="species"))
    assert list(predicted[f"predicted_{name}"]) == list(reference.predict(frame[FEATURES]))
    scores = predicted[[f"predicted_{target}" for target in model.results.targets]]
    close(decision_function(scores), reference.decision_function(frame[FEATURES]), atol=1e-12)
    for split, rows in {"train": train, "test": frame[90:]}.items():
        accuracy = getattr(model.results.analytic, split).accuracy
        close(accuracy, reference.score(rows[FEATURES], rows.species, rows.w))
    shares = train.groupby("species").w.sum() / train.w.sum()
    close(model.results.baseline.train.accuracy, shares.max())


@pytest.mark.parametrize("solver", ["analytic", "sgd"])
def test_wide_sparse_rows_agree_with_scikit_learn(solver):
    random = np.random.default_rng(1)
    x = scipy.sparse.random_array((80, 6000), density=0.02, format="csr", random_state=random)
    y = random.integers(3, size=80) * 10
    reference = RidgeClassifier(alpha=2).fit(x[:60].toarray(), y[:60])
    model = lit_linreg.fit(x, y, classes=True, ridge=2, solver=solver, **ORDERED)
    predicted = model.predict(x)
    assert list(predicted.predicted_y) == list(reference.predict(x))
    close(decision_function(predicted.iloc[:, 1:]), reference.decision_function(x), atol=1e-4)
    close(model.results.analytic.test.accuracy, reference.score(x[60:], y[60:]))


def test_solve_returns_the_classes_of_the_rows_that_have_weight():
    frame = animals(4)
    weight = frame.w.where(frame.species != "dog", 0)
    solution = lit_linreg.solve(frame[FEATURES], list(frame.species), sample_weight=weight, ridge=1)
    kept = frame[weight > 0]
    reference = RidgeClassifier().fit(kept[FEATURES], kept.species, kept.w)
    assert solution.classes == ["cat", "emu", "fox"]
    close(2 * solution.weight, reference.coef_)
    close(2 * solution.bias - 1, reference.intercept_)


def test_auto_ridge_gives_all_classes_the_alpha_with_the_best_mean_score():
    frame = animals(5, rows=60)
    x = frame[FEATURES].to_numpy()
    indicators = pd.get_dummies(frame.species).to_numpy(float)
    options = {"ridge": "auto", "split": "ordered", "val_fraction": 0.5}
    with pytest.warns(FitWarning, match="best ridge alpha .* that was tried"):
        assert len(set(lit_linreg.fit(x, indicators, **options).results.ridge)) > 1
    (alpha,) = set(lit_linreg.fit(x, list(frame.species), **options).results.ridge)

    def validation_error(alpha):
        reference = RidgeClassifier(alpha).fit(x[:30], frame.species[:30])
        return np.square(reference.decision_function(x[30:]) - (2 * indicators[30:] - 1)).mean()

    alphas = alpha * 10 ** (np.arange(-10, 11) / 10)
    assert min(alphas, key=validation_error) == alpha


def test_cross_validated_accuracy_pools_the_folds():
    frame = animals()
    model = lit_linreg.fit(frame, "species", drop="w", ridge=1, folds=3, split="ordered")
    accuracies = []
    for held_out in np.split(np.arange(120), 3):
        train = frame.drop(held_out)
        reference = RidgeClassifier().fit(train[FEATURES], train.species)
        accuracies.append(reference.score(frame[FEATURES].loc[held_out], frame.species[held_out]))
    cv = model.results.to_dict()["cv"]
    close([fold["accuracy"] for fold in cv["per_fold"]], accuracies)
    close(cv["accuracy"], np.mean(accuracies))


def test_absorbed_effects_score_as_their_dummies_do():
    frame = animals().assign(site=np.tile(list("pqr"), 40))
    absorbed = lit_linreg.fit(frame, "species ~ a + b | site", **ORDERED)
    dummies = lit_linreg.fit(frame, "species ~ a + b + site", **ORDERED)
    assert absorbed.results.analytic.test.accuracy == dummies.results.analytic.test.accuracy
    assert absorbed.predict(frame).predicted_species.equals(
        dummies.predict(frame).predicted_species
    )


@pytest.mark.parametrize("form", ["table", "arrays"])
def test_a_class_that_only_held_out_rows_have_counts_as_wrong(form):
    frame = animals()
    frame.loc[110:, "species"] = "ant"
    data = Table(frame, "species", FEATURES, **ORDERED)
    if form == "arrays":
        data = Arrays(frame[FEATURES], frame.species, **ORDERED)
    results = analytic(data, ridge=1)
    reference = RidgeClassifier().fit(frame[FEATURES][:90], frame.species[:90])
    assert len(results.targets) == 3
    assert "the class of 10 rows" in notes(results)["unseen_classes"]
    close(results.analytic.test.accuracy, reference.score(frame[FEATURES][90:], frame.species[90:]))


def test_a_model_scores_new_arrays_by_its_own_classes():
    frame = animals()
    model = fitted(Arrays(frame[FEATURES], frame.species, test_fraction=0), solver="analytic")
    emus = frame[frame.species == "emu"]
    (scores,) = trainer().test(model, Arrays(emus[FEATURES], emus.species), verbose=False)
    expected = (model.predict(emus).predicted_y == "emu").mean()
    close(scores["test/accuracy"], expected)
    with pytest.raises(InputError, match="predicts classes"):
        trainer().test(model, Arrays(frame[FEATURES], frame.w))


def test_rows_without_a_class_are_dropped_and_rows_without_features_get_none():
    frame = animals()
    frame.loc[:4, "species"] = None
    model = lit_linreg.fit(frame, "species", drop="w")
    assert model.results.rows["dropped"] == 5
    close(
        model.results.analytic.weight,
        lit_linreg.solve(frame[FEATURES][5:], frame.species[5:]).weight,
    )
    frame.loc[1, "a"] = np.nan
    with pytest.warns(FitWarning, match="There is no prediction for 1 row"):
        assert list(model.predict(frame).predicted_species.isna()[:3]) == [False, True, False]
    with pytest.raises(InputError, match=r"y\[0\] is missing"):
        lit_linreg.solve(frame.b, frame.species)


@pytest.mark.parametrize(
    "values", [[10, 9, 2], [0.5, 1.0, 2.5], [True, False], ["007", "7", "12"], ["3 kg", "5 kg"]]
)
@pytest.mark.parametrize("form", ["frame", "file", "arrays"])
def test_declared_classes_are_predicted_as_they_were_given(values, form):
    frame = pd.DataFrame(np.tile(np.eye(len(values)), (4, 1))).add_prefix("x")
    y = pd.Series(values * 4)
    frame.assign(y=y).to_csv("t.csv", index=False)
    if form == "arrays":
        model = lit_linreg.fit(frame, y, classes=True, ridge=0.1)
    else:
        data = "t.csv" if form == "file" else frame.assign(y=y)
        model = lit_linreg.fit(data, "y", categorical="y", ridge=0.1)
    assert model.results.analytic.train.accuracy == 1
    assert model.predict(frame).predicted_y.tolist() == y.tolist()


@pytest.mark.parametrize(
    "cells",
    [
        ["3 kg", "5 kg"],
        ["1.5", "2.5", "3", "unknown"],
        ["low", "high", "mid", "7"],
        ["low", "high", "<0.5"],
        ["USD 12.50", "USD 3.20"],
        ["Jan 5, 2024", "Feb 7, 2024"],
        ["true", "false", "maybe"],
    ],
)
def test_cells_that_look_like_quantities_never_become_classes(cells):
    frame = animals().assign(species=np.resize(cells, 120))
    frame.to_csv("t.csv", index=False)
    for data in ("t.csv", frame.astype({"species": "category"})):
        for target in ("species", "species ~ a"):
            with pytest.raises(InputError, match="species"):
                lit_linreg.fit(data, target)
    with pytest.raises(InputError, match="y must hold"):
        lit_linreg.fit(frame[FEATURES], frame.species)


def test_numbers_and_truth_values_stay_a_regression():
    frame = animals()
    number = (frame.species == "cat").astype(int)
    for y in (number, number.astype(bool), number.astype("category"), number.astype(str)):
        for model in (lit_linreg.fit(frame.assign(y=y), "y ~ a"), lit_linreg.fit(frame.a, y)):
            assert model.results.targets == ["y"]
            assert "classes" not in model.fitted_schema.to_dict()
    with pytest.warns(FitWarning, match="y is fitted as numbers"):
        lit_linreg.fit(frame.assign(y=number.astype("category")), "y ~ a", categorical="y")


def test_a_target_of_names_draws_a_warning():
    frame = animals(rows=20).assign(species=[f"USD {amount}" for amount in range(20)])
    with pytest.warns(FitWarning, match="20 of its 20 values occur only once"):
        lit_linreg.fit(frame, "species")


def test_a_class_that_spells_missing_draws_a_warning():
    frame = animals()
    frame.loc[:4, "species"] = "nan"
    for data, target in [(frame, "species"), (frame[FEATURES], frame.species)]:
        with pytest.warns(FitWarning, match="If it means missing"):
            lit_linreg.fit(data, target)


def test_what_cannot_go_with_classes_is_refused():
    frame = animals()
    x = frame[FEATURES]
    many = pd.DataFrame({"a": np.arange(2002.0), "y": [f"k{row // 2}" for row in range(2002)]})
    cases = [
        ("at least two classes", frame.assign(species="cat"), "species", {}),
        ("at least two classes", x, ["cat"] * 120, {}),
        ("at most 1,000 classes", many, "y", {}),
        ("at most 1,000 classes", many[["a"]], many.y, {}),
        ("the only target", frame, ["species", "w"], {}),
        ("the only target", frame, "cbind(species, w) ~ a", {}),
        ("one dense column", x, frame[["species", "species"]], {}),
        ('only with loss="mse"', frame, "species", {"loss": "huber"}),
        ('only with loss="mse"', x, frame.species, {"loss": "quantile"}),
        ("categorical=", frame, "w", {"classes": True}),
        ("True or False", x, frame.species, {"classes": ["cat", "dog"]}),
        ("mixes text", x, pd.Series(["cat", 1] * 60), {"classes": True}),
    ]
    for message, data, target, options in cases:
        with pytest.raises(InputError, match=message):
            lit_linreg.fit(data, target, **options)
    with pytest.raises(InputError, match="interval= is for a target of numbers"):
        lit_linreg.fit(frame, "species").predict(frame, interval=0.9)


def test_a_hook_cannot_change_the_indicators():
    class Smoothed(Table):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch._replace(y=0.9 * batch.y + 0.1 / 3)

    with pytest.raises(InputError, match="a hook may change only the terms"):
        fitted(Smoothed(animals(), "species"))


def test_a_fit_resumes(lit):
    animals().to_csv("t.csv", index=False)
    line = "fit --data.path t.csv --data.target species --run_dir run"
    lit(f"{line} --trainer.max_epochs 1")
    lit("fit --ckpt_path run/model.ckpt --trainer.max_epochs 50 --run_dir more")
    results = saved("more")
    assert results["converged"]
    assert results["sgd"]["test"]["accuracy"] == results["analytic"]["test"]["accuracy"]


def test_every_command_reports_the_accuracy(lit, refused):
    frame = animals()
    frame.to_csv("t.csv", index=False)
    line = "fit --data.path t.csv --data.target species --data.drop w --data.split ordered"
    summary = lit(f"{line} --model.ridge 1 --run_dir run").out
    reference = RidgeClassifier().fit(frame[FEATURES][:96], frame.species[:96])
    accuracy = reference.score(frame[FEATURES][96:], frame.species[96:])

    close(saved()["sgd"]["test"]["accuracy"], accuracy)
    assert f"{accuracy:.2%}" in summary
    assert f"accuracy of {accuracy:.1%}" in Page("run").first_screen
    close(EventAccumulator("run").Reload().Scalars("test/accuracy")[-1].value, accuracy, 1e-6)
    assert saved(name="model.json")["classes"] == {"name": "species", "values": list(NAMES[:3])}
    assert "test accuracy" in lit("compare run").out

    checkpoint = "--ckpt_path run/model.ckpt"
    assert f"Accuracy: {accuracy:.2%}" in lit(f"test {checkpoint} --output scores.json").out
    close(json.loads(Path("scores.json").read_text())["accuracy"], accuracy)
    lit(f"predict {checkpoint} --output p.csv")
    assert list(pd.read_csv("p.csv").predicted_species) == list(reference.predict(frame[FEATURES]))
    assert "predicted_species is not a column of numbers" in refused(
        f"predict {checkpoint} --output p.npy"
    )
    assert LinearRegression.load_from_checkpoint("run/model.ckpt").fitted_schema.needs_format_3


@pytest.mark.parametrize("holds", ["text", "numbers"])
def test_a_npy_file_of_classes(lit, holds):
    frame = animals()
    y = frame.species.to_numpy(str) if holds == "text" else frame.species.factorize()[0]
    np.save("x.npy", frame[FEATURES].to_numpy())
    np.save("y.npy", y)
    declared = "" if holds == "text" else "--data.categorical y"
    lit(
        f"fit --data.path x.npy --data.target y.npy {declared} --model.solver analytic "
        "--model.ridge 1 --data.split ordered --run_dir run"
    )
    reference = RidgeClassifier().fit(frame[FEATURES][:96], y[:96])
    accuracy = reference.score(frame[FEATURES][96:], y[96:])
    assert f"Accuracy: {accuracy:.2%}" in lit("test --ckpt_path run/model.ckpt").out
    lit("predict --ckpt_path run/model.ckpt --output p.csv")
    assert list(pd.read_csv("p.csv").predicted_y) == list(reference.predict(frame[FEATURES]))


def test_a_wide_sparse_file_with_a_file_of_words(lit):
    random = np.random.default_rng(2)
    x = scipy.sparse.random_array((50, 6000), density=0.02, format="csr", random_state=random)
    y = NAMES[random.integers(3, size=50)]
    scipy.sparse.save_npz("x.npz", x)
    np.save("y.npy", y)
    line = "fit --data.path x.npz --data.target y.npy --data.test_fraction 0 --model.ridge 1"
    lit(f"{line} --model.solver analytic --run_dir run")
    lit("predict --ckpt_path run/model.ckpt --output p.csv")
    reference = RidgeClassifier().fit(x.toarray(), y)
    predicted = pd.read_csv("p.csv")
    assert list(predicted.predicted_y) == list(reference.predict(x))
    close(decision_function(predicted.iloc[:, 1:]), reference.decision_function(x), atol=1e-6)
    assert (
        "Accuracy: 100.00%"
        in lit("test --ckpt_path run/model.ckpt --data.path x.npz --data.target y.npy").out
    )


def test_classes_on_a_gpu(gpu):
    frame = animals()
    on_cpu, on_gpu = (
        lit_linreg.fit(frame, "species", accelerator=name, solver="sgd", **ORDERED)
        for name in ("cpu", "cuda")
    )
    close(on_gpu.results.sgd.test.accuracy, on_cpu.results.analytic.test.accuracy)


@pytest.mark.slow
def test_two_ranks_that_each_see_some_classes_agree_with_scikit_learn():
    frame = animals(5).sort_values("species")
    frame.to_parquet("t.parquet", row_group_size=20)
    line = (
        "fit --data.path t.parquet --data.target species --data.sample_weight w --model.ridge 1 "
        "--data.test_fraction 0 --data.memory_mb 0.001 --model.solver analytic --run_dir run "
        "--trainer.devices 2 --trainer.accelerator cpu"
    )
    finish(start(line))
    reference = RidgeClassifier().fit(frame[FEATURES], frame.species, frame.w)
    fit = saved()["analytic"]
    close(2 * np.array(fit["weight"]), reference.coef_)
    close(fit["train"]["accuracy"], reference.score(frame[FEATURES], frame.species, frame.w))
