"""Scoring several fits on every split in one pass, which also feeds the figures and diagnostics.

Cross-validation: the reference solution of each fold, scored on the rows that it did not see.
"""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_linreg.engine.linalg.folds import Folding
from lit_linreg.engine.linalg.rows import Batch, Rows
from lit_linreg.engine.linalg.threads import half_the_threads, prefetch
from lit_linreg.engine.solvers.build import posed_again
from lit_linreg.engine.solvers.least_squares import unrefined_fit
from lit_linreg.engine.solvers.objective import Loss
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.stats.diagnostics.residuals import Diagnostics
from lit_linreg.engine.stats.metrics import (
    CrossValidation,
    FoldScores,
    Metrics,
    RegressionMetrics,
    RobustMetrics,
    Scored,
    metrics_record,
)
from lit_linreg.engine.stats.plot_data import Sampler
from lit_linreg.engine.stats.records import Sample
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.engine.terms.formula import in_own_units
from lit_linreg.errors import Note, listing

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Scores:
    fits: list[Scored]
    samples: dict[str, Sample]  # by split


def score(
    data: Dataset,
    fits: Sequence[Fit],
    loss: Loss,
    scale: Tensor | None = None,
    diagnostics: Diagnostics | None = None,
) -> Scores:
    """`fits` start with the analytic one and the model's. Every rank must call this.

    `scale` (k,) is Huber's, or for a quantile the residual that counts as being on the fit.
    """
    rows, targets = data.train, data.train.targets
    sizes = {name: size for name, size in data.sizes.items() if size}
    tallies = {name: Tally(rows, len(fits), loss, scale) for name in sizes}
    samplers = {name: Sampler(rows, size) for name, size in sizes.items()}
    logged = any(data.schema.originals)
    smearing = rows.zeros(len(fits) * targets)
    for name, block, predicted in _predictions(data, fits):
        tallies[name].add(predicted, block.y, block.weight)
        leverage = None
        if name == "train" and diagnostics is not None:
            leverage = diagnostics.add(block, predicted[:, :targets])
        if name == "train" and logged:
            smearing += block.weighted((block.y.repeat(1, len(fits)) - predicted).exp()).sum(0)
        samplers[name].add(block, predicted[:, : 2 * targets], leverage)

    samples = {name: sampler.sample(name) for name, sampler in samplers.items()}
    metrics = _by_fit(tallies, len(fits))
    scored = [
        Scored(fit.weight.numpy(), fit.bias.numpy(), own["train"], own.get("val"), own.get("test"))
        for fit, own in zip(fits, metrics, strict=True)
    ]
    if logged:
        total_weight = samples["train"].mean_weight * sizes["train"]
        factors = rows.ranks.sum(smearing).reshape(len(fits), targets) / total_weight
        if loss.name == "quantile":  # a quantile of log(y) is the log of that quantile of y
            factors = torch.ones_like(factors)
        scored = _with_original_units(data, fits, scored, factors)
    return Scores(scored, samples)


def _with_original_units(
    data: Dataset, fits: Sequence[Fit], scored: list[Scored], smearing: Tensor
) -> list[Scored]:
    """This takes a second pass, since no row can be scored until Duan's factors are known."""
    originals = data.schema.originals
    smearing = smearing.where(torch.tensor([each is not None for each in originals]), torch.nan)
    factors = smearing.to(data.train.ranks.device)  # (fits, k)
    tallies = {
        name: Tally(data.train, len(fits), Loss()) for name, size in data.sizes.items() if size
    }
    for name, block, predicted in _predictions(data, fits):
        values = in_own_units(originals, predicted.unflatten(1, factors.shape), factors)
        tallies[name].add(values.flatten(1), in_own_units(originals, block.y), block.weight)
    return [
        replace(each, smearing=factor, original_units=metrics)
        for each, factor, metrics in zip(
            scored, smearing.numpy(), _by_fit(tallies, len(fits)), strict=True
        )
    ]


def _predictions(data: Dataset, fits: Sequence[Fit]) -> Iterator[tuple[str, Batch, Tensor]]:
    """The rows of each split in each block, numbered, with every fit's predictions side by side."""
    if data.mixed is None or data.train.ranks.device.type != "cpu":
        yield from _predict(data, fits)
        return
    with half_the_threads():  # reading a file and predicting is about half of the work
        yield from prefetch(_predict(data, fits))


def _predict(data: Dataset, fits: Sequence[Fit]) -> Iterator[tuple[str, Batch, Tensor]]:
    centre = fits[0].centre
    values, weights = [fit(centre) for fit in fits], [fit.weight for fit in fits]
    stacked = Fit.about(centre, torch.cat(values), torch.cat(weights)).to(data.train.ranks.device)
    seen = dict.fromkeys(SPLITS, 0)
    for block, members in data.by_split():
        for name, places in members.items():
            part = block.take(places)
            if not (count := len(part.x)):
                continue
            if part.row is None:  # a user's loader, whose rows are numbered as they come
                part = part._replace(row=seen[name] + torch.arange(count, device=part.x.device))
            seen[name] += count
            # Each fit's predictions are contiguous, which speeds the product and the sums.
            slopes = [stacked.weight @ (piece.x - stacked.centre).T for piece in part.pieces()]
            predicted = torch.cat(slopes, dim=1).T + stacked.value_at_centre
            if part.offset is not None:  # the last fit is the constant, which has no effects
                predicted[:, : -part.y.shape[1]] += part.offset.repeat(1, len(fits) - 1)
                part = part._replace(y=part.y + part.offset)
            yield name, part, predicted


class Tally:
    """The metrics of several fits on one split."""

    def __init__(self, like: Rows, fits: int, loss: Loss, scale: Tensor | None = None) -> None:
        self._fits = fits
        sync = like.ranks.size > 1
        if scale is None:
            self._sums = RegressionMetrics(like.targets * fits, sync_on_compute=sync)
        else:
            self._sums = RobustMetrics(loss, scale.repeat(fits), sync)
        self._sums.to(like.ranks.device)

    def add(self, predicted: Tensor, y: Tensor, weight: Tensor | None) -> None:
        self._sums.update(predicted, y.T.repeat(self._fits, 1).T, weight)

    def merge(self, other: "Tally") -> None:
        self._sums.merge(other._sums)

    def metrics(self) -> list[Metrics]:
        with warnings.catch_warnings(action="ignore"):  # a rank may have had no rows
            computed = self._sums.compute()
        values = {key: each.cpu().reshape(self._fits, -1).numpy() for key, each in computed.items()}
        return [metrics_record({k: values[k][fit] for k in values}) for fit in range(self._fits)]


def _by_fit(tallies: dict[str, Tally], fits: int) -> list[dict[str, Metrics]]:
    metrics = {name: tally.metrics() for name, tally in tallies.items()}
    return [{name: each[fit] for name, each in metrics.items()} for fit in range(fits)]


def cross_validate(
    data: Dataset, problem: Problem, scale: torch.Tensor | None
) -> tuple[CrossValidation | None, list[Note]]:
    """None unless folds were asked for. `scale` is as for `score`. Every rank must call this."""
    folding = data.folding
    if folding is None or not folding.asked:
        return None, []
    folds = data.folds()
    fits: dict[int, Fit] = {}  # by the part that each is scored on
    lost = torch.zeros_like(problem.kept)  # terms that some fold's training rows say nothing about
    for moments, (parts, held) in zip(folds.training, folds.splits(), strict=True):
        own = posed_again(problem, moments)
        fits[held] = _solve(own, folding.only(data.train, parts)).to(data.train.ranks.device)
        lost |= (moments.x_spread == 0) & (problem.moments.x_spread > 0)
        if not problem.penalised:
            lost |= problem.kept & ~own.kept
    pooled, tallies = _score(data.train, folding, fits, problem, scale)
    per_fold = [
        FoldScores.of(tally.metrics()[0], rows=folds.parts[held].rows)
        for held, tally in tallies.items()
    ]
    found = CrossValidation.of(
        pooled.metrics()[0],
        rows=sum(fold.rows for fold in per_fold),
        folds=len(per_fold),
        split=folding.order,
        optimistic=problem.path is not None,
        per_fold=per_fold,
    )
    return found, _lost_notes([t for t, gone in zip(data.schema.terms, lost, strict=True) if gone])


def _solve(problem: Problem, rows: Rows) -> Fit:
    """Only a robust loss reads the rows. Refining would change no digit that a score shows."""
    if problem.loss.name == "mse" and not problem.lasso.any():
        return unrefined_fit(problem)
    return solve_reference(problem, rows).fit


def _score(
    rows: Rows, folding: Folding, fits: dict[int, Fit], problem: Problem, scale: torch.Tensor | None
) -> tuple[Tally, dict[int, Tally]]:
    tallies = {held: Tally(rows, 1, problem.loss, scale) for held in fits}
    for part, block in folding.divided(rows):
        if part in fits:
            predicted = torch.cat([fits[part](piece.x) for piece in block.pieces()])
            tallies[part].add(predicted, block.y, block.weight)
    pooled = Tally(rows, 1, problem.loss, scale)
    for tally in tallies.values():
        pooled.merge(tally)
    return pooled, tallies


def _lost_notes(terms: list[str]) -> list[Note]:
    if not terms:
        return []
    message = (
        f"In some folds, the training rows say nothing about {listing(terms, 4)}, which then get "
        "weight 0."
    )
    return [Note("absent_from_folds", message)]
