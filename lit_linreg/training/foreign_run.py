"""One fit of somebody else's module, which we only watch."""

import torch
from lightning import LightningModule, Trainer

from lit_linreg.solvers.problem import Fit
from lit_linreg.stats.verdict import Training
from lit_linreg.training.affine import AffineReader
from lit_linreg.training.fit_state import FitState, open_fit, skip_absent_validation
from lit_linreg.training.options import Options
from lit_linreg.training.sgd.advice import what_stopped


class ForeignRun:
    """It gives `AnalyticSolution` what a `Run` does. Every rank must make the same calls."""

    def __init__(self, module: LightningModule, trainer: Trainer) -> None:
        self._module = module
        self._trainer = trainer
        self.state = open_fit(trainer, Options())
        skip_absent_validation(trainer)
        self._reader = AffineReader(module, self.state.data)
        if not self._reader.has_bias():
            self.state = FitState(self.state.data, Options(bias=False), identity={})
        self._reader.fit()  # so that a module that is not affine is refused before it is trained

    def current_fit(self) -> Fit:
        return self._reader.fit()

    def training(self, history: list[list[float]]) -> Training:
        optimizers = self._trainer.optimizers
        return Training(
            fit=self.current_fit(),
            epochs=self._trainer.current_epoch,
            lr=float(optimizers[0].param_groups[0]["lr"]) if optimizers else float("nan"),
            history=history,
            advice=self._advice,
            epsilon=torch.finfo(self._reader.dtype).eps,
            own=type(self._module).__name__,
        )

    def _advice(self) -> str:
        return (
            "The usual causes are minibatch noise, a rate that is too low, unscaled columns, and "
            f"another loss or a weight decay. {what_stopped(self._trainer)}"
        )
