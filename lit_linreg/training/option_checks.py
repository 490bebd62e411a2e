"""The combinations of model, data, Trainer and callback options that a fit refuses.

An option is either honoured or refused by name. Each check runs as early as it can, and most run
before any row is read. These checks are elsewhere, beside the only code that has their facts:

- those among the options of an `Objective`, and among the column options of a table, in the engine;
- those of an option that one entry point alone has, in `cli/`, `api/fit.py` and `sklearn.py`;
- that of a prediction's `interval`, in `serving/predict.py`;
- that of `absorb` with a user's own module, in `data/base.py`;
- those of a user's batch hooks, in `data/hooked_rows.py`.
"""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from lightning import LightningModule, Trainer

from lit_linreg.data.base import RowData
from lit_linreg.data.batch_hooks import name_hooks
from lit_linreg.engine.solvers.losses import LOSSES
from lit_linreg.engine.stats.inference.kinds import KINDS, KindOption
from lit_linreg.engine.stats.inference.newey_west import MAX_LAGS
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.schema import MAX_TERMS, check_size, check_weight_count
from lit_linreg.errors import InputError, alternatives
from lit_linreg.training import lightning_internals
from lit_linreg.training.options import Options
from lit_linreg.training.overrides import Overrides

# SGD's preconditioners may have this many entries over all the targets, which is one gigabyte.
MAX_PRECONDITIONER_ENTRIES = 2**27
KINDS_WITH_INSTRUMENTS = ("auto", "classical", "hc1", "cluster", "hac")


# ---- The model's options


def check_overrides(model: LightningModule, options: Options, overrides: Overrides) -> None:
    """Refuse a user's own loss, optimizer or scheduler where the fit would have to ignore it."""
    given = [name for name in ("optimizer", "lr_scheduler") if getattr(model, name) is not None]
    if options.solver == "analytic" and given:
        raise InputError(f"--{given[0]} has no effect with --model.solver analytic.")
    if options.solver == "analytic" and overrides.has_own_loss:
        raise InputError(
            "--model.solver analytic solves only the built-in losses, and would ignore "
            f"{overrides.objective}. Use --model.solver sgd."
        )
    if _absorbs(model.trainer) and overrides.has_own_loss:
        raise InputError(
            f"--data.absorb works only with the squared loss, not with {overrides.objective}. If "
            "the columns have at most 5,000 levels, name them in --data.categorical instead."
        )
    if _has_instruments(model.trainer):
        _check_model_with_instruments(model.trainer, options, overrides)
    if "optimizer" in given:
        check_no_sgd_settings(options)


def _check_model_with_instruments(trainer: Trainer, options: Options, overrides: Overrides) -> None:
    """Refuse anything that would make the second stage other than least squares on our rows."""
    hooks = name_hooks(trainer, lightning_internals.training_source(trainer))
    obstacles = {
        "--model.ridge": options.ridge,
        "--model.lasso": options.lasso,
        f"--model.loss {options.loss}": not LOSSES[options.loss].is_quadratic,
        f"the batch hook {hooks}": hooks,
        overrides.objective: overrides.has_own_loss,
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise InputError(
                "A formula with instruments works only with plain least squares, not with "
                f"{obstacle}."
            )


def check_no_sgd_settings(options: Options) -> None:
    """Refuse `--model.lr` and `--model.momentum`, which a user's optimizer would ignore."""
    if options.lr != "auto" or options.momentum:
        name = "momentum" if options.lr == "auto" else "lr"
        raise InputError(
            f"--model.{name} applies only to the built-in SGD. Set it on your --optimizer instead."
        )


def check_data_options(trainer: Trainer, options: Options) -> None:
    """Refuse the Trainer and model options that cannot be met with one of our DataModules."""
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise InputError(
            "--trainer.overfit_batches is not supported, because the batches are shuffled and the "
            "solution is for all the rows. Fit fewer rows, or use --trainer.limit_train_batches."
        )
    if _absorbs(trainer) and not LOSSES[options.loss].is_quadratic:
        raise InputError(f"--data.absorb works only with --model.loss mse, not {options.loss}.")
    if _absorbs(trainer) and not options.bias:
        raise InputError(
            "--model.bias false does not work with absorbed effects, because they include a "
            "constant."
        )


def check_fit_without_terms(data: Dataset, options: Options) -> None:
    """Refuse the options that make no sense for a formula such as `y ~ 1`."""
    if data.schema.width:
        return
    if not options.bias:
        raise InputError("The formula has no terms, so --model.bias false leaves nothing to fit.")
    if options.objective.penalised:
        raise InputError(
            f"--model.{'lasso' if options.lasso else 'ridge'} has nothing to penalise. The formula "
            "has no terms, and neither the bias nor an absorbed effect is ever penalised."
        )


def check_problem_size(data: Dataset, options: Options) -> None:
    """Refuse SGD on several targets if its preconditioners would take over a gigabyte.

    A lasso or a robust loss needs a terms x terms matrix for each target. Other objectives do not.
    """
    targets = data.train.targets
    terms = data.train.terms
    hessian_changes = options.lasso or not LOSSES[options.loss].is_quadratic
    is_preconditioned = options.solver == "sgd" and hessian_changes
    if is_preconditioned and targets > 1 and targets * terms**2 > MAX_PRECONDITIONER_ENTRIES:
        raise InputError(
            "SGD would need too much memory. With a lasso or a robust loss, it keeps a matrix of "
            f"{terms:,} x {terms:,} for each of the {targets:,} targets. Use --model.solver "
            "analytic."
        )


def check_wide_fit(data: Dataset, options: Options) -> None:
    """Refuse what a fit of more terms than a dense solve takes cannot have."""
    schema = data.schema
    if not schema.is_wide:
        return
    check_size(schema.effective_formula.widths, options.objective.allows_wide)
    check_weight_count(schema)
    if data.has_folds:
        raise InputError(
            f"--data.folds works with at most {MAX_TERMS:,} terms. Hold rows out with "
            "--data.test_fraction or --data.val_fraction."
        )
    if data.provenance.clusters:
        raise InputError(
            f"--data.cluster is for standard errors, and a fit of over {MAX_TERMS:,} terms has "
            "none. To hold out whole groups, use --data.split group with --data.split_by."
        )


# ---- The options of AnalyticSolution


def check_analytic_values(test: Any, influence: Any) -> None:
    """Refuse an argument of `AnalyticSolution` that has the wrong type or an unknown value."""
    if test is not None and not isinstance(test, str):
        raise InputError("--analytic.test must be text, with ; between several hypotheses.")
    if influence != "auto" and not isinstance(influence, bool):
        raise InputError("--analytic.influence must be auto, true or false.")


def check_lags(lags: Any, standard_errors: KindOption) -> None:
    """Refuse `--analytic.lags` if it is not a count, or if the kind of errors would ignore it."""
    if lags == "auto":
        return
    if isinstance(lags, bool) or not isinstance(lags, Integral) or not 0 <= int(lags) <= MAX_LAGS:
        raise InputError(f"--analytic.lags must be auto or a whole number from 0 to {MAX_LAGS:,}.")
    if standard_errors == "auto" or not KINDS[standard_errors].needs_time:
        raise InputError(
            "--analytic.lags is for Newey-West errors, so it needs --analytic.standard_errors hac. "
            "With other errors, use --analytic.lags auto. For an earlier value of a column, write "
            "lag(x) in the formula."
        )


def check_analytic_options(
    trainer: Trainer,
    hparams: Mapping[str, Any],
    standard_errors: KindOption,
    test: str | None,
    influence: str | bool,
) -> None:
    """Refuse statistics that are not defined for the model's objective, or with absorbed effects.

    `hparams` are those of our model. They are empty for a user's own module, which is compared with
    plain least squares.
    """
    penalty = next((name for name in ("lasso", "ridge") if hparams.get(name)), None)
    loss = hparams.get("loss", "mse")
    is_robust = not LOSSES[loss].is_quadratic
    kind = None if standard_errors == "auto" else KINDS[standard_errors]
    if test and penalty:
        raise InputError(
            f"--analytic.test needs standard errors, and there are none with --model.{penalty}."
        )
    if influence is True and (penalty or is_robust):
        other = f"--model.{penalty}" if penalty else f"--model.loss {loss}"
        raise InputError(
            f"--analytic.influence works only with plain least squares, not with {other}."
        )
    if kind is not None and kind.needs_least_squares and is_robust:
        sandwiches = [name for name, other in KINDS.items() if not other.needs_least_squares]
        raise InputError(
            f"--analytic.standard_errors {standard_errors} works only with least squares. With "
            f"--model.loss {loss}, use a sandwich estimator: {alternatives(['auto', *sandwiches])}."
        )
    if kind is not None and kind.needs_time and not _has_time(trainer):
        raise InputError(
            f"--analytic.standard_errors {standard_errors} needs each row's period: name a table's "
            "column of periods in --data.time."
        )
    if _has_instruments(trainer):
        _check_statistics_with_instruments(standard_errors, influence)
    if not _absorbs(trainer):
        return
    cause = "needs each row's leverage, which is not computed when effects are absorbed"
    if kind is not None and kind.needs_leverage:
        raise InputError(
            f"--analytic.standard_errors {standard_errors} {cause}. Use hc1, or --data.cluster."
        )
    if influence is True:
        raise InputError(f"--analytic.influence true {cause}.")


def _check_statistics_with_instruments(standard_errors: KindOption, influence: str | bool) -> None:
    if standard_errors not in KINDS_WITH_INSTRUMENTS:
        raise InputError(
            f"--analytic.standard_errors {standard_errors} does not work with instruments. Use "
            f"{alternatives(KINDS_WITH_INSTRUMENTS)}."
        )
    if influence is True:
        raise InputError("--analytic.influence true does not work with instruments.")


def check_analytic_data(data: Dataset, standard_errors: KindOption, influence: str | bool) -> None:
    """Refuse the statistics that this data cannot have.

    Those are standard errors for a wide fit, clustered errors for data with no group ids, and
    influence for unnumbered rows.
    """
    if standard_errors != "auto" and data.schema.is_wide:
        raise InputError(
            f"--analytic.standard_errors {standard_errors} cannot be used: a fit of over "
            f"{MAX_TERMS:,} terms has no standard errors."
        )
    needs_clusters = standard_errors != "auto" and KINDS[standard_errors].needs_clusters
    if needs_clusters and not data.provenance.clusters:
        raise InputError(
            f"--analytic.standard_errors {standard_errors} needs group ids. Give them with "
            "--data.cluster."
        )
    if influence is True and not data.has_row_numbers:
        raise InputError(
            "--analytic.influence true needs each row's number, and this loader's sampler or "
            "dataset does not provide it."
        )


def _has_time(trainer: Trainer) -> bool:
    """Return whether the fit has `--data.time`, which is known before any row is read."""
    source = lightning_internals.training_source(trainer)
    return isinstance(source, RowData) and source.has_time


def _has_instruments(trainer: Trainer) -> bool:
    source = lightning_internals.training_source(trainer)
    return isinstance(source, RowData) and source.has_instruments


def _absorbs(trainer: Trainer) -> bool:
    """Return whether the fit has `--data.absorb`, which is known before any row is read."""
    source = lightning_internals.training_source(trainer)
    return isinstance(source, RowData) and source.absorbs
