"""A GPU gives the answer of the CPU."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback

from lit_linreg import Arrays, LinearRegression, solve
from lit_linreg.data import batches
from tests.support import agree, close, finish, houses, saved, start, trainer

pytestmark = pytest.mark.gpu
TABLE = "--data.path t.parquet --data.target price --data.sample_weight w --data.cluster street"


@pytest.fixture(autouse=True)
def table():
    houses(211).to_parquet("t.parquet")


@pytest.mark.parametrize("resident", [True, False])
@pytest.mark.parametrize(
    "flags",
    [
        f"{TABLE} --data.val_fraction 0.1",
        f"{TABLE} --model.ridge auto",
        f"{TABLE} --model.scaling standardize --model.momentum 0.3 --trainer.max_epochs 3",
        f"{TABLE} --model.solver analytic --data.memory_mb 0.001 --analytic.standard_errors hc3",
        "--data Synthetic --data.rows 30001 --data.inputs 30 --data.outputs 2 --data.noise 1",
    ],
)
def test_a_fit(lit, monkeypatch, flags, resident):
    monkeypatch.setattr(batches, "MOST_DEVICE_SHARE", 0.5 * resident)
    for device in ("cpu", "cuda"):
        lit(f"fit {flags} --trainer.accelerator {device} --run_dir {device}")
    agree(saved("cpu"), saved("cuda"))


def test_a_checkpoint_from_the_gpu_works_without_one(lit, monkeypatch):
    lit(f"fit {TABLE} --trainer.accelerator cuda --run_dir run")
    lit("test --ckpt_path run/model.ckpt --output scores.json")
    close(saved(".", "scores.json")["mse"], saved()["sgd"]["test"]["mse"])
    line = "predict --ckpt_path run/model.ckpt --data.path t.parquet --interval 0.9 --output"
    lit(f"{line} gpu.csv")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finish(start(f"{line} cpu.csv"))
    close(pd.read_csv("gpu.csv"), pd.read_csv("cpu.csv"))


def test_a_step_does_not_wait_for_the_device():
    class Strict(Callback):
        def on_train_batch_start(self, *_):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    x = np.random.default_rng(0).normal(size=(1000, 3))
    model = LinearRegression()
    try:
        trainer(Strict(), accelerator="cuda", devices=1).fit(model, Arrays(x, x @ [1, 2, 3]))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(model.current_fit().weight, [[1, 2, 3]], 1e-4)


@pytest.mark.parametrize("rows", [21, 210_000])
def test_solve_keeps_every_digit(rows):
    x = torch.from_numpy(np.vander(np.arange(rows) % 21.0, 6)[:, :-1].copy()).cuda()
    close(solve(x, 1 + x.sum(1)).weight, np.ones((1, 5)), 1e-14)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus(lit):
    lit(f"fit {TABLE} --trainer.accelerator cpu --run_dir one")
    finish(start(f"fit {TABLE} --trainer.devices 2 --run_dir many"))
    agree(saved("one"), saved("many"))
