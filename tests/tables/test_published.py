"""Made-up tables in forms that people publish. tests/files/expected.json has the right answers."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from tests.support import REFERENCE, ROOT, close, needs_reference, saved

FILES = ROOT / "tests" / "files"
EXPECTED = json.loads((FILES / "expected.json").read_text(encoding="utf-8"))
# Where either a fit or a refusal would be right, these are refused.
REFUSED = ("stray_quote_pair", "backslash_quote")
REPORTS = (
    "event_reference",
    "effect_id_missing",
    "r_na_label",
    "fold_per_period",
    "labelled_number",
    "spark_vector",
    "effects_interacted",
    "effects_only",
)


def check_fit(expect, folder):
    results = saved(folder)
    assert results["terms"] == list(expect["coefficients"])
    close(results["analytic"]["weight"][0], list(expect["coefficients"].values()), 1e-8)
    close(results["analytic"]["bias"], expect["intercept"], 1e-8)
    assert results["rows"]["train"] == expect["rows"]
    if "cv_mse" in expect:
        close(results["cv"]["mse"], [expect["cv_mse"]], 1e-8)


@pytest.mark.slow
@pytest.mark.parametrize("name", EXPECTED)
def test_it_is_read_rightly_or_refused_by_name(name, lit, refused):
    check_case(FILES, name, lit, refused)


@needs_reference
@pytest.mark.parametrize("name", REPORTS)
def test_a_reported_case(name, lit, refused):
    check_case(REFERENCE / "reports", name, lit, refused)


def check_case(folder, name, lit, refused):
    case = saved(folder, "expected.json")[name]
    expect = case["expect"]
    file = case["file"]
    (shutil.copytree if (folder / file).is_dir() else shutil.copy)(folder / file, file)
    if name == "long_cell":
        Path(file).write_text(Path(file).read_text().replace("LONG", "1 1, " * 30_000))
    line = f"fit --model.solver analytic --data.path {file} --run_dir"
    if "refused_naming" in expect or name in REFUSED:
        naming = expect.get("refused_naming") or case["or_refused_naming"]
        assert naming in refused(f"{line} run", *case["args"])
    else:
        lit(f"{line} run", *case["args"])
        if "coefficients" in expect:
            check_fit(expect, "run")
        elif "warning_naming" in expect:
            assert any(expect["warning_naming"] in note["message"] for note in saved()["notes"])
        else:
            lit("predict --ckpt_path run/model.ckpt --data.path", str(folder / f"{name}.new.csv"))
            close(pd.read_csv("predictions.csv").iloc[:, 0], expect["predictions"], 1e-8)
    if "remedy" in case:
        lit(f"{line} mended", *case["args"], *case["remedy"])
        check_fit(case["expect_with_remedy"], "mended")
