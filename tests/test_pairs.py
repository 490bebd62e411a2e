"""Every pair of options gives the right answer, or is refused by name.

tests/pairs/choices.py lists the options, and is where a new one is added.
"""

import itertools
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

from lit_linreg import InputError, LinearRegression, Table
from lit_linreg.engine.report.folder import REPLACEMENT
from tests import shortcuts
from tests.pairs import answers
from tests.pairs.choices import (
    CHOICES,
    NOT_BUILT,
    NOT_FOR_THIS_DATA,
    NPZ,
    PLAIN,
    REFUSED,
    WIDE,
    covering_cases,
    pairs_of,
    plainest_case,
)
from tests.pairs.commands import (
    ALPHAS,
    LAGS,
    commands,
    data_file,
    data_options,
    given_table,
    location,
    table,
    write_data,
)
from tests.support import ROOT, TORCHRUN, close, finish, free_port, saved, start

pytestmark = [
    pytest.mark.slow,
    pytest.mark.figures,
    pytest.mark.filterwarnings("ignore::lit_linreg.FitWarning"),
]
CASES = covering_cases()
WITHOUT_TERMS = {"bias": "y ~ 1", "effects": "y ~ 1 | town^side"}
# Rank 1 restarts as a new interpreter, which hashes strings differently from the forked ranks. So
# the ranks disagree if anything relies on the order of a set.
SCRIPT = f"""
import glob, json, os, sys
if os.environ["RANK"] == "1" and "torch" in sys.modules:
    os.execl({sys.executable!r}, {sys.executable!r}, "commands.py")

from lit_linreg.cli import main
from tests.process_group import process_group

with process_group():
    for words in json.load(open("commands.json")):
        main(words)
        assert not glob.glob("*/run/{REPLACEMENT}"), "a rank is ahead of --overwrite"
"""


def prepare(case, folder):
    """Write a case's data into `folder`, and an earlier run if the case overwrites one."""
    write_data(case, folder)
    if case["overwrite"]:
        shutil.copytree(ROOT / "tests/formats/2/effects", f"{folder}/run")


def is_valid(covariance):
    """Return whether no combination has a negative variance, which two-way clusters can give."""
    eigenvalues = np.linalg.eigvalsh(covariance)
    return eigenvalues[0] > -1e-10 * eigenvalues[-1]


class FinishedRun:
    """A case that has been fitted into `folder`/run, and the checks of what that run holds.

    The training rows are taken from `Table`, and an `auto` alpha from the run, because the split
    and the search for an alpha have tests of their own.
    """

    def __init__(self, lit, case, folder):
        self.lit = lit
        self.case = case
        self.folder = folder
        self.run = location(case, f"{folder}/run")
        self.results = saved(f"{folder}/run")
        self.model = LinearRegression.load_from_checkpoint(self.run)
        self.whole = answers.with_lags(case, table())
        self.train = self.whole.iloc[self._training_positions()]
        self.rows = answers.Training.of(case, self.train, self.terms(self.train))
        alphas = [ALPHAS.get(case["penalty"], 0)] * self.rows.y.shape[1]
        if case["penalty"] == "ridge auto":
            alphas = self.results["ridge"]
        self.slopes = answers.slopes(case, self.rows, alphas)
        self.is_least_squares = case["loss"] == "mse" and not case["penalty"]

    def _training_positions(self):
        # The split does not depend on the terms, and without a model a Table refuses a wide one.
        narrow = {"wide spark": "columns", "wide npz": "npz", "crosses": "columns"}
        case = self.case | {"features": narrow.get(self.case["features"], self.case["features"])}
        write_data(case, f"{self.folder}/narrow")
        batches = Table(**data_options(case, f"{self.folder}/narrow")).train_dataloader()
        return np.concatenate([batch.row for batch in batches])

    def terms(self, frame):
        """Return the design matrix of `frame`, with its columns in the run's order."""
        x = answers.terms(self.case, frame, self.train)
        assert sorted(x) == sorted(self.results["terms"])
        return x[self.results["terms"]]

    def predictions(self, frame):
        """Return what the run's own weights predict, with effects that are found here."""
        fit = self.results[self.case["solver"]]
        weight = np.transpose(fit["weight"])
        rest = self.rows.y - self.rows.x @ weight
        # The bias is the average effect, so we add only each effect's distance from that average.
        effects = self.rows.effects(rest) - np.average(rest, 0, self.rows.weight)
        of_terms = self.terms(frame).to_numpy() @ weight + fit["bias"]
        return of_terms + answers.constants(self.case, frame) @ effects

    def covariances(self):
        """Return the covariance of [constants, terms] for each target of least squares."""
        residuals = self.rows.demeaned(self.rows.y - self.rows.x @ self.slopes.T)
        return [answers.covariance(self.case, self.rows, each) for each in residuals.T]

    def check(self):
        """Make every check."""
        self.check_weights()
        self.check_predictions_and_scores()
        self.check_standard_errors()
        self.check_against_the_simplest_run()
        self.check_residuals()
        self.check_marginal_effects()
        self.check_intervals_for_the_mean()
        # The earlier run of a case that overwrites had this file.
        assert Path(self.folder, "run/effects.csv").exists() == bool(self.case["absorb"])

    def check_weights(self):
        analytic = self.results["analytic"]
        if self.case["features"] in WIDE:
            # A wide fit promises a gap of 1e-13, which with its penalty bounds the weights.
            squares = self.rows.weight @ self.rows.demeaned(self.rows.y) ** 2
            distances = np.linalg.norm(analytic["weight"] - self.slopes, axis=1)
            assert all(distances**2 <= 1e-13 * squares / self.results["ridge"])
        else:
            close(analytic["weight"], self.slopes, 1e-5, 1e-6)
        if self.case["loss"] == "mse":
            rest = self.rows.y - self.rows.x @ np.transpose(analytic["weight"])
            close(analytic["bias"], np.average(rest, 0, self.rows.weight), 0, 1e-9)
        if self.case["solver"] == "sgd":
            assert self.results["converged"]
            tolerance = 0.02 if self.case["loss"] == "quantile" else 2e-3
            close(self.results["sgd"]["weight"], self.slopes, 0, tolerance)

    def check_predictions_and_scores(self):
        case = self.case
        split = case["given"] or "test"
        frame = given_table() if case["given"] else table()
        file = data_file(case, self.folder, "given" if case["given"] else "t")
        command = "validate" if split == "val" else "test"
        self.lit(f"predict --ckpt_path {self.run} --data.path {file} --output p.parquet")
        self.lit(f"{command} --ckpt_path {self.run} --output {location(case, 'scores.json')}")

        usable = answers.with_lags(case, frame)
        written = pd.read_parquet("p.parquet").dropna()
        assert written.index.equals(usable.index)
        expected = self.predictions(usable)
        close(written[[f"predicted_{name}" for name in self.results["targets"]]], expected, 0, 1e-8)

        is_scored = (
            np.full(len(usable), True) if case["given"] else ~usable.index.isin(self.train.index)
        )
        weight = is_scored * answers.sample_weights(case, usable)
        scores = {"mse": np.average((answers.targets(case, usable) - expected) ** 2, 0, weight)}
        if case["target"] == "grade":
            predicted = np.array(["high", "low", "middle"])[expected.argmax(1)]
            assert list(written.iloc[:, 0]) == list(predicted)
            scores["accuracy"] = np.average(predicted == usable.grade, weights=weight)
        for name, score in scores.items():
            close(saved(".", "scores.json")[name], score, 1e-9)
            close(self.results[case["solver"]][split][name], score, 1e-9)

    def check_standard_errors(self):
        analytic = self.results["analytic"]
        has_lags = self.case["errors"] == "hac" and not self.case["penalty"]
        assert analytic["lags"] == (LAGS if has_lags else None)
        assert (analytic["weight_se"] is None) == bool(self.case["penalty"])
        loaded = pd.DataFrame(self.model.results.bse).loc[self.results["terms"]].T
        if self.case["penalty"]:
            assert loaded.isna().all(axis=None)
            return
        close(loaded, np.array(analytic["weight_se"], dtype=float))
        if self.is_least_squares:
            variances = [np.diag(each)[-loaded.shape[1] :] for each in self.covariances()]
            close(loaded, np.sqrt(variances), 1e-7)

    def check_against_the_simplest_run(self):
        """Compare what has no answer here with an uninterrupted run on one rank, in memory."""
        case = self.case
        assert bool(self.results["cv"]) == bool(case["folds"])
        plain = ("solver", "ranks", "streaming", "resume", "urls", "overwrite")
        simplest = case | {name: PLAIN[name] for name in plain}
        if simplest == case:
            return
        with pytest.MonkeyPatch.context() as patch:
            shortcuts.skip_figures(patch.setattr)
            self.lit("", *commands(simplest, self.folder, run="simplest")[0])
        other = saved(f"{self.folder}/simplest")
        close(self.results["ridge"], other["ridge"], 1e-6)
        for part, field in [
            ("analytic", "weight_se"),
            ("analytic", "durbin_watson"),
            ("cv", "mse"),
        ]:
            if other[part] and other[part][field] is not None:
                close(self.results[part][field], np.array(other[part][field], dtype=float), 1e-6)

    def check_residuals(self):
        file = data_file(self.case, self.folder)
        if self.case["features"] in NPZ:
            folder = Path(self.folder)
            residuals = self.model.residuals(
                (scipy.sparse.load_npz(folder / "t.npz"), np.load(folder / "y.npy"))
            )
        else:
            residuals = self.model.residuals(file)
        expected = answers.targets(self.case, self.whole) - self.predictions(self.whole)
        close(pd.DataFrame(residuals).dropna(), expected, 0, 1e-8)

    def check_marginal_effects(self):
        """Compare the mean slope by the column `b` with a central difference."""
        file = data_file(self.case, self.folder)
        if self.case["features"] in WIDE:
            with pytest.raises(InputError, match="5,000"):
                self.model.marginal_effects(file)
            return
        effects = self.model.marginal_effects(file)
        name = "x1" if self.case["features"] in NPZ else "b"
        effects = effects[effects.index.get_level_values(-1) == name]
        above, below = (self.whole.assign(b=self.whole.b + step) for step in (1e-5, -1e-5))
        contrast = (self.terms(above) - self.terms(below)).mean().to_numpy() / 2e-5
        close(effects.estimate, self.slopes @ contrast, 1e-5, 1e-6)
        if self.is_least_squares:
            contrast = np.r_[np.zeros(self.rows.constants.shape[1]), contrast]
            variances = [
                contrast @ each @ contrast if is_valid(each) else np.nan
                for each in self.covariances()
            ]
            close(effects.se, np.sqrt(variances), 1e-6)

    def check_intervals_for_the_mean(self):
        case = self.case
        file = data_file(case, self.folder)
        command = f"predict --ckpt_path {self.run} --data.path {file} --output means.parquet"
        command += " --interval 0.9 --interval_for mean"
        if not self.is_least_squares or case["absorb"] or case["target"] == "grade":
            assert "--interval" in self.lit(command, status=2).err
            return
        if not all(map(is_valid, self.covariances())):
            assert "negative" in self.lit(command, status=2).err
            return
        self.lit(command)
        written = pd.read_parquet("means.parquet").dropna()
        x = np.column_stack([np.ones(len(self.whole)), self.terms(self.whole)])
        coefficients = np.c_[self.results["analytic"]["bias"], self.slopes]
        t = scipy.stats.t.ppf(0.95, answers.degrees_of_freedom(case, self.rows))
        by_target = zip(self.results["targets"], coefficients, self.covariances(), strict=True)
        for name, target_coefficients, covariance in by_target:
            mean = x @ target_coefficients
            half_width = t * np.sqrt(((x @ covariance) * x).sum(1))
            close(written[f"lower_{name}"], mean - half_width, 0, 1e-7)
            close(written[f"upper_{name}"], mean + half_width, 0, 1e-7)


def test_the_cases_cover_every_pair_that_is_not_refused():
    covered = set().union(*map(pairs_of, CASES))
    sizes = [len(values) for values in CHOICES.values()]
    assert covered.isdisjoint(REFUSED)
    assert len(covered | REFUSED) == sum(a * b for a, b in itertools.combinations(sizes, 2))


@pytest.mark.parametrize(
    "case", [case for case in CASES if case["ranks"] == 1], ids=lambda case: str(CASES.index(case))
)
def test_on_one_rank(lit, case):
    prepare(case, "case")
    for words in commands(case, "case"):
        lit("", *words)
    FinishedRun(lit, case, "case").check()


def run_on_three_ranks(every):
    """Run all these commands in one launch."""
    Path("commands.json").write_text(json.dumps(every))
    Path("commands.py").write_text(SCRIPT)
    group = f"--master-addr 127.0.0.1 --master-port {free_port()} --nproc-per-node 3"
    finish(start(f"{group} commands.py", TORCHRUN))


@pytest.mark.parametrize("part", range(2))  # One launch for all could outlast its time limit.
def test_on_three_ranks(lit, part):
    on_three = [case for case in CASES if case["ranks"] == 3][part::2]
    cases = {f"case{CASES.index(case)}": case for case in on_three}
    for folder, case in cases.items():
        prepare(case, folder)
    run_on_three_ranks([words for name, case in cases.items() for words in commands(case, name)])
    for folder, case in cases.items():
        assert len(saved(f"{folder}/run")["ran_on"]["ranks"]) == 3
        FinishedRun(lit, case, folder).check()


def test_no_terms_on_three_ranks():
    whole = table()
    whole.to_parquet("t.parquet", row_group_size=40)
    every = []
    for run, formula in WITHOUT_TERMS.items():
        flags = [f"--data.formula={formula}", "--data.test_fraction=0", f"--run_dir={run}"]
        every.append(["fit", "--trainer.accelerator=cpu", "--data.path=t.parquet", *flags])
    run_on_three_ranks(every)
    close(saved("bias")["sgd"]["bias"], [whole.y.mean()])
    left = whole.y - whole.groupby(["town", "side"]).y.transform("mean")
    close(saved("effects")["sgd"]["train"]["mse"], [left.pow(2).mean()])


def assert_refused(refused, case, words):
    message = refused("", *commands(case, "case")[0])
    assert [word for word in words if word not in message.lower()] == [], message


@pytest.mark.parametrize(("pair", "words"), NOT_BUILT, ids=str)
def test_what_is_not_built_is_refused_before_the_data_is_read(refused, pair, words):
    Path("case").mkdir()
    for name in ("t.parquet", "given.parquet", "t.npz", "given.npz", "y.npy"):
        Path("case", name).write_bytes(b"unreadable")
    assert_refused(refused, plainest_case(pair), words)


@pytest.mark.parametrize(("pair", "words"), NOT_FOR_THIS_DATA, ids=str)
def test_what_the_data_rules_out_is_refused(refused, pair, words):
    case = plainest_case(pair)
    write_data(case, "case")
    assert_refused(refused, case, words)
