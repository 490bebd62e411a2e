"""Runs that earlier releases stored still open. Never rewrite the samples in tests/formats/.

Each release has a folder there, which is named after its newest format of checkpoint. The folder
holds a run on table.csv, with that path made relative, and the predictions that the run gave. Its
subfolders hold further kinds of model in the same way, most of them stopped before they converged.

The two samples whose names end in `_parquet` were written with a lower `MAX_LISTED_WEIGHTS`, which
keeps them small.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from lit_linreg import LinearRegression, compare
from lit_linreg.engine.report import coefficients
from lit_linreg.engine.report.documents import WIDE_MODEL_FORMAT
from lit_linreg.engine.report.finished_runs import NEWEST_RESULTS_FORMAT
from lit_linreg.training.checkpoint import ENTRY, FORMAT
from tests.support import ROOT, agree, close, rewrite_schema, saved

FORMATS = ROOT / "tests/formats"
SAMPLES = sorted(file.parent.relative_to(FORMATS).as_posix() for file in FORMATS.rglob("*.ckpt"))
RELEASES = [sample for sample in SAMPLES if "/" not in sample]
each_release = pytest.mark.parametrize("old", RELEASES, indirect=True)
each_further_kind = pytest.mark.parametrize(
    "old", [sample for sample in SAMPLES if sample not in RELEASES], indirect=True
)


@pytest.fixture(params=SAMPLES)
def old(request):
    """Copy a sample into the folder old/, and its release's data into the working folder."""
    shutil.copytree(FORMATS / request.param, "old")
    release, _, _ = request.param.partition("/")
    for name in ("table.csv", "test.csv", "x.npz", "y.npy"):
        if (FORMATS / release / name).exists():
            shutil.copy(FORMATS / release / name, ".")


def stored_weights(run, solver):
    """Return a solver's weights from results.json, or from the Parquet file that it names."""
    results = saved(run)
    if results[solver]["weight"] is not None:
        return np.array(results[solver]["weight"])
    rows = pd.read_parquet(Path(run, results["coefficients"]))
    return rows[solver].to_numpy().reshape(len(results["targets"]), -1)[:, 1:]


def fields(tree, prefix=""):
    """Return the dotted path of every key in a JSON document. A list counts as its first item."""
    if isinstance(tree, list) and tree:
        return fields(tree[0], prefix)
    if not isinstance(tree, dict):
        return set()
    return {name for k, v in tree.items() for name in (prefix + k, *fields(v, f"{prefix}{k}."))}


@each_release
def test_the_checkpoint_predicts_and_scores_as_it_did(lit, old):
    lit("predict --ckpt_path old/model.ckpt --data.path table.csv --interval 0.9")
    pd.testing.assert_frame_equal(
        *map(pd.read_csv, ("predictions.csv", "old/predictions.csv")), rtol=1e-10
    )
    lit("test --ckpt_path old/model.ckpt --output scores.json")
    close(saved(".", "scores.json")["mse"], saved("old")["sgd"]["test"]["mse"])
    layer = LinearRegression.load_from_checkpoint("old/model.ckpt").to_linear()
    close(layer.weight.detach(), saved("old", "model.json")["weight"])


@pytest.mark.slow
@each_release
def test_the_checkpoint_resumes(lit, old):
    lit("fit --ckpt_path old/model.ckpt --run_dir run --model.tolerance 1e-9")
    assert saved()["sgd"]["epochs"] > saved("old")["sgd"]["epochs"]
    close(saved()["sgd"]["weight"], saved("old")["analytic"]["weight"], 1e-6)


@pytest.mark.slow
@each_release
def test_the_config_reruns_and_every_field_is_still_written(lit, old):
    lit("fit --config old/config.yaml --run_dir run")
    agree(saved("old"), saved("run"))
    for name in ("results.json", "model.json"):
        assert fields(saved("old", name)) <= fields(saved("run", name))
    assert saved("old", "model.json")["columns"] == saved("run", "model.json")["columns"]


@each_release
def test_resuming_compares_the_schema_and_not_its_spelling(lit, old):
    rewrite_schema("old/model.ckpt", lambda schema: json.dumps(schema, indent=3, sort_keys=True))
    lit("fit --ckpt_path old/model.ckpt --run_dir run")
    assert saved()["converged"]


@each_further_kind
def test_a_further_kind_of_model_predicts_as_it_did(lit, old):
    config = yaml.safe_load(Path("old/config.yaml").read_bytes())
    lit(f"predict --ckpt_path old --data.path {config['data']['init_args']['path']}")
    expected = pd.read_csv("old/predictions.csv")
    pd.testing.assert_frame_equal(pd.read_csv("predictions.csv"), expected, rtol=1e-10)


@pytest.mark.slow
@each_further_kind
def test_a_further_kind_of_model_resumes_and_reruns(lit, old, monkeypatch):
    if Path("old/coefficients.parquet").exists():
        monkeypatch.setattr(coefficients, "MAX_LISTED_WEIGHTS", 0)
    lit("fit --ckpt_path old --run_dir resumed --trainer.max_epochs 100")
    lit("fit --config old/config.yaml --run_dir run --trainer.max_epochs 100")
    assert saved("resumed")["converged"]
    expected = stored_weights("old", "analytic")
    # The reference solution of a wide fit is certified to about six digits of its largest weight.
    tolerance = 1e-6 * abs(expected).max() if "term_counts" in saved("old") else 0
    for run in ("resumed", "run"):
        close(stored_weights(run, "analytic"), expected, 1e-8, tolerance)
    assert fields(saved("old", "model.json")) <= fields(saved("run", "model.json"))
    # The sample's note that SGD has not converged is one that the longer run lacks.
    assert fields(saved("old") | {"notes": []}) <= fields(saved("run"))


@pytest.mark.filterwarnings("ignore:SGD has not converged")
def test_the_results_are_those_that_were_stored(old):
    stored = saved("old")
    assert stored["targets"][0] in str(compare("old"))
    # Only a checkpoint that lacks the results needs results.json beside it.
    has_results = "results" in torch.load("old/model.ckpt")[ENTRY]
    checkpoint = shutil.copy("old/model.ckpt", ".") if has_results else "old/model.ckpt"
    model = LinearRegression.load_from_checkpoint(checkpoint)

    close(model.weight, stored_weights("old", "sgd"))
    close(model.results.analytic.weight, stored_weights("old", "analytic"))
    if stored["analytic"]["weight_se"] is not None:
        close(model.results.bse[1:], stored["analytic"]["weight_se"][0])
    assert stored["targets"][0] in model.summary()
    assert (stored.get("largest_terms") or stored["terms"])[0] in model.summary()


@pytest.mark.parametrize(
    ("name", "newest"),
    [
        ("model.ckpt", FORMAT),
        ("results.json", NEWEST_RESULTS_FORMAT),
        ("model.json", WIDE_MODEL_FORMAT),
    ],
)
def test_every_format_has_a_sample(name, newest):
    files = [FORMATS / sample / name for sample in SAMPLES]
    documents = [
        torch.load(file)[ENTRY] if name == "model.ckpt" else json.loads(file.read_bytes())
        for file in files
    ]
    assert {document["format"] for document in documents} == set(range(1, newest + 1))
