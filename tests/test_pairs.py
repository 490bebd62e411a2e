"""Every pair of options gives the right answer, or is refused before the data is read."""

import itertools
import json
import random
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize
from sklearn.linear_model import Lasso, QuantileRegressor, Ridge

from lit_linreg import Table
from tests import shortcuts
from tests.support import TORCHRUN, close, finish, free_port, saved, start

pytestmark = [pytest.mark.slow, pytest.mark.figures]
CHOICES = {
    "solver": ["sgd", "analytic"],
    "loss": ["mse", "huber", "quantile"],
    "penalty": [None, "ridge", "lasso"],
    "formula": [False, True],
    "absorb": [None, "town", "town^side"],
    "split": ["random", "ordered", "group", "time"],
    "folds": [0, 3],
    "weights": [None, "w", "1 / c"],
    "clusters": [None, "shop", "shop,week"],
    "targets": [["y"], ["y", "z"]],
    "ranks": [1, 3],
    "streaming": [False, True],
    "resume": [False, True],
    "given": [None, "test", "val"],
    "time": [False, True, "hac"],
    "instruments": [False, True],
}
PLAIN = {name: values[0] for name, values in CHOICES.items()}
NOT_BUILT = [
    *(
        {"loss": loss, "penalty": each}
        for loss in ("huber", "quantile")
        for each in ("ridge", "lasso")
    ),
    *(
        {"absorb": effects, **other}
        for effects in ("town", "town^side")
        for other in ({"loss": "huber"}, {"loss": "quantile"}, {"folds": 3})
    ),
    *({"instruments": True, "loss": loss} for loss in ("huber", "quantile")),
    *({"instruments": True, "penalty": penalty} for penalty in ("ridge", "lasso")),
    {"instruments": True, "folds": 3},
]
WITHOUT_TERMS = {"bias": "y ~ 1", "effects": "y ~ 1 | town^side"}
ALPHAS = {"ridge": 40.0, "lasso": 0.3}
QUANTILE = 0.71
ROWS = 150
# Rank 1 restarts as a new interpreter, which hashes strings differently from the forked ranks. So
# the ranks disagree if anything relies on the order of a set.
SCRIPT = f"""
import json, os, sys
if os.environ["RANK"] == "1" and "torch" in sys.modules:
    os.execl({sys.executable!r}, {sys.executable!r}, "commands.py")

from lit_linreg.cli import main
from tests.process_group import process_group

with process_group():
    for words in json.load(open("commands.json")):
        main(words)
"""


def table(seed=0):
    """Return the table that every case fits, with two targets and columns for each role."""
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
    return frame.assign(u=u, v=v, e=2 * u + v + 0.5 * noise[0])


def pairs_of(case):
    """Return every pair of a case's (option, value) choices."""
    return set(itertools.combinations([(name, str(value)) for name, value in case.items()], 2))


def covering_cases():
    """Return a few cases that together contain every supported pair of choices.

    They are chosen by greedy set cover from a seeded pool of random cases.
    """
    draw = random.Random(0)
    pool = [{name: draw.choice(values) for name, values in CHOICES.items()} for _ in range(3000)]
    pool = [case for case in pool if not any(each.items() <= case.items() for each in NOT_BUILT)]
    pairs = [pairs_of(case) for case in pool]
    left = set().union(*pairs)
    cases = []
    while left:
        best = max(range(len(pool)), key=lambda place: len(pairs[place] & left))
        cases.append(pool[best])
        left -= pairs[best]
    return cases


CASES = covering_cases()


def data_options(case):
    """Return a case's keyword arguments for `Table`."""
    options = {"split": case["split"], "folds": case["folds"]}
    sides = case["targets"][0] if len(case["targets"]) == 1 else "cbind(y, z)"
    if case["formula"]:
        options["formula"] = f"{sides} ~ a * log(b) + {'diff(c)' if case['time'] else 'c'}"
    elif case["instruments"]:
        options["formula"] = f"{sides} ~ a + b + c"
    else:
        options |= {"target": ",".join(case["targets"]), "features": "a,b,c"}
    if case["instruments"]:
        options["formula"] += " | e ~ u + v"
    given = {
        "absorb": case["absorb"],
        "split_by": {"group": "buyer", "time": "week"}.get(case["split"]),
        "sample_weight": case["weights"],
        "cluster": case["clusters"],
        "time": case["time"] and "day",
        "unit": case["time"] and "firm",
        "memory_mb": case["streaming"] and 0.001,
        "cache_dir": case["streaming"] and "cache",
        "test_path": case["given"] == "test" and "given.parquet",
        "val_path": case["given"] == "val" and "given.parquet",
        "val_fraction": case["given"] == "test" and 0.2,
    }
    return options | {name: value for name, value in given.items() if value}


def commands(case, run):
    """Return the command lines that fit a case into the folder `run`: two if the case resumes."""
    flags = {f"data.{name}": value for name, value in data_options(case).items()}
    flags |= {"model.solver": case["solver"], "model.loss": case["loss"]}
    if case["loss"] == "quantile":
        flags["model.quantile"] = QUANTILE
    if case["time"] == "hac":
        flags |= {"analytic.standard_errors": "hac", "analytic.lags": 2}
    if case["penalty"]:
        flags[f"model.{case['penalty']}"] = ALPHAS[case["penalty"]]
        flags["model.standardize_penalty"] = "false"
    common = ["fit", "--trainer.accelerator=cpu", f"--run_dir={run}"]
    first = [*common, "--data.path=t.parquet", *(f"--{k}={v}" for k, v in flags.items())]
    if not case["resume"]:
        return [first]
    return [
        [*first, "--trainer.max_epochs=2"],
        [*common, f"--ckpt_path={run}", "--trainer.max_epochs=100"],
    ]


def usable_rows(case, frame):
    """Return the rows that a case can use, with the values of the formula's `c` or `diff(c)`."""
    if case["time"] and case["formula"]:
        return frame.assign(c_term=frame.groupby("firm").c.diff()).dropna()
    return frame.assign(c_term=frame.c)


def terms(case, frame):
    """Return a case's design matrix without the constant, built without lit-linreg."""
    if case["formula"]:
        return np.column_stack([frame.a, np.log(frame.b), frame.c_term, frame.a * np.log(frame.b)])
    return frame[["a", "b", "c"]].to_numpy()


def weights(case, frame):
    """Return the sample weight of each row."""
    return frame.eval(case["weights"]).to_numpy() if case["weights"] else np.ones(len(frame))


def huber(x, y, weight):
    """Return the slopes of Huber regression with a fitted scale, found by SciPy's L-BFGS-B."""

    def objective(parameters):
        *coefficients, scale = parameters
        z = (y - x @ coefficients) / scale
        psi = z.clip(-1.35, 1.35)
        gradient = np.r_[-2 * (weight * psi) @ x, weight @ (1 - psi**2)]
        return scale * weight @ (1 + psi * (2 * z - psi)), gradient

    first = np.r_[np.linalg.lstsq(x, y, rcond=None)[0], 1]
    bounds = [(None, None)] * x.shape[1] + [(1e-3, None)]
    return minimize(objective, first, jac=True, bounds=bounds, tol=1e-15).x[1:-1]


def their_weights(case, x, y, weight):
    """Return one target's weights as scikit-learn or SciPy finds them."""
    if case["loss"] == "huber":
        return huber(sm.add_constant(x), y, weight)
    if case["loss"] == "quantile":
        return QuantileRegressor(quantile=QUANTILE, alpha=0).fit(x, y, weight).coef_
    if case["penalty"] == "lasso":
        return Lasso(ALPHAS["lasso"], tol=1e-14, max_iter=10**6).fit(x, y, weight).coef_
    return Ridge(ALPHAS.get(case["penalty"], 0)).fit(x, y, weight).coef_


def check(lit, case, run):
    """Assert that a finished run has the right weights, scores, standard errors and folds.

    The training rows are taken from `Table`, because splitting has tests of its own.
    """
    whole = usable_rows(case, table())
    results = saved(run)
    batches = Table("t.parquet", **data_options(case)).train_dataloader()
    train = whole.iloc[np.concatenate([batch.row for batch in batches])]
    weight = weights(case, train)
    x = terms(case, train)
    y = train[case["targets"]].to_numpy()
    first_stage = train[["e", "u", "v"]].to_numpy()
    if case["absorb"]:
        groups = train.groupby(case["absorb"].split("^")).ngroup()
        dummies = pd.get_dummies(groups).to_numpy(float)
        means = dummies @ ((dummies.T * weight) / (weight @ dummies)[:, None])
        x = x - means @ x
        y = y - means @ y
        first_stage = first_stage - means @ first_stage
    if case["instruments"]:
        regressors = np.column_stack([x, first_stage[:, 1:]])
        fitted = Ridge(0).fit(regressors, first_stage[:, 0], weight).predict(regressors)
        x = np.column_stack([x, fitted])
    expected = [their_weights(case, x, column, weight) for column in y.T]
    close(results["analytic"]["weight"], expected, 1e-5, 1e-6)
    if case["solver"] == "sgd":
        assert results["converged"]
        close(results["sgd"]["weight"], expected, 0, 0.02 if case["loss"] == "quantile" else 2e-3)

    # The scores are those of the predictions, on the rows that were held out.
    split = case["given"] or "test"
    file = "given.parquet" if case["given"] else "t.parquet"
    lit(f"predict --ckpt_path {run} --data.path {file} --output p.parquet")
    lit(f"{'validate' if split == 'val' else 'test'} --ckpt_path {run} --output scores.json")
    scored = pd.read_parquet(file)
    errors = pd.read_parquet("p.parquet").to_numpy() - scored[case["targets"]]
    assert errors.dropna().index.equals(usable_rows(case, scored).index)
    errors = errors.dropna()
    if not case["given"]:
        errors = errors.drop(train.index)
    mse = np.average(errors**2, 0, weights(case, scored.loc[errors.index]))
    close(saved(".", "scores.json")["mse"], mse, 1e-9)
    close(results[case["solver"]][split]["mse"], mse, 1e-9)

    # Standard errors and folds equal those of an uninterrupted run on one rank, in memory.
    simplest = case | {"solver": "analytic", "ranks": 1, "streaming": False, "resume": False}
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.skip_figures(patch.setattr)
        lit("", *commands(simplest, f"{run}_simplest")[0])
    other = saved(f"{run}_simplest")
    assert (results["analytic"]["weight_se"] is None) == bool(case["penalty"])
    assert bool(results["cv"]) == bool(case["folds"])
    has_lags = case["time"] == "hac" and not case["penalty"]
    assert results["analytic"]["lags"] == (2 if has_lags else None)
    for part, field in [("analytic", "weight_se"), ("analytic", "durbin_watson"), ("cv", "mse")]:
        if other[part] and other[part][field] is not None:
            close(results[part][field], np.array(other[part][field], dtype=float), 1e-6)


@pytest.fixture(autouse=True)
def files():
    table().to_parquet("t.parquet", row_group_size=40)
    table(seed=1)[:50].to_parquet("given.parquet", row_group_size=40)


def test_the_cases_cover_every_pair_that_is_built():
    covered = set().union(*map(pairs_of, CASES))
    sizes = [len(values) for values in CHOICES.values()]
    assert len(covered) == sum(a * b for a, b in itertools.combinations(sizes, 2)) - len(NOT_BUILT)


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["ranks"] == 1], ids=lambda case: str(CASES.index(case))
)
def test_on_one_rank(lit, case):
    for words in commands(case, "run"):
        lit("", *words)
    check(lit, case, "run")


def run_on_three_ranks(every):
    """Run all these commands in one launch."""
    Path("commands.json").write_text(json.dumps(every))
    Path("commands.py").write_text(SCRIPT)
    group = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 3"
    finish(start(f"{group} commands.py", TORCHRUN))


@pytest.mark.parametrize("part", range(3))  # One launch for all could outlast its time limit.
def test_on_three_ranks(lit, part):
    on_three = [case for case in CASES if case["ranks"] == 3][part::3]
    cases = {f"run{place}": case for place, case in enumerate(on_three)}
    run_on_three_ranks([words for run, case in cases.items() for words in commands(case, run)])
    for run, case in cases.items():
        assert len(saved(run)["ran_on"]["ranks"]) == 3
        check(lit, case, run)


def test_no_terms_on_three_ranks():
    every = []
    for run, formula in WITHOUT_TERMS.items():
        flags = [f"--data.formula={formula}", "--data.test_fraction=0", f"--run_dir={run}"]
        every.append(["fit", "--trainer.accelerator=cpu", "--data.path=t.parquet", *flags])
    run_on_three_ranks(every)
    whole = table()
    close(saved("bias")["sgd"]["bias"], [whole.y.mean()])
    left = whole.y - whole.groupby(["town", "side"]).y.transform("mean")
    close(saved("effects")["sgd"]["train"]["mse"], [left.pow(2).mean()])


@pytest.mark.parametrize("pair", NOT_BUILT, ids=str)
def test_what_is_not_built_is_refused_before_the_data_is_read(refused, pair):
    Path("t.parquet").write_bytes(b"unreadable")
    message = refused("", *commands(PLAIN | pair, "run")[0])
    for name, value in pair.items():
        assert (value if name in ("loss", "penalty") else name) in message
