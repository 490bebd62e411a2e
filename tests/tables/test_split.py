"""The seeded shuffle, and the random and ordered splits that follow from it."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lit_linreg.engine.tables.split import PositionalPartition, Split


@given(st.integers(2, 5000), st.integers(0, 99), st.sampled_from(["random", "ordered"]))
def test_every_row_has_one_place(rows, seed, order):
    places = PositionalPartition(Split(0.2, 0, order, seed), rows).places(np.arange(rows))
    assert sorted(places) == list(range(rows))


def test_neighbouring_rows_are_split_independently():
    partition = PositionalPartition(Split(0.2, 0, "random", 0), rows=10**5)
    held_out = partition.places(np.arange(10**5)) >= 80_000
    for lag in (1, 2, 7, 256, 4096):
        assert abs(np.corrcoef(held_out[lag:], held_out[:-lag])[0, 1]) < 0.015
    assert abs(held_out.reshape(50, -1).mean(1) - 0.2).max() < 0.04
