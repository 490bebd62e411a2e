"""Ridge on wide and sparse data: its speed beside scikit-learn, SGD's epochs, and its scaling."""

import sys
import tempfile
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import torch
from scipy import sparse
from sklearn.linear_model import Ridge, RidgeCV

import lit_linreg
from benchmarks import commands, wide_data
from benchmarks.measuring import Setting, check_agreement, print_head, print_row, time_and_memory
from lit_linreg import solve
from lit_linreg.api.solve import VERY_SPARSE_GAP
from lit_linreg.engine.linalg.rows import MAX_DENSE_TERMS

SOLVERS = ("analytic", "sgd")
# `solve` aims at this gap, so a peer gets the loosest of the tolerances that takes it there too.
AIMED_GAP = 1e-13
TOLERANCES = 10 ** -np.arange(4, 14, 0.5)
# Of scikit-learn's other solvers, only `sag` fits an intercept to sparse data, and far more slowly.
PEER_SOLVERS = ("sparse_cg", "lsqr")
SOLVE_SCRIPT = """
import pathlib, time, numpy, scipy.sparse
from lit_linreg import solve
x = scipy.sparse.load_npz("x.npz")
start = time.perf_counter()
solve(x, numpy.load("y.npy"), ridge="auto")
pathlib.Path("seconds.txt").write_text(str(time.perf_counter() - start))
"""


def sparse_sets(setting: Setting) -> Iterator[tuple[str, sparse.csr_array, np.ndarray]]:
    """Yield the name, with the shape, and the x and y of each of five sparse data sets."""

    def text(rows: int, terms: int, **options: float) -> wide_data.SparseData:
        return wide_data.text(setting.rows(rows), setting.rows(terms, fewest=10_000), **options)

    def first_rows(make: Callable[[], wide_data.SparseData]) -> wide_data.SparseData:
        x, y = make()
        rows = setting.rows(len(y))
        return x[:rows], y[:rows]

    makers = [
        ("text", partial(text, 20_000, 100_000)),
        ("text, little noise", partial(text, 20_000, 100_000, noise=0.05)),
        ("text", partial(text, 100_000, 1_000_000)),
        ("InstEval, one-hot", partial(first_rows, wide_data.inst_eval)),
        ("movielens, with crosses", partial(first_rows, wide_data.movielens)),
    ]
    for name, make in makers:
        x, y = make()
        yield f"{name}, {x.shape[0]:,} x {x.shape[1]:,}", x, y


@dataclass(frozen=True)
class SparseRidge:
    """A ridge problem, which scikit-learn solves and on which any weights can be judged."""

    x: sparse.csr_array
    y: np.ndarray
    alpha: float

    def peer_weight(self, solver: str, tolerance: float) -> np.ndarray:
        """Return the weights that scikit-learn's `Ridge` finds."""
        return Ridge(self.alpha, solver=solver, tol=tolerance).fit(self.x, self.y).coef_

    def gap(self, weight: np.ndarray) -> float:
        """Return the excess objective of `weight`, as a share of the target's sum of squares."""
        change = weight - self._best_weight
        excess = (self.x @ change).var() + self.alpha * (change @ change) / len(self.y)
        return float(excess / self.y.var())

    def loosest_tolerance(self, solver: str, gap: float) -> float:
        """Return the loosest tolerance at which `solver` reaches the gap, or else the tightest."""

        def arrives(tolerance: float) -> bool:
            return self.gap(self.peer_weight(solver, tolerance)) <= gap

        return TOLERANCES[bisect_left(TOLERANCES[:-1], True, key=arrives)]

    @cached_property
    def _best_weight(self) -> np.ndarray:
        return self.peer_weight("lsqr", tolerance=1e-14)


def beside_scikit_learn(setting: Setting) -> None:
    """Time `solve` at the alpha that `auto` picks, and scikit-learn's best solver there.

    With few terms `solve` goes on to a smaller gap, so the peer is timed to both gaps.
    """
    peer_columns = ["scikit-learn", "its solver", "its `tol`", "its time over ours"]
    print_head("seconds", "alpha", "gap", "`solve`", *peer_columns, "`solve` with `auto`")
    for name, x, y in sparse_sets(setting):
        ours_x = x if setting.device.type == "cpu" else as_tensor(x).to(setting.device)
        searching, solution = setting.timed(partial(solve, ours_x, y, ridge="auto"))
        problem = SparseRidge(x=x, y=y, alpha=float(solution.ridge))
        solve_there = partial(solve, ours_x, y, ridge=problem.alpha)
        our_gap = problem.gap(solve_there().weight[0].numpy())
        for gap in [AIMED_GAP] if x.shape[1] > MAX_DENSE_TERMS else [AIMED_GAP, VERY_SPARSE_GAP]:
            if not our_gap <= gap:
                raise SystemExit(f"On {name}, `solve` leaves a gap of {our_gap:.1e}.")
            peers = [(solver, problem.loosest_tolerance(solver, gap)) for solver in PEER_SOLVERS]
            works = [partial(problem.peer_weight, *peer) for peer in peers]
            ours, *theirs = setting.timed_in_turns([solve_there, *works], rounds=5)
            best, (solver, tolerance) = min(zip(theirs, peers, strict=True))
            peer_cells = [best, f"`{solver}`", f"{tolerance:.0e}", best / ours]
            print_row([name, problem.alpha, f"{gap:.0e}", ours, *peer_cells, searching])


def as_tensor(x: sparse.csr_array) -> torch.Tensor:
    """Return the same matrix as a sparse tensor, which can move to a GPU."""
    return torch.sparse_csr_tensor(x.indptr, x.indices, x.data, size=x.shape)


def sgd_epochs(setting: Setting) -> None:
    """Print the epochs that SGD needs at the alpha that `auto` picks, and a whole fit's seconds."""
    print_head("SGD", "alpha", "epochs", "gap", "converged", "seconds of `fit`")
    options = {"ridge": "auto", "solver": "sgd", "accelerator": setting.device.type}
    for name, x, y in sparse_sets(setting):
        seconds, model = setting.timed(partial(lit_linreg.fit, x, y, **options), budget=0)
        results = model.results
        outcome = [results.sgd.epochs, f"{results.gap:.0e}", "yes" if results.converged else "no"]
        print_row([name, float(results.ridge[0]), *outcome, seconds])


def few_dense_rows(setting: Setting) -> None:
    """Time the kernel form on each side of 5,000 terms, beside `Ridge` and `RidgeCV`."""
    print_head("seconds", "`solve`", "`Ridge`", "with `auto`", "`RidgeCV`, 17 alphas", "`fit`")
    alphas = np.logspace(-2, 6, 17)
    for terms in (4096, 8192):
        x, y = wide_data.activations(setting.rows(1000, fewest=100), terms)
        ours_x = torch.from_numpy(x).to(setting.device)
        solution = solve(ours_x, y, ridge="auto")
        alpha = float(solution.ridge)
        check_agreement("Ridge", Ridge(alpha).fit(x, y).coef_, solution.weight.numpy(), 1e-8)
        works = [
            partial(solve, ours_x, y, ridge=alpha),
            partial(Ridge(alpha).fit, x, y),
            partial(solve, ours_x, y, ridge="auto"),
            partial(RidgeCV(alphas).fit, x, y),
            partial(lit_linreg.fit, x, y, ridge=alpha, accelerator=setting.device.type),
        ]
        print_row([f"{len(x):,} x {terms:,}", *setting.timed_in_turns(works)])


def at_a_million(setting: Setting) -> None:
    """Measure `ridge auto` on a million rows of 50 entries among a million terms, and on a tenth.

    The tenth is taken of both the rows and the terms, and then of the rows alone.
    `solve` is timed by itself, and the commands from start to exit. The memory is that of the whole
    process, with its copy of the data.
    """
    print_head("50 entries a row", "seconds", "GB", "epochs")
    largest = setting.rows(1_000_000, fewest=60_000)
    tenth = largest // 10
    for rows, terms in [(tenth, tenth), (tenth, largest), (largest, largest)]:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            flags = write_scattered(folder, rows=rows, terms=terms)
            shape = f"{rows:,} x {terms:,}"
            _, memory = time_and_memory([sys.executable, "-c", SOLVE_SCRIPT], folder)
            seconds = float((folder / "seconds.txt").read_text())
            print_row([f"{shape}, `solve`", seconds, memory, "-"])
            for solver in SOLVERS:
                line = f"{flags} --model.solver {solver}"
                seconds, memory, results = commands.fit(setting, folder, line)
                epochs = results["sgd"]["epochs"] if results["sgd"] else "-"
                print_row([f"{shape}, command, {solver}", seconds, memory, epochs])


def second_process(setting: Setting) -> None:
    """Time whole commands on the largest set of `at_a_million`, with one process and with two."""
    size = setting.rows(1_000_000, fewest=6000)
    print_head(f"seconds, {size:,} x {size:,}", "one process", "two", "times as fast")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        flags = write_scattered(folder, rows=size, terms=size)
        for solver in SOLVERS:
            line = f"{flags} --model.solver {solver} --trainer.devices"
            one_seconds, _, one = commands.fit(setting, folder, f"{line} 1")
            two_seconds, _, two = commands.fit(setting, folder, f"{line} 2")
            errors = [each[solver]["train"]["mse"] for each in (two, one)]
            check_agreement("two processes", *errors, tolerance=1e-5)
            print_row([solver, one_seconds, two_seconds, one_seconds / two_seconds])


def write_scattered(folder: Path, rows: int, terms: int) -> str:
    """Save a data set of this shape in `folder`, and return the flags that fit it."""
    x, y = wide_data.scattered(rows=rows, terms=terms)
    sparse.save_npz(folder / "x.npz", x, compressed=False)
    np.save(folder / "y.npy", y)
    return "--data.path x.npz --data.target y.npy --model.ridge auto"
