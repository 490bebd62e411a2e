"""Prints the correct digits of three libraries on NIST's linear least-squares data sets.

    python scripts/nist.py FOLDER

FOLDER has NAME.csv for each set (the target is y; powers are columns), and certified.json:
{NAME: {"intercept": true, "coef": {TERM: "value"}, "std_error": {TERM: "value"}}}, where the
bias is the term "intercept". float64_limit.json has {NAME: {"coef": digits}}.
"""

import contextlib
import io
import json
import math
import sys
import tempfile
import warnings
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

import pandas as pd
import statsmodels.api as sm
from sklearn.linear_model import LinearRegression

from lit_linreg.cli import main


def digits(terms: Iterable[str], values: Iterable[float], certified: dict[str, str]) -> str:
    """Return the correct digits in the least accurate term, up to the 15 that are certified.

    The error is relative, or absolute where the certified value is 0.
    """
    found = dict(zip(terms, values, strict=True))
    if any(map(math.isnan, found.values())):
        return "NaN"
    errors = (
        abs(Decimal(found[term]) - Decimal(right)) / (abs(Decimal(right)) or 1)
        for term, right in certified.items()
    )
    return f"{max(0, -math.log10(max(*errors, 1e-15))):.1f}"


def read(path: Path) -> pd.DataFrame:
    """Read a CSV file with Arrow's parser, which rounds every number correctly."""
    return pd.read_csv(path, engine="pyarrow")


def ours(path: Path, bias: bool) -> pd.DataFrame:
    """Fit a data set with the ordinary `fit` command, and return its coefficients.csv."""
    with tempfile.TemporaryDirectory() as run, contextlib.redirect_stdout(io.StringIO()):
        flags = f"fit --data.target y --data.test_fraction 0 --model.bias {bias}".split()
        main([*flags, "--data.path", str(path), "--run_dir", run])
        table = read(Path(run, "coefficients.csv"))
    return table.replace({"term": {"(bias)": "intercept"}})


def row(path: Path, certified: dict) -> list[str]:
    """Return one data set's cells: the digits of three libraries' weights, then of two's errors."""
    bias, coef, errors = (certified[key] for key in ("intercept", "coef", "std_error"))
    x = read(path).astype(float)
    y = x.pop("y")
    table = ours(path, bias)
    with warnings.catch_warnings(action="ignore"):  # These sets are ill-conditioned on purpose.
        ols = sm.OLS(y, x.assign(intercept=1.0) if bias else x).fit(method="qr")
        their_errors = ols.bse
    plain = LinearRegression(fit_intercept=bias).fit(x, y)
    return [
        digits(table.term, table.analytic, coef),
        digits(ols.params.index, ols.params, coef),
        digits([*x, "intercept"], [*plain.coef_, plain.intercept_], coef),
        digits(table.term, table.se, errors),
        digits(their_errors.index, their_errors, errors),
    ]


def print_table(folder: Path) -> None:
    """Print a Markdown table with one row for each data set in `folder`."""
    limits = json.loads((folder / "float64_limit.json").read_bytes())
    print(
        "| | float64's limit | lit-linreg | statsmodels, QR | scikit-learn "
        "| errors: lit-linreg | errors: statsmodels |\n" + "|---" * 7 + "|"
    )
    for name, certified in json.loads((folder / "certified.json").read_bytes()).items():
        cells = [name, f"{limits[name]['coef']:.1f}", *row(folder / f"{name}.csv", certified)]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) != 2 or not Path(sys.argv[1], "certified.json").is_file():
        sys.exit(__doc__)
    print_table(Path(sys.argv[1]))
