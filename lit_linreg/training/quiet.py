"""A Trainer that prints nothing of its own, and resumes nothing unasked."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning import Trainer

from lit_linreg.training import lightning_internals


class QuietTrainer(Trainer):
    """Make and use it within `quiet()`."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        lightning_internals.resume_only_when_asked(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned rank is a new interpreter, which `quiet()` has not reached."""
        vars(self).update(state)
        logging.disable(logging.WARNING)
        warnings.simplefilter("ignore")


def bare_trainer(**options: Any) -> Trainer:
    """One that also writes nothing."""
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
    """Without the libraries' banners, tips and warnings. Ours are among the results' notes."""
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
