"""Launching under SLURM and by spawning, and GPUs that are present but cannot be used."""

import os
import shutil
import socket
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from lit_linreg.cli.launch import launch_options
from lit_linreg.training import devices
from tests.pretend_gpu import pretend_gpus
from tests.support import ROOT, agree, close, finish, free_port, saved, start

FIT = "fit --data Boston --trainer.accelerator cpu"
NOTEBOOK = """
import sys, warnings
import pandas as pd, torch
from lightning import Trainer
from examples.plain_module import Line
from lit_linreg import AnalyticSolution, Boston, LinearRegression, Synthetic

def run(model, data, **options):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False)
    check = AnalyticSolution()
    trainer = Trainer(accelerator="cpu", callbacks=[check], max_epochs=30, **quiet, **options)
    trainer.fit(model, data)
    return check.results

if __name__ == "__main__":
    two = dict(devices=2, strategy=sys.argv[1])
    results = run(many := LinearRegression(), Boston(), **two)
    theirs = run(Line(), Synthetic(rows=12), **two)
    run(one := LinearRegression(), Boston())
    assert len(results.ran_on.ranks) == len(theirs.ran_on.ranks) == 2
    assert many.results.converged and many.epochs == one.epochs
    pd.testing.assert_frame_equal(*(m.predict(torch.ones(2, 13), 0.9) for m in (one, many)))
"""
# Rank 0 starts rank 1, and exits as soon as rank 1 is watching it.
ORPHAN = """
import multiprocessing, os, sys, time, types
from lit_linreg.cli.launch import supervise_ranks

def rank_1(watching):
    with supervise_ranks(types.SimpleNamespace(local_rank=1)):
        watching.send(True)
        time.sleep(60)
        sys.exit("it waited")

if __name__ == "__main__":
    receiver, sender = multiprocessing.Pipe()
    multiprocessing.Process(target=rank_1, args=[sender]).start()
    sender.close()
    receiver.recv()
    os._exit(0)
"""


@pytest.fixture
def slurm():
    """Yield a function that sets the SLURM_* variables of a job.

    The command sets some variables too, so the whole environment is restored afterwards.
    """
    job = {"JOB_NAME": "fit", "NNODES": 1, "NODEID": 0, "PROCID": 0, "LOCALID": 0}
    with mock.patch.dict(os.environ, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port())):
        yield lambda **more: os.environ.update(
            {f"SLURM_{k}": str(v) for k, v in (job | more).items()}
        )


@pytest.mark.slow
def test_an_hpc_checkpoint_in_the_folder_is_left_alone(lit, slurm):
    lit(f"{FIT} --run_dir named")
    lit(f"{FIT} --data.split random --trainer.max_epochs 1 --run_dir other")
    shutil.copy("other/model.ckpt", "hpc_ckpt_1.ckpt")
    slurm(NTASKS=1)
    lit("test --ckpt_path named --output scores.json")
    close(saved(".", "scores.json")["mse"], saved("named")["sgd"]["test"]["mse"])
    lit(f"{FIT} --run_dir fresh")
    assert saved("fresh")["sgd"] == saved("named")["sgd"]


@pytest.mark.slow
@pytest.mark.parametrize("job", [{"NTASKS": 2, "NTASKS_PER_NODE": 2}, {"NTASKS": 4}])
def test_a_batch_script_without_srun(lit, refused, slurm, job):
    slurm(**job)
    assert "Put srun before the command" in refused(FIT)
    lit(f"{FIT} --model.solver analytic --trainer.devices 1 --run_dir run")
    lit("predict --ckpt_path run")


@pytest.mark.slow
@pytest.mark.parametrize(
    "shell", [{"JOB_NAME": "interactive"}, {"STEP_NUM_TASKS": 4, "PTY_PORT": 1}]
)
def test_a_shell_in_a_job_is_an_ordinary_machine(lit, slurm, shell):
    slurm(NTASKS=4, **shell)
    lit(f"{FIT} --model.solver analytic")


def test_uneven_nodes_are_refused(refused, slurm):
    slurm(NTASKS=4, STEP_NUM_TASKS=4, NNODES=2, STEP_TASKS_PER_NODE="3,1")
    assert "--ntasks-per-node" in refused(FIT)


@pytest.mark.slow
def test_one_task_starts_the_devices_that_it_is_given(slurm):
    slurm(NTASKS=1, STEP_NUM_TASKS=1)
    finish(start(f"{FIT} --trainer.devices 2 --run_dir run"))
    ran_on = saved()["ran_on"]
    assert (len(ran_on["ranks"]), ran_on["strategy"], ran_on["backend"]) == (2, "ddp", "gloo")


@pytest.mark.slow
@pytest.mark.parametrize(
    "job", [{"NTASKS": 2}, {"NTASKS": 4, "NTASKS_PER_NODE": 4, "JOB_NAME": "interactive"}]
)
def test_sruns_tasks_train_as_one(lit, slurm, job):
    lit(f"{FIT} --run_dir one")
    tasks = []
    for rank in range(2):
        slurm(**job, STEP_NUM_TASKS=2, PROCID=rank, LOCALID=rank)
        tasks.append(start(f"{FIT} --run_dir many"))
    assert [bool(finish(task).out) for task in tasks] == [True, False]
    agree(saved("one"), saved("many"))


@pytest.mark.slow
def test_a_port_that_is_in_use_is_named(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        monkeypatch.setenv("MASTER_PORT", port)
        err = finish(start(f"{FIT} --trainer.devices 2"), status=1).err
    assert f"port {port} is already in use" in err
    assert "Traceback" not in err


@pytest.mark.slow
def test_a_rank_ends_with_the_one_that_started_it():
    """Under NCCL, nothing else would tell a rank that rank 0 has died."""
    Path("orphan.py").write_text(ORPHAN)
    assert finish(start("orphan.py", [sys.executable])).err == ""


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp_spawn", "ddp_fork"])
def test_spawned_ranks_on_the_command_line(lit, strategy):
    two = f"--trainer.devices 2 --trainer.strategy {strategy}"
    alone = lit(f"{FIT} --run_dir one")
    outcome = finish(start(f"{FIT} {two} --run_dir many"))
    agree(saved("one"), saved("many"))
    assert (outcome.out.count("\n"), outcome.err) == (alone.out.count("\n"), "")
    if strategy == "ddp_fork":
        finish(start(f"test --ckpt_path many {two} --trainer.accelerator cpu --output scores.json"))
        close(saved(".", "scores.json")["mse"], saved("one")["sgd"]["test"]["mse"])
        assert finish(start(f"{FIT} {two} --data.drop nothing"), status=2).err.count("\n") == 1


@pytest.mark.slow
def test_results_come_back_to_a_notebook():
    Path("notebook.py").write_text(NOTEBOOK)
    finish(start("notebook.py ddp_notebook", [sys.executable]))


def test_gloo_stands_in_where_there_is_no_nccl(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    config = {"strategy": "auto", "accelerator": "cuda", "devices": 2, "num_nodes": 1}
    assert launch_options("fit", config, {})["strategy"].process_group_backend == "gloo"


@pytest.fixture
def idle_card(monkeypatch):
    """Make nvidia-smi list a GPU that torch cannot use."""
    listed = mock.Mock(stdout="GPU 0: Tesla T4 (UUID: GPU-0)\n")
    monkeypatch.setattr(devices.shutil, "which", {"nvidia-smi": "nvidia-smi"}.get)
    monkeypatch.setattr(devices, "subprocess", mock.Mock(run=lambda *_, **__: listed))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        torch.cuda, "init", mock.Mock(side_effect=RuntimeError("driver is too old"))
    )
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "cause"), [(None, "without CUDA"), ("13.0", "driver is too old")]
)
def test_a_gpu_that_cannot_be_started_is_explained(
    lit, refused, idle_card, monkeypatch, build, cause
):
    monkeypatch.setattr(torch.version, "cuda", build)
    line = "fit --data Boston --model.solver analytic"
    prose = lit(f"{line} --run_dir run").prose
    for words in ("Warning: This ran on the CPU", "Tesla T4", cause, "pytorch.org", "Ran on cpu"):
        assert words in prose
    assert saved()["notes"][0]["code"] == "gpu_unusable"
    assert cause in refused(f"{line} --trainer.accelerator gpu")
    assert "Tesla" not in lit(f"{line} --trainer.accelerator cpu").out
    assert cause in lit("check --expect_gpus 1", status=1).prose


@pytest.mark.parametrize(
    ("built_for", "usable"),
    [
        (["sm_75", "sm_120", "compute_120"], False),
        (["sm_60"], False),
        (["sm_70"], True),
        (["compute_61"], True),
    ],
)
def test_a_card_without_kernels_is_not_picked(monkeypatch, built_for, usable):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pretend_gpus(), mock.patch.object(torch.cuda, "get_arch_list", return_value=built_for):
        accelerator, notes = devices.choose_accelerator("auto")
    assert accelerator == ("cuda" if usable else "cpu")
    assert ["compute capability 7.0" in note.message for note in notes] == [True] * (not usable)


@pytest.mark.slow
def test_the_gpu_tests_fail_when_they_are_asked_for_and_find_none(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    line = "-m pytest -m gpu -x -p no:cacheprovider tests/test_gpu.py"
    assert "no CUDA GPU was found" in finish(start(line, [sys.executable], cwd=ROOT), status=1).out
