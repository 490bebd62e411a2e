"""The data that the cases fit, and the command lines that fit it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import scipy.sparse

from tests.pairs.choices import NPZ

ALPHAS = {"ridge": 40.0, "ridge auto": "auto", "lasso": 0.1}
QUANTILE = 0.71
LAGS = 2
ROWS = 150
WIDE_ENTRIES = 5200
# The formula counts 12 x 30 x 25 combinations, which makes the fit wide.
CROSS = "C(shop):C(week):C(buyer)"


def table(seed=0):
    """Return the table that every case fits, with three targets and columns for each role."""
    draw = np.random.default_rng(seed)
    frame = pd.DataFrame({name: draw.lognormal(0, 0.5, ROWS) for name in "abc"})
    for name, levels in {"shop": 12, "week": 30, "town": 4, "buyer": 25}.items():
        frame[name] = draw.integers(0, levels, ROWS)
    signal = 2 * frame.a - 3 * frame.b + frame.town
    noise = draw.standard_t(3, (2, ROWS))
    frame["side"] = np.where(frame.buyer % 2, "east", "west")
    frame["firm"] = frame.index % 3
    frame["day"] = frame.index // 3
    frame = frame.assign(w=draw.uniform(0.5, 2, ROWS), y=signal + noise[0], z=frame.c + noise[1])
    u, v = draw.normal(size=(2, ROWS))  # These are instruments for e.
    frame = frame.assign(u=u, v=v, e=2 * u + v + 0.5 * noise[0])
    frame["k"] = draw.integers(0, 3, ROWS)
    frame["m"] = np.where(draw.random(ROWS) < 0.3, np.nan, 1.0)
    frame["grade"] = np.select([frame.y < -1, frame.y < 2], ["low", "middle"], "high")
    return frame


def given_table():
    """Return the rows of `--data.test_path` or `--data.val_path`."""
    return table(seed=1)[:50]


def vectors(case, frame):
    """Return a sparse vector for each row. A wide one also has an entry for the row's buyer."""
    is_wide = case["features"].startswith("wide")
    x = np.zeros((len(frame), WIDE_ENTRIES if is_wide else 2))
    x[:, 0] = (frame.w - 1.5).clip(lower=0)
    x[:, 1] = frame.week % 4 == 0
    if is_wide:
        x[np.arange(len(frame)), 100 + 200 * frame.buyer] = 1
    return x


def write_data(case, folder):
    """Write a case's table and its given rows into a new `folder`."""
    Path(folder).mkdir()
    frame = table()
    if case["features"] in NPZ:
        x = np.column_stack([frame[["a", "b", "c"]], vectors(case, frame)])
        scipy.sparse.save_npz(f"{folder}/t.npz", scipy.sparse.csr_array(x))
        y = frame[case["target"].split(",")]
        np.save(f"{folder}/y.npy", y.to_numpy(str if case["target"] == "grade" else float))
        return
    for name, rows in {"t": frame, "given": given_table()}.items():
        columns = pa.Table.from_pandas(rows)
        if "spark" in case["features"]:
            columns = columns.append_column("s", _spark_vectors(vectors(case, rows)))
        pq.write_table(columns, f"{folder}/{name}.parquet", row_group_size=40)


def _spark_vectors(x):
    cells = [
        {"type": 0, "size": len(row), "indices": row.nonzero()[0], "values": row[row != 0]}
        for row in x
    ]
    return pa.array(cells)


def location(case, path):
    """Return a local path as the case spells it, which may be as a URL."""
    return Path(path).absolute().as_uri() if case["urls"] else path


def data_file(case, folder, name="t"):
    """Return the location of the table that a case fits, or of its given rows."""
    return location(case, f"{folder}/{name}.{'npz' if case['features'] in NPZ else 'parquet'}")


def formula(case):
    """Return a case's formula, or None if its features are given as a list of columns."""
    if case["formula"] == "products":
        terms = ["a * log(b)", "diff(c)" if case["time"] else "c"]
    elif case["formula"] == "functions":
        terms = ["a", "i(firm, a, ref=0)", "asinh(b)", "ifelse(u > 0, u, 0)", "factor(k)"]
        terms += ["is.na(m)", "lag(c)" if case["time"] else "c"]
    elif case["instruments"] or case["features"] == "crosses":
        terms = ["a", "b", "c"]
    else:
        return None
    if "spark" in case["features"]:
        terms.append("`s[0]` + `s[1]`" if case["features"] == "spark" else "s")
    if case["features"] == "crosses":
        terms.append(CROSS)
    target = "cbind(y, z)" if case["target"] == "y,z" else case["target"]
    return f"{target} ~ {' + '.join(terms)}" + (" | e ~ u + v" if case["instruments"] else "")


def data_options(case, folder):
    """Return a case's keyword arguments for `Table`."""
    options = {"path": data_file(case, folder), "split": case["split"], "folds": case["folds"]}
    if formula(case):
        options["formula"] = formula(case)
    elif case["features"] in NPZ:
        options["target"] = location(case, f"{folder}/y.npy")
    else:
        options["target"] = case["target"]
        options["features"] = "a,b,c,s" if "spark" in case["features"] else "a,b,c"
    if case["given"]:
        options[f"{case['given']}_path"] = data_file(case, folder, "given")
    optional = {
        "absorb": case["absorb"],
        "split_by": {"group": "buyer", "time": "week"}.get(case["split"]),
        "sample_weight": case["weights"],
        "cluster": case["clusters"],
        "time": case["time"] and "day",
        "unit": case["time"] and "firm",
        "memory_mb": case["streaming"] and 0.001,
        "cache_dir": case["streaming"] and "cache",
        "val_fraction": case["given"] == "test" and 0.2,
    }
    return options | {name: value for name, value in optional.items() if value}


def commands(case, folder, run="run"):
    """Return the command lines that fit a case's data in `folder`: two if the case resumes."""
    flags = {f"data.{name}": value for name, value in data_options(case, folder).items()}
    flags |= {"model.solver": case["solver"], "model.loss": case["loss"]}
    flags["analytic.standard_errors"] = case["errors"]
    if case["loss"] == "quantile":
        flags["model.quantile"] = QUANTILE
    if case["errors"] == "hac":
        flags["analytic.lags"] = LAGS
    if case["penalty"]:
        flags[f"model.{case['penalty'].removesuffix(' auto')}"] = ALPHAS[case["penalty"]]
        flags["model.standardize_penalty"] = "false"
    run_dir = location(case, f"{folder}/{run}")
    common = ["fit", "--trainer.accelerator=cpu", f"--run_dir={run_dir}"]
    if case["overwrite"]:
        common.append("--overwrite")
    first = [*common, *(f"--{name}={value}" for name, value in flags.items())]
    if not case["resume"]:
        return [first]
    return [
        [*first, "--trainer.max_epochs=2"],
        [*common, f"--ckpt_path={run_dir}", "--trainer.max_epochs=100"],
    ]
