"""Scoring a finished fit: on every split, and by cross-validation.

The scoring pass reads the data once and scores three fits: the analytic solution, the model's own
weights, and the best constant as a baseline. The same pass collects the rows that the figures draw
and feeds the diagnostics, because reading a large table costs more than any of these sums. A target
of the form log(y) takes a second pass, to be scored in the units of y.

Cross-validation solves each fold analytically, and scores it on the rows that it did not train on.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.linalg.folds import FoldAssignment
from lit_linreg.engine.linalg.moments import Moments
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.linalg.sparse import is_sparse
from lit_linreg.engine.linalg.threads import half_the_threads, prefetch
from lit_linreg.engine.solvers.build import rebuild_problem
from lit_linreg.engine.solvers.least_squares import unrefined_fit
from lit_linreg.engine.solvers.losses import Loss, QuantileLoss
from lit_linreg.engine.solvers.problem import Fit, Orthonormal, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.solve import negligible_residual
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.stats.diagnostics.checks import FitChecker
from lit_linreg.engine.stats.notes import remedy_for_many_effects
from lit_linreg.engine.stats.plot_data import Sample, Sampler
from lit_linreg.engine.stats.records import (
    ClassMetrics,
    CrossValidation,
    FoldScores,
    Metrics,
    QuantileMetrics,
    Scored,
    metrics_of_fit,
)
from lit_linreg.engine.stats.scorer import OriginalUnits, Scorer, column_major
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.absent_levels import AbsentLevels
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing

SPLITS = ("train", "val", "test")


class Fits(NamedTuple):
    """The fits that are scored, in the order in which their predictions stand side by side.

    Attributes:
        analytic: The analytic solution.
        model: The weights that training reached, which are the analytic ones if SGD did not run.
        baseline: The best constant prediction under the same loss.
    """

    analytic: Fit
    model: Fit
    baseline: Fit


@dataclass(frozen=True)
class Scores:
    """The scores of each of the `Fits`, and what else the same pass has gathered.

    Attributes:
        samples: A sample of each split's rows, by the split's name.
        log_weight_sum: The sum of the logarithms of the training rows' weights.
    """

    analytic: Scored
    model: Scored
    baseline: Scored
    samples: dict[str, Sample]
    log_weight_sum: float


def scoring_scale(loss: Loss, analytic: ReferenceSolution) -> Tensor | None:
    """Return the `scale` (k,) with which a `Scorer` should score fits of this loss.

    Under Huber's loss it is the fitted scale of the residuals, and under the squared loss None.
    For a quantile it is the size of residual that counts as zero. A quantile fit passes through
    some training rows. Their residuals are zero but for rounding, which must not decide whether
    they count as below the fit.
    """
    if isinstance(loss, QuantileLoss):
        return negligible_residual(analytic)
    return analytic.scale


def score_fits(
    data: Dataset, fits: Fits, loss: Loss, scale: Tensor | None, checker: FitChecker | None
) -> Scores:
    """Score the fits on every split that has rows. Every rank must call this.

    Args:
        data: The rows.
        fits: The fits to score.
        loss: The loss that they were fitted under.
        scale: The result of `scoring_scale`.
        checker: The diagnostics, if any, to which the training rows are passed on the way.
    """
    rows = data.train
    targets = rows.targets
    sizes = _nonempty_splits(data)
    scorers = {split: _make_scorer(data, loss, scale, fits=len(fits)) for split in sizes}
    samplers = {split: Sampler(rows, size) for split, size in sizes.items()}
    has_log_target = any(data.schema.originals)
    exp_residual_sums = rows.zeros(len(fits) * targets)
    log_weight_sum = rows.zeros()
    coordinates = None if checker is None else checker.leverage_coordinates

    for split, block, predicted, leverage in _prefetched_predictions(data, fits, coordinates):
        scorers[split].add(predicted, block)
        if split == "train" and checker is not None:
            checker.add(block, fitted=predicted[:, :targets], leverage=leverage)
        if split == "train" and has_log_target:
            residual = block.y.repeat(1, len(fits)) - predicted
            exp_residual_sums += block.weighted(residual.exp()).sum(0)
        if split == "train" and block.weight is not None:
            log_weight_sum += block.weight.log().sum()
        samplers[split].add(block, predicted[:, : 2 * targets], leverage)

    samples = {split: sampler.sample(split) for split, sampler in samplers.items()}
    scored = [
        Scored(
            weight=fit.weight.numpy(),
            bias=fit.bias.numpy(),
            train=metrics["train"],
            val=metrics.get("val"),
            test=metrics.get("test"),
        )
        for fit, metrics in zip(fits, _metrics_by_fit(scorers, len(fits)), strict=True)
    ]
    if has_log_target:
        # Duan's smearing factor is the mean of exp(residual) over the training rows.
        total_weight = samples["train"].mean_weight * sizes["train"]
        smearing = rows.ranks.sum(exp_residual_sums).reshape(len(fits), targets) / total_weight
        if isinstance(loss, QuantileLoss):  # A quantile of log(y) is the log of that quantile of y.
            smearing = torch.ones_like(smearing)
        scored = _with_original_units(data, fits, scored, loss, smearing)
    analytic, model, baseline = scored
    return Scores(
        analytic=analytic,
        model=model,
        baseline=baseline,
        samples=samples,
        log_weight_sum=float(rows.ranks.sum(log_weight_sum)),
    )


def _with_original_units(
    data: Dataset, fits: Fits, scored: list[Scored], loss: Loss, smearing: Tensor
) -> list[Scored]:
    """Return `scored` with the scores of each target log(y) in the units of y.

    This takes a second pass, because no row can be scored until `smearing` (fits, k) is known.
    Huber's own scores are left out, because its scale belongs to the logarithm.
    """
    is_log = torch.tensor([original is not None for original in data.schema.originals])
    smearing = smearing.where(is_log, torch.nan)
    units = OriginalUnits(data.schema, smearing)
    rows = data.train
    scorers = {
        split: Scorer(rows.targets, rows.ranks, loss=loss, fits=len(fits), original_units=units)
        for split in _nonempty_splits(data)
    }
    for split, block, predicted, _ in _prefetched_predictions(data, fits, coordinates=None):
        scorers[split].add(predicted, block)
    unlogged = []
    for in_logs, factors, by_split in zip(
        scored, smearing, _metrics_by_fit(scorers, len(fits)), strict=True
    ):
        for name, metrics in by_split.items():
            if isinstance(metrics, QuantileMetrics):
                # The same rows are below the fit in both units, but for rounding, and only the
                # count in logarithms allows for that.
                below = np.where(is_log.numpy(), getattr(in_logs, name).below, np.nan)
                by_split[name] = replace(metrics, below=below)
        unlogged.append(replace(in_logs, smearing=factors.numpy(), original_units=by_split))
    return unlogged


def _make_scorer(data: Dataset, loss: Loss, scale: Tensor | None, fits: int = 1) -> Scorer:
    return Scorer(
        data.train.targets,
        data.train.ranks,
        loss=loss,
        scale=scale,
        fits=fits,
        has_classes=data.schema.classes is not None,
    )


def _nonempty_splits(data: Dataset) -> dict[str, int]:
    return {split: size for split, size in data.sizes.items() if size}


def _metrics_by_fit(scorers: dict[str, Scorer], fits: int) -> list[dict[str, Metrics]]:
    """Return, for each fit, its scores by the name of the split."""
    computed = {split: scorer.compute() for split, scorer in scorers.items()}
    return [
        {split: metrics_of_fit(scores, fit, fits) for split, scores in computed.items()}
        for fit in range(fits)
    ]


class _PredictedBlock(NamedTuple):
    """A block of one split's rows, and what the fits make of it.

    Attributes:
        split: The name of the split.
        block: The rows.
        predicted: The fits' predictions (n, 3k), side by side.
        leverage: The leverages (n,), if these are training rows and leverages were asked for.
    """

    split: str
    block: Batch
    predicted: Tensor
    leverage: Tensor | None


def _prefetched_predictions(
    data: Dataset, fits: Fits, coordinates: Orthonormal | None
) -> Iterator[_PredictedBlock]:
    """Yield the same as `_predictions`. For a streamed table on a CPU, a thread works ahead."""
    predictions = _predictions(data, fits, coordinates)
    if not data.is_streamed or data.train.ranks.device.type != "cpu":
        yield from predictions
        return
    with half_the_threads():  # Reading the file and predicting are about half of the work.
        yield from prefetch(predictions)


def _predictions(
    data: Dataset, fits: Fits, coordinates: Orthonormal | None
) -> Iterator[_PredictedBlock]:
    """Yield every block with its predictions and, given `coordinates`, the training leverages.

    Every block has row numbers. Absorbed effects are added back to its targets and to the
    predictions, except the baseline's, which has no effects.
    """
    centre = fits.analytic.centre
    stacked = Fit.about(
        centre, torch.cat([fit(centre) for fit in fits]), torch.cat([fit.weight for fit in fits])
    ).to(data.train.ranks.device)
    rows_seen = dict.fromkeys(SPLITS, 0)
    for split, block in data.blocks:
        count = len(block.x)
        if not count:
            continue
        if block.row is None:  # The rows of a user's loader are numbered as they come.
            numbers = rows_seen[split] + torch.arange(count, device=block.x.device)
            block = block._replace(row=numbers)
        rows_seen[split] += count
        predicted, leverage = _predict(stacked, block, coordinates if split == "train" else None)
        if block.offset is not None:
            predicted[:, : -data.train.targets] += block.offset.repeat(1, len(fits) - 1)
            block = block._replace(y=block.y + block.offset, offset=None)
        yield _PredictedBlock(split=split, block=block, predicted=predicted, leverage=leverage)


def _predict(
    fit: Fit, block: Batch, coordinates: Orthonormal | None
) -> tuple[Tensor, Tensor | None]:
    """Return the block's predictions and, given `coordinates` with the fit's centre, leverages.

    They are computed together because centring the rows takes longer than predicting them.
    """
    if is_sparse(block.x):
        return fit(block.x, block.unseen), None
    products = []
    lengths = []
    for piece in block.pieces():
        centred = piece.x - fit.centre
        # The product is transposed so that each fit's predictions are contiguous, which speeds up
        # both the product and the sums.
        products.append(fit.weight @ centred.T)
        if coordinates is not None:
            lengths.append(coordinates.squared_lengths(centred))
    predicted = torch.cat(products, dim=1).T + fit.value_at_centre
    leverage = block.weighted(torch.cat(lengths)[:, None])[:, 0] if lengths else None
    return predicted, leverage


def negative_r2_notes(
    problem: Problem, schema: Schema, scores: Scores, absorbed_levels: int
) -> list[Note]:
    """Return a note on the worst target if the analytic fit has a negative test R2.

    Huber and quantile fits get no such note, and classes are judged by their accuracy instead.
    `absorbed_levels` is as for `problem_notes`.
    """
    analytic = scores.analytic.test
    baseline = scores.baseline.test
    if isinstance(analytic, ClassMetrics) and isinstance(baseline, ClassMetrics):
        return _low_accuracy_notes(analytic.accuracy, baseline.accuracy)
    if analytic is None or baseline is None or not (analytic.r2 < 0).any():
        return []
    if not problem.loss.is_quadratic:  # Other losses do not aim at the mean, which R2 measures.
        return []
    if schema.with_instruments is not None:  # Nor do instruments aim at the best prediction.
        return []
    worst = int(np.nanargmin(analytic.r2))
    if not schema.width and not schema.absorbed:  # The fit is the baseline.
        return []
    if analytic.mse[worst] < baseline.mse[worst]:
        ending = "which the model still beats"
    elif _effects_overfit(problem, scores, worst):
        moments = problem.moments
        ending = (
            "and the model does not beat that either. The absorbed effects overfit: there are "
            f"{moments.absorbed:,} for {moments.rows:,} training rows, and they are never "
            f"penalised. Try {remedy_for_many_effects(schema, absorbed_levels)}"
        )
    elif not schema.width:
        ending = "and the model, which has no terms, does no better"
    elif problem.path is None:
        penalty = "lasso" if problem.lasso.any() else "ridge"
        ending = f"and the model does not beat that either. Try --model.{penalty} auto"
    else:
        ending = "and even the best alpha does not beat that. The terms do not predict these rows"
    test_mean = scores.samples["test"].y_mean[worst]
    train_mean = float(problem.moments.y_mean[worst])
    message = (
        f"Test R2 is negative: the model predicts {schema.targets[worst]} worse than the test "
        f"rows' own mean ({test_mean:.3g}), which no model can know. Predicting the training mean "
        f"({train_mean:.3g}) gives R2 = {baseline.r2[worst]:z.2f}, {ending}."
    )
    return [Note("negative_test_r2", message)]


def _low_accuracy_notes(accuracy: float, baseline: float) -> list[Note]:
    if accuracy > baseline:
        return []
    message = (
        "The model does no better than always predicting the most common class of the training "
        f"rows. Its test accuracy is {accuracy:.1%}, against {baseline:.1%} for that baseline."
    )
    return [Note("low_test_accuracy", message)]


def _effects_overfit(problem: Problem, scores: Scores, target: int) -> bool:
    """Return whether noise in the absorbed effects is the likely cause of a poor test score.

    Each estimated effect adds about 1 / df of the noise's variance to the MSE on new rows, where df
    is the residual degrees of freedom. The effects are blamed if they outnumber the terms, and add
    at least half of the MSE by which the fit is worse than the baseline.
    """
    assert scores.analytic.test is not None
    assert scores.baseline.test is not None
    moments = problem.moments
    terms = int(problem.kept.sum())
    if moments.absorbed <= terms:
        return False
    freedom = moments.rows - moments.absorbed - terms - 1
    if freedom <= 0:
        return True
    noise_variance = scores.analytic.train.mse[target] * moments.rows / freedom
    shortfall = scores.analytic.test.mse[target] - scores.baseline.test.mse[target]
    return bool(noise_variance * moments.absorbed / freedom >= shortfall / 2)


# ---- Cross-validation


def cross_validate(
    data: Dataset, problem: Problem, scale: Tensor | None
) -> tuple[CrossValidation | None, list[Note]]:
    """Fit and score each fold of the training rows. Every rank must call this.

    The folds keep the penalty strengths of `problem`, and `scale` is the result of `scoring_scale`.
    Returns the scores, which are None unless the user asked for folds, and notes on any levels and
    terms that some fold could not estimate.
    """
    fold_assignment = data.fold_assignment
    if fold_assignment is None or not fold_assignment.asked:
        return None, []
    folds = data.folds()

    fits: dict[int, Fit] = {}  # by the number of the part that the fold holds out
    undetermined = torch.zeros_like(problem.kept)  # (p,) terms that some fold cannot estimate
    for moments, (training_parts, held_out) in zip(folds.training, folds.splits(), strict=True):
        rows = fold_assignment.rows_in(data.train, training_parts)
        fit, lacking = _fit_fold(problem, moments, rows, data.absent_levels.get(held_out))
        fits[held_out] = fit.to(data.train.ranks.device)
        undetermined |= lacking

    scorers = _score_held_out_rows(data, fold_assignment, fits, problem.loss, scale)
    pooled = _make_scorer(data, problem.loss, scale)
    for scorer in scorers.values():
        pooled.merge(scorer)
    per_fold = [
        FoldScores.of(metrics_of_fit(scorer.compute()), rows=folds.parts[held_out].rows)
        for held_out, scorer in scorers.items()
    ]
    scores = CrossValidation.of(
        metrics_of_fit(pooled.compute()),
        rows=sum(fold.rows for fold in per_fold),
        folds=len(per_fold),
        split=fold_assignment.order,
        optimistic=problem.path is not None,
        per_fold=per_fold,
    )
    levels = {name for each in data.absent_levels.values() for name in each.names}
    terms = compress(data.schema.terms, undetermined.tolist())
    return scores, _absent_from_folds_notes(sorted(levels), list(terms))


def _fit_fold(
    problem: Problem, moments: Moments, rows: Rows, absent: AbsentLevels | None
) -> tuple[Fit, Tensor]:
    """Return the fit of a fold's training `rows`, and a mask (p,) of terms that they leave at 0.

    The fit predicts as a model of those rows alone would. An `absent` level thus takes the average
    effect, and its terms are not in the mask.
    """
    if absent is not None:
        moments = absent.training_moments(moments)
    fold_problem = rebuild_problem(problem, moments)
    fit = _solve_fold(fold_problem, rows)
    undetermined = (moments.x_spread == 0) & (problem.moments.x_spread > 0)
    if not problem.penalised:
        undetermined |= problem.kept & ~fold_problem.kept
    if absent is None:
        return fit, undetermined
    weight, bias_change = absent.averaged(fit.weight)
    value_at_centre = fit.value_at_centre + bias_change + (weight - fit.weight) @ fit.centre
    return Fit.about(fit.centre, value_at_centre, weight), undetermined & ~absent.unused_terms


def _solve_fold(problem: Problem, rows: Rows) -> Fit:
    """Return a fold's solution. Only a robust loss reads the rows for it.

    Least squares skips iterative refinement, which would change no digit that a score shows.
    """
    if problem.loss.is_quadratic and not problem.lasso.any():
        return unrefined_fit(problem)
    return solve_reference(problem, rows).fit


def _score_held_out_rows(
    data: Dataset,
    fold_assignment: FoldAssignment,
    fits: dict[int, Fit],
    loss: Loss,
    scale: Tensor | None,
) -> dict[int, Scorer]:
    """Score each fold's held-out rows with that fold's fit, all in one pass.

    `fits` and the result are keyed by the number that `fold_assignment` gives those rows.
    """
    scorers = {part: _make_scorer(data, loss, scale) for part in fits}
    for part, block in fold_assignment.blocks_by_part(data.train):
        if part in fits:
            predicted = torch.cat([fits[part](piece.x) for piece in block.pieces()])
            # The targets are laid out as in the scoring pass, since the layout affects rounding.
            scorers[part].add(predicted, block._replace(y=column_major(block.y)))
    return scorers


def _absent_from_folds_notes(levels: list[str], terms: list[str]) -> list[Note]:
    sentences = []
    if levels:
        sentences.append(
            f"In some folds, the training rows lack {listing(levels, 4)}. Those folds predict such "
            "a level with the average effect of its column."
        )
    if terms:
        sentences.append(
            f"In some folds, the training rows give no information on {listing(terms, 4)}. Those "
            "folds give such a term weight 0."
        )
    return [Note("absent_from_folds", " ".join(sentences))] if sentences else []
