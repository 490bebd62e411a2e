"""`compare`, from Python and from the command line: its table, warnings, files and figure."""

import json
import re
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread
from scipy import special

import lit_linreg
from lit_linreg import FitWarning, InputError, Table
from lit_linreg.engine.report.finished_runs import gather_runs
from tests.report.parsed_page import Page
from tests.support import ROOT, close, finish, fitted, houses, notes, saved, start

RELEASED = ROOT / "tests" / "formats" / "1"
FIT = "fit --data.path t.csv --data.target price"


def solved(frame=None, target="price", **options):
    """Return a model that was fitted analytically, by default to the prices of `houses()`."""
    return fitted(Table(houses() if frame is None else frame, target, **options), solver="analytic")


@pytest.mark.slow
def test_runs_side_by_side(lit, refused):
    houses().to_csv("t.csv", index=False)
    lit(f"{FIT} --run_dir runs/v9")
    lit(f"{FIT} --data.drop rooms --model.solver analytic --run_dir runs/v10")
    printed = lit("compare runs --figure gaps.png").out
    lines = [line.split() for line in printed.splitlines()]
    assert lines[0] == ["v9", "v10"]
    assert [line for line in lines if line[:1] and line[0].startswith("--")] == [
        ["--model.solver", "sgd", "analytic"],
        ["--data.drop", "none", "rooms"],
    ]
    assert "Warning" not in printed
    assert imread("gaps.png").shape[:2] == (480, 800)
    gaps = gather_runs(["runs/v9"])[0].read_gaps()
    close(gaps[saved("runs/v9")["sgd"]["epochs"]], saved("runs/v9")["gap"], 1e-6)

    lit("compare runs/v9/model.ckpt --output table.csv runs/v10")
    table = pd.read_csv("table.csv", index_col=[0, 1])
    for run in ("v9", "v10"):
        fit = saved(f"runs/{run}")["analytic"]
        close(table.loc["coefficient", run].dropna(), [*fit["bias"], *fit["weight"][0]], 0)
        close(table.loc["se", run].dropna(), [*fit["bias_se"], *fit["weight_se"][0]], 0)
        close(table.loc[("score", "test RMSE"), run], fit["test"]["rmse"][0], 0)

    assert "no such folder" in refused("compare runs/v9 runs/v11")
    assert ".md, .tex, .csv or .html" in refused("compare runs --output table.xlsx")
    assert "overwrite" in refused("compare runs --output runs/v9/coefficients.csv")
    assert "overwrite" in refused("compare runs --output t.csv")
    assert "overwrite" in refused("compare runs --figure runs/v9/figures/gap.png")
    assert "no gap curve" in refused("compare runs/v10 --figure gaps.png")
    assert "RUN" in refused("compare")


def test_a_released_run_is_read_without_torch():
    code = "import sys,lit_linreg.cli;lit_linreg.cli.main();print('torch'in(sys.modules))"
    out = finish(start(f"compare {RELEASED}", [sys.executable, "-c", code])).out
    assert "district[Öst End]" in out
    assert "(7.38)" in out
    assert out.endswith("False\n")


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"seed": 1}, "different rows"),
        ({"split": "ordered"}, "different rows"),
        ({"test_fraction": 0}, "13 test rows against 61 train rows"),
        ({"sample_weight": "w"}, "weights differ"),
        ({"frame": houses()[::-1]}, "different rows"),
        ({"frame": houses().assign(area=lambda f: f.area.mask(f.index == 3))}, "different rows"),
        ({"target": "area"}, "targets are different"),
    ],
)
def test_scores_that_do_not_compare_draw_a_warning(change, why):
    with pytest.warns(FitWarning, match=why):
        comparison = lit_linreg.compare(solved(), solved(**change))
    assert why in " ".join(str(comparison).split())


def test_the_same_test_rows_compare_whatever_was_trained_on():
    models = {"all": solved(), "fewer": solved(val_fraction=0.3, features="area").results}
    comparison = lit_linreg.compare(models)
    assert comparison.warnings == []
    assert comparison.to_frame().loc[("rows", "train rows")].to_dict() == {"all": 48, "fewer": 29}


def test_weights_that_fell_short_are_not_passed_off_as_the_solution():
    model = fitted(Table(houses(), "price"), lr=1e-4, tolerance=0.9)
    with pytest.warns(FitWarning, match="not converged in model 1"):
        frame = lit_linreg.compare([model]).to_frame()
    close(frame.loc["coefficient"].to_numpy()[1:, 0], model.results.sgd.weight[0], 0)
    assert "se" not in frame.index


def test_several_targets_have_a_column_each():
    model = solved(target=["price", "area"])
    frame = lit_linreg.compare(model).to_frame()
    assert list(frame) == ["model 1: price", "model 1: area"]
    close(frame.loc["coefficient"][1:].T, model.results.analytic.weight, 0)


def test_a_quantile_has_its_own_scores_and_a_warning():
    median = fitted(Table(houses(), "price"), solver="analytic", loss="quantile")
    with pytest.warns(FitWarning, match="does not predict the mean"):
        frame = lit_linreg.compare(solved(), median).to_frame()
    assert frame.loc["score", "test pinball loss"].tolist() == [
        None,
        *median.results.analytic.test.pinball,
    ]


def test_a_logarithm_compares_in_its_own_units():
    plain = solved()
    logged = solved(target=None, formula="log(price) ~ area")
    with pytest.warns(FitWarning, match="targets are different"):
        frame = lit_linreg.compare(plain, logged).to_frame()
    expected = [plain.results.analytic.test, logged.results.analytic.original_units["test"]]
    close(frame.loc["score", "unlogged test RMSE"], [each.rmse[0] for each in expected])


def test_an_unidentified_term_has_no_error():
    frame = lit_linreg.compare(solved(houses().eval("twice = 2 * area"))).to_frame()["model 1"]
    assert (frame["se", "area"], frame["coefficient", "twice"]) == ("not identified", "aliased")


def prose(comparison):
    return " ".join(str(comparison).split())


def test_an_error_that_the_summary_withholds_is_withheld(lit):
    model = lit_linreg.fit(houses(), "price ~ C(street)", cluster="street")
    single = houses().assign(rare=lambda f: f.index == 4)
    lit_linreg.fit(single, "price ~ rare", standard_errors="hc1").save("run")
    comparison = lit_linreg.compare({"streets": model, "rare": "run"})
    assert comparison.to_frame().loc[("se", "street[3]"), "streets"] == "withheld"
    assert f"Note: In streets: {notes(model.results)['errors_withheld']}" in prose(comparison)
    assert "Note: In run: " in lit("compare run --output table.csv").prose
    assert pd.read_csv("table.csv").part.iloc[-1] == "note"

    exact = lit_linreg.compare(lit_linreg.fit(houses().eval("price = 2 * area"), "price ~ area"))
    assert exact.to_frame().loc["se"].to_numpy().tolist() == [["withheld"], ["withheld"]]
    assert [note.code for note in exact.notes] == ["exact_fit"]


def test_an_error_that_is_too_small_is_marked():
    frame = houses().assign(treated=lambda f: f.street == 4)
    model = lit_linreg.fit(frame, "price ~ area + treated", cluster="street")
    comparison = lit_linreg.compare(model, lit_linreg.fit(frame, "price ~ area + treated"))
    assert model.results.understated == ["treated"]
    error = model.results.analytic.weight_se[0, 1]
    assert comparison.to_frame().loc[("se", "treated"), "model 1"] == error
    assert re.findall(r"! \((.*?)\)", str(comparison)) == [f"{error:.0f}"]
    assert f"In model 1: {notes(model.results)['errors_too_small']}" in prose(comparison)


def test_levels_that_are_measured_from_different_baselines_draw_a_note():
    frame = houses().assign(sub_district=lambda f: np.where(f.rooms > 3, "a", "b"))
    models = {
        "plain": lit_linreg.fit(frame, "price ~ area + district"),
        "lasso": lit_linreg.fit(frame, "price ~ area + district", lasso=10.0),
        "south": lit_linreg.fit(frame, "price ~ area + C(district, 'South')"),
        "other": lit_linreg.fit(frame, "price ~ 0 + area + sub_district"),
    }
    assert (
        "different baselines: against North in plain; with no reference level in lasso; against "
        "South in south. Compare"
    ) in prose(lit_linreg.compare(models))
    assert lit_linreg.compare(models["plain"], models["plain"], models["other"]).notes == []


def test_huber_has_its_loss_and_its_scale():
    frame = houses()
    model = lit_linreg.fit(frame, "price ~ area", loss="huber")
    table = lit_linreg.compare(lit_linreg.fit(frame, "price ~ area"), model).to_frame()
    (scale,) = model.results.analytic.scale
    residuals = frame.price - np.ravel(model.predict(frame))
    assert table.loc[("fit", "Huber scale")].tolist() == [None, scale]
    loss = scale * (1 + 2 * special.huber(1.35, residuals / scale).mean())
    close(table.loc[("score", "train Huber loss"), "model 2"], loss)


def test_the_data_is_not_overwritten_by_way_of_a_missing_folder():
    houses().to_csv("t.csv", index=False)
    comparison = lit_linreg.compare(lit_linreg.fit("t.csv", "price"))
    with pytest.raises(InputError, match="overwrite"):
        comparison.save("missing/../t.csv")


def damaged_copies(value):
    """Yield copies of a JSON value with one field, at any depth, missing or of each wrong type."""
    yield from (None, True, -1, 1.0, 10**400, "a", [], [1], [[None]], {}, {"a": "b"})
    if isinstance(value, dict):
        for key, entry in value.items():
            yield {name: each for name, each in value.items() if name != key}
            yield from (value | {key: each} for each in damaged_copies(entry))
    elif isinstance(value, list) and value:
        yield value[:-1]
        yield from ([each, *value[1:]] for each in damaged_copies(value[0]))


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
def test_a_damaged_field_is_refused_or_harmless():
    frame = houses().eval("twice = 2 * area")
    options = {"loss": "quantile", "folds": 2, "test_fraction": 0.2}
    model = lit_linreg.fit(frame, "log(price) ~ area + twice + district", **options)
    results = model.results.to_dict()
    results["sgd"] = saved(RELEASED)["sgd"] | {"weight": results["analytic"]["weight"]}
    Path("run").mkdir()
    refusals = []
    for damaged in damaged_copies(results | {"converged": True}):
        Path("run/results.json").write_text(json.dumps(damaged))
        try:
            str(lit_linreg.compare("run", model))
        except InputError as error:
            refusals.append(str(error))
    assert all(refusal.startswith("run") for refusal in refusals)
    for fault in ("rows.test is not a count.", "analytic.weight[0] has length 3, and not 4."):
        assert any(refusal.endswith(fault) for refusal in refusals)


def test_what_is_no_run_is_refused(tmp_path):
    (tmp_path / "results.json").write_text('{"format": 1, "targets": [')
    with pytest.raises(InputError, match="incomplete"):
        lit_linreg.compare(tmp_path)
    with pytest.raises(InputError, match="no results"):
        lit_linreg.compare(np.zeros(3))


def test_names_stay_text(tmp_path):
    name = "=1+1 <script>|$x_1$ \\input{a}"
    comparison = lit_linreg.compare({name: solved(houses().rename(columns={"area": name}))})
    for suffix in ("csv", "html", "md", "tex"):
        comparison.save(f"table.{suffix}")
    table = pd.read_csv("table.csv")
    assert table.columns[2] == table.name[3] == f"'{name}"
    assert Page(name="table.html").texts.count(name) == 2
    for suffix in ("html", "md", "tex"):
        assert "<script" not in (tmp_path / f"table.{suffix}").read_text(encoding="utf-8")
