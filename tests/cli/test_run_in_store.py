"""Runs, checkpoints and outputs at URLs: in memory, and in an S3 server that may fail."""

import io
import json
import sys
from pathlib import Path

import fsspec
import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import lit_linreg
from lit_linreg import AnalyticSolution, LinearRegression, Table
from lit_linreg.callbacks import Report
from lit_linreg.engine.locations import locate
from lit_linreg.engine.report import folder, swap
from tests.s3_server import HANG_UP
from tests.support import (
    TORCHRUN,
    agree,
    close,
    finish,
    free_port,
    houses,
    saved,
    start,
    trainer,
    wait_for,
)

FIT = "fit --data.path t.csv --data.target price --data.features area,rooms"
ANALYTIC = f"{FIT} --model.solver analytic"
NOISY_SGD = f"{FIT} --data.batch_size 8 --model.variance_reduction false --model.tolerance 0"


@pytest.fixture(autouse=True)
def table():
    """Write the table, and see afterwards that no URL has been taken for a local path."""
    houses().to_csv("t.csv", index=False)
    yield
    assert not [path for path in Path().rglob("*") if ":" in path.name]


def read(url):
    return locate(url).read_bytes()


def objects(s3, prefix="run/"):
    """Return the content of each object under `prefix` that is not hidden, by its name."""
    names = (key.removeprefix(prefix) for key in s3.keys() if key.startswith(prefix))  # noqa: SIM118
    return {name: s3.get(prefix + name) for name in names if not name.startswith(".")}


def fail_writes(s3, name, status=500):
    """Make the store fail each write of an object that has `name` in its key."""
    s3.server.fault = lambda sent: status if sent.method == "PUT" and name in sent.key else None


def assert_one_line_about(name, outcome):
    assert outcome.err.count("\n") == 1
    assert outcome.err.startswith("Error: Cannot write s3://")
    assert name in outcome.err
    assert "Saved" not in outcome.out


def test_a_run_in_s3_is_fitted_scored_and_compared_as_a_local_one(lit, s3):
    run = f"{s3.url}/run"
    out = lit(f"{FIT} --run_dir {run}/").out
    assert f"Saved in {run}. Curves: tensorboard --logdir {run}\n" in out
    lit(f"{FIT} --run_dir run")
    local = {file.name for file in Path("run").iterdir() if file.is_file()}
    assert {key.split(".")[0] for key in s3.keys()} == {  # noqa: SIM118
        f"run/{name.split('.')[0]}" for name in local
    }
    for name in ("model.json", "coefficients.csv", "config.yaml", "hparams.yaml"):
        assert s3.get(f"run/{name}") == Path("run", name).read_bytes()
    assert not any(b"made-up" in content for content in objects(s3).values())

    lit(f"test --ckpt_path {run} --output {s3.url}/scores.json")
    close(json.loads(s3.get("scores.json"))["mse"], saved()["sgd"]["test"]["mse"])
    lit(f"predict --ckpt_path {run}/model.ckpt --data.path t.csv --output {s3.url}/p.parquet")
    sgd = saved()["sgd"]
    expected = houses()[["area", "rooms"]] @ np.array(sgd["weight"][0]) + sgd["bias"][0]
    close(pd.read_parquet(io.BytesIO(s3.get("p.parquet"))).predicted_price, expected)
    lit(f"compare {run} run --output {s3.url}/table.csv")
    table = pd.read_csv(io.BytesIO(s3.get("table.csv"))).set_index(["part", "name"])
    close(table.loc["coefficient", "area"], [saved()["analytic"]["weight"][0][0]] * 2)
    (remote,) = lit_linreg.compare(run)._runs
    assert len(remote.read_gaps()) == sgd["epochs"]


def test_versions_configs_globs_and_overwriting_work_at_a_url(lit, refused, memory):
    lit(f"{ANALYTIC} --trainer.default_root_dir {memory}")
    first = f"{memory}/t/version_0"
    out = lit(f"fit --config {first}/config.yaml --model.ridge 1").out
    assert f"Saved in {memory}/t/version_1." in out
    for runs in (f"{memory}/t", f"{memory}/*/version_?"):
        assert list(lit_linreg.compare(runs).to_frame()) == ["version_0", "version_1"]
    assert "--overwrite" in refused(f"{ANALYTIC} --run_dir {first}")
    assert "holds no run" in refused(f"{ANALYTIC} --run_dir {memory}/t --overwrite")
    lit(f"{ANALYTIC} --run_dir {first} --overwrite --model.ridge 2")
    assert json.loads(read(f"{first}/results.json"))["ridge"] == [2]
    names = [path.name for path in locate(first).iterdir()]
    assert sum(name.startswith(("events.", ".")) for name in names) == 1


def test_an_output_at_a_url_replaces_no_input_and_no_runs_file(lit, refused, memory):
    lit(f"{ANALYTIC} --run_dir {memory}/run")
    config = f"{memory}/options.json"
    locate(config).write_text("{}")
    test = f"test --ckpt_path {memory}/run --config={config}"
    assert "an input" in refused(f"{test} --output {config}")
    assert "is a folder" in refused(f"{test} --output {memory}/run")
    for command in (test, "check", f"compare {memory}/run"):
        assert "a run's own file" in refused(f"{command} --output {memory}/run/coefficients.csv")
    assert "no checkpoint file" in refused(f"test --ckpt_path {memory}/absent")
    assert "absent.yaml" in refused(f"fit --config {memory}/absent.yaml")


@pytest.mark.parametrize("flag", ["--run_dir", "--trainer.default_root_dir", "--ckpt_path", "-c"])
def test_a_url_with_a_password_is_refused_and_not_repeated(refused, flag):
    assert "hunter2" not in refused(f"{ANALYTIC} {flag} memory://me:hunter2@bucket/run")


def test_a_file_url_is_local(lit):
    lit(f"{ANALYTIC} --run_dir", Path("run").absolute().as_uri())
    assert saved()["terms"] == ["area", "rooms"]


def test_python_saves_and_loads_at_a_url(memory):
    model = LinearRegression(solver="analytic")
    checkpoints = ModelCheckpoint(f"{memory}/best", save_last=True)
    callbacks = [AnalyticSolution(), Report(f"{memory}/report"), checkpoints]
    trainer(*callbacks, enable_checkpointing=True).fit(model, Table("t.csv", "price"))
    model.save(f"{memory}/run")
    assert read(f"{memory}/run/model.json") == read(f"{memory}/report/model.json")
    for url in (f"{memory}/run", f"{memory}/best/last.ckpt"):
        assert LinearRegression.load_from_checkpoint(url).weight.equal(model.weight)


@pytest.mark.slow
def test_onnx_is_exported_to_a_url(memory):
    onnxruntime = pytest.importorskip("onnxruntime")
    model = lit_linreg.fit("t.csv", "price", features="area,rooms")
    model.to_onnx(f"{memory}/model.onnx")
    x = houses()[["area", "rooms"]].to_numpy(float)
    (y,) = onnxruntime.InferenceSession(read(f"{memory}/model.onnx")).run(None, {"x": x})
    close(y, x @ model.weight.numpy().T + model.bias.numpy())


def test_a_checkpoint_at_a_url_may_hold_no_objects(refused, memory):
    with fsspec.open(f"{memory}/model.ckpt", "wb") as file:
        torch.save({"state_dict": Path("object")}, file)
    assert f"{memory}/model.ckpt cannot be loaded" in refused(f"fit --ckpt_path {memory}")


def test_two_runs_never_get_the_same_version(s3, monkeypatch):
    parent = locate(f"{s3.url}/runs")
    monkeypatch.setattr(folder, "list_folder", lambda path: [])  # Both look before either writes.
    assert [folder.next_version(parent).name for _ in range(2)] == ["version_0", "version_1"]


def test_a_run_stops_when_a_later_one_takes_its_folder(lit, s3):
    def take_folder(request):
        if request.method == "PUT" and request.key == "run/config.yaml":
            s3.put(f"run/{folder.LOCK}", b"the later run's token")

    s3.server.fault = take_folder
    assert "Another run has started" in lit(f"{FIT} --run_dir {s3.url}/run", status=1).err
    assert {"model.ckpt", "results.json"}.isdisjoint(objects(s3))
    assert s3.get(f"run/{folder.LOCK}") == b"the later run's token"


def test_a_missing_bucket_is_not_created(refused, s3):
    assert "no such bucket" in refused(f"{ANALYTIC} --run_dir {s3.url}-absent/run")


def test_a_folder_that_cannot_be_listed_is_not_taken_for_empty(lit, s3):
    s3.server.fault = lambda request: 500 if "list-type" in request.query else None
    assert "Cannot list" in lit(f"{ANALYTIC} --run_dir {s3.url}/run", status=1).err
    assert not s3.keys()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "status"), [("model.ckpt", 500), ("report.html", HANG_UP), ("events.", 503)]
)
def test_a_failed_write_ends_the_run_and_keeps_the_earlier_one(lit, s3, name, status):
    lit_linreg.fit("t.csv", "price").save(f"{s3.url}/run")
    earlier = objects(s3)
    fail_writes(s3, name, status)
    assert_one_line_about(name, lit(f"{FIT} --run_dir {s3.url}/run --overwrite", status=1))
    assert objects(s3) == earlier
    assert not any(name in key for key in objects(s3, f"run/{folder.REPLACEMENT}/"))


@pytest.mark.slow
def test_a_failure_among_the_final_files_keeps_the_earlier_results(lit, s3):
    run = f"{s3.url}/run"
    lit(f"{NOISY_SGD} --trainer.max_epochs 1 --run_dir {run}")
    earlier = objects(s3)
    resume = f"fit --ckpt_path {run} --run_dir {run} --trainer.max_epochs 2"
    fail_writes(s3, "run/report.html")  # This also stops the earlier report from being put back.
    outcome = lit(resume, status=1)
    assert_one_line_about(f"{run}/{swap.BACKUP}", outcome)
    assert "results.json" not in objects(s3)
    assert s3.get(f"run/{swap.BACKUP}/results.json") == earlier["results.json"]

    failures = [500]
    s3.server.fault = lambda request: None
    swap.roll_back(locate(run))
    s3.server.fault = lambda sent: (
        failures.pop()
        if failures and (sent.method, sent.key) == ("PUT", "run/model.json")
        else None
    )
    assert_one_line_about("model.json", lit(resume, status=1))
    for name in ("results.json", "model.json", "coefficients.csv", "report.html"):
        assert objects(s3)[name] == earlier[name]
    lit(resume)
    assert json.loads(s3.get("run/results.json"))["sgd"]["epochs"] == 2


def test_failed_predictions_leave_the_earlier_ones(lit, s3):
    lit_linreg.fit("t.csv", "price").save("run")
    output = s3.put("p.csv", b"earlier")
    fail_writes(s3, "p.csv", HANG_UP)
    outcome = lit(f"predict --ckpt_path run --data.path t.csv --output {output}", status=1)
    assert_one_line_about("p.csv", outcome)
    assert objects(s3, "") == {"p.csv": b"earlier"}


@pytest.mark.slow
def test_a_killed_run_resumes_from_the_store_bit_equal(lit, s3):
    def epochs_saved():
        content = objects(s3).get("model.ckpt")
        return torch.load(io.BytesIO(content))["lit_linreg"]["epochs"] if content else 0

    run = f"{s3.url}/run"
    process = start(f"{NOISY_SGD} --model.momentum 0.5 --trainer.max_epochs -1 --run_dir {run}")
    wait_for(lambda: epochs_saved() > 1, process)
    process.kill()
    assert finish(process, status=None).status != 0
    assert any(name.startswith("events.") for name in objects(s3))
    end = f"--trainer.max_epochs {epochs_saved() + 3}"
    lit(f"fit --ckpt_path {run} --run_dir {run} {end}")
    lit(f"{NOISY_SGD} --model.momentum 0.5 {end} --run_dir whole")
    resumed = json.loads(s3.get("run/results.json"))
    assert resumed | {"data": None, "ran_on": None} == saved("whole") | {
        "data": None,
        "ran_on": None,
    }


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="torchrun needs libuv there")
def test_two_nodes_with_no_shared_disk_resume_and_overwrite_a_run(lit, s3):
    run = f"{s3.url}/run"
    lit(f"{FIT} --run_dir whole")
    lit(f"{FIT} --run_dir {s3.url}/begun --trainer.max_epochs 1")
    lit_linreg.fit("t.csv", "price").save(run)
    data = s3.upload(Path("t.csv"))
    line = f"fit --ckpt_path {s3.url}/begun --data.path {data} --trainer.max_epochs 100"
    launch = f"--nnodes 2 --master_addr 127.0.0.1 --master_port {free_port()}"
    nodes = [Path("node_0"), Path("node_1")]
    processes = []
    for rank, node in enumerate(nodes):
        node.mkdir()
        words = f"{launch} --node_rank {rank} -m lit_linreg {line} --run_dir {run} --overwrite"
        processes.append(start(f"{words} --data.cache_dir cache", TORCHRUN, cwd=node))
    for process in processes:
        finish(process)
    results = json.loads(s3.get("run/results.json"))
    assert len(results["ran_on"]["ranks"]) == 2
    agree(saved("whole"), results)
    assert {path.name for node in nodes for path in node.iterdir()} <= {"cache"}
