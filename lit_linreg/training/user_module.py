"""Reading anybody's module as a weight and a bias, by calling it.

One fit of somebody else's module, which we only watch.
"""

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lit_linreg.data.ranks import raise_on_all_ranks
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.convergence import Training
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import DivergedError, InputError
from lit_linreg.training.evaluation import evaluating
from lit_linreg.training.options import Options
from lit_linreg.training.setup import FitState, open_fit, skip_absent_validation
from lit_linreg.training.sgd.advice import what_stopped

SAMPLE_ROWS = 256
FAR = 2.0**20  # times a term's size: so far out, the bias costs the weight no digits
AFFINE_DIGITS = 0.6  # the share of its digits in which a module must agree with an affine function


class AffineReader:
    """Finds the affine function that a module computes, and checks it on some training rows."""

    def __init__(self, module: LightningModule, data: Dataset) -> None:
        moments, ranks = data.moments, data.train.ranks
        self._module = module
        self._takes_vector = data.gives_vectors
        self._ranks = ranks
        self._targets = data.train.targets
        self._centre = moments.x_mean
        size = moments.x_spread + moments.x_mean.abs()
        self._steps = FAR * torch.exp2(torch.where(size > 0, size, 1).log2().ceil())  # (p,)
        first = next(iter(data.train), None)
        self._sample = moments.x_mean[None] if first is None else first.x[:SAMPLE_ROWS].cpu()

    @property
    def dtype(self) -> torch.dtype:
        return next((each.dtype for each in self._module.parameters()), torch.float64)

    def has_bias(self) -> bool:
        """Whether the output at x = 0 is, or could be trained to be, other than 0."""
        trained = [each for each in self._module.parameters() if each.requires_grad]
        with raise_on_all_ranks(self._ranks), evaluating(self._module), torch.enable_grad():
            at_zero = self._call(torch.zeros_like(self._centre)[None])
        if at_zero.any() or not at_zero.requires_grad:
            return bool(at_zero.any())
        slopes = torch.autograd.grad(at_zero.sum(), trained, allow_unused=True)
        return any(slope is not None and bool(slope.any()) for slope in slopes)

    @torch.no_grad()
    def fit(self) -> Fit:
        """The module's current weights. Every rank must ask."""
        name = type(self._module).__name__
        if not all(bool(each.isfinite().all()) for each in self._module.parameters()):
            raise DivergedError(
                f"{name} diverged: its weights are no longer finite. Lower its rate."
            )
        with raise_on_all_ranks(self._ranks), evaluating(self._module):
            bias = self._call(torch.zeros_like(self._centre)[None])[0]  # (k,)
            weight = (self._call(self._steps.diag()) - bias).T / self._steps  # (k, p)
            miss = self._call(self._sample) - (self._sample @ weight.T + bias)
            size = (self._sample.abs() @ weight.abs().T + bias.abs()).amax(0)
            if not (weight.isfinite().all() and size.isfinite().all()):
                raise DivergedError(f"{name} diverged: its output overflows. Lower its rate.")
            if not (miss.abs() <= torch.finfo(self.dtype).eps ** AFFINE_DIGITS * size).all():
                raise InputError(
                    f"AnalyticSolution compares a module with least squares, so its forward must "
                    f"be affine: x @ weight.T + bias. {name}.forward is not."
                )
        return Fit(weight, bias, self._centre, bias + weight @ self._centre)

    def _call(self, x: Tensor) -> Tensor:
        """Rows of terms in, (rows, targets) in float64 on the CPU out."""
        rows, terms = x.shape
        given = x[:, 0] if self._takes_vector else x
        wanted = (
            f"AnalyticSolution needs {type(self._module).__name__}.forward to take rows of "
            f"{terms} terms and give a tensor of {self._targets} for each"
        )
        try:
            output = self._module(given.to(self._module.device, self.dtype))
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, TypeError) as error:
            raise InputError(f"{wanted}, but: {error}") from error
        if not isinstance(output, Tensor) or output.numel() != rows * self._targets:
            raise InputError(f"{wanted}.")
        return output.reshape(rows, self._targets).double().cpu()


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
