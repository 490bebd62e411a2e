"""What a fit costs beyond its algebra: four times beside a peer's, and the ratio that we aim at."""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

import lit_linreg
from benchmarks.commands import fit, write_parquet
from benchmarks.measuring import (
    Setting,
    check_agreement,
    planted,
    print_head,
    print_row,
    time_and_memory,
)
from benchmarks.reading import FEW_ROWS, POLARS_SCRIPT, RUNS


def against_targets(setting: Setting) -> None:
    """Time `fit` on arrays and on a frame, the command on Parquet, and `solve` on a small table."""
    print_head("work", "peer", "our seconds", "its seconds", "ratio", "target")
    _fit_in_memory(setting)
    _command_on_parquet(setting)
    _small_solve(setting)


def _fit_in_memory(setting: Setting) -> None:
    x, y = planted(setting.rows(1_000_000), 100)
    features = pd.DataFrame(x, columns=[f"x{place}" for place in range(100)], copy=True)
    frame = features.assign(y=y)

    def weight_of(*data: Any) -> Any:
        model = lit_linreg.fit(*data, influence=False, accelerator=setting.device.type)
        return model.results.analytic.weight

    seconds = _beside_ridge(setting, partial(weight_of, x, y), x, y, rounds=5)
    _print_ratio(f"`fit` on arrays, {len(x):,} x 100", "`Ridge`", *seconds, target=1.25)
    seconds = _beside_ridge(setting, partial(weight_of, frame, "y"), features, y, rounds=5)
    _print_ratio(f"`fit` on a DataFrame, {len(x):,} x 100", "`Ridge`", *seconds, target=2)


def _small_solve(setting: Setting) -> None:
    x, y = planted(10_000, 13)
    seconds = _beside_ridge(setting, lambda: lit_linreg.solve(x, y).weight.numpy(), x, y, rounds=50)
    _print_ratio("`solve` on 10,000 x 13", "`Ridge`", *seconds, target=3)


def _beside_ridge(
    setting: Setting, ours: Callable[[], Any], x: Any, y: Any, rounds: int
) -> list[float]:
    """Return the seconds of `ours` and of `Ridge`, after checking that their weights agree."""

    def theirs() -> Any:
        return Ridge(0, solver="cholesky").fit(x, y).coef_

    check_agreement("Ridge", theirs(), ours(), 1e-8)
    return setting.timed_in_turns([ours, theirs], rounds=rounds)


def _command_on_parquet(setting: Setting) -> None:
    """Compare the command, less its time on a few rows, with the whole of a polars script."""
    rows = setting.rows(5_000_000)
    flags = "--data.target y --model.solver analytic --data.cache_dir cache --data.path"
    script = [sys.executable, "-c", POLARS_SCRIPT.format(kind="parquet")]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_parquet(folder / "table.parquet", rows)
        write_parquet(folder / "few.parquet", FEW_ROWS)
        commands = [
            partial(fit, setting, folder, f"{flags} few.parquet"),
            partial(fit, setting, folder, f"{flags} table.parquet"),
            partial(time_and_memory, script, folder),
        ]
        start_up, ours, theirs = setting.timed_in_turns(commands, rounds=RUNS)
        # The timed command holds out a fifth of the rows, and the script fits them all.
        *_, results = fit(setting, folder, f"{flags} table.parquet --data.test_fraction 0")
        weight = np.load(folder / "weight.npy")
    check_agreement("the polars script", weight, results["analytic"]["weight"], 1e-8)
    work = f"the command on Parquet, {rows:,} x 50, less start-up"
    _print_ratio(work, "the polars script", ours - start_up, theirs, target=0.75)


def _print_ratio(work: str, peer: str, ours: float, theirs: float, target: float) -> None:
    print_row([work, peer, ours, theirs, ours / theirs, target])
