"""An optimisation of the model's `training_step`, which changes its speed and not its result."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

from torch import Tensor

from lit_linreg.data.user_loader import as_batch

if TYPE_CHECKING:
    from lit_linreg.model import LinearRegression

Step = TypeVar("Step", bound=Callable[..., Tensor])


def optimised_for_large_batches(training_step: Step) -> Step:
    """Decorate `training_step` so that a large batch gets the same loss by a quicker formula.

    As written, the step multiplies the batch by a matrix twice: once for the prediction, and once
    for SVRG's correction. Under the squared loss one product is enough, as `Snapshot.corrected_mse`
    explains. That is used only for large batches, and only if the user has not changed the loss.
    """

    @wraps(training_step)
    def step(self: LinearRegression, batch: Any, batch_idx: int) -> Tensor:
        descent = self.run.descent
        if descent.has_fast_path:
            return descent.fast_step_loss(as_batch(batch))
        return training_step(self, batch, batch_idx)

    return cast(Step, step)
