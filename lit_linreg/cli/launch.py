"""Running a command as several processes (ranks), started by Lightning, torchrun or SLURM.

`launch_options` adapts the Trainer's options to the processes that exist, `check_world_size`
refuses a mismatch, and `supervise_ranks` and `LeaveAfterFailure` make all the ranks end together.
"""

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
from lightning import Callback, LightningModule, Trainer
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.fabric.plugins.environments.lightning import LightningEnvironment
from lightning.fabric.plugins.environments.slurm import SLURMEnvironment
from lightning.pytorch.strategies import DDPStrategy
from torch.multiprocessing.spawn import ProcessException

from lit_linreg.engine.config import Flags
from lit_linreg.errors import DivergedError, InputError
from lit_linreg.training import lightning_internals

SHARDING_STRATEGIES = ("fsdp", "deepspeed", "xla", "single_xla", "modelparallel")
PARENT_POLL_SECONDS = 1
# The last line of a traceback that ends in one of this package's errors.
_PACKAGE_ERROR = re.compile(r"^lit_linreg\.errors\.(InputError|DivergedError): (.*)", re.MULTILINE)


@dataclass(frozen=True)
class Launch:
    """How many processes an external launcher (torchrun or srun) started, on how many nodes."""

    processes: int
    nodes: int
    by_slurm: bool = False


def detect_launch() -> Launch | None:
    """Return what torchrun or srun has started, or None if neither launched this process.

    An srun step of one task and an interactive SLURM shell do not count as launches.
    """
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "WORLD_SIZE" in env:
        processes = int(env["WORLD_SIZE"])
        return Launch(processes=processes, nodes=processes // int(env["LOCAL_WORLD_SIZE"]))
    # SLURM_NTASKS is only what the job asked for. The step's variables say what srun started.
    tasks = int(env.get("SLURM_STEP_NUM_TASKS", 1))
    if tasks > 1 and not _in_slurm_shell():
        nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES") or 1)
        return Launch(processes=tasks, nodes=nodes, by_slurm=True)
    return None


def launch_options(command: str, arguments: dict[str, Any], given: Flags) -> dict[str, Any]:
    """Return the Trainer arguments to override, so that they fit how this process was started.

    Under srun, this also sets the SLURM_* variables that Lightning reads to this step's values.

    Args:
        command: The name of the command. `predict` always runs on one device.
        arguments: The Trainer's keyword arguments so far.
        given: The flags that the user set. A count of devices or nodes among them is kept, where
            otherwise the launcher's count is used.
    """
    strategy = arguments["strategy"]
    launch = detect_launch()
    name = strategy if isinstance(strategy, str) else type(strategy).__name__.lower()
    if name.startswith(SHARDING_STRATEGIES):
        raise InputError(
            f"--trainer.strategy {name} splits the model across devices, but this model has only "
            "one layer. Use ddp."
        )
    if command == "predict":
        # Several devices would interleave the rows, and most of the time goes on reading anyway.
        return {
            "devices": _first_device(arguments["devices"]),
            "num_nodes": 1,
            "strategy": "auto",
            **_add_environment(arguments, LightningEnvironment()),
        }
    changes: dict[str, Any] = {}
    if launch is not None and launch.processes > 1:
        changes = _match_launch(launch, arguments, given)
    elif "SLURM_NTASKS" in os.environ:
        _refuse_missing_srun(arguments, given)
        # This makes Lightning start the other ranks itself, instead of expecting SLURM to.
        changes = _add_environment(arguments, LightningEnvironment())
    merged = arguments | changes
    if strategy == "ddp" or (strategy == "auto" and _uses_several_devices(merged)):
        lacks_nccl = merged["accelerator"] == "cuda" and not dist.is_nccl_available()  # on Windows
        changes["strategy"] = DDPStrategy(
            process_group_backend="gloo" if lacks_nccl else None,
            broadcast_buffers=False,  # The model's buffers never change during training.
        )
    return changes


def check_world_size(trainer: Trainer) -> None:
    """If several processes were launched, raise `InputError` unless the Trainer expects as many.

    Processes that do not know of one another would each train alone, without any warning.
    """
    launch = detect_launch()
    processes = int(os.environ.get("WORLD_SIZE", 1)) if launch is None else launch.processes
    if processes > 1 and processes != trainer.num_devices * trainer.num_nodes:
        raise InputError(
            f"The launcher started {processes} processes, but --trainer.devices "
            f"{trainer.num_devices} times --trainer.num_nodes {trainer.num_nodes} does not make "
            "that many. Set both to match, or leave both out."
        )


@contextmanager
def supervise_ranks(trainer: Trainer) -> Iterator[None]:
    """Make sure that no rank outlives a failure, and report a distributed failure in one line.

    On an error, the ranks that Lightning started from this process are killed. On success, a
    process group that was created inside the block is closed.
    """
    had_group = _has_process_group()
    if detect_launch() is None and trainer.local_rank > 0:
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    try:
        yield
    except BaseException as error:
        _end_other_ranks(trainer)
        simpler = _simplify_distributed_error(error, trainer)
        if simpler is not None:
            raise simpler from None
        raise
    if not had_group and _has_process_group():
        dist.barrier()
        dist.destroy_process_group()


class LeaveAfterFailure(Callback):
    """Makes a rank that fails under NCCL leave without Lightning's teardown, which could hang.

    The failed rank may have queued an all-reduce that no other rank will match. The teardown copies
    the model to the CPU, and that copy would wait behind the all-reduce for half an hour.
    """

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        # All ranks find out together that SGD has diverged, so none is left waiting.
        if not _uses_nccl() or isinstance(exception, DivergedError):
            return
        try:
            for logger in trainer.loggers:
                logger.finalize("failed")
        finally:
            _end_other_ranks(trainer)
        raise exception  # This skips the hooks of any later callback too.


def _end_other_ranks(trainer: Trainer) -> None:
    """Kill the ranks that this process started, and see that it does not wait for any at exit."""
    if _uses_nccl():  # Closing NCCL's group waits for its kernels, whose peers are gone.
        lightning_internals.leave_process_group_open_at_exit()
    launcher = trainer.strategy.launcher
    if launcher is not None:
        with suppress(NotImplementedError):
            launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))


def _uses_nccl() -> bool:
    return _has_process_group() and dist.get_backend() == "nccl"


def _in_slurm_shell() -> bool:
    return "SLURM_PTY_PORT" in os.environ or os.environ.get("SLURM_JOB_NAME") == "bash"


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _first_device(devices: list[int] | str | int) -> list[int] | int:
    """Reduce a `--trainer.devices` value to one device: the first, if it lists them by index."""
    if isinstance(devices, str) and re.fullmatch(r"\s*\d+\s*,[\d,\s]*", devices):
        return [int(devices.split(",")[0])]
    return devices[:1] if isinstance(devices, list) else 1


def _uses_several_devices(arguments: dict[str, Any]) -> bool:
    devices = arguments["devices"]
    if arguments["num_nodes"] > 1:
        return True
    if devices in ("auto", -1, "-1"):
        return arguments["accelerator"] == "cuda" and torch.cuda.device_count() > 1
    if isinstance(devices, str) and "," in devices:
        devices = devices.strip(", ").split(",")
    return len(devices) > 1 if isinstance(devices, list) else devices not in (1, "1")


def _add_environment(arguments: dict[str, Any], environment: ClusterEnvironment) -> dict[str, Any]:
    """Return the override that adds a cluster environment, unless the user has given one."""
    if any(isinstance(plugin, ClusterEnvironment) for plugin in arguments["plugins"]):
        return {}
    return {"plugins": [*arguments["plugins"], environment]}


def _match_launch(launch: Launch, arguments: dict[str, Any], given: Flags) -> dict[str, Any]:
    """Return the overrides that take the counts of devices and nodes from the launcher.

    Under srun, the counts are also written to the environment, where Lightning reads them.
    """
    per_node, remainder = divmod(launch.processes, launch.nodes)
    if remainder or "," in os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""):
        raise InputError(
            f"The launcher has spread {launch.processes} processes unevenly over {launch.nodes} "
            "nodes. Give srun --ntasks-per-node."
        )
    changes: dict[str, Any] = {}
    if given.get("trainer.devices", "auto") == "auto":
        changes["devices"] = per_node
    if "trainer.num_nodes" not in given:
        changes["num_nodes"] = launch.nodes
    if launch.by_slurm:
        # Lightning reads the job's variables, which may be absent or larger than this step's.
        os.environ["SLURM_NTASKS"] = str(launch.processes)
        os.environ["SLURM_NNODES"] = str(launch.nodes)
        os.environ["SLURM_NTASKS_PER_NODE"] = str(per_node)
        changes |= _add_environment(arguments, SLURMEnvironment(auto_requeue=False))
    return changes


def _refuse_missing_srun(arguments: dict[str, Any], given: Flags) -> None:
    """Refuse a SLURM job that is meant to run several tasks, but has started only this process."""
    tasks = int(os.environ["SLURM_NTASKS"])
    in_batch_script = (
        "SLURM_STEP_NUM_TASKS" not in os.environ
        and not _in_slurm_shell()
        and os.environ.get("SLURM_JOB_NAME") != "interactive"
    )
    leaves_tasks_idle = tasks > 1 and in_batch_script and "trainer.devices" not in given
    if arguments["num_nodes"] > 1 or leaves_tasks_idle:
        raise InputError(
            f"This SLURM job has {tasks} tasks, but only this process was started. Put srun before "
            "the command; or, to use only this node, give --trainer.devices."
        )


def _exit_with_parent(parent: int) -> None:
    """Exit as soon as the parent process, rank 0, is gone. NCCL would wait half an hour for it."""
    while os.getppid() == parent:
        time.sleep(PARENT_POLL_SECONDS)
    os._exit(1)


def _simplify_distributed_error(error: BaseException, trainer: Trainer) -> Exception | None:
    """Return a one-line error to raise in place of `error`, or None to keep its traceback."""
    text = str(error)
    if isinstance(error, ProcessException):
        # A spawned rank has failed, and the text is that rank's traceback.
        if package_errors := _PACKAGE_ERROR.findall(text):
            class_name, message = package_errors[-1]
            return InputError(message) if class_name == "InputError" else DivergedError(message)
        if "Traceback" in text and "torch.distributed.Dist" not in text:
            return None
        last_line = text.strip().splitlines()[-1]
        return _connection_error(last_line, trainer, ranks_had_met=True)
    is_distributed = isinstance(error, RuntimeError) and (
        isinstance(error, dist.DistError) or "gloo" in text.lower()
    )
    if is_distributed:
        return _connection_error(text, trainer, ranks_had_met=dist.is_initialized())
    return None


def _connection_error(text: str, trainer: Trainer, ranks_had_met: bool) -> ConnectionError:
    cause = " ".join(text.split())[:300].rstrip(".")
    if "EADDRINUSE" in text or "address already in use" in text.lower():
        port = os.environ.get("MASTER_PORT", "")
        return ConnectionError(
            f"the ranks cannot connect to each other, because port {port} is already in use. Set "
            "MASTER_PORT to another port."
        )
    if not ranks_had_met:
        return ConnectionError(
            f"the ranks could not connect to each other: {cause}. Check MASTER_ADDR and "
            "MASTER_PORT."
        )
    return ConnectionError(
        f"rank {trainer.global_rank} has lost its connection to another rank, so the run ends "
        f"({cause}). Resume it with --ckpt_path."
    )
