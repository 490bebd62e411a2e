"""The callback that works out the analytic solution beside SGD, and says how far apart they are.

Least squares has a closed form. If X has the rows, with a column of ones for the bias, then the
weights w that minimise |X w - y|^2 satisfy the normal equation:

    X'X w = X'y

X'X and X'y are sums over the rows, so one pass gathers them, for any number of rows and on any
number of ranks. The model's `setup` makes that pass, and keeps X'X as a triangular factor.
`solve_reference` then solves the equation without inverting X'X, which would lose digits. The steps
are in `engine/solvers/least_squares.py`. Under a lasso or a robust loss there is no closed form, so
it uses an exact iterative method instead.

SGD minimises the same objective. It uses the same factor to whiten the terms, which affects only
how fast it converges: its gradients come from the rows, and it never sees this solution. The *gap*
between the two is

    (SGD's objective - the analytic objective) / the objective of predicting a constant

which for least squares is the R2 that SGD still lacks. It is 0 when they agree.
"""

import time
from dataclasses import replace
from typing import Any, Literal

from lightning import Callback, LightningModule, Trainer

from lit_linreg.engine.build_results import build_results
from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.report.coefficients import largest_terms
from lit_linreg.engine.report.tensorboard import log10_gap
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.problem import Fit, ReferenceSolution
from lit_linreg.engine.solvers.solve import excess, solve_reference
from lit_linreg.engine.stats.convergence import HistoryEntry
from lit_linreg.engine.stats.diagnostics.checks import InfluenceOption
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis, parse_hypotheses
from lit_linreg.engine.stats.inference.kinds import KINDS, parse_kind, resolve_kind
from lit_linreg.engine.stats.inference.newey_west import automatic_lags
from lit_linreg.errors import InputError, Note, printable, warn_of
from lit_linreg.model import LinearRegression
from lit_linreg.training import option_checks
from lit_linreg.training.devices import ran_on
from lit_linreg.training.epoch_log import log_epoch
from lit_linreg.training.run import Run
from lit_linreg.training.spawn import SpawnResult
from lit_linreg.training.user_module import UserModuleRun

MAX_LOGGED_WEIGHTS = 20


class AnalyticSolution(Callback):
    """Solves least squares, compares SGD with it each epoch, and leaves `results` at the end.

    It judges `LinearRegression`, or any other module whose `forward` is affine. It never changes
    the weights, so they are the same without it. At the end it gives a `LinearRegression` the
    results, which the model needs for prediction intervals, and to turn a predicted log(y) into y.

    Args:
        standard_errors: `classical`, `hc0`, `hc1`, `hc2`, `hc3`, `cluster` or `hac` (Newey-West),
            in any letter case. `auto` is `cluster` where the data has clusters, and else
            `classical`.
        test: Linear hypotheses about the coefficients, such as `a = b = 0` or `a + 2*b = 1`, with
            `;` between several.
        influence: `auto` finds the most influential rows where rows x terms^2 is at most 1e10.
            `true` always does, and writes influence.csv. It is for plain least squares only.
        lags: For `hac`, over how many periods the noise may be correlated. `auto` is
            4 (T / 100)^(2/9), rounded down, for T periods.
    """

    def __init__(
        self,
        standard_errors: str = "auto",
        test: str | None = None,
        influence: InfluenceOption = "auto",
        lags: int | Literal["auto"] = "auto",
    ) -> None:
        option_checks.check_analytic_values(test, influence)
        self.standard_errors = parse_kind(standard_errors)
        option_checks.check_lags(lags, self.standard_errors)
        self.lags = lags
        self.test = test
        self.influence = influence
        self._run: Run | UserModuleRun | None = None
        self._solution: ReferenceSolution | None = None
        self._results: Results | None = None
        self._hypotheses: list[Hypothesis] = []
        self._history: list[HistoryEntry] = []
        self._logged_terms: dict[str, int] = {}
        self._further_notes: list[Note] = []
        self._start_time = 0.0
        self._resumed_epochs = 0
        self._spawn_result: SpawnResult[Results] = SpawnResult()

    # ---- Solve, compare after each epoch, and report

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Solve the problem exactly, before SGD takes its first step."""
        run = self._watch(trainer, pl_module)
        # With solver="analytic", the model has made this same call already.
        self._solution = run.solution or solve_reference(run.problem, run.data.train)
        self._logged_terms = self._choose_logged_terms(self._solution.fit)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Measure the gap of the starting weights, unless the run is resumed."""
        if not self._history:
            self._measure_gap(self.run.current_fit())

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Compare SGD's weights with the solution, and log how far apart they are."""
        assert self._solution is not None
        fit = self.run.current_fit()
        gap = self._measure_gap(fit)
        log_epoch(
            pl_module,
            monitored={"analytic/gap": gap},
            others={
                "analytic/log10_gap": log10_gap(gap),
                "analytic/loss": float(self._solution.objective.mean()),
                "analytic/coefficient_gap": self.run.problem.coefficient_gap(
                    fit, self._solution.fit
                ),
                **self._weights_to_log(fit),
            },
        )

    def _measure_gap(self, fit: Fit) -> float:
        """Return the gap of `fit` for its worst target, and add it to the history."""
        assert self._solution is not None
        above_minimum = excess(self.run.problem, self.run.data.train, self._solution, fit)
        gap = self._solution.gap(above_minimum)
        first_weight = float(fit.weight[0, 0]) if fit.weight.numel() else 0.0
        entry = HistoryEntry(gap=gap, weight=first_weight, bias=float(fit.bias[0]))
        self._history.append(entry)
        return gap

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Build the `results`: scores, standard errors, and whether SGD has converged."""
        assert self._solution is not None
        data = self.run.data
        kind = resolve_kind(self.standard_errors, has_clusters=bool(data.provenance.clusters))
        lags = None
        if KINDS[kind].needs_time:
            periods = data.provenance.periods
            lags = automatic_lags(periods) if self.lags == "auto" else int(self.lags)
        with offloading(data.train.ranks):
            results, uncertainty = build_results(
                data,
                self.run.problem,
                self._solution,
                kind=kind,
                training=self.run.training(self._history),
                hypotheses=self._hypotheses,
                influence=self.influence if data.has_row_numbers else False,
                lags=lags,
            )
        passes = max(1, len(self._history) - 1 - self._resumed_epochs)
        seconds = time.perf_counter() - self._start_time
        self._results = replace(
            results,
            notes=[*self._further_notes, *results.notes],
            ran_on=ran_on(trainer, seconds=seconds, rows=passes * data.sizes["train"]),
        )
        self._spawn_result.send(trainer, self._results)
        if isinstance(pl_module, LinearRegression):
            pl_module.record.add_results(self._results, uncertainty)  # The model will warn.
        elif trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn_of(self._results.notes)

    @property
    def results(self) -> Results:
        """The results of the last fit. A `LinearRegression` also has them, as `model.results`."""
        self._results = self._spawn_result.receive() or self._results
        if self._results is None:
            raise InputError("There are no results until a fit has ended.")
        return self._results

    # ---- Bookkeeping

    @property
    def run(self) -> Run | UserModuleRun:
        """The fit that is under way, with its `data`, its `problem` and its current weights."""
        if self._run is None:
            raise InputError("List AnalyticSolution() before the callbacks that use its results.")
        return self._run

    def add_notes(self, notes: list[Note]) -> None:
        """Add notes to the results of every later fit, such as why a GPU could not be used."""
        self._further_notes += notes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Refuse options that cannot be met, before any row is read, and forget an earlier fit."""
        if stage != "fit":
            return
        option_checks.check_analytic_options(
            trainer,
            hparams=pl_module.hparams if isinstance(pl_module, LinearRegression) else {},
            standard_errors=self.standard_errors,
            test=self.test,
            influence=self.influence,
        )
        self._results = None
        self._history = []
        self._start_time = time.perf_counter()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._run = None

    def state_dict(self) -> dict[str, Any]:
        return {"history": [list(entry) for entry in self._history]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = [HistoryEntry(*entry) for entry in state_dict["history"]]

    def _watch(self, trainer: Trainer, module: LightningModule) -> Run | UserModuleRun:
        """Start following the module's fit, and check our options against its data."""
        run = module.run if isinstance(module, LinearRegression) else UserModuleRun(module, trainer)
        self._run = run
        self._resumed_epochs = max(0, len(self._history) - 1)
        option_checks.check_analytic_data(run.data, self.standard_errors, self.influence)
        schema = run.data.schema
        can_test_bias = run.problem.bias and not schema.absorbed
        self._hypotheses = parse_hypotheses(self.test or "", schema, can_test_bias)
        return run

    def _weights_to_log(self, fit: Fit) -> dict[str, float]:
        """Return the first target's bias and a few weights, by the names to log them under."""
        schema = self.run.data.schema
        target = "" if len(schema.targets) == 1 else f"/{schema.targets[0]}"
        values = {}
        if self.run.problem.bias:
            values[printable(f"bias{target}")] = float(fit.bias[0])
        for term, index in self._logged_terms.items():
            values[printable(f"weight{target}/{term}")] = float(fit.weight[0, index])
        return values

    def _choose_logged_terms(self, solution: Fit) -> dict[str, int]:
        """Return the indices, by name, of the first few terms, or of a wide fit's largest."""
        schema = self.run.data.schema
        indices = list(range(min(MAX_LOGGED_WEIGHTS, schema.width)))
        if schema.is_wide:
            sizes = solution.weight[0] * self.run.problem.moments.x_spread
            indices = largest_terms(sizes.numpy(), MAX_LOGGED_WEIGHTS).tolist()
        terms = schema.terms
        return {terms[index]: index for index in indices}


def analytic_solution(trainer: Trainer, needed_by: Callback) -> AnalyticSolution:
    """Return the Trainer's `AnalyticSolution`, which must be listed before `needed_by`."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for callback in callbacks[: callbacks.index(needed_by)]:
        if isinstance(callback, AnalyticSolution):
            return callback
    name = type(needed_by).__name__
    raise InputError(f"{name} needs AnalyticSolution() before it among the callbacks.")


def our_model(module: LightningModule) -> LinearRegression:
    """Return `module` as a `LinearRegression`, for a callback that cannot work with any other."""
    if not isinstance(module, LinearRegression):
        raise InputError(f"This callback needs a LinearRegression, not a {type(module).__name__}.")
    return module
