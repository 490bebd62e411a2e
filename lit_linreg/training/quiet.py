"""A Trainer that prints nothing of its own, for the command line and `lit_linreg.fit`."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer

from lit_linreg.training import lightning_internals


class QuietTrainer(Trainer):
    """A Trainer that stays silent in spawned ranks too, and resumes only when it is asked to.

    Create and use it inside `with quiet():`, which silences the current process.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        lightning_internals.resume_only_when_asked(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The Trainer is unpickled in a spawned rank, a new process that `quiet` has not reached.
        vars(self).update(state)
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


def bare_trainer(**options: Any) -> Trainer:
    """Return a `QuietTrainer` with no logger, checkpoints or progress bar. It writes no files."""
    return QuietTrainer(
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **options,
    )


@contextmanager
def quiet() -> Iterator[None]:
    """Silence all warnings, and log messages below errors. Ours remain as notes in the results."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
