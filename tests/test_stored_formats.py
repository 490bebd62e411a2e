"""Runs that earlier releases stored still open. Never rewrite the samples in tests/formats/."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from lit_linreg import LinearRegression
from tests.support import ROOT, agree, close, rewrite_schema, saved


@pytest.fixture(
    autouse=True, params=sorted((ROOT / "tests/formats").iterdir()), ids=lambda p: p.name
)
def old(request):
    """Copy each format's sample run into the folder old/.

    A sample is a run on table.csv, with that path made relative, and the predictions that it gave.
    """
    shutil.copytree(request.param, "old")
    shutil.copy("old/table.csv", ".")


def fields(tree, prefix=""):
    """Return the dotted path of every key in a JSON document. A list counts as its first item."""
    if isinstance(tree, list) and tree:
        return fields(tree[0], prefix)
    if not isinstance(tree, dict):
        return set()
    return {name for k, v in tree.items() for name in (prefix + k, *fields(v, f"{prefix}{k}."))}


def test_the_checkpoint_predicts_and_scores_as_it_did(lit):
    lit("predict --ckpt_path old/model.ckpt --data.path table.csv --interval 0.9")
    pd.testing.assert_frame_equal(
        *map(pd.read_csv, ("predictions.csv", "old/predictions.csv")), rtol=1e-10
    )
    lit("test --ckpt_path old/model.ckpt --output scores.json")
    close(saved(".", "scores.json")["mse"], saved("old")["sgd"]["test"]["mse"])
    layer = LinearRegression.load_from_checkpoint("old/model.ckpt").to_linear()
    close(layer.weight.detach(), saved("old", "model.json")["weight"])


@pytest.mark.slow
def test_the_checkpoint_resumes(lit):
    lit("fit --ckpt_path old/model.ckpt --run_dir run --model.tolerance 1e-9")
    assert saved()["sgd"]["epochs"] > saved("old")["sgd"]["epochs"]
    close(saved()["sgd"]["weight"], saved("old")["analytic"]["weight"], 1e-6)


@pytest.mark.slow
def test_the_config_reruns_and_every_field_is_still_written(lit):
    lit("fit --config old/config.yaml --run_dir run")
    agree(saved("old"), saved("run"))
    for name in ("results.json", "model.json"):
        assert fields(saved("old", name)) <= fields(saved("run", name))
    assert saved("old", "model.json")["columns"] == saved("run", "model.json")["columns"]


def test_resuming_compares_the_schema_and_not_its_spelling(lit):
    rewrite_schema("old/model.ckpt", lambda schema: json.dumps(schema, indent=3, sort_keys=True))
    lit("fit --ckpt_path old/model.ckpt --run_dir run")
    assert saved()["converged"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["effects", "quantile"])
def test_a_further_kind_of_model_opens_as_it_did(lit, kind):
    run = Path("old", kind)
    if not run.is_dir():
        pytest.skip("this format had no such model")
    lit(f"predict --ckpt_path {run} --data.path table.csv")
    expected = pd.read_csv(run / "predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected, rtol=1e-10)
    lit(f"fit --ckpt_path {run} --run_dir resumed --trainer.max_epochs 100")
    lit(f"fit --config {run}/config.yaml --run_dir run --trainer.max_epochs 100")
    assert saved("resumed")["converged"]
    close(saved("run")["analytic"]["weight"], saved(run)["analytic"]["weight"], 1e-8)
