"""From --trainer flags and the launcher's environment to ranks that train as one."""

import os
import re
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessException

from lit_linreg.errors import DivergedError, InputError
from lit_linreg.training.config import Flags

SHARDING = ("fsdp", "deepspeed", "xla", "single_xla")
WATCH_SECONDS = 1
_RAISED = re.compile(r"^lit_linreg\.errors\.(InputError|DivergedError): (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Launch:
    """The processes that torchrun or srun has started."""

    processes: int
    nodes: int
    by_slurm: bool = False


def launched() -> Launch | None:
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "WORLD_SIZE" in env:
        processes = int(env["WORLD_SIZE"])
        return Launch(processes, nodes=processes // int(env["LOCAL_WORLD_SIZE"]))
    # SLURM_NTASKS is only what the job has asked for. A step is what srun has really started.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and not _in_slurm_shell():
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
        return Launch(tasks, nodes, by_slurm=True)
    return None


def _in_slurm_shell() -> bool:
    return "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") == "bash"


def launch_options(command: str, config: dict[str, Any], given: Flags) -> dict[str, Any]:
    """Changes to the Trainer's options."""
    strategy, launch = config["strategy"], launched()
    name = strategy if isinstance(strategy, str) else type(strategy).__name__.lower()
    if name.startswith((*SHARDING, "modelparallel")):
        raise InputError(
            f"--trainer.strategy {name} shards the model, and ours is one layer. Use ddp."
        )
    if command == "predict":  # several devices would interleave the rows, and reading is the cost
        alone = {"devices": _first_device(config["devices"]), "num_nodes": 1, "strategy": "auto"}
        return alone | _environment(config, LightningEnvironment())
    changes: dict[str, Any] = {}
    if launch is not None and launch.processes > 1:
        changes = _as_launched(launch, config, given)
    elif "SLURM_NTASKS" in os.environ:
        _refuse_idle_tasks(config, given)
        changes = _environment(config, LightningEnvironment())  # so that we start our own ranks
    merged = config | changes
    if strategy == "ddp" or (strategy == "auto" and _asks_for_several(merged)):
        has_nccl = merged["accelerator"] != "cuda" or dist.is_nccl_available()  # Windows has none
        changes["strategy"] = DDPStrategy(
            process_group_backend=None if has_nccl else "gloo",
            broadcast_buffers=False,  # ours never change
        )
    return changes


def _first_device(devices: list[int] | str | int) -> list[int] | int:
    if isinstance(devices, str) and re.fullmatch(r"\s*\d+\s*,[\d,\s]*", devices):
        return [int(devices.split(",")[0])]
    return devices[:1] if isinstance(devices, list) else 1


def _asks_for_several(config: dict[str, Any]) -> bool:
    devices = config["devices"]
    if config["num_nodes"] > 1:
        return True
    if devices in ("auto", -1, "-1"):
        return config["accelerator"] == "cuda" and torch.cuda.device_count() > 1
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(", ").split(",")
    return len(devices) > 1 if isinstance(devices, list) else devices not in (1, "1")


def _environment(config: dict[str, Any], environment: ClusterEnvironment) -> dict[str, Any]:
    if any(isinstance(plugin, ClusterEnvironment) for plugin in config["plugins"]):
        return {}
    return {"plugins": [*config["plugins"], environment]}


def _as_launched(launch: Launch, config: dict[str, Any], given: Flags) -> dict[str, Any]:
    each, left_over = divmod(launch.processes, launch.nodes)
    if left_over or "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise InputError(
            f"The launcher has spread {launch.processes} processes unevenly over {launch.nodes} "
            "nodes. Give srun --ntasks-per-node."
        )
    changes: dict[str, Any] = {}
    if given.get("trainer.devices", "auto") == "auto":
        changes["devices"] = each
    if "trainer.num_nodes" not in given:
        changes["num_nodes"] = launch.nodes
    if launch.by_slurm:
        # Lightning reads these, which describe the job, and may be absent or larger than the step.
        os.environ["SLURM_NTASKS"] = str(launch.processes)
        os.environ["SLURM_NNODES"] = str(launch.nodes)
        os.environ["SLURM_NTASKS_PER_NODE"] = str(each)
        changes |= _environment(config, SLURMEnvironment(auto_requeue=False))
    return changes


def _refuse_idle_tasks(config: dict[str, Any], given: Flags) -> None:
    """In a SLURM job, but with only this process started."""
    tasks = int(os.environ["SLURM_NTASKS"])
    in_batch_script = "SLURM_STEP_NUM_TASKS" not in os.environ and not _in_slurm_shell()
    in_batch_script &= os.environ.get("SLURM_JOB_NAME") != "interactive"
    if config["num_nodes"] > 1 or (
        tasks > 1 and in_batch_script and "trainer.devices" not in given
    ):
        raise InputError(
            f"This SLURM job has {tasks} tasks, but only this process was started. Put srun before "
            "the command; or, to use only this node, give --trainer.devices."
        )


def check_world(trainer: Trainer) -> None:
    """Processes that do not know of one another would each train alone, and say nothing."""
    launch = launched()
    processes = int(os.environ.get("WORLD_SIZE", 1)) if launch is None else launch.processes
    if processes > 1 and processes != trainer.num_devices * trainer.num_nodes:
        raise InputError(
            f"The launcher started {processes} processes, but --trainer.devices "
            f"{trainer.num_devices} times --trainer.num_nodes {trainer.num_nodes} does not make "
            "that many. Set both to match, or leave both out."
        )


@contextmanager
def ranks_ended(trainer: Trainer) -> Iterator[None]:
    """No rank that we started outlives a failure, and a failure among them is told in one line."""
    had_group = dist.is_available() and dist.is_initialized()
    if launched() is None and trainer.local_rank > 0:
        threading.Thread(target=_end_with_parent, args=[os.getppid()], daemon=True).start()
    try:
        yield
    except BaseException as error:
        if (launcher := trainer.strategy.launcher) is not None:
            with suppress(NotImplementedError):
                launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        if (plain := _in_plain_words(error, trainer)) is not None:
            raise plain from None
        raise
    if not had_group and dist.is_available() and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()


def _end_with_parent(parent: int) -> None:
    """Rank 0 has started this one. If it is killed, NCCL would wait for it for half an hour."""
    while os.getppid() == parent:
        time.sleep(WATCH_SECONDS)
    os._exit(1)


def _in_plain_words(error: BaseException, trainer: Trainer) -> Exception | None:
    text = str(error)
    if isinstance(error, ProcessException):  # of a spawned rank, whose traceback is the text
        if raised := _RAISED.findall(text):
            kind, message = raised[-1]
            return (InputError if kind == "InputError" else DivergedError)(message)
        if "Traceback" in text and "torch.distributed.Dist" not in text:
            return None
        text = text.strip().splitlines()[-1]
    elif not isinstance(error, RuntimeError) or (
        not isinstance(error, dist.DistError) and "gloo" not in text.lower()
    ):
        return None
    cause = " ".join(text.split())[:300].rstrip(".")
    if "EADDRINUSE" in text or "address already in use" in text.lower():
        port = os.environ.get("MASTER_PORT", "")
        return ConnectionError(
            f"the ranks cannot meet, as port {port} is already in use. Set MASTER_PORT to another."
        )
    if not isinstance(error, ProcessException) and not dist.is_initialized():
        return ConnectionError(
            f"the ranks could not meet: {cause}. See MASTER_ADDR and MASTER_PORT."
        )
    return ConnectionError(
        f"rank {trainer.global_rank} has lost another rank, so the run ends ({cause}). Resume it "
        "with --ckpt_path."
    )
