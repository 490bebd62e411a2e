"""Describes a Lightning Trainer's processes to the engine, which does not import Lightning."""

from lightning import Trainer

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.errors import InputError


def ranks_of(trainer: Trainer | None) -> Ranks:
    """Return this process's rank, the number of processes and the device of `trainer`.

    Without a Trainer, there is one process on the CPU.
    """
    if trainer is None:
        return Ranks()
    device = trainer.strategy.root_device
    if device.type == "mps":
        raise InputError("Apple's GPU does not support float64. Use Trainer(accelerator='cpu').")
    return Ranks(rank=trainer.global_rank, size=trainer.world_size, device=device)
