"""The time from a file to its least-squares fit, beside short polars and pandas scripts."""

import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import polars

from benchmarks.commands import fit, write_parquet
from benchmarks.measuring import (
    Setting,
    check_agreement,
    planted,
    print_head,
    print_row,
    time_and_memory,
)

RUNS = 3
FEW_ROWS = 1000
POLARS_SCRIPT = """
import numpy, polars, sklearn.linear_model
table = polars.read_{kind}("table.{kind}")
model = sklearn.linear_model.Ridge(alpha=1e-9, solver="cholesky")
numpy.save("weight.npy", model.fit(table.drop("y").to_numpy(), table["y"].to_numpy()).coef_)
"""
PANDAS_SCRIPT = """
import numpy, pandas, sklearn.linear_model
x = pandas.read_{kind}("table.{kind}")
y = x.pop("y")
numpy.save("weight.npy", sklearn.linear_model.LinearRegression().fit(x, y).coef_)
"""
SCRIPTS = {"polars and `Ridge`": POLARS_SCRIPT, "pandas and `LinearRegression`": PANDAS_SCRIPT}


def write_csv(path: Path, rows: int) -> None:
    """Write a CSV file with 20 features and a target, rounded to six decimals."""
    x, y = planted(rows, 20)
    frame = polars.from_numpy(x, [f"x{place}" for place in range(20)]).with_columns(y=y)
    frame.write_csv(path, float_precision=6)


def analytic_on_csv(setting: Setting) -> None:
    """Measure the analytic fit of a large CSV file."""
    _beside_scripts(setting, "csv", setting.rows(2_000_000), write_csv)


def analytic_on_parquet(setting: Setting) -> None:
    """Measure the analytic fit of a large Parquet file."""
    _beside_scripts(setting, "parquet", setting.rows(5_000_000), write_parquet)


def _beside_scripts(
    setting: Setting, kind: str, rows: int, write: Callable[[Path, int], None]
) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write(folder / f"table.{kind}", rows)
        write(folder / f"few.{kind}", FEW_ROWS)
        (folder / "ten").mkdir()
        for copy in range(10):
            (folder / "ten" / f"{copy}.{kind}").hardlink_to(folder / f"table.{kind}")

        def ours(path: str, flags: str = "", runs: int = RUNS) -> tuple[float, float, dict]:
            line = f"--data.path {path} --data.target y --model.solver analytic"
            line += f" --data.cache_dir cache {flags}"
            return min(
                (fit(setting, folder, line) for _ in setting.runs(runs)), key=lambda run: run[0]
            )

        print_head(f"{kind}, {rows:,} rows", "seconds", "less start-up", "GB")
        start_up, memory, _ = ours(f"few.{kind}")
        print_row([f"lit-linreg on {FEW_ROWS:,} rows", start_up, "", memory])
        seconds, memory, _ = ours(f"table.{kind}")
        print_row(["lit-linreg", seconds, seconds - start_up, memory])
        seconds, memory, results = ours(f"table.{kind}", "--data.test_fraction 0")
        print_row(["lit-linreg, no rows held out", seconds, seconds - start_up, memory])
        for peer, script in SCRIPTS.items():
            command = [sys.executable, "-c", script.format(kind=kind)]
            seconds, memory = min(time_and_memory(command, folder) for _ in setting.runs(RUNS))
            check_agreement(
                peer, np.load(folder / "weight.npy"), results["analytic"]["weight"], 1e-8
            )
            print_row([peer, seconds, "", memory])
        seconds, memory, _ = ours("ten", runs=1)
        print_row(["lit-linreg on ten such files", seconds, seconds - start_up, memory])
