"""A run's files all go into its folder, and a kill at any moment leaves that folder usable."""

import os
import re
import shutil
import time
from pathlib import Path

import numpy as np
import pytest

import lit_linreg
from lit_linreg import AnalyticSolution, InputError, LinearRegression, Table
from lit_linreg.callbacks import Report
from lit_linreg.callbacks.folder_logger import FolderLogger
from lit_linreg.engine.report import folder
from lit_linreg.engine.report.plots import figures
from tests.support import ROOT, houses, saved, trainer

FIT = "fit --data.path t.csv --data.target price --model.solver analytic"


@pytest.fixture(autouse=True)
def table():
    houses().to_csv("t.csv", index=False)


@pytest.fixture
def kills(monkeypatch):
    """Copy the folder `run` before each file is moved in or deleted, and list the copies.

    Each copy is what `kill -9` would have left at that moment. One blank figure stands for all.
    """
    copies = []
    blank = np.zeros((2, 2, 3), "uint8")
    monkeypatch.setattr(figures, "draw_figures", lambda results: {"qq": blank})

    def copy():
        copies.append(shutil.copytree("run", Path(f"killed_{len(copies)}")))

    def watch(name):
        original = getattr(Path, name)

        def watched(path, *args, **kwargs):
            if path.absolute().is_relative_to(Path("run").absolute()) and path.exists():
                copy()
            return original(path, *args, **kwargs)

        monkeypatch.setattr(Path, name, watched)

    watch("replace")
    watch("unlink")
    return copies


def names(path):
    return {each.name for each in Path(path).iterdir() if not each.name.startswith("events.")}


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    ["", "--model.solver sgd --trainer.max_epochs 1", "--trainer.enable_checkpointing false"],
)
def test_after_a_kill_at_any_moment_the_folder_is_reused_or_resumed(lit, kills, flags):
    lit(f"{FIT} {flags} --run_dir run")
    states = {frozenset(names(copy)): copy for copy in kills}
    assert any(folder.RESULTS in state and folder.UNFINISHED in state for state in states)
    for state, copy in states.items():
        if folder.CHECKPOINT in state:
            lit(f"fit --ckpt_path {copy} --run_dir {copy}")
            assert folder.UNFINISHED not in names(copy)
        elif folder.RESULTS not in state or folder.UNFINISHED in state:
            lit(f"{FIT} {flags} --run_dir {copy}")
            assert names(copy) == names("run")
        assert saved(copy)["analytic"] == saved("run")["analytic"]


def test_after_a_kill_during_save_the_folder_is_whole_or_reused(kills):
    model = lit_linreg.fit("t.csv", "price")
    model.save("run")
    unfinished = [copy for copy in kills if folder.CHECKPOINT not in names(copy)]
    assert any(folder.RESULTS in names(copy) for copy in unfinished)
    for copy in unfinished:
        model.save(copy)
        assert names(copy) == names("run")
    for copy in kills:
        assert (
            LinearRegression.load_from_checkpoint(copy)
            .predict("t.csv")
            .equals(model.predict("t.csv"))
        )


@pytest.mark.parametrize(
    "mine", ["notes.txt", "config.yaml", "figures/mine.png", "results.json/mine", "data/t.csv"]
)
def test_an_unfinished_folder_with_a_file_of_the_users_is_refused(mine):
    Path("run", mine).parent.mkdir(parents=True)
    Path("run", mine).write_text("mine")
    Path("run", folder.UNFINISHED).touch()
    with pytest.raises(InputError, match="already used"):
        folder.check_unused(Path("run"), flag="--run_dir")


def test_a_finished_run_without_a_checkpoint_is_kept(lit, refused):
    lit(f"{FIT} --run_dir run --trainer.enable_checkpointing false")
    assert "already used" in refused(f"{FIT} --run_dir run")
    assert "already used" in refused(f"{FIT} --run_dir new/../run")
    assert not Path("new").exists()


@pytest.mark.skipif(os.name == "nt", reason="Windows quotes in another way")
def test_a_dollar_sign_in_the_folders_name_is_no_variable(lit, refused, monkeypatch):
    monkeypatch.setenv("USD", "other")
    out = lit(f"{FIT} --run_dir in_$USD").out
    assert names(".") == {"t.csv", "in_$USD"}
    assert len(list(Path("in_$USD").glob("events.*"))) == 1
    assert "tensorboard --logdir 'in_$USD'" in out
    assert "--ckpt_path 'in_$USD/model.ckpt'" in refused(f"{FIT} --run_dir in_$USD")


@pytest.mark.slow
def test_the_log_closes_soon_although_a_signal_has_lost_the_writers_wake_up(monkeypatch):
    logger = FolderLogger(Path("run"))
    events = logger.experiment.file_writer.event_writer._async_writer._byte_queue
    while not events.not_empty._waiters:  # Wait until the writer thread sleeps.
        time.sleep(0.001)
    monkeypatch.setattr(events.not_empty, "notify", lambda: None)
    start = time.monotonic()
    logger.finalize("failed")
    assert time.monotonic() - start < 30  # By default it would take 120 seconds.


@pytest.fixture
def home(monkeypatch):
    """Make the working folder the home folder."""
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(Path.cwd()))


@pytest.mark.usefixtures("home")
def test_no_spelling_of_a_path_gets_past_the_guards(lit, refused):
    lit(f"{FIT} --run_dir run")
    Path("link").symlink_to("run")
    for output in ("~/run/results.json", "new/../run/model.json", "link/figures/qq.png"):
        for command in ("check", "test --ckpt_path run"):
            assert "a run's own file" in refused(f"{command} --output={output}")
    for output in ("~/t.csv", "new/../t.csv"):
        assert "an input" in refused(f"predict --ckpt_path run --output={output}")
    lit("test --ckpt_path run --output run/figures/scores.json")


def report(to, **options):
    model = LinearRegression(solver="analytic")
    trainer(AnalyticSolution(), Report(to)).fit(model, Table("t.csv", "price", **options))


@pytest.mark.figures
@pytest.mark.usefixtures("home")
def test_a_report_replaces_all_the_files_of_an_earlier_one():
    report("~/run", features="area", absorb="street", split="ordered")
    assert "effects.csv" in names("run")
    assert "predicted_vs_actual.png" in names("run/figures")
    Path("run/figures/mine.png").touch()
    report("run", features="area,rooms")
    assert "effects.csv" not in names("run")
    drawn = ["coefficients", "influence", "predictions", "qq", "residuals"]
    assert names("run/figures") == {f"{name}.png" for name in [*drawn, "mine"]}


def test_a_first_report_leaves_the_users_own_files():
    Path("effects.csv").write_text("mine")
    Path("influence.csv").write_text("mine")
    report(".")
    assert Path("effects.csv").read_text() == Path("influence.csv").read_text() == "mine"


def test_the_figures_names_are_those_of_the_manual():
    manual = (ROOT / "docs/reference/files.md").read_text(encoding="utf-8")
    rows = manual.partition("| Figure | Drawn |")[2].splitlines()
    first_cells = " ".join(row.split("|")[1] for row in rows if row.startswith("|"))
    assert set(re.findall(r"`(\w+)`", first_cells)) == set(folder.FIGURE_NAMES)
