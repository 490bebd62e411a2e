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
        return (
            f"It stopped when it met --model.tolerance {options.tolerance:g}. Try "
            f"{DEFAULT_TOLERANCE:g}."
        )
    if descent.should_stop:
        return (
            "It stopped because its gradient suggested that it had reached the minimum. To train "
            "for longer, try --model.tolerance 0."
        )
    if descent.halvings > MAX_HALVINGS:
        return (
            f"{descent.halvings} epochs made the loss worse and were undone. Check that the loader "
            "gives the same rows on every pass, with nothing random in them, and that it shuffles "
            "them."
        )

    reasons = []
    flags = []
    if options.scaling != "whiten":
        if not descent.hessian_changes:
            reasons.append(_ill_conditioning(descent, last_lr))
        flags.append("--model.scaling whiten")
    if descent.data.steps > 1 and not options.variance_reduction:
        reasons.append("Minibatch noise keeps SGD from reaching the minimum.")
        flags.append("--model.variance_reduction true")
    if trainer.gradient_clip_val:
        reasons.append("The steps are shortened by --trainer.gradient_clip_val.")
    if not descent.owns_lr:
        reasons.append(
            "You chose the optimizer and its learning rate. The default optimizer needs no tuning."
        )
    if descent.owns_lr and options.lr != "auto":
        flags.append("--model.lr auto")
    if descent.owns_lr and options.momentum:
        flags.append("--model.momentum 0")
    if isinstance(descent.problem.loss, QuantileLoss) and descent.is_preconditioned:
        reasons.append("SGD converges slowly for a quantile, because only a few rows determine it.")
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
        return "This was only a trial run, because of --trainer.fast_dev_run."
    if trainer.limit_train_batches == 0:
        return "No step was taken, because --trainer.limit_train_batches is 0."
    if 0 <= trainer.max_steps <= trainer.global_step:
        return "To train for longer, raise --trainer.max_steps."
    if not trainer.should_stop or 0 <= (trainer.max_epochs or 0) <= trainer.current_epoch:
        return "To train for longer, raise --trainer.max_epochs."
    if any(isinstance(each, Timer) and _has_run_out(each) for each in callbacks):
        return "To train for longer, raise --trainer.max_time."
    if any(isinstance(each, EarlyStopping) for each in callbacks):
        return (
            "EarlyStopping ended the training. To train for longer, raise its patience or remove "
            "it."
        )
    return "A callback ended the training."


def _own_objective(descent: Descent, last_lr: float) -> str:
    """Return the advice for a user's objective, whose minimum and best rate we do not know."""
    name = descent.overrides.objective
    ours = descent.problem.loss.description
    if descent.gap > LITTLE_LEARNED:
        opening = f"The model is compared with {ours}, and has learned little of what that finds."
    else:
        opening = (
            f"The model is compared with {ours}, so some gap is to be expected if {name} defines a "
            "different loss."
        )
    unchecked = f"{opening} Nothing checks whether SGD has reached the minimum of your loss"
    if descent.gap < NEARLY_THE_SAME:
        return f"{unchecked}."
    if not descent.owns_lr or descent.options.lr != "auto":
        return f"{unchecked}, so try learning rates other than {last_lr:.2g}."
    residual = float(descent.problem.moments.y_variance.max().sqrt())
    return (
        f"{unchecked}. The automatic learning rate is chosen for {descent.rate_is_for}, and may be "
        f"far too low or too high for {name}. Scale your loss so that the two are about equal at a "
        f"residual of {residual:.2g}, or set --model.lr."
    )


def _has_run_out(timer: Timer) -> bool:
    remaining = timer.time_remaining()
    return remaining is not None and remaining <= 0


def _ill_conditioning(descent: Descent, lr: float) -> str:
    """Return a sentence with the condition number and, if known, the epochs that it will cost."""
    least, greatest = descent.curvature_range
    reason = (
        "SGD is slow when the loss is much steeper in one direction than in another, and this loss "
        f"has condition number {greatest / max(least, 1e-300):.3g}. The learning rate must be "
        "small enough for the steep direction"
    )
    # The gap along the flattest direction shrinks by the factor exp(-speed) in an epoch.
    speed = 4 * lr * least * descent.data.steps / descent.data.train.targets
    speed /= 1 - descent.options.momentum
    remaining = math.log(max(descent.gap / CONVERGED_GAP, 1))
    if descent.owns_lr and 0 < speed < remaining:
        epochs = float(f"{remaining / speed:.2g}")
        reason += f", so the flat direction needs about {epochs:,.0f} more epochs"
    return f"{reason}."
