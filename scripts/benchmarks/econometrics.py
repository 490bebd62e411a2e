"""The speed of instruments beside pyfixest, and how instruments, lags and `hac` errors scale."""

import warnings
from functools import partial
from importlib.util import find_spec

import numpy as np
import pandas as pd

import lit_linreg
from benchmarks.effects import YEARS, matched
from benchmarks.measuring import Setting, check_agreement, print_head, print_row

WITH_INSTRUMENTS = "y ~ x1 + x2 | worker + firm | x3 ~ z1 + z2"
WITH_LAGS = "diff(y) ~ x1 + lag(x1) + lag(x2, 2)"
PANEL = {"time": "year", "unit": "worker"}


def panel(rows: int) -> pd.DataFrame:
    """Return workers matched at random to firms, with the year and two instruments for x3."""
    frame = matched(rows, on_ring=False)
    noise = np.random.default_rng(1).normal(size=(2, len(frame)))
    year = np.arange(len(frame)) % YEARS
    return frame.assign(z1=frame.x3 + noise[0], z2=frame.x3 + noise[1], year=year)


def instruments(setting: Setting) -> None:
    """Time two-stage least squares with two absorbed columns and clustered errors."""
    if find_spec("pyfixest") is None:  # No extra includes it, as it has many dependencies.
        print("Not measured: this section needs `pip install pyfixest`.")
        return
    import pyfixest

    frame = panel(setting.rows(1_000_000, fewest=20_000))
    ours = partial(
        lit_linreg.fit, frame, WITH_INSTRUMENTS, cluster="worker", accelerator=setting.device.type
    )
    theirs = partial(pyfixest.feols, WITH_INSTRUMENTS, frame, vcov={"CRV1": "worker"})
    with warnings.catch_warnings(action="ignore"):  # The fits warn of singletons.
        seconds = setting.timed_in_turns([ours, theirs], rounds=5)
        results = ours().results
        peer = theirs()
    terms = peer.coef().index
    check_agreement("pyfixest", peer.coef(), results.params[terms], 1e-7)
    check_agreement("pyfixest's errors", peer.se(), results.bse[terms], 1e-4)
    print_head("seconds", "lit-linreg", "pyfixest")
    print_row([f"{len(frame):,} rows", *seconds])


def ten_times_the_rows(setting: Setting) -> None:
    """Time instruments, lags and Newey-West errors on a panel, and on one ten times as long."""
    rows = setting.rows(400_000, fewest=2000)
    frames = [panel(rows), panel(10 * rows)]
    fits = {
        "instruments, effects and clusters": (WITH_INSTRUMENTS, {"cluster": "worker"}),
        "lags": (WITH_LAGS, PANEL),
        "lags and `hac`": (WITH_LAGS, {**PANEL, "standard_errors": "hac"}),
    }
    print_head("seconds", *(f"{len(frame):,} rows" for frame in frames), "ratio")
    for name, (formula, options) in fits.items():
        fit = partial(lit_linreg.fit, accelerator=setting.device.type, **options)
        works = [partial(fit, frame, formula) for frame in frames]
        with warnings.catch_warnings(action="ignore"):
            few, many = setting.timed_in_turns(works, rounds=3)
        print_row([name, few, many, many / few])
