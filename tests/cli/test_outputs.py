"""No file is lost to an --output, a failed resume, a second writer or a full disk."""

import sys
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch

from lit_linreg import Table
from lit_linreg.cli.exits import Stopped
from lit_linreg.engine.files import replacing
from lit_linreg.engine.report.folder import FolderLock
from tests.support import finish, houses, saved, start

FIT = "fit --data.path t.csv --data.target price --run_dir run"
RESUME = "fit --ckpt_path run --run_dir run"


@pytest.fixture(autouse=True)
def files():
    houses().to_csv("t.csv", index=False)
    houses(9, seed=1).to_csv("new.csv", index=False)


def contents(folder="."):
    """Return the bytes of each file under `folder`, except TensorBoard's logs, keyed by path."""
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if not path.name.startswith("events")}


@pytest.mark.slow
def test_no_output_replaces_a_file_that_matters(lit, refused):
    lit(f"{FIT} --model.solver analytic")
    lit(f"{FIT} --model.solver analytic --run_dir other")
    Path("link.csv").symlink_to("t.csv")
    Path("hard.csv").hardlink_to("new.csv")
    Path("own.yaml").write_text("data:\n  init_args:\n    seed: 0\n")
    before = contents()
    for output in [
        *("t.csv", "run/../t.csv", "link.csv", "new.csv", "hard.csv", "own.yaml", "run"),
        *("run/model.json", "run/results.json", "run/coefficients.csv", "run/config.yaml"),
        *("run/model.ckpt", "other/coefficients.csv"),
    ]:
        for command in ("test", "predict"):
            line = f"{command} --ckpt_path run --data.path new.csv -c own.yaml --output {output}"
            assert f"--output {output}" in refused(line)
    assert contents() == before
    for _ in range(2):
        lit("test --ckpt_path run --output run/scores.json")


@pytest.mark.slow
def test_the_files_of_targets_are_inputs_too(lit, refused):
    x = np.random.default_rng(0).normal(size=(20, 2))
    for name, values in {"x": x, "y": x[:, 0] ** 3, "x2": x, "y2": x[:, 1]}.items():
        np.save(f"{name}.npy", values)
    lit("fit --data.path x.npy --data.target y.npy --model.solver analytic --run_dir run")
    new = "--ckpt_path run --data.path x2.npy"
    assert "an input" in refused("test --ckpt_path run --output y.npy")
    assert "an input" in refused(f"test {new} --data.target y2.npy --output y2.npy")
    assert "training data" in refused(f"predict {new} --output y.npy")


@pytest.mark.slow
@pytest.mark.parametrize("rate", [5, 1.1])  # At 1.1, some good epochs precede the divergence.
@pytest.mark.figures
def test_a_failed_resume_leaves_the_earlier_results(lit, rate):
    lit(f"{FIT} --data.batch_size 99")
    before = contents("run")
    lit(f"{RESUME} --model.tolerance 0 --model.lr {rate} --trainer.max_epochs 900", status=1)
    after = contents("run")
    del before[Path("run/hparams.yaml")], after[Path("run/hparams.yaml")]
    assert after == before


def test_two_writers_of_one_file_never_mix():
    with replacing(Path("out.csv")) as first, replacing(Path("out.csv")) as second:
        first.write_text("first")
        second.write_text("second")
    assert Path("out.csv").read_text() == "first"
    assert not list(Path().glob(".*"))


@pytest.mark.slow
def test_a_folder_takes_one_run_at_a_time(lit, refused):
    with FolderLock(Path("run")):
        assert "Another run is writing" in refused(FIT)
    lit(f"{FIT} --trainer.max_epochs 1")
    with FolderLock(Path("run")):
        assert "Another run is writing" in refused(RESUME)


@pytest.mark.slow
def test_a_run_that_stopped_before_its_first_checkpoint_can_be_run_again(lit, monkeypatch):
    def stop(*_):
        raise Stopped(143)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", stop)
        lit(FIT, status=143)
    assert Path("run/config.yaml").exists()
    lit(FIT)
    assert saved()["converged"]
    assert len(list(Path("run").glob("events.*"))) == 1


def test_somebody_elses_folder_is_not_taken(refused):
    Path("run").mkdir()
    Path("run/config.yaml").write_text("mine")
    assert "resume" not in refused(FIT)
    assert Path("run/config.yaml").read_text() == "mine"


@pytest.mark.slow
@pytest.mark.parametrize("most_bytes", [100, 4000, 40_000, 150_000])
@pytest.mark.figures
def test_a_full_disk_gives_one_message_with_the_path(most_bytes):
    """Each limit on the size of a file stops the run at a different file."""
    pytest.importorskip("resource")
    Path("limited.py").write_text(
        "import resource, signal\n"
        "from lit_linreg.cli import run\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        f"resource.setrlimit(resource.RLIMIT_FSIZE, ({most_bytes}, {most_bytes}))\n"
        "run()\n"
    )
    err = finish(start(FIT, [sys.executable, "limited.py"]), status=1).err
    assert err.startswith("Error: cannot write ")
    assert ("run" in err.split(":")[1], err.count("\n")) == (True, 1)


@pytest.mark.parametrize(
    ("fail", "message"),
    [
        (lambda: torch.empty(2**60, dtype=torch.uint8), "--data.memory_mb"),
        (lambda: np.empty(2**60, np.uint8), "--data.memory_mb"),
        (Mock(side_effect=torch.OutOfMemoryError("CUDA out of memory")), "GPU"),
    ],
)
def test_too_little_memory_gives_one_message(lit, monkeypatch, fail, message):
    monkeypatch.setattr(Table, "load", lambda *_: fail())
    err = lit(FIT, status=1).err
    assert (message in err, err.count("\n")) == (True, 1)
