"""Lets `AnalyticSolution` judge a user's own LightningModule, whatever layers it is made of.

We assume nothing about the module's layers. We find its weight and bias by calling it.
"""

import torch
from lightning import LightningModule, Trainer
from torch import Tensor

from lit_linreg.data.batch_hooks import eval_mode
from lit_linreg.engine.linalg.offload import offloading
from lit_linreg.engine.linalg.ranks import raise_on_all_ranks
from lit_linreg.engine.solvers.problem import Fit
from lit_linreg.engine.stats.convergence import HistoryEntry, Training
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import DivergedError, InputError, counted
from lit_linreg.training.options import Options
from lit_linreg.training.prepare_fit import load_dataset, problem_for, skip_absent_validation
from lit_linreg.training.sgd.advice import what_stopped

# The module is checked to be affine on this many training rows.
SAMPLE_ROWS = 256

# To find a weight, the module is called with its term at this many times the term's usual size.
# The bias is then so small a part of the output that subtracting it loses no digits.
PROBE_DISTANCE = 2.0**20

# The module must agree with an affine function in this fraction of its dtype's digits.
AFFINE_DIGITS = 0.6


class UserModuleRun:
    """One fit of a user's own module, with the part of `Run`'s interface that callbacks use.

    The module is compared with plain least squares. Every rank must make the same calls.
    """

    # Unlike our own model, a user's module never has the analytic solution already.
    solution = None

    def __init__(self, module: LightningModule, trainer: Trainer) -> None:
        self._module = module
        self._trainer = trainer
        self.data = load_dataset(trainer, Options())
        skip_absent_validation(trainer)
        self._reader = AffineReader(module, self.data)
        with offloading(self.data.train.ranks):
            self.problem = problem_for(self.data, Options(bias=self._reader.has_bias()))
        self._reader.read()  # This refuses a module that is not affine before it is trained.

    def current_fit(self) -> Fit:
        """Return the weight and the bias that the module computes at present."""
        return self._reader.read()

    def training(self, history: list[HistoryEntry]) -> Training:
        """Return the outcome of the user's training, for `AnalyticSolution` to judge."""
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
            "The usual causes are minibatch noise, a learning rate that is too low, unscaled "
            f"columns, a different loss, or weight decay. {what_stopped(self._trainer)}"
        )


class AffineReader:
    """Finds the function x @ weight.T + bias that a module computes, and checks it on some rows.

    The bias is the output at x = 0, and each weight is the slope along one term's axis.
    """

    def __init__(self, module: LightningModule, data: Dataset) -> None:
        moments = data.moments
        self._module = module
        self._takes_vector = data.gives_vectors
        self._ranks = data.train.ranks
        self._targets = data.train.targets
        self._centre = moments.x_mean
        # The probes are powers of two, so that dividing by them is exact.
        size = moments.x_spread + moments.x_mean.abs()
        self._probes = PROBE_DISTANCE * torch.exp2(torch.where(size > 0, size, 1).log2().ceil())
        first = next(iter(data.train), None)
        self._sample = moments.x_mean[None] if first is None else first.x[:SAMPLE_ROWS].cpu()

    @property
    def dtype(self) -> torch.dtype:
        """The type of the module's parameters."""
        return next((parameter.dtype for parameter in self._module.parameters()), torch.float64)

    def has_bias(self) -> bool:
        """Return whether the module's output at x = 0 is nonzero, or could be trained to be."""
        trained = [parameter for parameter in self._module.parameters() if parameter.requires_grad]
        with raise_on_all_ranks(self._ranks), eval_mode(self._module), torch.enable_grad():
            at_zero = self._call(torch.zeros_like(self._centre)[None])
        if at_zero.any() or not at_zero.requires_grad:
            return bool(at_zero.any())
        gradients = torch.autograd.grad(at_zero.sum(), trained, allow_unused=True)
        return any(gradient is not None and bool(gradient.any()) for gradient in gradients)

    @torch.no_grad()
    def read(self) -> Fit:
        """Return the module's current weight and bias. Every rank must call this.

        It raises `InputError` if the module is not affine, and `DivergedError` if it overflows.
        """
        name = type(self._module).__name__
        if not all(bool(parameter.isfinite().all()) for parameter in self._module.parameters()):
            raise DivergedError(
                f"{name} diverged: its weights are no longer finite. Lower its learning rate."
            )
        with raise_on_all_ranks(self._ranks), eval_mode(self._module):
            bias = self._call(torch.zeros_like(self._centre)[None])[0]  # (targets,)
            weight = (self._call(self._probes.diag()) - bias).T / self._probes  # (targets, terms)
            error = self._call(self._sample) - (self._sample @ weight.T + bias)
            size = (self._sample.abs() @ weight.abs().T + bias.abs()).amax(0)
            if not (weight.isfinite().all() and size.isfinite().all()):
                raise DivergedError(
                    f"{name} diverged: its output overflows. Lower its learning rate."
                )
            if not (error.abs() <= torch.finfo(self.dtype).eps ** AFFINE_DIGITS * size).all():
                raise InputError(
                    f"AnalyticSolution compares a module with least squares, so its forward must "
                    f"be affine: x @ weight.T + bias. {name}.forward is not."
                )
        value_at_centre = bias + weight @ self._centre
        return Fit(weight=weight, bias=bias, centre=self._centre, value_at_centre=value_at_centre)

    def _call(self, x: Tensor) -> Tensor:
        """Call the module on x (rows, terms). Return (rows, targets) in float64, on the CPU."""
        rows, terms = x.shape
        given = x[:, 0] if self._takes_vector else x
        wanted = (
            f"AnalyticSolution needs {type(self._module).__name__}.forward to take rows of "
            f"{counted(terms, 'term')} and return a tensor with {counted(self._targets, 'value')} "
            "for each row"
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
