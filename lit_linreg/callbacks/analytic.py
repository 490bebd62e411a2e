"""The analytic solution, beside SGD."""

import time
from dataclasses import replace
from typing import Any, Literal, get_args

from lightning import Callback, LightningModule, Trainer

from lit_linreg.engine.conclude import conclude
from lit_linreg.engine.report.tensorboard import log10_gap
from lit_linreg.engine.results import Results
from lit_linreg.engine.solvers.solve import excess
from lit_linreg.engine.stats.inference.covariance import Kind
from lit_linreg.engine.stats.inference.hypotheses import Hypothesis, parse_hypotheses
from lit_linreg.errors import InputError, Note, listing, printable, warn_of
from lit_linreg.model import LinearRegression
from lit_linreg.training.devices import ran_on
from lit_linreg.training.evaluation import log_epoch
from lit_linreg.training.run import Run
from lit_linreg.training.setup import will_absorb
from lit_linreg.training.spawn import SpawnResult
from lit_linreg.training.user_module import ForeignRun

MAX_LOGGED_WEIGHTS = 20


class AnalyticSolution(Callback):
    """Solves least squares, compares SGD with it each epoch, and leaves `results` at the end.

    It judges `LinearRegression`, or any other module whose `forward` is affine. It only reads the
    module: the trained weights are the same without it.

    Args:
        standard_errors: `auto` is `cluster` where the data has clusters, and else `classical`.
        test: Linear hypotheses about the coefficients, such as `a = b = 0` or `a + 2*b = 1`, with
            `;` between several.
        influence: `auto` finds the most influential rows where rows x terms^2 is at most 1e10.
            `true` always does, and writes influence.csv. For plain least squares only.
    """

    def __init__(
        self,
        standard_errors: Literal["auto", "classical", "hc1", "hc3", "cluster"] = "auto",
        test: str | None = None,
        influence: Literal["auto"] | bool = "auto",
    ) -> None:
        if standard_errors not in (kinds := ("auto", *get_args(Kind))):
            raise InputError(f"--analytic.standard_errors must be one of {listing(kinds)}.")
        if test is not None and not isinstance(test, str):
            raise InputError("--analytic.test must be text, with ; between several hypotheses.")
        if influence != "auto" and not isinstance(influence, bool):
            raise InputError("--analytic.influence must be auto, true or false.")
        self.standard_errors = standard_errors
        self.test = test
        self.influence = influence
        self._hypotheses: list[Hypothesis] = []
        self._run: Run | ForeignRun | None = None
        self._results: Results | None = None
        self._from_ranks: SpawnResult[Results] = SpawnResult()
        self._history: list[list[float]] = []  # the gap, and the first weight and bias
        self._further_notes: list[Note] = []
        self._started = 0.0
        self._first_epoch = 0

    @property
    def results(self) -> Results:
        """Of the last fit. A `LinearRegression` has them too."""
        self._results = self._from_ranks.receive() or self._results
        if self._results is None:
            raise InputError("There are no results until a fit has ended.")
        return self._results

    @property
    def run(self) -> Run | ForeignRun:
        """The fit that is being watched."""
        if self._run is None:
            raise InputError("List AnalyticSolution() before the callbacks that use its work.")
        return self._run

    def add_notes(self, notes: list[Note]) -> None:
        """For the results of every fit, from whoever set up the Trainer."""
        self._further_notes += notes

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._refuse_unmet_options(pl_module)
            self._refuse_beside_effects(trainer)
            self._results = None
            self._history = []
            self._started = time.perf_counter()

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if isinstance(pl_module, LinearRegression):
            self._run = pl_module.run
        else:
            self._run = ForeignRun(pl_module, trainer)
        self._first_epoch = max(0, len(self._history) - 1)
        if self.standard_errors == "cluster" and not self._has_clusters:
            raise InputError(
                "--analytic.standard_errors cluster needs group ids: see --data.cluster."
            )
        if self.influence is True and not self.run.state.data.has_row_numbers:
            raise InputError(
                "--analytic.influence true needs to know which row is which, and this loader's "
                "sampler or dataset does not tell."
            )
        state = self.run.state
        tests_bias = state.problem.bias and not state.data.schema.absorbed
        self._hypotheses = parse_hypotheses(self.test or "", state.data.schema, tests_bias)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._history:
            self._compare()

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        values = self._compare()
        log_epoch(pl_module, monitored={"analytic/gap": values["analytic/gap"]}, others=values)

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        state = self.run.state
        automatic: Kind = "cluster" if self._has_clusters else "classical"
        findings, uncertainty = conclude(
            state.data,
            state.problem,
            state.analytic,
            kind=automatic if self.standard_errors == "auto" else self.standard_errors,
            training=self.run.training(self._history),
            hypotheses=self._hypotheses,
            influence=self.influence if state.data.has_row_numbers else False,
        )
        passes = max(1, len(self._history) - 1 - self._first_epoch)
        seconds = time.perf_counter() - self._started
        findings = replace(
            findings,
            notes=[*self._further_notes, *findings.notes],
            ran_on=ran_on(trainer, seconds, rows=passes * state.data.sizes["train"]),
        )
        self._results = findings
        self._from_ranks.send(trainer, self._results)
        if isinstance(pl_module, LinearRegression):
            pl_module.record.conclude(self._results, uncertainty)  # and the model warns
        elif trainer.is_global_zero and not trainer.fast_dev_run:  # type: ignore[attr-defined]
            warn_of(self._results.notes)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._run = None

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        self._run = None

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict["history"]

    @property
    def _has_clusters(self) -> bool:
        return bool(self.run.state.data.provenance.clusters)

    def _refuse_unmet_options(self, module: LightningModule) -> None:
        if not isinstance(module, LinearRegression):
            return
        penalty = next((name for name in ("lasso", "ridge") if module.hparams.get(name)), None)
        loss = module.hparams.get("loss", "mse")
        if self.test and penalty:
            raise InputError(
                f"--analytic.test needs standard errors, and there are none with --model.{penalty}."
            )
        if self.influence is True and (penalty or loss != "mse"):
            other = f"--model.{penalty}" if penalty else f"--model.loss {loss}"
            raise InputError(f"--analytic.influence is for plain least squares, not for {other}.")
        if self.standard_errors in ("classical", "hc3") and loss != "mse":
            raise InputError(
                f"--analytic.standard_errors {self.standard_errors} is for least squares. With "
                f"--model.loss {loss} they are a sandwich: auto, hc1 or cluster."
            )

    def _refuse_beside_effects(self, trainer: Trainer) -> None:
        if not will_absorb(trainer):
            return
        cause = "needs each row's leverage, which is not computed beside absorbed effects"
        if self.standard_errors == "hc3":
            raise InputError(f"--analytic.standard_errors hc3 {cause}. Use hc1, or --data.cluster.")
        if self.influence is True:
            raise InputError(f"--analytic.influence true {cause}.")

    def _compare(self) -> dict[str, float]:
        """Add the current weights to the history, and return what there is to log of them."""
        state, fit = self.run.state, self.run.current_fit()
        problem, analytic, schema = state.problem, state.analytic, state.data.schema
        gap = float((excess(problem, state.data.train, analytic, fit) / analytic.baseline).max())
        self._history.append([gap, float(fit.weight[0, 0]), float(fit.bias[0])])
        values = {
            "analytic/gap": gap,
            "analytic/log10_gap": log10_gap(gap),
            "analytic/loss": float(analytic.objective.mean()),
            "analytic/coefficient_gap": problem.coefficient_gap(fit, analytic.fit),
        }
        target = "" if len(schema.targets) == 1 else f"/{schema.targets[0]}"
        if problem.bias:
            values[printable(f"bias{target}")] = float(fit.bias[0])
        weights = fit.weight[0, :MAX_LOGGED_WEIGHTS].tolist()
        for term, weight in zip(schema.terms, weights, strict=False):
            values[printable(f"weight{target}/{term}")] = weight
        return values


def analytic_solution(trainer: Trainer, needed_by: Callback) -> AnalyticSolution:
    """The one that comes before `needed_by` among the Trainer's callbacks."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    for callback in callbacks[: callbacks.index(needed_by)]:
        if isinstance(callback, AnalyticSolution):
            return callback
    name = type(needed_by).__name__
    raise InputError(f"{name} needs AnalyticSolution() before it among the callbacks.")


def our_model(module: LightningModule) -> LinearRegression:
    if not isinstance(module, LinearRegression):
        raise InputError(f"This callback needs a LinearRegression, not a {type(module).__name__}.")
    return module
