"""What steers SGD between epochs: its rate, its snapshot, when to stop, and what to advise."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from torch import Tensor

from lit_linreg.errors import DivergedError, InputError
from lit_linreg.solvers.gradient import Gradient, full_gradient
from lit_linreg.solvers.problem import Fit, Problem, Ridge, check_ridge
from lit_linreg.solvers.whitening import Method, coordinates, curvatures, largest_row, stable_rate
from lit_linreg.stats.verdict import CONVERGED_GAP
from lit_linreg.terms.prepared import Prepared

Solver = Literal["sgd", "analytic"]
Rate = float | Literal["auto"]
TOLERANCE = 3e-6  # the gap is the square of the gradient's norm, so this leaves it under 1e-11
MOST_HALVINGS = 5  # of the rate, before the rows themselves are suspected
BLOWN_UP = 1e3  # times the objective at the start


@dataclass(frozen=True)
class Options:
    """The model's hyperparameters, checked. `LinearRegression` says what they mean."""

    solver: Solver
    lr: Rate
    momentum: float
    scaling: Method
    variance_reduction: bool
    tolerance: float
    bias: bool
    ridge: Ridge
    standardize_penalty: bool

    def __post_init__(self) -> None:
        check_ridge(self.ridge)
        rate = self.lr == "auto" or (not isinstance(self.lr, str) and 0 < self.lr < math.inf)
        for name, valid, wanted in [
            ("solver", self.solver in ("sgd", "analytic"), "sgd or analytic"),
            ("lr", rate, "'auto' or a positive number"),
            ("momentum", 0 <= self.momentum < 1, "from 0 to less than 1"),
            (
                "scaling",
                self.scaling in ("whiten", "standardize", "none"),
                "whiten, standardize or none",
            ),
            ("tolerance", self.tolerance >= 0, "from 0 up"),
        ]:
            if not valid:
                raise InputError(f"--model.{name} must be {wanted}, not {getattr(self, name)!r}.")


# These define the problem and the meaning of the weights, so a resumed run cannot change them.
STRUCTURAL = ("solver", "scaling", "bias", "ridge", "standardize_penalty")


@dataclass(frozen=True)
class Snapshot:
    """The fit at the start of an epoch and the full gradient there, on the model's device."""

    fit: Fit
    weight_gradient: Tensor  # (k, p)
    height_gradient: Tensor  # (k,)


class Descent:
    """The state of one run of SGD. It never sees the analytic solution."""

    snapshot: Snapshot
    gradient: Gradient

    def __init__(self, options: Options, problem: Problem, data: Prepared, ranks: int) -> None:
        self.options, self.problem, self.data = options, problem, data
        self.white = coordinates(problem, "whiten")
        whitened = options.scaling == "whiten"
        self.frame = self.white if whitened else coordinates(problem, options.scaling)
        self.curvature = problem.curvature.to(data.train.ranks.device)
        # DDP averages the ranks' gradients. Scaled so, their sums make the global batch's mean.
        mean_weight = problem.moments.total_weight / problem.moments.rows
        self.row_share = ranks / (data.batch_rows * mean_weight)
        self.halvings = 0
        self._start: Tensor | None = None

    @cached_property
    def curvatures(self) -> tuple[float, float]:
        return curvatures(self.problem, self.frame)

    @cached_property
    def stable_rate(self) -> float:
        """For the mean over k targets of the whole MSE. Every rank must ask for it."""
        data, whitened = self.data, self.frame is self.white
        row = largest_row(self.problem, data.train, self.frame) if data.steps > 1 else 0
        rate = stable_rate(self.curvatures[1], row, data.batch_rows, data.steps, whitened)
        return rate * (1 - self.options.momentum) * data.train.targets / 2

    def rate(self, epoch: int) -> float:
        if self.options.lr != "auto":
            return self.options.lr
        noisy = self.data.steps > 1 and not self.options.variance_reduction
        return self.stable_rate * 0.5**self.halvings / (1 + noisy * epoch)

    @property
    def loss(self) -> float:
        """Over all training rows, at the last snapshot."""
        return float(self.gradient.objective.mean())

    @property
    def arrived(self) -> bool:
        return 0 < self.options.tolerance >= self.gradient.norm

    @property
    def converged(self) -> bool:
        return self.gradient.norm**2 <= CONVERGED_GAP

    @property
    def improved(self) -> bool:
        """Whether the weights are no worse than at the start, and so worth saving."""
        return self._start is not None and bool((self.gradient.objective <= self._start).all())

    def review(self, fit: Fit, epochs: int) -> bool:
        """Take a snapshot. False means that the epoch did harm, and is to be done more gently."""
        gradient = full_gradient(self.problem, self.data.train, fit, self.white)
        options = self.options
        # The automatic rate assumes shuffled rows, which another's loader may not give.
        guarded = options.lr == "auto" and options.variance_reduction and not options.momentum
        if self._start is None:
            self._start = gradient.objective.maximum(self.problem.baseline)
        elif guarded and not gradient.norm <= max(self.gradient.norm, TOLERANCE):
            self.halvings += 1
            return False
        if not (gradient.objective <= BLOWN_UP * self._start).all():
            raise DivergedError(self._divergence(gradient, epochs))
        device = self.data.train.ranks.device
        self.gradient = gradient
        self.snapshot = Snapshot(
            fit.to(device), gradient.weight.to(device), gradient.value_at_centre.to(device)
        )
        return True

    def _divergence(self, gradient: Gradient, epochs: int) -> str:
        loss = float(gradient.objective.mean())
        return (
            f"SGD diverged in epoch {epochs}: the loss "
            + (f"grew to {loss:.3g}" if math.isfinite(loss) else "is no longer finite")
            + f" at learning rate {self.rate(epochs):.3g}. A stable rate for this data is "
            f"--model.lr {0.95 * self.stable_rate * 0.5**self.halvings:.2g}. The defaults, "
            "--model.scaling whiten --model.lr auto, need no tuning."
        )

    def advice(self, epochs: int) -> str:
        """Why SGD is short of the minimum, and what to try. Every rank must ask for it."""
        options, reasons, flags = self.options, [], []
        if self.arrived:
            return f"It stopped at --model.tolerance {options.tolerance:g}; try {TOLERANCE:g}."
        if self.halvings > MOST_HALVINGS:
            return (
                f"{self.halvings} epochs did harm and were undone. Check that the loader gives the "
                "same rows on every pass, with nothing random in them, and shuffles them."
            )
        if options.scaling != "whiten":
            reasons.append(self._crawl(epochs))
            flags.append("--model.scaling whiten")
        if self.data.steps > 1 and not options.variance_reduction:
            reasons.append("Minibatch noise holds it back.")
            flags.append("--model.variance_reduction true")
        flags += ["--model.lr auto"] * (options.lr != "auto")
        flags += ["--model.momentum 0"] * bool(options.momentum)
        remedy = f"Try {' '.join(flags)}, or raise" if flags else "Raise"
        return " ".join([*reasons, f"{remedy} --trainer.max_epochs."])

    def _crawl(self, epochs: int) -> str:
        least, greatest = self.curvatures
        reason = (
            f"The loss has condition number {greatest / max(least, 1e-300):.3g}: a rate that is "
            "safe in its steepest direction crawls in its flattest"
        )
        # The gap along the flattest direction shrinks by the factor exp(-speed) in an epoch.
        speed = 4 * self.rate(epochs) * least * self.data.steps / self.data.train.targets
        speed /= 1 - self.options.momentum
        left = math.log(max(self.gradient.norm**2 / CONVERGED_GAP, 1))
        if 0 < speed < left:
            reason += f", which needs about {float(f'{left / speed:.2g}'):,.0f} more epochs"
        return f"{reason}."
