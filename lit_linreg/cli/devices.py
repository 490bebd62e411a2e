"""From --trainer flags and the launcher's environment to a Trainer that trains as one."""

import os
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.accelerators import MPSAccelerator
from lightning.pytorch.strategies import DDPStrategy

from lit_linreg.errors import InputError


def launched() -> tuple[int, int] | None:
    """The processes and the nodes that torchrun or srun started, if either did."""
    env = os.environ
    if "LOCAL_WORLD_SIZE" in env and "WORLD_SIZE" in env:
        return int(env["WORLD_SIZE"]), int(env["WORLD_SIZE"]) // int(env["LOCAL_WORLD_SIZE"])
    if "SLURM_NTASKS" in env and env.get("SLURM_JOB_NAME") not in ("bash", "interactive"):
        return int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    return None


def device_options(command: str, config: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """Changes to the Trainer's options."""
    changes: dict[str, Any] = {}
    if config["precision"] not in ("64-true", "64", 64):
        raise InputError("The arithmetic is float64: leave --trainer.precision at 64-true.")
    if config["accelerator"] == "auto" and not torch.cuda.is_available():
        changes["accelerator"] = "cpu"
        if MPSAccelerator.is_available():
            print("Using the CPU, as Apple's GPU has no float64.")
    devices, nodes = config["devices"], config["num_nodes"]
    if command == "predict":  # several devices would interleave the rows, and reading is the cost
        first = devices[:1] if isinstance(devices, list) else 1
        return changes | {"devices": first, "num_nodes": 1, "strategy": "auto"}
    if (started := launched()) and started[0] > 1:
        if "trainer.devices" not in given:
            devices = changes["devices"] = started[0] // started[1]
        if "trainer.num_nodes" not in given:
            nodes = changes["num_nodes"] = started[1]
    several = devices != 1 and (devices not in ("auto", -1) or torch.cuda.device_count() > 1)
    if config["strategy"] == "ddp" or (config["strategy"] == "auto" and (several or nodes > 1)):
        changes["strategy"] = DDPStrategy(broadcast_buffers=False)  # ours never change
    return changes


def check_world(trainer: Trainer) -> None:
    """Processes that do not know of one another would each train alone, and say nothing."""
    processes = (launched() or (int(os.environ.get("WORLD_SIZE", 1)), 1))[0]
    if processes > 1 and processes != trainer.num_devices * trainer.num_nodes:
        raise InputError(
            f"The launcher started {processes} processes, but --trainer.devices "
            f"{trainer.num_devices} times --trainer.num_nodes {trainer.num_nodes} does not make "
            "that many. Set both to match, or leave both out."
        )


def keep_signals(trainer: Trainer) -> None:
    """Leave SIGTERM to `exits.stoppable`.

    Lightning's handler starts a broadcast at whatever point it interrupts, which can hang the
    ranks, and its check for the signal makes the host wait for the device in every step.
    """
    hooks = {
        "register_signal_handlers": trainer._signal_connector,
        "_broadcast_sigterm_tensor": trainer.fit_loop.epoch_loop,
    }
    for name, owner in hooks.items():
        setattr(owner, name, _nothing)


def _nothing() -> None:
    """A function with a name, since spawned ranks get the Trainer by pickle."""


@contextmanager
def ranks_ended(trainer: Trainer) -> Iterator[None]:
    """No rank that we started outlives a failure, and losing a rank is told in one line."""
    grouped = dist.is_available() and dist.is_initialized()
    try:
        yield
    except BaseException as error:
        if (launcher := trainer.strategy.launcher) is not None:
            with suppress(NotImplementedError):
                launcher.kill(getattr(signal, "SIGKILL", signal.SIGTERM))
        lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if trainer.world_size > 1 and isinstance(error, RuntimeError) and lost:
            raise ConnectionError(
                f"rank {trainer.global_rank} has lost another rank, so the run ends. "
                "Resume it with --ckpt_path."
            ) from None
        raise
    if not grouped and dist.is_available() and dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
