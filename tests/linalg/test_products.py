"""Each route by which sparse rows are multiplied agrees with the dense product."""

import weakref

import numpy as np
import pytest
import torch

from lit_linreg.engine.linalg.products import (
    MIN_ENTRIES_FOR_THREADS,
    keep_transpose,
    times,
    transposed_times,
)
from lit_linreg.engine.linalg.sparse import as_sparse, entries_of, take_rows
from tests.support import close


@pytest.mark.parametrize("rows", [0, 7, 900])
@pytest.mark.parametrize("targets", [1, 3])
def test_sparse_products(rows, targets):
    random = np.random.default_rng(0)
    dense = random.normal(size=(1000, 600)) * (random.random((1000, 600)) < 0.3)
    dense[::5] = 0
    x = take_rows(as_sparse(torch.from_numpy(dense)), slice(3, 3 + rows))
    dense = dense[3 : 3 + rows]
    weight = random.normal(size=(600, targets))
    errors = random.normal(size=(rows, targets))
    close(times(x, torch.from_numpy(weight)), dense @ weight, atol=1e-12)
    close(transposed_times(x, torch.from_numpy(errors)), dense.T @ errors, atol=1e-12)


@pytest.mark.parametrize("targets", [1, 3])
def test_large_rows_that_keep_their_transpose(targets):
    random = np.random.default_rng(0)
    dense = random.normal(size=(2000, 600)) * (random.random((2000, 600)) < 0.6)
    dense[:, ::7] = 0
    x = take_rows(as_sparse(torch.from_numpy(dense)), slice(3, None))
    assert entries_of(x) > MIN_ENTRIES_FOR_THREADS
    keep_transpose(x)
    weight = random.normal(size=(600, targets))
    close(times(x, torch.from_numpy(weight)), dense[3:] @ weight, atol=1e-12)
    for errors in random.normal(size=(2, len(x), targets)):
        close(transposed_times(x, torch.from_numpy(errors)), dense[3:].T @ errors, atol=1e-11)

    # The copy must not keep the rows alive.
    reference = weakref.ref(x)
    del x
    assert reference() is None
