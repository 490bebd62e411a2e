"""A GPU gives the answer of the CPU. Each test runs on the pretend GPU, and on a real one."""

import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from lightning import Callback
from torch.overrides import TorchFunctionMode
from torch.utils.data import DataLoader, TensorDataset

from examples.plain_module import Line
from lit_linreg import AnalyticSolution, Arrays, FitWarning, LinearRegression, Table, fit, solve
from lit_linreg.engine.linalg.offload import MIN_SIDE
from lit_linreg.engine.store import array_storage, batches
from tests.effects.panels import divided
from tests.pretend_gpu import pretend_gpus
from tests.support import COMMAND, agree, close, finish, houses, saved, start, trainer

TABLE = "--data.path t.parquet --data.target price --data.sample_weight w --data.cluster street"
SHORT = "--trainer.max_epochs 2"
FITS = {
    "validated": f"{TABLE} --data.val_fraction 0.1",
    "ridge": f"{TABLE} --model.ridge auto {SHORT}",
    "momentum": f"{TABLE} --model.scaling standardize --model.momentum 0.3 {SHORT}",
    "adam": f"{TABLE} --optimizer Adam --lr_scheduler LinearLR {SHORT}",
    "lasso": f"{TABLE} --model.lasso auto",
    "huber": f"{TABLE} --model.loss huber",
    "quantile": f"{TABLE} --model.loss quantile {SHORT}",
    "formula": "--data.path t.parquet --data.formula log(price)~ns(area,3)*district+poly(rooms,2) "
    f"--data.where w>1 --analytic.influence true {SHORT}",
    "effects": "--data.path t.parquet --data.formula price~area|street+rooms "
    "--data.cluster street,district",
    "pairs": "--data.path t.parquet --data.formula price~area|district^rooms "
    "--data.sample_weight 1/area",
    "lags": "--data.path t.parquet --data.formula diff(price)~lag(area,2)+lag(district) "
    f"--data.time sale {SHORT}",
    "hac": f"{TABLE} --data.time sale --analytic.standard_errors hac {SHORT}",
    "instruments": "--data.path t.parquet --data.formula price~rooms|district|area~w+log(area) "
    "--data.cluster street --data.val_fraction 0.1",
    "only_effects": "--data.path t.parquet --data.formula price~1|street",
    "only_bias": f"--data.path t.parquet --data.formula price~1 --model.loss huber {SHORT}",
    "folds": f"{TABLE} --model.solver analytic --data.folds 3 "
    "--data.split time --data.split_by sold",
    "streamed": f"{TABLE} --model.solver analytic --data.memory_mb 0.001 "
    "--analytic.standard_errors hc3",
    "wide": "--data Synthetic --data.rows 30001 --data.inputs 30 --data.outputs 2 --data.noise 1 "
    f"--data.batch_size 4000 {SHORT}",
}
X = np.random.default_rng(0).normal(size=(200, 3))


@pytest.fixture(autouse=True)
def table():
    houses(211).rename_axis("sale").to_parquet("t.parquet", index=True)


def devices(folder):
    """Return the device of each rank of the run in `folder`."""
    return [rank["device"].split()[0] for rank in saved(folder)["ran_on"]["ranks"]]


def needs_two(command):
    """Skip the test if it is on real GPUs and the machine has fewer than two."""
    if command == COMMAND and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "resident"), [*((name, True) for name in FITS), ("validated", False), ("wide", False)]
)
def test_a_fit(gpu, lit, monkeypatch, name, resident):
    monkeypatch.setattr(batches, "MAX_DEVICE_SHARE", 0.5 * resident)
    lit(f"fit {FITS[name]} --trainer.accelerator cpu --run_dir cpu")
    assert "Ran on cuda:0" in lit(f"fit {FITS[name]} --run_dir cuda").out
    agree(saved("cpu"), saved("cuda"))
    assert (devices("cpu"), devices("cuda")) == (["cpu"], ["cuda:0"])


@pytest.mark.slow
def test_resume_test_and_predict_and_then_without_a_gpu(gpu, lit, monkeypatch):
    lit(f"fit {TABLE} --trainer.accelerator cpu --run_dir whole")
    lit(f"fit {TABLE} {SHORT} --run_dir run")
    lit("fit --ckpt_path run --run_dir run --trainer.max_epochs 100")
    agree(saved("whole"), saved("run"))
    lit("test --ckpt_path run --output scores.json")
    close(saved(".", "scores.json")["mse"], saved()["sgd"]["test"]["mse"])
    line = "predict --ckpt_path run --data.path t.parquet --interval 0.9 --output"
    lit(f"{line} gpu.csv")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    finish(start(f"{line} cpu.csv"))
    close(pd.read_csv("gpu.csv"), pd.read_csv("cpu.csv"))


def test_a_model_loaded_onto_the_gpu(gpu):
    frame = houses().drop(columns=["w", "street"])
    model = fit(frame, "price", accelerator="cuda")
    model.save("run")
    loaded = LinearRegression.load_from_checkpoint("run", map_location="cuda")
    assert loaded.linear.weight.is_cuda
    close(loaded.uncertainty.bias_se.cpu(), model.results.analytic.bias_se)
    close(loaded.predict(frame, interval=0.9), model.predict(frame, interval=0.9))


def test_rows_beside_effects_are_checked_there(gpu, lit):
    frame = divided()
    frame.to_parquet("panel.parquet")
    frame.assign(firm="f10", born=0).to_parquet("new.parquet")
    lit("fit --data.path panel.parquet --data.formula y~x+born|worker+firm --run_dir run")
    said = lit("predict --ckpt_path run --data.path new.parquet").prose
    assert "born was determined by the absorbed columns" in said
    assert "no training rows connect" in said


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning", "ignore:You passed in a `val_d")
def test_somebody_elses_module(gpu):
    data = Arrays(X, X @ [1, 2, 3], test_fraction=0)
    check = AnalyticSolution()
    trainer(check, accelerator="cuda", devices=1, max_epochs=20).fit(Line(3), data)
    close(check.results.sgd.weight, [[1, 2, 3]], 1e-2)


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_a_step_does_not_wait_for_the_device(gpu):
    class Strict(Callback):
        def on_train_batch_start(self, *_):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

    model = LinearRegression(ridge=1e-9, tolerance=1e-5)
    data = Arrays(X, X @ [1, 2, 3])
    try:
        with warnings.catch_warnings(action="ignore", category=FitWarning):
            trainer(Strict(), accelerator="cuda", devices=1).fit(model, data)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    close(model.current_fit().weight, [[1, 2, 3]], 1e-4)


@pytest.mark.parametrize("rows", [21, 210_000])
def test_solve_keeps_every_digit(gpu, rows):
    x = torch.from_numpy(np.vander(np.arange(rows) % 21.0, 6)[:, :-1].copy()).cuda()
    close(solve(x, 1 + x.sum(1)).weight, np.ones((1, 5)), 1e-14)


@pytest.mark.slow
def test_two_gpus_fit_resume_and_test(gpu, lit):
    needs_two(gpu)
    lit(f"fit {FITS['validated']} --trainer.accelerator cpu --run_dir one")
    lit(f"fit {FITS['validated']} {SHORT} --run_dir many")
    two = "--ckpt_path many --trainer.devices 2"
    finish(start(f"fit {two} --run_dir many --trainer.max_epochs 100", gpu))
    agree(saved("one"), saved("many"))
    assert (devices("many"), saved("many")["ran_on"]["backend"]) == (["cuda:0", "cuda:1"], "nccl")
    finish(start(f"test {two} --output scores.json", gpu))
    close(saved(".", "scores.json")["mse"], saved("one")["sgd"]["test"]["mse"])


@pytest.mark.slow
def test_two_gpus_take_the_same_steps_after_large_algebra(gpu, lit):
    needs_two(gpu)
    line = f"fit --data Synthetic --data.rows 2001 --data.inputs {MIN_SIDE} --data.noise 1 {SHORT}"
    lit(f"{line} --trainer.accelerator cpu --run_dir one")
    finish(start(f"{line} --trainer.devices 2 --run_dir many", gpu))
    for solver in ("analytic", "sgd"):
        close(saved("many")[solver]["weight"], saved("one")[solver]["weight"], atol=1e-12)


@pytest.mark.slow
def test_check_finds_every_gpu(gpu):
    needs_two(gpu)
    out = finish(start("check --expect_gpus 2", gpu)).out
    assert ("cuda:0" in out, "cuda:1" in out, "Passed" in out) == (True, True, True)


@pytest.mark.slow
def test_predict_uses_the_gpu_that_is_named(lit):
    lit(f"fit {TABLE} --model.solver analytic --trainer.accelerator cpu --run_dir run")
    for named in ("1,", "[1]", "1,0"):
        with pretend_gpus(count=2) as machine:
            lit(f"predict --ckpt_path run --trainer.devices {named}")
        assert machine.current == 1


@pytest.mark.filterwarnings("ignore:Synchronization debug mode is a prototype")
def test_the_pretend_gpu_raises_where_cuda_would():
    with pretend_gpus(count=2):
        here = torch.ones(2)
        there = torch.ones(2, device="cuda")
        assert (there * torch.tensor(2.0))[here.long()].device == torch.device("cuda:0")
        for other in (here, there.to("cuda:1")):
            with pytest.raises(RuntimeError, match="one device"):
                there + other
        with pytest.raises(TypeError, match="to numpy"):
            there.numpy()
        torch.cuda.set_sync_debug_mode("error")
        with pytest.raises(RuntimeError, match="synchronizing"):
            there.sum().item()


class Uploads(TorchFunctionMode):
    """Records the dtype and the bytes of each batch of `X` that is sent to a GPU."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_upload = function is torch.Tensor.to and args[0].is_cpu and result.is_cuda
        # A batch has at least 50 rows, and the model's own matrices have fewer.
        if is_upload and result.shape[1:] == X.shape[1:] and len(result) >= 50:
            self.bytes[result.dtype] += result.nbytes
        return result


@pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning")
@pytest.mark.parametrize(
    ("source", "dtype", "resident"),
    [
        ("arrays", torch.bfloat16, True),
        ("arrays", torch.float32, False),
        ("in place", torch.float16, True),
        ("loader", torch.bfloat16, False),
        ("plain loader", torch.float32, False),
        ("npy", torch.float16, True),
        ("streamed", torch.float32, False),
    ],
)
def test_narrow_features_are_widened_there(gpu, monkeypatch, source, dtype, resident):
    monkeypatch.setattr(batches, "MAX_DEVICE_SHARE", 0.5 * resident)
    monkeypatch.setattr(array_storage, "MAX_SMALL_ENTRIES", 0)
    y = torch.from_numpy(X @ [1, 2, 3] + np.cos(np.arange(len(X))))

    def fit_and_predict(x):
        data = Arrays(x, y, test_fraction=0, batch_size=50)
        loader = DataLoader(TensorDataset(x, y), batch_size=50)
        if source == "loader":
            data = Arrays.from_loader([(x.cuda(), y)], test_fraction=0, batch_size=50)
        if source in ("npy", "streamed"):
            np.save("x.npy", x.numpy())
            np.save("y.npy", y.numpy())
            memory_mb = 0.001 if source == "streamed" else 1
            data = Table("x.npy", "y.npy", test_fraction=0, batch_size=50, memory_mb=memory_mb)
        is_analytic = source in ("in place", "streamed")
        model = LinearRegression(solver="analytic" if is_analytic else "sgd")
        on_gpu = trainer(AnalyticSolution(), accelerator="cuda", devices=1, max_epochs=2)
        with Uploads() as uploads:
            on_gpu.fit(model, loader if source == "plain loader" else data)
            predictions = torch.cat(on_gpu.predict(model, data))
        if source != "streamed":
            assert data.prepare().loaders["train"].tensors.numbers.nbytes == x.nbytes
        return predictions, uploads.bytes

    x = torch.from_numpy(X).to(dtype)
    predictions, moved = fit_and_predict(x)
    expected, moved_as_float64 = fit_and_predict(x.double())
    assert torch.equal(predictions, expected)
    assert moved == {dtype: moved_as_float64[torch.float64] * dtype.itemsize // 8}
    assert moved[dtype] >= 2 * x.nbytes
