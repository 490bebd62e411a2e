"""Which device to train on, why a GPU cannot be used, and what a fit ran on."""

import os
import re
import shutil
import socket
import subprocess

import torch
import torch.distributed as dist
from lightning import Trainer
from lightning.pytorch.accelerators import CUDAAccelerator, MPSAccelerator

from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.stats.records import Rank, RanOn
from lit_linreg.errors import InputError, Note

BUILDS = "https://pytorch.org/get-started/locally"
NO_FLOAT64 = "Apple's GPU does not support float64"


def choose_accelerator(wanted: str, probe: bool = True) -> tuple[str, list[Note]]:
    """Return the accelerator to give the Trainer, and notes that explain an unused GPU.

    `auto` takes a CUDA GPU if one works, and else the CPU. If a GPU is asked for by name and none
    works, that is an error. `probe` checks that the GPU really works, which starts CUDA, so it must
    be false in a process that is going to fork.
    """
    if wanted == "mps":
        raise InputError(f"{NO_FLOAT64}: use --trainer.accelerator cpu.")
    if wanted not in ("auto", "gpu", "cuda"):
        return wanted, []
    if not probe and CUDAAccelerator.is_available():
        return "cuda", []
    fault = cuda_fault()
    if fault is None and torch.cuda.is_available():
        return "cuda", []
    apple = MPSAccelerator.is_available()
    if wanted != "auto":
        reason = fault or (f"{NO_FLOAT64}." if apple else "No CUDA GPU was found.")
        raise InputError(f"--trainer.accelerator {wanted} cannot be used. {reason}")
    if fault is not None:
        return "cpu", [Note("gpu_unusable", f"This ran on the CPU, though there is a GPU. {fault}")]
    if apple:
        return "cpu", [Note("gpu_without_float64", f"This ran on the CPU, because {NO_FLOAT64}.")]
    return "cpu", []


def cuda_fault() -> str | None:
    """Return why this machine's NVIDIA GPU cannot be used, and the remedy.

    The result is None if the GPU works, or if there is no GPU.
    """
    if torch.cuda.is_available():
        return _missing_kernels()
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    card = _nvidia_card()
    if card is None:
        return None
    if torch.version.cuda is None:
        return (
            f"torch {torch.__version__} was built without CUDA, so it cannot use {card}. Install "
            f"a CUDA build: {BUILDS}"
        )
    try:
        torch.cuda.init()
        cause = "it reports no device"
    except (RuntimeError, AssertionError) as error:
        cause = " ".join(str(error).split())[:200].rstrip(".")
    return (
        f"torch's build for CUDA {torch.version.cuda} cannot start {card} ({cause}). Update the "
        f"NVIDIA driver, or install a build for the CUDA version that nvidia-smi shows: {BUILDS}"
    )


def _nvidia_card() -> str | None:
    """Return the name of the first GPU that nvidia-smi lists, even if torch cannot see it."""
    if (tool := shutil.which("nvidia-smi")) is None:
        return None
    try:
        listed = subprocess.run([tool, "-L"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.search(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", listed, re.MULTILINE)
    return None if found is None else f"the {found[1]}"


def _missing_kernels() -> str | None:
    """Return a message if torch was built with no kernels for one of the GPUs, or else None."""
    if torch.version.cuda is None:
        return None
    built = [re.match(r"(sm|compute)_(\d+)(\d)", name) for name in torch.cuda.get_arch_list()]
    for device in range(torch.cuda.device_count()):
        card = torch.cuda.get_device_capability(device)
        if built and not any(each and _runs_on(each, card) for each in built):
            return (
                f"torch's build for CUDA {torch.version.cuda} has no kernels for the "
                f"{torch.cuda.get_device_name(device)} (compute capability {card[0]}.{card[1]}). "
                "Install a build that supports this card. Older cards need a build for CUDA 12.6: "
                f"{BUILDS}"
            )
    return None


def _runs_on(arch: re.Match[str], card: tuple[int, int]) -> bool:
    """Return whether kernels built for `arch` run on a card of this compute capability.

    A binary (sm_) runs on later cards of its own generation, and PTX (compute_) on any later card.
    """
    version = (int(arch[2]), int(arch[3]))
    return version <= card and (arch[1] == "compute" or version[0] == card[0])


def device_name(device: torch.device) -> str:
    """Return a name such as `cpu`, or `cuda:0` followed by the card's model."""
    if device.type == "cuda" and torch.backends.cuda.is_built():
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return str(device)


def ran_on(trainer: Trainer, seconds: float, rows: int) -> RanOn:
    """Return a description of the hosts and devices that a fit ran on, and of its speed.

    `rows` counts each training row once for each epoch. Every rank must call this.
    """
    ranks = ranks_of(trainer)
    strategy = type(trainer.strategy).__name__.removesuffix("Strategy")
    return RanOn(
        strategy=re.sub(r"(?<=[a-z])(?=[A-Z])", "_", strategy).lower(),
        backend=str(dist.get_backend()) if ranks.size > 1 else None,
        seconds=seconds,
        rows_per_second=rows / seconds,
        ranks=ranks.collect(Rank(host=socket.gethostname(), device=device_name(ranks.device))),
    )
