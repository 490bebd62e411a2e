"""Working ahead on other threads."""

import threading

import pytest

from lit_linreg.engine.linalg.threads import map_on_threads, prefetch


def test_items_come_in_order_and_then_the_error():
    def items():
        yield from (0, None, 2)
        raise KeyError("late")

    ahead = prefetch(items())
    assert [next(ahead) for _ in range(3)] == [0, None, 2]
    with pytest.raises(KeyError, match="late"):
        next(ahead)


def test_an_abandoned_pass_stops_reading():
    threads = threading.active_count()
    made = []
    ahead = prefetch(made.append(item) for item in range(100))
    next(ahead)
    ahead.close()
    assert len(made) <= 3
    assert threading.active_count() <= threads


def test_a_map_keeps_the_order_and_takes_few_items_ahead():
    items = iter(range(100))
    squares = map_on_threads(lambda item: item**2, items, workers=3)
    assert [next(squares) for _ in range(4)] == [0, 1, 4, 9]
    assert next(items) == 4 + 3
