import warnings

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from sklearn.linear_model import Ridge

import lit_linreg
from lit_linreg import Arrays, FitWarning, InputError, LinearRegression, Table
from tests.support import agree, close, houses, notes, predictions, saved, trainer, with_bias

RICH = (
    "log(price) ~ ns(area, 3) + poly(rooms, 2):C(district, 'South') + weekday(sold) + C(w)"
    " + I(street > 4 or district == 'North')"
)


def fit(frame, formula, **options):
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return lit_linreg.fit(frame, formula, **options)


def quietly(method, *args, **options):
    with warnings.catch_warnings(action="ignore", category=FitWarning):
        return method(*args, **options)


def test_the_names_of_terms():
    formula = "log(PRICE) ~ log(area) * C(district, 'South') + rooms^2 + ns(street, 2) + C(w)"
    results = fit(houses(), formula).results
    assert results.targets == ["log(price)"]
    assert results.terms == [
        *("log(area)", "district[North]", "district[Öst End]", "rooms^2"),
        *("ns(street,2)[1]", "ns(street,2)[2]", "w[2]", "w[3]"),
        *("log(area):district[North]", "log(area):district[Öst End]"),
    ]
    assert results.reference_levels == {"district": "South", "w": "1"}


def test_a_dot_is_the_columns_that_have_no_other_part():
    frame = houses().assign(id=range(61), empty=np.nan, note=[f"n{row}" for row in range(61)])
    options = {"sample_weight": "w", "cluster": "street", "drop": "sold"}
    by_formula = fit(frame, "price ~ .", **options)
    by_name = fit(frame, "price", **options)
    agree(by_name.results.to_dict(), by_formula.results.to_dict())
    assert notes(by_formula.results).keys() == notes(by_name.results).keys()
    frame.loc[:9, "area"] = np.nan  # a column that is taken out costs no rows, and is not needed
    model = fit(frame, "price ~ . - area - note + id", **options)
    assert model.results.rows["train"] == 61
    assert list(model.results.columns) == ["rooms", "district", "id"]


def test_a_column_may_be_in_the_target_the_terms_and_the_weights():
    frame = houses()
    fitted = fit(frame, "I(price / area) ~ area + w", sample_weight="w").results.analytic
    close(
        with_bias(fitted),
        smf.wls("I(price / area) ~ area + w", frame, weights=frame.w).fit().params,
    )


def test_the_chance_of_a_label_leaves_out_rows_without_one():
    frame = houses()
    frame.loc[:4, "district"] = None
    results = fit(frame, "I(district == 'South') ~ area").results
    assert results.rows["dropped"] == 5
    known = frame[5:].assign(south=lambda rows: 1 * (rows.district == "South"))
    close(with_bias(results.analytic), smf.ols("south ~ area", known).fit().params)


def test_a_target_with_a_tilde_is_a_column_if_there_is_one():
    frame = houses().rename(columns={"price": "price ~ area"})
    assert fit(frame, "price ~ area").results.formula is None


def test_nothing_is_learned_from_held_out_rows():
    frame = houses(100)
    frame.loc[80:, ["area", "rooms", "w"]] *= 7
    whole = fit(frame, RICH, split="ordered", test_fraction=0.2)
    assert whole.schema == fit(frame[:80], RICH).schema
    assert "w (20 rows: 7, 14, 21)" in notes(whole.results)["unseen_levels"]


def test_one_row_is_predicted_as_among_many():
    frame = houses(200)
    model = fit(frame, RICH)
    new = frame.drop(columns="price")[:12]
    many = quietly(model.predict, new, interval=0.9)
    singly = pd.concat(
        quietly(model.predict, new[row : row + 1], interval=0.9) for row in range(12)
    )
    close(singly, many, 1e-13)
    layer = model.to_linear()
    close(layer(torch.tensor(model.to_terms(new).to_numpy())).detach(), many.iloc[:, :1], 1e-12)


def test_a_missing_value_gives_no_prediction_or_takes_the_mean():
    frame = houses(200)
    model = fit(frame, RICH)
    columns = ["area", "rooms", "sold", "w", "street"]
    new = frame[frame.district == "North"][:6].reset_index(drop=True).astype({"street": float})
    for row, column in enumerate(columns):
        new[column] = new[column].mask(new.index == row)
    with pytest.warns(FitWarning, match="There is no prediction for 5 rows"):
        assert model.predict(new).predicted_price.isna().tolist() == [True] * 5 + [False]
    filled = new.fillna(frame[columns].mean().to_dict() | {"sold": frame.sold.mean().floor("s")})
    close(quietly(model.predict, new, missing="mean"), quietly(model.predict, filled))


def test_an_unseen_level_takes_the_average_effect():
    frame = houses(200)
    model = fit(frame, "price ~ area * C(rooms)")
    known = quietly(model.predict, pd.DataFrame({"area": 1500, "rooms": frame.rooms}))
    with pytest.warns(FitWarning, match=r"rooms \(2 rows: 2.5, 9\)"):
        unseen = model.predict(pd.DataFrame({"area": 1500, "rooms": [9, 2.5]}))
    close(unseen, known.predicted_price.mean())


@pytest.mark.parametrize(("function", "shift"), [("log", 0), ("log1p", 1)])
def test_a_logarithm_is_predicted_in_its_own_units(function, shift):
    frame = houses().assign(price=lambda rows: rows.price / 1e5)
    model = fit(frame, f"cbind(rooms, {function}(price)) ~ area")
    reference = smf.ols(f"np.{function}(price) ~ area", frame).fit()
    expected = reference.get_prediction(frame)
    predicted = model.predict(frame[["area"]], interval=0.8)
    assert list(predicted)[::3] == [
        f"predicted_{n}" for n in ("rooms", f"{function}(price)", "price")
    ]
    mean = np.exp(expected.predicted_mean) * np.exp(reference.resid).mean() - shift
    close(predicted.predicted_price, mean)
    ends = np.exp(expected.conf_int(obs=True, alpha=0.2)) - shift
    close(predicted[["lower_price", "upper_price"]], ends)


def test_a_bare_trainer_has_no_smearing_and_says_so():
    model = LinearRegression(solver="analytic")
    trainer().fit(model, Table(houses(), formula="log(price) ~ area"))
    with pytest.warns(FitWarning, match="AnalyticSolution"):
        assert list(model.predict(houses())) == ["predicted_log(price)"]
    with pytest.raises(InputError, match="needs a Table"):
        predictions(model, Arrays(np.ones((5, 1)), np.ones(5)))


def test_no_bias_by_the_formula_or_by_the_option():
    frame = houses()
    expected = smf.ols("price ~ 0 + district + area", frame).fit().params
    for formula, options in (("0 + district + area", {}), ("district + area", {"bias": False})):
        results = fit(frame, f"price ~ {formula}", solver="sgd", **options).results
        assert results.converged
        assert not results.has_bias
        close(results.analytic.weight[0], expected)


def test_under_a_penalty_every_level_has_a_term():
    frame = houses()
    dummies = pd.get_dummies(frame.district, dtype=float).to_numpy()
    x = np.column_stack([frame.rooms, dummies, dummies * frame[["rooms"]].to_numpy()])
    results = fit(frame, "price ~ rooms * district", ridge=2.0).results
    close(results.analytic.weight[0], Ridge(2.0).fit(x, frame.price).coef_, 1e-9)


def test_a_level_that_r_loses_draws_a_note():
    lossy = "price ~ area:rooms + area:district"
    assert "add area to" in notes(fit(houses(), lossy).results)["margin_missing"]
    assert "margin_missing" not in notes(fit(houses(), f"{lossy} + area").results)
    assert "margin_missing" not in notes(fit(houses(), lossy, ridge=1).results)


def test_times_with_an_offset_draw_a_note():
    times = pd.date_range("2024-03-01", periods=61, freq="6h")
    assert (
        fit(houses().assign(sold=times), "price ~ hour(sold)").results.terms[0] == "hour(sold)[6]"
    )
    for sold in (times.tz_localize("Asia/Tokyo"), times.strftime("%Y-%m-%d %H:%M:%S+09:00")):
        assert "calendar_in_utc" in notes(
            fit(houses().assign(sold=sold), "price ~ hour(sold)").results
        )


@pytest.mark.parametrize(
    ("formula", "options", "expected"),
    [
        ("price ~ rooms + aera", {}, ["rooms + »aera«", "Did you mean 'area'?"]),
        ("price ~ lot-size", {}, ["»lot«", "`lot-size`"]),
        ("price ~ C(district, South)", {}, ["»South«", "quotes"]),
        ("price ~ C(district, 'south')", {}, ["Did you mean 'South'?"]),
        ("price ~ I(district == 'Suoth')", {}, ["Did you mean 'South'?"]),
        ("I(district == 'Suoth') ~ area", {}, ["Did you mean 'South'?"]),
        ("price ~ log(street)", {}, ["'street', data row 8:", "'street > 0'", "log1p"]),
        ("log(street) ~ area", {}, ["'street', data row 8:", "logarithm of 0"]),
        ("price ~ I(log(street) > 1)", {}, ["data row 8:", "logarithm of 0"]),
        ("price ~ poly(sqrt(street - 1), 2)", {}, ["data row 8:", "square root of -1"]),
        ("price ~ I(area / street)", {}, ["'street', data row 8:", "'street != 0'"]),
        ("price ~ exp(area)", {}, ["data row 1:", "larger than"]),
        ("price ~ poly(w, 3)", {}, ["4 different values", "have only 3"]),
        ("price ~ ns(street > 0, 3)", {}, ["cannot place its knots"]),
        ("price ~ C(area):C(sold):district", {}, ["(dense) fit allows at most 5,000"]),
        ("price ~ area", {"drop": "area"}, ["»area«", "drop="]),
        ("price ~ area", {"features": "rooms"}, ["leave out"]),
        ("price ~ area", {"sample_weight": "price"}, ["both target= and sample_weight="]),
        ("price ~ area + empty", {}, ["missing values, in empty"]),
        ("price ~ 0", {}, ["no terms"]),
    ],
)
def test_refusals(formula, options, expected):
    frame = houses().assign(street=np.arange(-7, 54) % 30, empty=np.nan, **{"lot-size": 1.0})
    with pytest.raises(InputError) as refusal:
        lit_linreg.fit(frame, formula, **options)
    assert [text for text in expected if text not in str(refusal.value)] == [], refusal.value


def test_a_mistake_is_refused_before_the_table_is_read(refused):
    assert "»)«" in refused("fit --data.path absent.csv --data.formula", "y ~ x)")


def test_a_new_row_outside_the_logarithm_is_refused():
    model = fit(houses(), "price ~ log(area)")
    with pytest.raises(InputError, match=r"data row 2: '-5' .* empty it"):
        model.predict(pd.DataFrame({"area": [1000, -5]}))


@pytest.mark.slow
def test_a_run_through_its_life(lit, refused):
    """A run that is cached on disk is stopped, resumed, repeated from its config, and scored."""
    frame = houses(300).replace({"district": {"Öst End": "a: b #1"}})
    frame.to_csv("t.csv", index=False)
    flags = ["--data.formula", f"{RICH} + area: rooms", "--data.where=district != 'a: b #1'"]
    first = "fit --data.path t.csv --data.memory_mb 0.001 --data.cache_dir kept"
    lit(f"{first} --trainer.max_epochs 2 --run_dir run", *flags)
    assert "has changed" in refused("fit --ckpt_path run --data.formula", RICH)
    lit("fit --ckpt_path run --trainer.max_epochs 100 --run_dir run")
    lit("fit --config run/config.yaml --run_dir again")
    results = saved()
    assert results["converged"]
    assert results["where"] == "district != 'a: b #1'"
    agree(results, saved("again"))

    assert "was fixed by the fit" in refused("test --ckpt_path run --data.formula price~area")
    lit("test --ckpt_path run --output scores.json")
    scores = saved(".", "scores.json")
    close(scores["mse"], results["sgd"]["test"]["mse"])
    close(scores["original_units"]["mae"], results["sgd"]["original_units"]["test"]["mae"])
