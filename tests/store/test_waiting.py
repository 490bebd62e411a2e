"""A rank builds the cache on all cores, and the others wait for longer than a collective would."""

import os
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.support import TORCHRUN, finish, free_port, start

SCRIPT = """
import time
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import torch.distributed as dist
from lightning.pytorch.strategies import DDPStrategy

from lit_linreg import LinearRegression, Table
from tests.support import trainer

dist.init_process_group("gloo")
rank = dist.get_rank()


class SlowTable(Table):
    def _read(self, policy):
        Path(f"cores{rank}").write_text(str(pa.cpu_count()))
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1.5))
        time.sleep(3 if rank == 1 else 0)
        return super()._read(policy)

    def load(self, streamed):
        storage = super().load(streamed)
        dist.barrier()
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=200))
        return storage


# Each rank has a cache of its own, as it would on a machine of its own.
table = SlowTable("t.csv", "y", memory_mb=1e-4, cache_dir=f"cache{rank}")
trainer(devices=2, strategy=DDPStrategy(), max_epochs=1).fit(LinearRegression(), table)
assert pa.cpu_count() == 1
dist.barrier()
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it counts the cores that a process may use")
def test_a_slow_reader_has_all_cores_and_is_waited_for():
    pd.DataFrame({"x": range(99), "y": [n * n for n in range(99)]}).to_csv("t.csv", index=False)
    Path("fit.py").write_text(SCRIPT)
    line = f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {free_port()} fit.py"
    finish(start(line, TORCHRUN))
    assert int(Path("cores1").read_text()) == len(os.sched_getaffinity(0))
