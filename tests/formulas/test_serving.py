import pandas as pd
import pytest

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

    exec(blocks("docs/formulas.md")[-1][1], names := {})
    expected = quietly(model.predict, "data/new_houses.csv")
    assert saved("runs/curved", "model.json")["format"] == 2
    assert expected.predicted_price.isna().sum() == (0 if "missing" in options else 3)
    close(names["predicted"], expected.iloc[:, [0, 2]], 1e-8, 1e-9)
    close(names["in_own_units"]["price"], expected.predicted_price, 1e-8)
