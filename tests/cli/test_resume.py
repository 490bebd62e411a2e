"""A run that was killed, interrupted or stopped resumes to the same result, bit for bit."""

import random
import signal
import sys
import time
from pathlib import Path

import pytest
import torch

from lit_linreg import LinearRegression
from tests.support import finish, houses, saved, start, wait_for

FIT = "fit --data.path t.csv --data.target price --data.batch_size 8 --trainer.accelerator cpu"
RESUME = "fit --ckpt_path run/model.ckpt --run_dir run --trainer.accelerator cpu"
# This SGD is noisy and has momentum, so a difference in any state would last to the end.
NOISY_SGD = "--model.variance_reduction false --model.momentum 0.5 --model.tolerance 0"
CHECKPOINT = Path("run/model.ckpt")


@pytest.fixture(autouse=True)
def table():
    houses().to_csv("t.csv", index=False)


def epochs_saved():
    """Return the number of epochs in the checkpoint, or -1 if there is no checkpoint yet."""
    return torch.load(CHECKPOINT)["lit_linreg"]["epochs"] if CHECKPOINT.exists() else -1


def outcome(folder):
    """Return results.json without what resuming changes: the timings and the data path."""
    return saved(folder) | {"data": None, "ran_on": None}


@pytest.mark.slow
def test_killed_at_random_moments_a_run_ends_bit_equal(lit):
    """The killed runs have no limit on epochs, so that even a fast machine cannot finish them."""
    moments = random.Random(0)
    for attempt in (f"{FIT} {NOISY_SGD} --trainer.max_epochs -1 --run_dir run", RESUME):
        before = max(0, epochs_saved())
        process = start(attempt)
        wait_for(lambda before=before: epochs_saved() > before, process)
        time.sleep(moments.uniform(0, 0.3))
        process.kill()
        assert finish(process, status=None).status != 0
    assert not Path("run/results.json").exists()
    end = f"--trainer.max_epochs {epochs_saved() + 3}"
    lit(f"{RESUME} {end}")
    lit(f"{FIT} {NOISY_SGD} {end} --run_dir whole")
    assert outcome("run") == outcome("whole")


@pytest.mark.slow
@pytest.mark.parametrize("epochs", [0, 1, 4, 100])
def test_a_default_run_resumes_bit_equal(lit, epochs):
    lit(f"{FIT} --data.val_fraction 0.1 --run_dir whole")
    lit(f"{FIT} --data.val_fraction 0.1 --run_dir run --trainer.max_epochs {epochs}")
    lit(f"{RESUME} --trainer.max_epochs 100")
    assert outcome("run") == outcome("whole")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such signals")
@pytest.mark.parametrize(
    ("number", "devices"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)]
)
def test_a_signal_leaves_a_checkpoint(number, devices):
    line = f"{FIT} {NOISY_SGD} --trainer.max_epochs -1 --trainer.devices {devices} --run_dir run"
    process = start(line)
    wait_for(lambda: epochs_saved() > 0, process)
    process.send_signal(number)
    assert finish(process, status=128 + number).err == "Interrupted.\n"
    assert LinearRegression.load_from_checkpoint(CHECKPOINT).linear.weight.any()


@pytest.mark.slow
def test_a_flag_on_resume_is_honoured_or_refused(lit, refused):
    lit(f"{FIT} --run_dir run --trainer.max_epochs 2")
    before = {path: path.read_bytes() for path in Path("run").glob("*.*")}
    for flags, message in [
        ("--model.ridge 1", "--model.ridge cannot change"),
        ("--model.scaling none", "--model.scaling cannot change"),
        ("--model.solver analytic", "--model.solver cannot change"),
        ("--model.bias false", "--model.bias cannot change"),
        ("--seed_everything 1", "--seed_everything cannot change"),
        ("--trainer.max_epochs 1", "max_epochs"),
        ("--data.seed 1", "data has changed"),
        ("--data.drop area", "data has changed"),
        ("--data.sample_weight w", "data has changed"),
        ("--data Boston", "data has changed"),
    ]:
        assert message in refused(f"{RESUME} {flags}")
    assert before == {path: path.read_bytes() for path in Path("run").glob("*.*")}
    flags = "--model.lr 0.001 --data.batch_size 5 --trainer.max_epochs 3"
    lit(f"{RESUME} {flags} --analytic.standard_errors hc1")
    assert [saved()["sgd"][key] for key in ("lr", "batch_size", "epochs")] == [0.001, 5, 3]
    assert saved()["analytic"]["standard_errors"] == "hc1"
    assert torch.load(CHECKPOINT)["optimizer_states"][0]["param_groups"][0]["lr"] == 0.001


@pytest.mark.slow
def test_changed_data_is_refused_and_moved_data_is_not(lit, refused):
    lit(f"{FIT} --run_dir run --trainer.max_epochs 2")
    Path("t.csv").rename("moved.csv")
    houses().replace({"rooms": {6: 7}}).to_csv("t.csv", index=False)
    assert "data has changed" in refused(RESUME)
    lit(f"{RESUME} --data.path moved.csv --trainer.max_epochs 99")
    assert saved()["converged"]


@pytest.mark.slow
def test_divergence_on_resume_keeps_the_good_checkpoint(lit):
    lit(f"{FIT} --run_dir run --trainer.max_epochs 2")
    good = CHECKPOINT.read_bytes()
    lit(f"{RESUME} --trainer.max_epochs 99 --model.lr 5", status=1)
    assert CHECKPOINT.read_bytes() == good


@pytest.mark.slow
def test_a_failed_save_keeps_the_last_checkpoint(lit, monkeypatch):
    def fail(checkpoint, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    lit(f"{FIT} --run_dir run --trainer.max_epochs 2")
    monkeypatch.setattr(torch, "save", fail)
    assert "No space left" in lit(f"{RESUME} --trainer.max_epochs 99", status=1).err
    assert epochs_saved() == 2
