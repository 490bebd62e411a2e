"""--optimizer, --lr_scheduler, and a user's own --model and --data."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

from tests.support import close, saved

OWN = """
from collections.abc import Callable

import torch
from lightning import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from lit_linreg import LinearRegression


class Huber(LinearRegression):
    def __init__(self, delta: float = 1.0, **options):
        super().__init__(**options)
        self.delta = delta

    def loss(self, prediction, y):
        return torch.nn.functional.huber_loss(prediction, y, reduction="none", delta=self.delta)


class Fixed(LinearRegression):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


class Plain(torch.optim.SGD):
    pass


class Bare(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.arange(9.0), torch.arange(9.0) ** 2), batch_size=9)


class Line(LightningDataModule):
    def __init__(self, slope: float = 2.0, name: str = "a", change: Callable | None = None):
        super().__init__()
        x = torch.arange(12.0)[:, None]
        self.rows = TensorDataset(x, slope * x + torch.tensor([1.0, -1, -1, 1] * 3)[:, None])

    def train_dataloader(self):
        return DataLoader(self.rows, batch_size=12)

    val_dataloader = test_dataloader = predict_dataloader = train_dataloader
"""
BOSTON = "fit --data Boston"
ADAM = "--optimizer Adam --optimizer.lr 0.01"
COSINE = "--lr_scheduler CosineAnnealingLR --lr_scheduler.T_max 6"
RESUME = "fit --ckpt_path run --run_dir run --trainer.max_epochs 6"


@pytest.fixture(autouse=True)
def own_module():
    """Provide the user's module own.py, and forget its import afterwards."""
    Path("own.py").write_text(OWN)
    yield
    sys.modules.pop("own", None)


def change_checkpoint(change):
    """Apply `change` to lit-linreg's own entry in run/model.ckpt."""
    checkpoint = torch.load("run/model.ckpt")
    change(checkpoint["lit_linreg"])
    torch.save(checkpoint, "run/model.ckpt")


@pytest.mark.slow
@pytest.mark.parametrize("flags", [f"{ADAM} {COSINE}", COSINE, "--optimizer RMSprop"])
def test_an_optimizer_resumes_bit_equal_and_its_config_reruns(lit, flags):
    lit(f"{BOSTON} {flags} --trainer.max_epochs 6 --run_dir whole")
    lit(f"{BOSTON} {flags} --trainer.max_epochs 3 --run_dir run")
    lit(RESUME)
    lit("fit --config run/config.yaml --run_dir again")
    assert saved("whole")["sgd"] == saved("run")["sgd"] == saved("again")["sgd"]
    lit("test --ckpt_path run --config run/config.yaml")


@pytest.mark.slow
def test_the_schedule_sets_the_rate(lit):
    lit(f"{BOSTON} {ADAM} {COSINE} --trainer.max_epochs 3 --run_dir run")
    close(saved()["sgd"]["lr"], 0.01 * (1 + np.cos(np.pi * 2 / 6)) / 2)
    assert "exp_avg" in torch.load("run/model.ckpt")["optimizer_states"][0]["state"][0]


@pytest.mark.slow
def test_a_plateau_scheduler_resumes(lit):
    plateau = "--lr_scheduler ReduceLROnPlateau --lr_scheduler.monitor analytic/gap"
    eager = "--lr_scheduler.patience 0 --lr_scheduler.threshold 0.999"
    lit(f"{BOSTON} {ADAM} {plateau} {eager} --trainer.max_epochs 3 --run_dir run")
    lit(RESUME)
    close(saved()["sgd"]["lr"], 0.01 * 0.1**4)


@pytest.mark.slow
def test_a_change_of_optimizer_on_resume_is_honoured_or_refused(lit, refused):
    lit(f"{BOSTON} {ADAM} --trainer.max_epochs 3 --run_dir run")
    assert "--optimizer cannot change" in refused(f"{RESUME} --optimizer SGD")
    assert "--lr_scheduler cannot change" in refused(f"{RESUME} {COSINE}")
    assert "--model.lr" in refused(f"{RESUME} --model.lr 0.5")
    assert "--optimizer NAME" in refused(f"{RESUME} --optimizer.lr 0.5")
    lit(f"{RESUME} --optimizer Adam --optimizer.lr 0.002")
    assert saved()["sgd"]["lr"] == 0.002


def test_an_optimizer_that_diverges_exits_1(lit):
    assert "optimizer's learning rate" in (
        lit(f"{BOSTON} --optimizer SGD --optimizer.lr 5", status=1).err
    )


@pytest.mark.slow
def test_an_own_optimizer_must_be_named_again_to_resume(lit, refused):
    own = "--optimizer own.Plain --optimizer.lr 0.02"
    lit(f"{BOSTON} {own} --trainer.max_epochs 3 --run_dir run")
    del sys.modules["own"]
    assert "give --optimizer again" in refused(RESUME)
    lit("test --ckpt_path run")
    assert "own" not in sys.modules
    lit(f"{RESUME} {own}")
    assert saved()["sgd"]["epochs"] == 6


@pytest.mark.slow
def test_an_own_model_in_all_four_commands(lit, refused):
    model = "--model own.Huber --model.delta 0.5 --model.ridge 2 --data.val_fraction 0.1"
    lit(f"{BOSTON} {model} --trainer.max_epochs 6 --run_dir whole")
    out = lit(f"{BOSTON} {model} --trainer.max_epochs 3 --run_dir run").prose
    assert "Huber.loss was used as written, and the result is compared with least squares" in out
    del sys.modules["own"]
    lines = [RESUME, *(f"{each} --ckpt_path run" for each in ("validate", "test", "predict"))]
    for line in lines:
        assert "Give --model own.Huber again" in refused(line)
    assert "own" not in sys.modules
    for line in lines:
        lit(f"{line} --model own.Huber")
    assert saved("run")["sgd"] == saved("whole")["sgd"]
    lit("test --ckpt_path run --config run/config.yaml --output scores.json")
    close(saved(".", "scores.json")["mse"], saved()["sgd"]["test"]["mse"])
    assert "fixed by the fit" in refused("test --ckpt_path run --model own.Huber --model.delta 9")
    assert "--model cannot change" in refused(f"{RESUME} --model own.Fixed")


@pytest.mark.slow
def test_own_data_in_all_four_commands(lit, refused):
    lit("fit --data own.Line --data.slope 3 --data.name b.c --run_dir run")
    close(saved()["sgd"]["weight"], [[3]], 1e-4)
    del sys.modules["own"]
    for command in ("fit", "validate", "test", "predict"):
        assert "Give --data own.Line again" in refused(f"{command} --ckpt_path run")
    assert "own" not in sys.modules
    for command in ("validate", "test"):
        lit(f"{command} --ckpt_path run --data own.Line --output scores.json")
        close(saved(".", "scores.json")["mse"], 1, 1e-8)
    lit("predict --ckpt_path run --data own.Line --interval 0.9")
    predicted = pd.read_csv("predictions.csv")
    close(predicted.predicted_y, 3 * np.arange(12), 0, 1e-3)
    assert (predicted.lower_y < predicted.predicted_y - 1).all()
    assert "no test_dataloader" in refused("test --ckpt_path run --data own.Bare")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "flags"),
    [
        (lambda entry: entry.update(model="trap.Model"), "--data own.Line"),
        (lambda entry: entry["options"].update(data="trap.Data"), ""),
        (lambda entry: entry["options"].update(data="lit_linreg.trap.Data"), ""),
        (lambda entry: entry["options"].update({"data.change": "trap.spring"}), "--data own.Line"),
        (
            lambda entry: entry.update(optimizer={"class_path": "trap.Adam", "init_args": {}}),
            "--data own.Line",
        ),
        (
            lambda entry: entry.update(
                optimizer={"class_path": "torch.optim.sys", "init_args": {}}
            ),
            "--data own.Line",
        ),
    ],
)
def test_a_name_in_a_checkpoint_is_never_imported(lit, refused, change, flags):
    Path("trap.py").write_text("open('sprung', 'w').close()")
    lit("fit --data own.Line --trainer.max_epochs 2 --run_dir run")
    change_checkpoint(change)
    assert "again" in refused(f"{RESUME} {flags}")
    assert not Path("sprung").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model own.Nothing", "--model names a class that cannot be imported"),
        ("--model nowhere.Model", "No module named 'nowhere'"),
        ("--model own.Line", "LinearRegression"),
        ("--model own.Huber --model.detla 1", "Huber has no option --model.detla"),
        ("--model own.Fixed --optimizer Adam", "Fixed.configure_optimizers makes its own"),
        ("--optimizer Adam --model.solver analytic", "has no effect"),
        ("--optimizer Adam --model.lr 0.1", "--model.lr"),
        ("--optimizer Adam --optimizer.lr -1", "--optimizer"),
        ("--optimizer SparseAdam", "dense gradients"),
        ("--lr_scheduler OneCycleLR --lr_scheduler.max_lr 1 --lr_scheduler.total_steps 9", "steps"),
        ("--lr_scheduler StepLR", "StepLR needs --lr_scheduler.step_size"),
    ],
)
def test_refusals(refused, flags, message):
    assert message in refused(f"{BOSTON} {flags}")
    assert not Path("runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "words",
    [["--model.rid", "5"], ["--model", '{"ridge": 5}'], ["--model.ridge=5"], ["-c", "other.yaml"]],
)
def test_no_spelling_of_an_option_slips_past_a_refusal(lit, refused, words):
    Path("other.yaml").write_text("model:\n  ridge: 5\n")
    lit(f"{BOSTON} --model.solver analytic --run_dir run")
    assert "--model.ridge was fixed" in refused("test --ckpt run", *words)


@pytest.mark.slow
def test_a_subclass_config_prints_and_loads(lit):
    Path("c.yaml").write_text(lit(f"{BOSTON} --model own.Huber --model.delta 3 --print_config").out)
    assert yaml.safe_load(Path("c.yaml").read_text())["model"]["init_args"]["delta"] == 3
    lit("fit --config c.yaml --trainer.max_epochs 1 --run_dir run")
    assert torch.load("run/model.ckpt")["lit_linreg"]["model"] == "own.Huber"
