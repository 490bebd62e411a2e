"""The speed of absorbed fixed effects, beside pyfixest and fixest, and at millions of levels."""

import json
import shutil
import subprocess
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
from benchmarks.measuring import Setting, check_agreement, print_head, print_row, time_and_memory

FORMULA = "y ~ x1 + x2 + x3 | worker + firm"
YEARS = 10
IN_R = f"""
library(fixest)
setFixest_nthreads(0)  # every core
setFixest_notes(FALSE)
rows = read.csv("rows.csv", colClasses = c(rep("integer", 2), rep("numeric", 4)))
best = Inf
for (round in 1:5) {{
  seconds = system.time(model <- feols({FORMULA}, rows, cluster = ~worker))[["elapsed"]]
  best = min(best, seconds)
  if (seconds > 10) break
}}
cat(best, sprintf("%.17g", coef(model)))
"""


def matched(rows: int, on_ring: bool) -> pd.DataFrame:
    """Return a panel of workers and the firms that employ them in each of ten years.

    By default each year's firm is drawn at random. With `on_ring`, the firms lie on a ring, and
    each year a tenth of the workers move to one of the 40 nearest firms. That weakly connected
    graph is hard for iterative demeaning.
    """
    random = np.random.default_rng(0)
    workers = rows // YEARS
    firms = rows // 100
    firm = random.integers(0, firms, (workers, YEARS))
    if on_ring:
        distance = random.integers(1, 21, firm.shape) * random.choice([-1, 1], firm.shape)
        firm = (firm[:, :1] + (distance * (random.random(firm.shape) < 0.1)).cumsum(1)) % firms
    worker = np.repeat(np.arange(workers), YEARS)
    firm = firm.ravel()
    effects = random.normal(size=workers)[worker] + random.normal(size=firms)[firm]
    x = random.normal(size=(3, len(firm))) + effects / 2
    y = [1, -2, 0.5] @ x + effects + random.normal(size=len(firm))
    return pd.DataFrame(
        {"worker": worker, "firm": firm, "x1": x[0], "x2": x[1], "x3": x[2], "y": y}
    )


def two_way(setting: Setting) -> None:
    """Time a fit with worker and firm effects and clustered errors, on both kinds of panel."""
    if find_spec("pyfixest") is None:  # No extra includes it, as it has many dependencies.
        print("Not measured: this section needs `pip install pyfixest`.")
        return
    import pyfixest

    def ours(frame: pd.DataFrame) -> Any:
        return lit_linreg.fit(frame, FORMULA, cluster="worker", accelerator=setting.device.type)

    def theirs(frame: pd.DataFrame, **options: Any) -> Any:
        return pyfixest.feols(FORMULA, frame, vcov={"CRV1": "worker"}, **options)

    rows = setting.rows(1_000_000, fewest=20_000)
    peers = ["pyfixest", "with `LsmrDemeaner`", "R's fixest", "its error"]
    print_head(f"{rows:,} rows, clustered", "lit-linreg", *peers)
    for name, on_ring in (("matched at random", False), ("on a ring", True)):
        frame = matched(rows, on_ring)
        works = [partial(ours, frame), partial(theirs, frame, demeaner=pyfixest.LsmrDemeaner())]
        if not on_ring:  # On the ring, pyfixest's default method takes over a minute.
            works.append(partial(theirs, frame))
        with warnings.catch_warnings(action="ignore"):  # The fits warn of singletons.
            seconds, lsmr, *default = setting.timed_in_turns(works, rounds=7)
            found = ours(frame).results.analytic
            tight = pyfixest.LsmrDemeaner(fixef_atol=1e-13, fixef_btol=1e-13)
            exact = theirs(frame, demeaner=tight)
        check_agreement("pyfixest", exact.coef(), found.weight, 1e-10)
        check_agreement("pyfixest's errors", exact.se(), found.weight_se, 1e-5)
        print_row([name, seconds, *(default or ["-"]), lsmr, *in_r(frame, found.weight[0])])


def in_r(frame: pd.DataFrame, weight: np.ndarray) -> list[object]:
    """Return the seconds of R's fixest, and its coefficients' relative error from `weight`."""
    rscript = shutil.which("Rscript")
    if rscript is None:
        return ["no Rscript", "-"]
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(Path(folder, "rows.csv"), index=False)
        Path(folder, "fit.R").write_text(IN_R)
        done = subprocess.run([rscript, "fit.R"], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        return ["failed; is fixest installed?", "-"]
    seconds, *theirs = map(float, done.stdout.split())
    return [seconds, f"{abs(theirs / weight - 1).max():.0e}"]


def many_levels(setting: Setting) -> None:
    """Measure the time and memory of a Parquet fit that absorbs one level for every ten rows."""
    rows = setting.rows(20_000_000)
    levels = rows // 10
    weight = np.cos(np.arange(5))
    print_head(f"Parquet, {rows:,} x 5, {levels:,} levels", "seconds", "GB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        names = [*(f"x{place}" for place in range(5)), "y", "user"]
        schema = pa.schema([(n, pa.int64() if n == "user" else pa.float64()) for n in names])
        with pq.ParquetWriter(folder / "table.parquet", schema) as writer:
            for start in range(0, rows, GROUP_ROWS):
                random = np.random.default_rng(start)
                size = min(GROUP_ROWS, rows - start)
                user = random.integers(0, levels, size)
                x = random.standard_normal((5, size)) + np.sin(user)
                y = weight @ x + 3 * np.sin(user) + 0.1 * random.standard_normal(size)
                writer.write_table(pa.table([*x, y, 7919 * user], schema=schema))
        flags = (
            "--data.path table.parquet --data.target y --data.absorb user --data.cluster user "
            f"--model.solver analytic --trainer.accelerator {setting.device.type} --run_dir run"
        )
        seconds, memory = time_and_memory([*COMMAND, "fit", *flags.split()], folder)
        results = json.loads((folder / "run" / "results.json").read_bytes())
    check_agreement("the effects", results["analytic"]["weight"], weight, 0.02)
    print_row(["analytic, clustered", seconds, memory])
