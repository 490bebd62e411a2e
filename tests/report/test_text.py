"""Users' text stays text."""

import pandas as pd

from tests.support import houses, saved


def test_markup_formulas_and_control_characters(lit):
    names = {"area": "=SUM(A1)", "rooms": r"$\nosuch{$", "w": "[/bold]<b>", "price": "@price"}
    frame = houses().rename(columns=names).replace({"district": {"South": "S\x1b[2J"}})
    frame.to_csv("t.csv", index=False)
    out = lit("fit --data.path t.csv --data.target @price --run_dir run").out
    assert all(name in out for name in names.values())
    assert "\x1b" not in out
    assert r"district[S\x1b[2J]" in out
    table = pd.read_csv("run/coefficients.csv")
    assert (table.target[0], table.term[1]) == ("'@price", "'=SUM(A1)")
    assert saved()["terms"][:3] == ["=SUM(A1)", r"$\nosuch{$", "district[S\x1b[2J]"]


def test_a_wide_table_gets_a_short_summary(lit):
    flags = "--data.rows 400 --data.inputs 200 --data.outputs 5 --model.solver analytic"
    out = lit(f"fit --data Synthetic {flags} --run_dir run").out
    assert "170 more, in coefficients.csv" in out
    assert "2 more targets" in out
    assert len(pd.read_csv("run/coefficients.csv")) == 5 * 201


def test_many_levels_do_not_hide_the_numbers(lit):
    houses(400).assign(district=[f"d{n % 50}" for n in range(400)]).to_csv("t.csv", index=False)
    out = lit("fit --data.path t.csv --data.target price --data.sample_weight w").out
    assert "\nstreet " in out
    assert " at weight 1 " in out
