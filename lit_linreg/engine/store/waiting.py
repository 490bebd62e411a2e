"""What the ranks do while one of them reads a large table into the cache.

Reading may take hours, but a collective operation gives up after 30 minutes by default. So the
ranks that have finished wait outside of one, and the rank that reads uses their idle cores.
"""

import os
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa
import torch.distributed as dist
from torch.distributed.distributed_c10d import PrefixStore, Store

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.errors import InputError

PULSE_SECONDS = 0.5
# After this long without a pulse, the ranks that have not finished are presumed to have died.
SILENCE_SECONDS = 120
LONGEST_POLL_SECONDS = 0.1


@contextmanager
def all_cores() -> Iterator[None]:
    """Let Arrow use every core that this process may run on.

    Launchers divide the cores among the ranks by OMP_NUM_THREADS, which Arrow obeys, and torchrun
    sets it to 1. torch keeps its threads, because their number decides the last digits of its sums.
    """
    own = pa.cpu_count()
    available = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    pa.set_cpu_count(max(own, available or 1))
    try:
        yield
    finally:
        pa.set_cpu_count(own)


@contextmanager
def finishing_together(ranks: Ranks) -> Iterator[None]:
    """Leave the block only when every rank has finished it, however long that takes.

    The ranks meet in the key-value store of their process group. Each counts itself there when it
    has finished, and sends a pulse until then. If the pulses stop, the others go on to their next
    collective operation, which reports the lost rank as usual.

    Every rank must enter the block, and the block must make no collective call.
    """
    if ranks.size == 1:
        yield
        return
    assert dist.group.WORLD is not None
    name = ranks.collect(uuid.uuid4().hex)[0]
    store = PrefixStore(name, dist.group.WORLD.get_group_store())
    try:
        with _pulsing(store):
            yield
    except InputError:  # Telling the others of this error takes a collective operation too.
        _wait_for_others(store, ranks)
        raise
    _wait_for_others(store, ranks)


@contextmanager
def _pulsing(store: Store) -> Iterator[None]:
    finished = threading.Event()

    def pulse() -> None:
        # If the store is lost, the main thread meets the same error and reports it.
        with suppress(RuntimeError):
            while not finished.wait(PULSE_SECONDS):
                store.add("pulses", 1)

    thread = threading.Thread(target=pulse, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


def _wait_for_others(store: Store, ranks: Ranks) -> None:
    store.add("finished", 1)
    pulses = 0
    last_heard = time.monotonic()
    pause = 0.001
    # Adding zero reads a count, without blocking if nobody has added to it yet.
    while store.add("finished", 0) < ranks.size:
        latest = store.add("pulses", 0)
        if latest > pulses:
            pulses = latest
            last_heard = time.monotonic()
        elif time.monotonic() - last_heard > SILENCE_SECONDS:
            return
        time.sleep(pause)
        pause = min(2 * pause, LONGEST_POLL_SECONDS)
