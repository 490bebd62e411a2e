"""The processes of a Trainer, and keeping them in step when one of them meets bad input."""

from collections.abc import Iterator
from contextlib import contextmanager

from lightning import Trainer

from lit_linreg.engine.linalg.rows import Ranks
from lit_linreg.errors import InputError


def ranks_of(trainer: Trainer | None) -> Ranks:
    if trainer is None:
        return Ranks()
    device = trainer.strategy.root_device
    if device.type == "mps":
        raise InputError("Apple's GPU has no float64: use Trainer(accelerator='cpu').")
    return Ranks(trainer.global_rank, trainer.world_size, device)


@contextmanager
def raise_on_all_ranks(ranks: Ranks) -> Iterator[None]:
    """Bad input on any rank is raised on all of them, so that none is left waiting."""
    try:
        yield
    except InputError as error:
        ranks.collect(str(error))
        raise
    for rank, message in enumerate(ranks.collect("")):
        if message:
            raise InputError(f"{message} (on rank {rank})")
