"""`--overwrite` replaces an earlier run, and only once the new one has succeeded."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import lit_linreg
from lit_linreg import InputError, LinearRegression
from lit_linreg.engine.report import folder, swap
from tests.support import close, finish, houses, saved, start, wait_for

FIT = "fit --data.path t.csv --data.target price --data.test_fraction 0"
EARLIER = f"{FIT} --data.features area --data.absorb street --model.solver analytic --run_dir run"
LATER = f"{FIT} --data.features area,rooms --model.solver analytic --run_dir run"
NOISY_SGD = f"{FIT} --data.batch_size 8 --model.variance_reduction false --model.tolerance 0"
REPLACEMENT = Path("run", folder.REPLACEMENT)


@pytest.fixture(autouse=True)
def table():
    houses().to_csv("t.csv", index=False)


def contents(path="run"):
    """Return the bytes of each file that a user sees in a folder, by its relative path."""
    names = (file.relative_to(path).as_posix() for file in Path(path).rglob("*") if file.is_file())
    return {name: Path(path, name).read_bytes() for name in names if not name.startswith(".")}


def weights_of_later_fit():
    frame = houses()
    x = np.column_stack([np.ones(len(frame)), frame.area, frame.rooms])
    return np.linalg.lstsq(x, frame.price, rcond=None)[0][1:]


@pytest.mark.parametrize("flag", ["--overwrite", "--overwrite true"])
def test_the_earlier_runs_files_go_and_the_users_stay(lit, flag):
    lit(EARLIER)
    Path("run/checkpoints").mkdir()
    for name in ("notes.txt", "figures/mine.png", "figures/qq.png", "checkpoints/last.ckpt"):
        Path("run", name).write_text("earlier")
    earlier = contents()
    out = lit(f"{LATER} {flag} --trainer.profiler simple").out
    assert "Saved in run. Curves: tensorboard --logdir run\n" in out
    close(saved()["analytic"]["weight"][0], weights_of_later_fit())
    close(LinearRegression.load_from_checkpoint("run").weight[0], weights_of_later_fit())
    later = contents()
    assert {name for name in earlier if earlier[name] == later.get(name)} == {
        "notes.txt",
        "figures/mine.png",
    }
    assert "fit-profile.txt" in later
    assert len(list(Path("run").glob("events.*"))) == 1
    assert not list(Path("run").glob(".*"))


def test_a_failed_run_loses_nothing(lit, refused):
    lit(EARLIER)
    earlier = contents()
    refused(f"{LATER} --overwrite --data.features absent")
    diverged = lit(f"{FIT} --model.lr 1e6 --run_dir run --overwrite", status=1)
    assert "diverged" in diverged.err
    assert contents() == earlier
    lit(f"{LATER} --overwrite")
    assert not REPLACEMENT.exists()


def test_overwriting_has_to_be_asked_for_each_time(lit, refused):
    lit(f"{LATER} --overwrite")  # The folder need not exist.
    assert "replace that run with --overwrite" in refused(LATER)
    assert "already used" in refused(f"{LATER} --overwrite false")
    assert "already used" in refused("fit --config run/config.yaml --run_dir run")
    lit("fit --overwrite --config run/config.yaml --run_dir run")
    assert "overwrite" not in Path("run/config.yaml").read_text()
    assert "needs --run_dir" in refused(f"{FIT} --overwrite")
    assert "is for fit, not test" in refused("test --ckpt_path run --overwrite")


@pytest.mark.parametrize("name", ["notes.txt", "model.ckpt", "results.json", "config.yaml"])
def test_a_folder_that_is_not_a_runs_is_refused(refused, name):
    Path("run").mkdir()
    Path("run", name).write_text("mine")
    assert "holds no run" in refused(f"{LATER} --overwrite")
    assert [file.name for file in Path("run").iterdir()] == [name]


def test_the_new_runs_data_is_not_deleted(lit, refused):
    lit(EARLIER)
    line = "fit --data.path run/effects.csv --data.target effect --run_dir run --overwrite"
    assert "would delete the data" in refused(line)


def test_a_resumed_run_replaces_another_but_continues_its_own(lit, refused):
    lit(EARLIER)
    lit(f"{NOISY_SGD} --trainer.max_epochs 1 --run_dir other")
    assert "already used" in refused("fit --ckpt_path other --run_dir run")
    lit("fit --ckpt_path other --run_dir run --overwrite --trainer.max_epochs 2")
    assert saved()["sgd"]["epochs"] == 2
    assert saved("other")["sgd"]["epochs"] == 1
    (first_log,) = Path("run").glob("events.*")
    lit("fit --ckpt_path run --run_dir run --overwrite --trainer.max_epochs 3")
    assert saved()["sgd"]["epochs"] == 3
    assert first_log.exists()


@pytest.mark.slow
def test_a_killed_run_loses_nothing_and_can_be_resumed(lit, refused):
    lit(EARLIER)
    earlier = contents()
    checkpoint = REPLACEMENT / folder.CHECKPOINT
    process = start(f"{NOISY_SGD} --trainer.max_epochs -1 --run_dir run --overwrite")
    wait_for(checkpoint.exists, process)
    process.kill()
    finish(process, status=None)
    assert contents() == earlier
    advice = f"Resume it with --ckpt_path {REPLACEMENT} and --overwrite"
    assert advice in refused("fit --ckpt_path run --run_dir run --overwrite")
    assert advice in lit("fit --ckpt_path run --run_dir run").out
    end = f"--trainer.max_epochs {torch.load(checkpoint)['lit_linreg']['epochs'] + 2}"
    lit(f"fit --ckpt_path {REPLACEMENT} --run_dir run --overwrite {end}")
    lit(f"{NOISY_SGD} {end} --run_dir whole")
    assert saved()["sgd"] == saved("whole")["sgd"]
    assert not REPLACEMENT.exists()


def test_save_overwrites_only_when_asked_to():
    lit_linreg.fit("t.csv", "price", features="area", absorb="street").save("run")
    model = lit_linreg.fit("t.csv", "price", features="area,rooms")
    with pytest.raises(InputError, match="replace that run with overwrite=True"):
        model.save("run")
    with pytest.raises(InputError, match="True or False"):
        model.save("run", overwrite="false")
    model.save("run", overwrite=True)
    close(saved()["analytic"]["weight"][0], weights_of_later_fit())
    assert "effects.csv" not in contents()


def test_a_kill_during_the_swap_never_shows_a_mixed_run(monkeypatch):
    lit_linreg.fit("t.csv", "price", features="area", absorb="street").save("run")
    earlier = contents()
    copies = []

    def copy_first(original):
        def watched(path, *args, **kwargs):
            copies.append(shutil.copytree("run", Path(f"killed_{len(copies)}")))
            return original(path, *args, **kwargs)

        return watched

    model = lit_linreg.fit("t.csv", "price", features="area,rooms")
    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, copy_first(getattr(Path, name)))
        model.save("run", overwrite=True)
    later = contents()
    assert any(folder.RESULTS not in contents(copy) for copy in copies)
    for copy in copies:
        assert folder.RESULTS not in contents(copy) or contents(copy) in (earlier, later)
        folder.check_unused(copy, flag="--run_dir", overwrite=True)
        swap.roll_back(copy)
        assert contents(copy) in (earlier, later)
