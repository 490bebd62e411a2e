"""`Synthetic`: made-up rows whose true answer is known. By default, y = 2x + 1.

    x = 0, 1, 2, ..., 10
    y = 1, 3, 5, ..., 21

A fit has worked if it finds the weight 2 and the bias 1. The options add noise, more inputs and
more outputs. `Synthetic` only makes the numbers; `RowData` in `base.py` serves them in batches.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from lit_linreg.data.arrays import Arrays
from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.store.batches import BatchSize
from lit_linreg.engine.store.storage import Storage, checksum_of
from lit_linreg.engine.tables.split import Order
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError


def make_rows(
    rows: int, weight: Floats, bias: Floats, noise: float, seed: int
) -> tuple[Floats, Floats, Floats]:
    """Return x, y and the random errors in y, where y = x @ weight.T + bias + errors.

    `weight` is shaped (outputs, inputs) and `bias` (outputs,), as in `nn.Linear`. `noise` is the
    standard deviation of the errors.
    """
    outputs, inputs = weight.shape
    random = np.random.default_rng(seed)
    if inputs == 1:  # noqa: SIM108
        x = np.linspace([0], [10], rows)  # (rows, 1): with 11 rows, 0, 1, ..., 10
    else:
        x = random.normal(size=(rows, inputs))
    errors = random.normal(0, noise, size=(rows, outputs))
    y = x @ weight.T + bias + errors  # (rows, outputs): by default, 2x + 1
    return x, y, errors


class Synthetic(Arrays):
    """Generated rows whose true weights are known. By default x = 0, 1, ..., 10 and y = 2x + 1.

    Args:
        rows: The number of rows.
        inputs: The number of features. By default, as many as `weight` has, or 1. A single
            feature runs evenly from 0 to 10, and several are drawn from a standard normal.
        outputs: The number of targets. By default, as many as `weight` or `bias` has, or 1.
        weight: The true weights: one number for all, a list with one for each input, or a matrix
            shaped (outputs, inputs). By default they are 2, 3, 4, ..., row by row.
        bias: The true bias: one number for all outputs, or one for each.
        noise: The standard deviation of the normal noise that is added to y.
        test_fraction: The fraction of the rows that is held out to score the fit.
        val_fraction: The fraction that is held out to monitor each epoch and to choose a penalty.
        split: Which rows are held out: `random` ones, or the last ones (`ordered`).
        seed: The random seed for the rows, the split and the shuffle.
        batch_size: The number of rows in a training step, over all devices.
        folds: The number of folds for cross-validation within the training rows, or 0 for none.
    """

    def __init__(
        self,
        rows: int = 11,
        inputs: int | None = None,
        outputs: int | None = None,
        weight: float | list[float] | list[list[float]] | None = None,
        bias: float | list[float] = 1.0,
        noise: float = 0.0,
        test_fraction: float = 0.0,
        val_fraction: float = 0.0,
        split: Order = "random",
        seed: int = 0,
        batch_size: BatchSize = "auto",
        folds: int = 0,
    ) -> None:
        if split in ("group", "time"):
            raise InputError(f"Synthetic rows have no groups or times for --data.split {split}.")
        with _explain_bad_options():
            # The true answer, to compare a fit with.
            self.planted_weight, self.planted_bias = _true_parameters(weight, bias, inputs, outputs)
            x, y, errors = make_rows(
                rows, weight=self.planted_weight, bias=self.planted_bias, noise=noise, seed=seed
            )
        super().__init__(
            x,
            y,
            test_fraction=test_fraction,
            val_fraction=val_fraction,
            split=split,
            seed=seed,
            batch_size=batch_size,
            folds=folds,
        )
        # CPUs round the product in y differently, so a checksum of y would change between
        # machines. A checkpoint recognises these rows by what y is made from.
        self._recipe = checksum_of([x, self.planted_weight, self.planted_bias, errors])

    def load(self, streamed: bool) -> Storage:
        """Store the rows as `Arrays` does, and record the checksum that recognises them."""
        storage = super().load(streamed)
        return replace(storage, provenance=replace(storage.provenance, recipe=self._recipe))


def _true_parameters(
    weight: float | list[float] | list[list[float]] | None,
    bias: float | list[float],
    inputs: int | None,
    outputs: int | None,
) -> tuple[Floats, Floats]:
    """Return the weight (outputs, inputs) and bias (outputs,), with the defaults filled in."""
    matrix = np.atleast_2d(np.array(0 if weight is None else weight, dtype=np.float64))
    if inputs is None:
        inputs = matrix.shape[1]
    if outputs is None:
        outputs = max(len(matrix), np.size(bias))
    Schema.numbered(inputs, outputs)  # This refuses too many terms, before they take any memory.
    if weight is None:
        matrix = 2 + np.arange(outputs * inputs, dtype=np.float64).reshape(outputs, inputs)
    vector = np.array(bias, dtype=np.float64)
    return np.broadcast_to(matrix, (outputs, inputs)), np.broadcast_to(vector, (outputs,))


@contextmanager
def _explain_bad_options() -> Iterator[None]:
    """Turn NumPy's `ValueError` for a wrong shape or a negative number into an `InputError`."""
    try:
        yield
    except InputError:  # This is a ValueError too, and has its own explanation.
        raise
    except ValueError:
        raise InputError(
            "--data.weight must have the shape outputs x inputs, and --data.bias must have a value "
            "for each output. --data.rows, --data.noise and --data.seed cannot be negative."
        ) from None
