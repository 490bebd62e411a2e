"""Reading ahead on another thread."""

import threading

import pytest
import torch

from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.linalg.threads import prefetch


def test_items_come_in_order_and_then_the_error():
    def items():
        yield from (0, None, 2)
        raise KeyError("late")

    ahead = prefetch(items())
    assert [next(ahead) for _ in range(3)] == [0, None, 2]
    with pytest.raises(KeyError, match="late"):
        next(ahead)


def test_an_abandoned_pass_stops_reading():
    threads, made = threading.active_count(), []
    ahead = prefetch(made.append(item) for item in range(100))
    next(ahead)
    ahead.close()
    assert len(made) <= 3
    assert threading.active_count() <= threads


def test_rows_are_taken_alike_from_either_layout():
    x, rows = torch.arange(12.0).reshape(3, 4).T, torch.tensor([3, 0, 0])
    assert Batch(x, x).take(rows).x.equal(x.contiguous()[rows])
