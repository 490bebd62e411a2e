"""Absorbed fixed effects: beside pyfixest, and at millions of levels."""

import json
import tempfile
import warnings
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

import lit_linreg
from benchmarks.commands import COMMAND, GROUP_ROWS
from benchmarks.measuring import Setting, agree, print_head, print_row, timed, watched

FORMULA = "y ~ x1 + x2 + x3 | worker + firm"
YEARS = 10


def matched(rows: int, on_ring: bool) -> pd.DataFrame:
    """On the ring, a tenth of the workers move each year to one of the 40 nearest firms."""
    random, workers, firms = np.random.default_rng(0), rows // YEARS, rows // 100
    firm = random.integers(0, firms, (workers, YEARS))
    if on_ring:
        distance = random.integers(1, 21, firm.shape) * random.choice([-1, 1], firm.shape)
        firm = (firm[:, :1] + (distance * (random.random(firm.shape) < 0.1)).cumsum(1)) % firms
    worker, firm = np.repeat(np.arange(workers), YEARS), firm.ravel()
    effects = random.normal(size=workers)[worker] + random.normal(size=firms)[firm]
    x = random.normal(size=(3, len(firm))) + effects / 2
    y = [1, -2, 0.5] @ x + effects + random.normal(size=len(firm))
    return pd.DataFrame(
        {"worker": worker, "firm": firm, "x1": x[0], "x2": x[1], "x3": x[2], "y": y}
    )


def two_way(setting: Setting) -> None:
    if find_spec("pyfixest") is None:  # it brings many packages, so it is in no extra
        print("Not measured: this section needs `pip install pyfixest`.")
        return
    import pyfixest

    def ours(frame: pd.DataFrame) -> Any:
        return lit_linreg.fit(frame, FORMULA, cluster="worker", accelerator=setting.device.type)

    def theirs(frame: pd.DataFrame, **options: Any) -> Any:
        return pyfixest.feols(FORMULA, frame, vcov={"CRV1": "worker"}, **options)

    rows = setting.rows(1_000_000, fewest=20_000)
    print_head(f"{rows:,} rows, clustered", "lit-linreg", "pyfixest", "with `LsmrDemeaner`")
    for name, on_ring in (("matched at random", False), ("on a ring", True)):
        frame = matched(rows, on_ring)
        with warnings.catch_warnings(action="ignore"):  # of singletons
            seconds, model = timed(partial(ours, frame))
            lsmr = timed(partial(theirs, frame, demeaner=pyfixest.LsmrDemeaner()))[0]
            # Its default, alternating projections, takes over a minute on the ring.
            default = "-" if on_ring else timed(partial(theirs, frame))[0]
            tight = pyfixest.LsmrDemeaner(fixef_atol=1e-13, fixef_btol=1e-13)
            exact = theirs(frame, demeaner=tight)
        agree("pyfixest", exact.coef(), model.results.analytic.weight, 1e-10)
        agree("pyfixest's errors", exact.se(), model.results.analytic.weight_se, 1e-5)
        print_row([name, seconds, default, lsmr])


def many_levels(setting: Setting) -> None:
    rows = setting.rows(20_000_000)
    levels, weight = rows // 10, np.cos(np.arange(5))
    print_head(f"Parquet, {rows:,} x 5, {levels:,} levels", "seconds", "GB")
    with tempfile.TemporaryDirectory() as name:
        folder, names = Path(name), [*(f"x{place}" for place in range(5)), "y", "user"]
        schema = pa.schema([(n, pa.int64() if n == "user" else pa.float64()) for n in names])
        with pq.ParquetWriter(folder / "table.parquet", schema) as writer:
            for start in range(0, rows, GROUP_ROWS):
                random, size = np.random.default_rng(start), min(GROUP_ROWS, rows - start)
                user = random.integers(0, levels, size)
                x = random.standard_normal((5, size)) + np.sin(user)
                y = weight @ x + 3 * np.sin(user) + 0.1 * random.standard_normal(size)
                writer.write_table(pa.table([*x, y, 7919 * user], schema=schema))
        flags = (
            "--data.path table.parquet --data.target y --data.absorb user --data.cluster user "
            f"--model.solver analytic --trainer.accelerator {setting.device.type} --run_dir run"
        )
        seconds, memory = watched([*COMMAND, "fit", *flags.split()], folder)
        results = json.loads((folder / "run" / "results.json").read_bytes())
    agree("the effects", results["analytic"]["weight"], weight, 0.02)
    print_row(["analytic, clustered", seconds, memory])
