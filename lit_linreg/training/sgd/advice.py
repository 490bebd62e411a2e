"""The explanation for a run of SGD that has not converged, and what to try next."""

import math

from lightning import Trainer
from lightning.pytorch.callbacks import EarlyStopping, Timer

from lit_linreg.engine.solvers.losses import QuantileLoss
from lit_linreg.engine.stats.convergence import CONVERGED_GAP
from lit_linreg.training.options import DEFAULT_TOLERANCE
from lit_linreg.training.sgd.descent import Descent

# If the learning rate was halved more often than this, we suspect the user's loader.
MAX_HALVINGS = 5
# Weights with a larger gap than this are nearer to a constant prediction than to the best fit.
LITTLE_LEARNED = 0.5
# Below this gap, the learning rate has evidently suited a user's loss.
NEARLY_THE_SAME = 1e-3


def advice(descent: Descent, trainer: Trainer, last_lr: float) -> str:
    """Return a few sentences that say why SGD stopped short, and which flags would help."""
    options = descent.options
    if descent.overrides.objective is not None:
        return _own_objective(descent, last_lr)
    if descent.should_stop and options.tolerance > DEFAULT_TOLERANCE:
        return f"It stopped at --model.tolerance {options.tolerance:g}; try {DEFAULT_TOLERANCE:g}."
    if descent.should_stop:
        return "By its own gradient it had arrived. To go on for longer, try --model.tolerance 0."
    if descent.halvings > MAX_HALVINGS:
        return (
            f"{descent.halvings} epochs did harm and were undone. Check that the loader gives the "
            "same rows on every pass, with nothing random in them, and shuffles them."
        )

    reasons = []
    flags = []
    if options.scaling != "whiten":
        if not descent.hessian_changes:
            reasons.append(_ill_conditioning(descent, last_lr))
        flags.append("--model.scaling whiten")
    if descent.data.steps > 1 and not options.variance_reduction:
        reasons.append("Minibatch noise holds it back.")
        flags.append("--model.variance_reduction true")
    if trainer.gradient_clip_val:
        reasons.append("Its steps are cut short by --trainer.gradient_clip_val.")
    if not descent.owns_lr:
        reasons.append("The optimizer and its rate are your own; the default needs no tuning.")
    if descent.owns_lr and options.lr != "auto":
        flags.append("--model.lr auto")
    if descent.owns_lr and options.momentum:
        flags.append("--model.momentum 0")
    if isinstance(descent.problem.loss, QuantileLoss) and descent.is_preconditioned:
        reasons.append("Few rows bear on a quantile, so SGD is slow to settle.")
        flags.append("--model.solver analytic")
    if descent.data.schema.is_wide and not flags and descent.owns_lr:
        reasons.append("The smaller --model.ridge is, the more epochs a wide fit takes.")
    if flags:
        reasons.append(f"Try {' '.join(flags)}.")
    return " ".join([*reasons, what_stopped(trainer)])


def what_stopped(trainer: Trainer) -> str:
    """Return a sentence that names the limit or the callback that ended the training."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return "It was only a trial, under --trainer.fast_dev_run."
    if trainer.limit_train_batches == 0:
        return "No step was taken, as --trainer.limit_train_batches is 0."
    if 0 <= trainer.max_steps <= trainer.global_step:
        return "To go on for longer, raise --trainer.max_steps."
    if not trainer.should_stop or 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch:
        return "To go on for longer, raise --trainer.max_epochs."
    if any(isinstance(each, Timer) and _has_run_out(each) for each in callbacks):
        return "To go on for longer, raise --trainer.max_time."
    if any(isinstance(each, EarlyStopping) for each in callbacks):
        return "EarlyStopping ended it: to go on for longer, raise its patience or leave it out."
    return "A callback ended it."


def _own_objective(descent: Descent, last_lr: float) -> str:
    """Return the advice for a user's objective, whose minimum and best rate we do not know."""
    name = descent.overrides.objective
    ours = descent.problem.loss.description
    if descent.gap > LITTLE_LEARNED:
        opening = f"It has learned little of what {ours} finds, which it is being compared with."
    else:
        opening = (
            f"Some gap is to be expected if {name} sets another loss than {ours}, which it is "
            "being compared with."
        )
    unchecked = f"{opening} Whether it has reached the minimum of its own loss is not checked"
    if descent.gap < NEARLY_THE_SAME:
        return f"{unchecked}."
    if not descent.owns_lr or descent.options.lr != "auto":
        return f"{unchecked}, so try other rates than {last_lr:.2g}."
    residual = float(descent.problem.moments.y_variance.max().sqrt())
    return (
        f"{unchecked}. The automatic rate is for {descent.rate_is_for}, and may be far too low or "
        f"too high for {name}. Scale your loss to be about as large as that one for a residual of "
        f"{residual:.2g}, or set --model.lr."
    )


def _has_run_out(timer: Timer) -> bool:
    remaining = timer.time_remaining()
    return remaining is not None and remaining <= 0


def _ill_conditioning(descent: Descent, lr: float) -> str:
    """Return a sentence with the condition number and, if known, the epochs that it will cost."""
    least, greatest = descent.curvature_range
    reason = (
        f"The loss has condition number {greatest / max(least, 1e-300):.3g}: a rate that is "
        "safe in its steepest direction crawls in its flattest"
    )
    # The gap along the flattest direction shrinks by the factor exp(-speed) in an epoch.
    speed = 4 * lr * least * descent.data.steps / descent.data.train.targets
    speed /= 1 - descent.options.momentum
    remaining = math.log(max(descent.gap / CONVERGED_GAP, 1))
    if descent.owns_lr and 0 < speed < remaining:
        epochs = float(f"{remaining / speed:.2g}")
        reason += f", which needs about {epochs:,.0f} more epochs"
    return f"{reason}."
