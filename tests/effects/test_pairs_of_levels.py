"""Effects of pairs, `a^b`, are those of a column that holds each pair as one label."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

from lit_linreg import FitWarning, InputError, LinearRegression, fit
from lit_linreg.engine.terms.ids import Ids, Pairs, unpack_ids
from tests.support import close, notes, saved


def panel(rows=240, seed=0):
    """Return rows whose target has an effect for each state and year, which `pair` joins."""
    draw = np.random.default_rng(seed)
    state = draw.integers(0, 6, rows)
    year = draw.integers(0, 4, rows)
    x = draw.normal(size=rows) + np.sin(state * year)
    frame = pd.DataFrame({"state": [f"s{each}" for each in state], "year": 2000 + year, "x": x})
    frame["sector"] = draw.choice(["farm", "mine"], rows)
    frame["y"] = 2 * x + 3 * np.sin(state * year) + draw.normal(size=rows)
    return frame.assign(pair=frame.state + "/" + frame.year.astype(str))


@pytest.mark.parametrize(
    ("effects", "dummies"),
    [
        ("state^year", "C(pair)"),
        ("state:year + year^state", "C(pair)"),
        ("sector + state^year", "sector + C(pair)"),
        ("state + state^year", "C(pair)"),
        ("state^year^sector", "C(pair + sector)"),
    ],
)
def test_pairs_equal_their_dummies(effects, dummies):
    frame = panel()
    model = fit(frame, f"y ~ x | {effects}")
    theirs = smf.ols(f"y ~ x + {dummies}", frame).fit()
    close(model.results.to_dict()["analytic"]["weight"], [[theirs.params["x"]]])
    close(model.results.to_dict()["analytic"]["weight_se"], [[theirs.bse["x"]]])
    close(model.predict(frame).predicted_y, theirs.fittedvalues, 1e-9)


@pytest.mark.parametrize("cluster", ["state", "sector", "year^state", "state:year,sector"])
def test_clustered_errors_count_nested_pairs_as_for_one_column(cluster):
    frame = panel()
    joined = cluster.replace("year^state", "pair").replace("state:year", "pair")
    ours = fit(frame, "y ~ x | state^year", cluster=cluster).results.to_dict()["analytic"]
    expected = fit(frame, "y ~ x | pair", cluster=joined).results.to_dict()["analytic"]
    close(ours["weight_se"], expected["weight_se"])
    assert ours["clusters"] == expected["clusters"]


def test_the_option_takes_pairs_unless_a_column_has_the_name():
    frame = panel().drop(columns=["pair", "sector"])
    model = fit(frame, "y", absorb="state:year")
    assert model.results.absorbed == {"state^year": 24}
    assert model.fitted_schema.terms == ["x"]
    frame["state^year"] = frame.state
    assert fit(frame, "y ~ x", absorb="state^year").results.absorbed == {"state^year": 6}
    with pytest.raises(InputError, match="both a column and a pair"):
        fit(frame, "y ~ x | state^year + `state^year`")
    with pytest.raises(InputError, match=r"no column 'yaer' \(absorb=\)"):
        fit(frame, "y ~ x", absorb="state^yaer")


def test_each_part_is_read_as_its_own_column_is(lit):
    rows = ["a_b,c,1", "a_b,c,3", "a,b_c,11", "a,b_c,13", "1,^,20", "1.0,^,22", "1^,,99", "1^,k,30"]
    Path("t.csv").write_text("\n".join(["a,b,y", *rows]))
    lit("fit --data.path t.csv --data.test_fraction 0 --run_dir run --data.formula", "y ~ 1 | a^b")
    effects = pd.read_csv("run/effects.csv")
    assert set(effects.column) == {"a^b"}
    means = dict(zip(effects.level, effects.effect + saved(name="model.json")["bias"], strict=True))
    assert means == pytest.approx({"a_b^c": 2, "a^b_c": 12, r"1^\^": 21, r"1\^^k": 30}, abs=1e-3)
    assert saved(name="model.json")["pairs"] == {"a^b": ["a", "b"]}
    assert saved(name="model.json")["format"] == 3


def test_a_missing_part_drops_the_row_and_leaves_it_unpredicted():
    frame = panel().astype({"year": object})
    frame.loc[:2, "year"] = "NA"
    frame.loc[3:4, "state"] = None
    model = fit(frame, "y ~ x | sector + state^year", cluster="state")
    theirs = smf.ols("y ~ x + sector + C(pair)", frame[5:]).fit()
    assert notes(model.results)["rows_dropped"].endswith("missing values: year (3), state (2).")
    assert "level_named_missing" not in notes(model.results)
    with pytest.warns(FitWarning, match="There is no prediction for 5 rows"):
        predicted = model.predict(frame).predicted_y
    assert predicted[:5].isna().all()
    close(predicted[5:], theirs.fittedvalues, 1e-9)
    with pytest.warns(FitWarning, match="There is no prediction for 5 rows"):
        assert model.predict(frame[:5]).predicted_y.isna().all()


def test_a_loaded_model_finds_respelled_pairs_and_warns_of_new_ones():
    frame = panel()
    train = frame[frame.pair != "s1/2002"]
    fit(train, "y ~ x | state^year^sector").save("run")
    model = LinearRegression.load_from_checkpoint("run/model.ckpt")
    theirs = smf.ols("y ~ x + C(pair + sector)", train).fit()
    new = frame[frame.state != "s0"].astype({"year": float})[::-1]
    with pytest.warns(FitWarning, match=r"state\^year\^sector \(2 levels: s1\^2002\^farm"):
        predicted = model.predict(new).predicted_y
    is_seen = new.pair != "s1/2002"
    close(predicted[is_seen], theirs.predict(new[is_seen]), 1e-9)
    unseen = new.x[~is_seen]
    close(predicted[~is_seen], train.y.mean() + theirs.params["x"] * (unseen - train.x.mean()))


def test_a_given_test_table_is_scored_with_cached_pairs(lit):
    frame = panel()
    test = panel(rows=40, seed=1)
    frame.to_csv("t.csv", index=False)
    test.to_csv("test.csv", index=False)
    theirs = smf.ols("y ~ x + C(pair)", frame).fit()
    flags = "--data.path t.csv --data.test_path test.csv --data.formula y~x|state^year"
    for run in ("first", "second"):
        lit(f"fit {flags} --data.memory_mb 0.001 --data.cache_dir cache --run_dir {run}")
        close(
            saved(run)["analytic"]["test"]["mse"], [(test.y - theirs.predict(test)).pow(2).mean()]
        )
    assert list(Path("cache").iterdir())
    assert Path("first/effects.csv").read_text().count("s3^2001") == 1
    assert pd.read_csv("first/effects.csv").level.equals(pd.read_csv("second/effects.csv").level)


def test_pairs_of_many_levels_do_not_overflow_and_survive_packing():
    ids = Ids(np.arange(100_000), np.array(["z"], object))
    keys = Ids(np.array([5, 100_001 * 100_000 + 7]), np.empty(0, object))
    pairs = unpack_ids(Pairs(first=ids, second=ids, keys=keys).packed)
    assert pairs.names().to_pylist() == ["0^5", "z^7"]
    assert pairs.find(np.int32([100_000, 0, 0]), np.int32([7, 5, 6])).tolist() == [1, 0, -1]
