"""Synthetic rows with a planted answer."""

from dataclasses import replace

import numpy as np
import xxhash

from lit_linreg.data.arrays import Arrays
from lit_linreg.engine.store.prepare import BatchSize, Loaded
from lit_linreg.engine.tables.split import Order
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError


class Synthetic(Arrays):
    """Rows with a planted answer. By default x = 0, 1, ..., 10 and y = 2x + 1.

    Args:
        rows: How many. One input runs evenly from 0 to 10; several are standard normal.
        inputs: Features. By default, as many as `weight` has, or 1.
        outputs: Targets. By default, as many as `weight` or `bias` has, or 1.
        weight: One number for all, a list for each input, or outputs x inputs. By default
            2, 3, 4, ... row by row.
        bias: One number for all, or one for each output.
        noise: The standard deviation of normal noise added to y.
        test_fraction: The share of the rows held out to score the fit.
        val_fraction: The share held out to watch each epoch, and to choose an alpha.
        split: `random`, or `ordered` to hold out the last rows.
        seed: Of the rows, the split and the shuffle.
        batch_size: Rows in a step, over all devices.
        folds: For cross-validation inside the training rows.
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
        try:
            given = np.atleast_2d(np.array(0 if weight is None else weight, dtype=np.float64))
            inputs = given.shape[1] if inputs is None else inputs
            outputs = max(len(given), np.size(bias)) if outputs is None else outputs
            Schema.numbered(inputs, outputs)  # refuses too many terms
            if weight is None:
                given = 2 + np.arange(outputs * inputs, dtype=np.float64).reshape(outputs, inputs)
            self.planted_weight = np.broadcast_to(given, (outputs, inputs))
            self.planted_bias = np.broadcast_to(np.array(bias, dtype=np.float64), (outputs,))
            random = np.random.default_rng(seed)
            x = np.linspace([0], [10], rows) if inputs == 1 else random.normal(size=(rows, inputs))
            errors = random.normal(0, noise, (rows, outputs))
            y = x @ self.planted_weight.T + self.planted_bias + errors
        except InputError:
            raise
        except ValueError:
            raise InputError(
                "--data.weight must be shaped outputs x inputs and --data.bias have a value for "
                "each output; --data.rows, --data.noise and --data.seed cannot be negative."
            ) from None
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
        parts = (x, self.planted_weight, self.planted_bias, errors)
        digests = (xxhash.xxh3_64_digest(np.ascontiguousarray(part).data) for part in parts)
        self._recipe = xxhash.xxh3_64_hexdigest(b"".join(digests))

    def load(self, streamed: bool) -> Loaded:
        loaded = super().load(streamed)
        return replace(loaded, provenance=replace(loaded.provenance, recipe=self._recipe))
