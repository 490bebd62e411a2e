import numpy as np
import pandas as pd
import pytest
import torch

from tests.formulas.test_fitting import fit, quietly
from tests.support import close, houses, saved
from tests.test_docs import blocks

EVERYTHING = (
    "cbind(log1p(price), I(price > 3e5)) ~ ns(area, 3) * C(district, 'South') + poly(rooms, 3)"
    " + poly(log(area), 2, raw=true):C(w) + year(sold) + month(sold) + weekday(sold) + hour(sold)"
    " + sqrt(abs(street - 4)) + exp(-street / 3):log1p(rooms)^2"
    " + I(street in (1, 2) or not district == 'North' and sold >= '2024-01-01')"
    " + I((rooms < 2) + (rooms <= 3) * (street > 2) + (street != 5))"
)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"missing": "mean", "ridge": 1}, {"bias": False}])
def test_the_manuals_recipe_serves_every_function(tmp_path, options):
    frame = houses(400)
    new = houses(50, seed=1)
    for rows in (frame, new):
        rows["sold"] += pd.to_timedelta(rows.index % 5 * 5, "h")
        rows.loc[::9, "district"] = None
        rows.loc[::23, ["area", "sold"]] = None
    new.loc[1:3, ["area", "w", "district"]] = [[100, 7, "Unseen"], [9000, 1, "North"], [1e3, 2, ""]]
    model = fit(frame, EVERYTHING, **options)
    model.save("runs/curved")
    (tmp_path / "data").mkdir()
    new.to_csv("data/new_houses.csv", index=False)

    exec(blocks("docs/guides/formulas.md")[-1][1], names := {})
    expected = quietly(model.predict, "data/new_houses.csv")
    assert saved("runs/curved", "model.json")["format"] == 2
    assert expected.predicted_price.isna().sum() == (0 if "missing" in options else 3)
    close(names["predicted"], expected.iloc[:, [0, 2]], 1e-8, 1e-9)
    close(names["in_own_units"]["price"], expected.predicted_price, 1e-8)


def test_the_manuals_recipe_serves_is_na_and_long_ids(tmp_path):
    frame = houses(100).assign(user=2**60 + np.arange(100) % 3)
    frame.loc[::9, ["area", "district"]] = None
    frame.loc[::7, "rooms"] = None
    formula = (
        "price ~ is.na(area) + is.na(district):w + rooms + is.na(rooms)"
        f" + C(user) + I(w * (user > {2**60}))"
    )
    model = fit(frame, formula, missing="mean")
    model.save("runs/curved")
    (tmp_path / "data").mkdir()
    frame.to_csv("data/new_houses.csv", index=False)

    exec(blocks("docs/guides/formulas.md")[-1][1], names := {})
    close(names["predicted"], quietly(model.predict, frame), 1e-8)


@pytest.mark.parametrize(
    ("formula", "where", "formats"),
    [
        ("price ~ area + C(rooms) + I(sold > '2024-01-01')", "district != 'North'", (2, 2)),
        ("price ~ area", "not is.na(area)", (3, 2)),
        ("price ~ area + is.na(w)", None, (3, 3)),
        ("price ~ area + C(user)", None, (3, 3)),
        ("price ~ street:C(rooms, 3) | street", None, (3, 2)),
    ],
)
def test_each_file_has_the_lowest_format_that_serves_it(formula, where, formats):
    frame = houses().assign(user=2**60 + np.arange(61) % 3)
    fit(frame, formula, where=where).save("run")
    checkpoint = torch.load("run/model.ckpt")
    assert (checkpoint["lit_linreg"]["format"], saved("run", "model.json")["format"]) == formats
