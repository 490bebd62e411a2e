"""`Results` as a table."""

import pandas as pd

from lit_linreg import fit
from tests.support import houses


def test_the_released_columns_keep_their_positions():
    released = ["target", "term", "sgd", "analytic", "se", "t", "p", "lower", "upper"]
    model = fit(houses(), "price", features="area")
    model.save("run")
    for table in (model.results.to_frame(), pd.read_csv("run/coefficients.csv")):
        assert list(table) == [*released, "aliased", "unidentified"]


def test_the_zero_of_an_aliased_term_is_flagged():
    frame = houses().eval("twice = 2 * area").assign(one=1)
    model = fit(frame, "price,w", features="area,rooms,twice,one")
    model.save("run")
    for table in (model.results.to_frame(), pd.read_csv("run/coefficients.csv")):
        assert table.term[table.aliased].tolist() == ["twice", "one"] * 2
        assert table.analytic[table.aliased].tolist() == [0] * 4
        assert table.term[table.unidentified].tolist() == ["area"] * 2
