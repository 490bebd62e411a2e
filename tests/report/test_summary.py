"""The summary stays short for large models, and never interprets users' names as markup."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import pandas as pd
import pytest

from lit_linreg import Synthetic, Table
from lit_linreg.engine.stats.records import Rank, RanOn
from tests.support import analytic, close, houses, saved


@pytest.mark.slow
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


def test_a_wide_table_gets_a_short_summary():
    results = analytic(Synthetic(rows=400, inputs=200, noise=1))
    out = str(results)
    assert "170 more, in results.to_frame()" in out
    sizes = abs(results.analytic.weight[0] * results.traces.x_spread)
    assert f"\n{results.terms[sizes.argmax()]} " in out
    assert f"\n{results.terms[sizes.argmin()]} " not in out


def test_a_fit_that_wrote_no_file_points_to_none():
    many_levels = houses(400).assign(district=[f"d{n % 50}" for n in range(400)])
    factor = analytic(Table(many_levels, "price"))
    assert "Every term is in results.to_frame()." in str(factor)
    targets = analytic(Synthetic(rows=100, outputs=45, noise=1))
    assert "5 more targets, in results.to_dict()." in str(targets)
    for results in (factor, targets):
        assert not re.search(r"\.csv|\.json", str(results) + results._repr_html_())


def test_the_command_points_to_the_files_that_it_wrote(lit):
    houses(400).assign(district=[f"d{n % 50}" for n in range(400)]).to_csv("t.csv", index=False)
    out = lit("fit --data.path t.csv --data.target price --model.solver analytic --run_dir run").out
    assert "Every term is in coefficients.csv." in out
    assert pd.read_csv("run/coefficients.csv").term.str.startswith("district").sum() == 49


def test_a_probe_gets_a_row_for_each_target():
    results = analytic(
        Synthetic(rows=400, inputs=50, outputs=12, noise=1, test_fraction=0.2), ridge=1.0
    )
    rows = {line.split()[0]: line.split()[1:] for line in str(results).splitlines() if line}
    close([rows[name][3] for name in results.targets], results.analytic.test.r2, 1e-3)
    assert "x0" not in rows


@pytest.mark.slow
def test_many_levels_do_not_hide_the_numbers(lit):
    houses(400).assign(district=[f"d{n % 50}" for n in range(400)]).to_csv("t.csv", index=False)
    out = lit("fit --data.path t.csv --data.target price --data.sample_weight w").out
    assert "\nstreet " in out
    assert " at weight 1. " in out


def test_a_notebook_gets_tables_with_the_text_escaped():
    frame = houses().rename(columns={"area": "<img src=x onerror=a()>"})
    results = analytic(Table(frame, "price", drop="w"))
    page = ElementTree.fromstring(results._repr_html_())
    assert not list(page.iter("img"))
    coefficients, _ = page.iter("table")
    name, value, *_ = (cell.text for cell in coefficients.findall("tbody/tr")[1])
    assert name == "<img src=x onerror=a()>"
    close(float(value), results.analytic.weight[0, 0], 1e-5)


def test_the_hardware_has_one_line():
    ranks = [Rank("a", "cpu"), Rank("a", "cpu"), Rank("b", "cpu")]
    results = replace(analytic(Synthetic()), ran_on=RanOn("ddp", "gloo", 1.5, 12345.6, ranks))
    line = "Ran on 3 ranks (ddp, gloo) on 2 hosts: 3 x cpu, in 1.5 s, at 12,346 rows a second."
    assert line in str(results).splitlines()
    assert results.to_dict()["ran_on"]["ranks"][2] == {"host": "b", "device": "cpu"}
