"""The analytic solution, beside SGD."""

from functools import partial
from typing import Any, Literal, get_args

from lightning import Callback, LightningModule, Trainer

from lit_linreg.errors import InputError, listing, printable
from lit_linreg.report.results import Results
from lit_linreg.stats.conclusion import conclude
from lit_linreg.stats.uncertainty import Kind
from lit_linreg.stats.verdict import Training
from lit_linreg.training.regressor import Regressor, log_epoch

MOST_LOGGED_WEIGHTS = 20


class AnalyticSolution(Callback):
    """Solves least squares, compares SGD with it each epoch, and leaves `results` at the end.

    It only reads the model: the trained weights are the same without it.

    Args:
        standard_errors: `auto` is `cluster` where the data has clusters, and else `classical`.
    """

    def __init__(
        self, standard_errors: Literal["auto", "classical", "hc1", "hc3", "cluster"] = "auto"
    ) -> None:
        if standard_errors not in (kinds := ("auto", *get_args(Kind))):
            raise InputError(f"--analytic.standard_errors must be one of {listing(kinds)}.")
        self.standard_errors = standard_errors
        self._results: Results | None = None
        self._history: list[list[float]] = []  # the gap, and the first weight and bias

    @property
    def results(self) -> Results:
        """Of the last fit. The model has them too."""
        if self._results is None:
            raise InputError("There are no results until a fit has ended.")
        return self._results

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            self._results, self._history = None, []

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (
            self.standard_errors == "cluster"
            and not regressor(pl_module).job.data.provenance.cluster_codes
        ):
            raise InputError(
                "--analytic.standard_errors cluster needs group ids: see --data.cluster."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._history:
            self._compare(regressor(pl_module))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        log_epoch(pl_module, *self._compare(regressor(pl_module)))

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        model = regressor(pl_module)
        automatic: Kind = "cluster" if model.job.data.provenance.cluster_codes else "classical"
        kind = automatic if self.standard_errors == "auto" else self.standard_errors
        job, training = model.job, None
        if model.options.solver == "sgd":
            rate = model.descent.rate(max(0, model.epochs - 1))
            advice = partial(model.descent.advice, model.epochs)
            training = Training(model.current_fit(), model.epochs, rate, self._history, advice)
        findings, model.uncertainty = conclude(job.data, job.problem, job.analytic, kind, training)
        model.results = self._results = Results.of(findings)

    def state_dict(self) -> dict[str, Any]:
        return {"history": self._history}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._history = state_dict["history"]

    def _compare(self, model: Regressor) -> tuple[dict[str, float], dict[str, float]]:
        problem, best, fit = model.job.problem, model.job.analytic.fit, model.current_fit()
        gap, schema = problem.gap(fit, best), model.job.data.schema
        self._history.append([gap, float(fit.weight[0, 0]), float(fit.bias[0])])
        stem = "weight" if len(schema.targets) == 1 else f"weight/{schema.targets[0]}"
        weights = zip(schema.terms, fit.weight[0, :MOST_LOGGED_WEIGHTS].tolist(), strict=False)
        return {"analytic/gap": gap}, {
            "analytic/loss": float(problem.objective(best).mean()),
            "analytic/coefficient_gap": problem.coefficient_gap(fit, best),
            **{printable(f"{stem}/{term}"): value for term, value in weights},
        }


def regressor(module: LightningModule) -> Regressor:
    if not isinstance(module, Regressor):
        raise InputError(f"This callback needs a LinearRegression, not a {type(module).__name__}.")
    return module
