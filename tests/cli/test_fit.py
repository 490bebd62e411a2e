"""`lit-linreg fit`: the shipped configs, the files of a run, usage errors and help."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.linear_model import Ridge

from lit_linreg import LinearRegression, __version__
from tests.support import ROOT, close, finish, houses, saved, start

FIT = "fit --data.path houses.csv --data.target price"


@pytest.fixture(autouse=True)
def files():
    shutil.copytree(ROOT / "configs", "configs")
    houses().to_csv("houses.csv", index=False)


@pytest.mark.slow
@pytest.mark.figures
def test_the_lesson_is_a_plain_pytorch_loop(lit):
    outcome = lit("fit --config configs/synthetic.yaml --run_dir run")
    torch.manual_seed(0)
    layer = torch.nn.Linear(1, 1, dtype=torch.float64)
    x = torch.arange(11.0).double()[:, None]
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.01)
    losses = []
    for _ in range(100):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.mse_loss(layer(x), 2 * x + 1))
        losses[-1].backward()
        optimizer.step()
    results = saved()
    close(results["sgd"]["weight"], layer.weight.detach(), 1e-12)
    close(results["sgd"]["bias"], layer.bias.detach(), 1e-12)
    printed = [float(line.split()[-1]) for line in outcome.out.splitlines() if line[:6] == "epoch "]
    close(printed, torch.stack(losses).detach(), 1e-5)
    assert (results["analytic"]["weight"], results["analytic"]["bias"]) == ([[2.0]], [1.0])
    assert results["converged"] is False
    condition = np.linalg.cond(np.column_stack([x, np.ones(11)])) ** 2
    for words in ("not converged", f"condition number {condition:.0f}", "--model.scaling whiten"):
        assert words in outcome.prose


@pytest.mark.slow
def test_boston_config(lit):
    lit("fit --config configs/boston.yaml --data.drop B --run_dir run")
    assert len(saved()["terms"]) == 12
    assert saved()["converged"]


@pytest.mark.slow
@pytest.mark.figures
def test_multi_output_config(lit):
    out = lit("fit --config configs/multi_output.yaml --run_dir run").out
    assert "Linear(in_features=2, out_features=3, bias=True)\nweight, shape (3, 2)" in out
    close(saved()["sgd"]["weight"], [[1, 2], [3, 4], [5, 6]], 0, 0.005)
    close(saved()["sgd"]["bias"], [0.5, -1, 2], 0, 0.005)


@pytest.mark.slow
def test_multi_gpu_config():
    finish(start("fit --config configs/multi_gpu.yaml --run_dir run"))
    assert saved()["converged"]
    close(saved()["sgd"]["weight"][0], np.arange(2, 34), 0, 0.02)


@pytest.mark.slow
def test_linear_probe_config(lit):
    random = np.random.default_rng(0)
    x = random.normal(size=(100, 120)).astype(np.float16)
    np.save("embeddings.npy", x)
    y = x[:, :3] + random.normal(size=(100, 3))
    np.save("targets.npy", y)
    lit("fit --config configs/linear_probe.yaml --data.split ordered --run_dir run")
    theirs = Ridge(np.array(saved()["ridge"]), solver="svd").fit(x[:70].astype(float), y[:70])
    close(saved()["analytic"]["weight"], theirs.coef_, 1e-8)
    lit("predict --ckpt_path run/model.ckpt --data.path embeddings.npy")
    close(np.loadtxt("predictions.csv", delimiter=",", skiprows=1), theirs.predict(x), 1e-8)


@pytest.mark.slow
@pytest.mark.figures
def test_a_run_leaves_its_files_and_its_config_reruns_it(lit, monkeypatch, tmp_path):
    lit(f"{FIT} --data.seed 3 --data.drop w,street --model.ridge 2")
    run = tmp_path / "runs" / "houses" / "version_0"
    names = {path.name.split(".out.")[0] for path in run.iterdir()} - {"hparams.yaml"}
    assert names == {
        *("config.yaml", "events", "model.ckpt", "model.json"),
        *("results.json", "coefficients.csv", "figures", "report.html"),
    }
    monkeypatch.chdir(tmp_path / "runs")
    lit("fit --run_dir again --config", str(run / "config.yaml"))
    assert saved("again")["sgd"] == saved(run)["sgd"]


@pytest.mark.slow
def test_runs_are_numbered_and_a_used_folder_is_refused(lit, refused):
    for _ in range(2):
        lit("fit --data Synthetic --model.solver analytic")
    assert sorted(p.name for p in Path("runs/synthetic").iterdir()) == ["version_0", "version_1"]
    assert "already used" in refused("fit --data Boston --run_dir runs/synthetic/version_0")


@pytest.mark.slow
def test_the_analytic_solver_stores_its_weights(lit):
    lit(f"{FIT} --model.solver analytic --run_dir run")
    results = saved()
    layer = LinearRegression.load_from_checkpoint("run/model.ckpt").to_linear()
    assert (results["sgd"], results["gap"], results["converged"]) == (None, None, None)
    assert layer.weight.tolist() == results["analytic"]["weight"]
    assert layer.bias.tolist() == results["analytic"]["bias"]


def test_divergence_exits_1_and_saves_no_weights(lit):
    err = lit("fit --data Boston --model.scaling none --model.lr 0.01 --run_dir run", status=1).err
    assert "diverged" in err
    assert "stable rate for this data is --model.lr" in err
    assert not list(Path("run").glob("model.*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "spelling"),
    [
        *((name, name) for name in ("2019", "1.50", "yes", "a: b", "a,b", "[m]", "1e3")),
        *((name, name) for name in ("#1", "houses.csv", "007", "{x}", "2024-01-31")),
        ("Sale Price", "sale_price"),
    ],
)
def test_any_name_can_be_the_target(lit, name, spelling):
    houses().rename(columns={"price": name}).to_csv("houses.csv", index=False)
    lit("fit --data.path houses.csv --model.solver analytic --run_dir run --data.target", spelling)
    assert saved()["targets"] == [name]
    lit("test --ckpt_path run/model.ckpt")
    lit("fit --config run/config.yaml --run_dir again")
    assert saved("again")["targets"] == [name]


@pytest.mark.parametrize("names", ["2019,1.50", "[2019,1.50]", "[2019, '1.50']"])
def test_lists_of_names(lit, names):
    frame = houses().rename(columns={"area": "2019", "rooms": "1.50", "w": "7"})
    frame.to_csv("houses.csv", index=False)
    lit(
        f"{FIT} --model.solver analytic --run_dir run --data.sample_weight 7 --data.features", names
    )
    assert saved()["terms"] == ["2019", "1.50"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit", "Name the data"),
        ("fit houses.csv", "Write --data.path houses.csv to read"),
        ("fit houses.csv --data.target price", "Write --data.path houses.csv to read"),
        ("fit --data.path houses.csv --data.formula price~area$", "condition in single quotes"),
        ("fit --data Boston --data.drop B ZN", "several names as a,b"),
        ("train --data Boston", "must be a command"),
        ("fit --data houses.csv", "--data.path houses.csv"),
        ("fit --data Bostn", "Boston, Synthetic or Table"),
        ("fit --data.path houses.csv", "--data.target"),
        ("fit --data.path nowhere.csv --data.target y", "no file nowhere.csv"),
        ("fit --data.path houses.csv --data.target prize", "Did you mean 'price'"),
        (f"{FIT} --data.missing fill", "--data.missing"),
        (f"{FIT} --data.test_fraction 1", "--data.test_fraction"),
        (f"{FIT} --data.traget x", "traget"),
        (f"{FIT} --model.lr fast", "--model.lr"),
        (f"{FIT} --model.lr -1", "--model.lr"),
        (f"{FIT} --optimizer Adamn", "--optimizer"),
        (f"{FIT} --trainer.precision 16-mixed", "float64"),
        (f"{FIT} --trainer.devices 0", "devices"),
        (f"{FIT} --analytic.standard_errors cluster", "--data.cluster"),
        (f"{FIT} --run_dir houses.csv/run", "--run_dir"),
        ("fit --config nowhere.yaml", "nowhere.yaml"),
        ("fit --config houses.csv", "houses.csv"),
        ("fit --data Synthetic --data.weight [1,2] --data.inputs 3", "--data.weight"),
    ],
)
def test_bad_usage_exits_2_and_leaves_nothing(refused, line, message):
    assert message in refused(line)
    assert not Path("runs").exists()


def test_print_config_and_the_whole_help(lit):
    config = yaml.safe_load(lit("fit --data Boston --model.ridge 3 --print_config").out)
    assert (config["model"]["ridge"], config["data"]["init_args"]["split"]) == (3, "ordered")
    assert "--trainer.max_epochs" in lit("fit --help-all").out
    assert "--data.day_first" in lit("fit --data.help Table").out.replace(".init_args", "")


def test_the_short_help_and_the_version_import_nothing_slow(lit):
    assert lit("--version").out == f"lit-linreg {__version__}\n"
    outcome = finish(start("-X importtime -m lit_linreg fit --help", [sys.executable]))
    assert "--data.path" in outcome.out
    assert outcome.out.count("\n") < 30
    assert "torch" not in outcome.err
    assert "numpy" not in outcome.err


@pytest.mark.slow
def test_the_examples_of_the_short_help_run_in_a_clone(lit):
    shutil.copytree(ROOT / "data", "data")
    examples = re.findall(r"^  lit-linreg (.*)", lit("--help").out, re.MULTILINE)
    for example in examples:
        lit(example)
    assert len(pd.read_csv("predictions.csv")) == len(pd.read_csv("data/new_houses.csv"))
