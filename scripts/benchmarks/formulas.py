"""The cost of a formula with a dozen derived terms, on a table that exceeds the memory budget."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import COMMAND, GROUP_ROWS
from benchmarks.measuring import Setting, check_agreement, print_head, print_row, time_and_memory

FORMULA = (
    "log(y) ~ log(a) * g + sqrt(b) + b^2 + ns(c, 4) + poly(d, 3) + exp(e) + abs(e) + I(a / b)"
    " + I(c > 0) + d:e + month(t)"
)
PLANTED = {"log(a)": 0.5, "sqrt(b)": -1.0, "d:e": 0.25}


def write_table(path: Path, rows: int) -> None:
    """Write a Parquet file with the columns of `FORMULA`, whose true weights are `PLANTED`."""
    writer = None
    for start in range(0, rows, GROUP_ROWS):
        random = np.random.default_rng(start)
        size = min(GROUP_ROWS, rows - start)
        a, b = random.uniform(1, 9, (2, size))
        c, d, e, noise = random.standard_normal((4, size))
        y = np.exp(0.5 * np.log(a) - np.sqrt(b) + 0.25 * d * e + 0.01 * noise)
        g = pa.array(list("pqrs")).take(random.integers(0, 4, size))
        t = random.integers(19_000, 20_000, size).astype("datetime64[D]")
        table = pa.table({"a": a, "b": b, "c": c, "d": d, "e": e, "g": g, "t": t, "y": y})
        writer = writer or pq.ParquetWriter(path, table.schema)
        writer.write_table(table)
    assert writer is not None
    writer.close()


def formula_on_parquet(setting: Setting) -> None:
    """Measure the time and memory of fitting `FORMULA` with each solver."""
    rows = setting.rows(10_000_000)
    print_head(f"a formula on Parquet, {rows:,} rows", "terms", "seconds", "GB")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_table(folder / "table.parquet", rows)
        for solver in ("analytic", "sgd"):
            flags = (
                f"--data.path table.parquet --data.cache_dir cache --model.solver {solver} "
                f"--trainer.accelerator {setting.device.type} --run_dir {solver}"
            )
            command = [*COMMAND, "fit", *flags.split(), "--data.formula", FORMULA]
            seconds, memory = time_and_memory(command, folder)
            results = json.loads((folder / solver / "results.json").read_bytes())
            found = dict(zip(results["terms"], results[solver]["weight"][0], strict=True))
            check_agreement(solver, [found[term] for term in PLANTED], list(PLANTED.values()), 0.05)
            print_row([solver, len(found), seconds, memory])
