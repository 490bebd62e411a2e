"""`Totals` gives what a `Counter` would, to the last digit, however often it merges."""

from collections import Counter

import numpy as np
import pyarrow as pa

from lit_linreg.engine.tables import totals
from lit_linreg.engine.tables.cells.labels import Labels
from lit_linreg.engine.tables.totals import Totals


def test_sums_of_labels_match_a_counter(monkeypatch):
    monkeypatch.setattr(totals, "MIN_KEYS_TO_MERGE", 10)
    random = np.random.default_rng(0)
    summed = Totals()
    expected = Counter()
    for _ in range(20):
        ids = random.permutation(300)[:50]
        weights = random.random(50)
        summed.add_labels(Labels.of(pa.array(ids)), weights)
        expected.update(dict(zip(map(str, ids), weights, strict=True)))
    assert list(summed.counter().items()) == list(expected.items())


def test_labels_past_the_cap_are_summed_together():
    summed = Totals(max_labels=2)
    for cells in (["a", " a", "b", "c"], ["d", "b", "unused"]):
        summed.add_labels(Labels.of(pa.array(cells)), np.array(cells) != "unused")
        summed.merge()
    assert summed.counter(int) == {"a": 2, "b": 2, "...": 2}


def test_long_whole_numbers_stay_apart():
    summed = Totals()
    summed.add_numbers(np.array([1.0, 0.0, 1.0]))
    summed.add_numbers(np.array([2**60 + 1, 2**60, 1.0, -0.0], dtype=object))
    assert summed.counter(int) == {0: 2, 1: 3, 2**60: 1, 2**60 + 1: 1}
    assert summed.numbers().tolist() == [0, 1, 2**60, 2**60 + 1]
