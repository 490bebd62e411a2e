"""Selecting rows from a batch."""

import torch

from lit_linreg.engine.linalg.rows import Batch


def test_rows_are_taken_alike_from_either_layout():
    x = torch.arange(12.0).reshape(3, 4).T
    rows = torch.tensor([3, 0, 0])
    assert Batch(x, x).take(rows).x.equal(x.contiguous()[rows])
