"""Scoring several fits on every split in one pass, which also feeds the figures and diagnostics."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from lit_linreg.linalg.ahead import half_the_threads, read_ahead
from lit_linreg.linalg.rows import Block, Rows
from lit_linreg.solvers.losses import Loss
from lit_linreg.solvers.problem import Fit
from lit_linreg.stats.diagnostics import Diagnostics
from lit_linreg.stats.metrics import RegressionMetrics
from lit_linreg.stats.robust_metrics import RobustMetrics
from lit_linreg.stats.sampling import Sampler
from lit_linreg.stats.scores import Metrics, Scored, metrics_record
from lit_linreg.stats.traces import Sample
from lit_linreg.terms.formula import in_own_units
from lit_linreg.terms.prepared import Prepared

SPLITS = ("train", "val", "test")


@dataclass(frozen=True)
class Scores:
    fits: list[Scored]
    samples: dict[str, Sample]  # by split


def score(
    data: Prepared,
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
    data: Prepared, fits: Sequence[Fit], scored: list[Scored], smearing: Tensor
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


def _predictions(data: Prepared, fits: Sequence[Fit]) -> Iterator[tuple[str, Block, Tensor]]:
    """The rows of each split in each block, numbered, with every fit's predictions side by side."""
    if data.mixed is None or data.train.ranks.device.type != "cpu":
        yield from _predict(data, fits)
        return
    with half_the_threads():  # reading a file and predicting is about half of the work
        yield from read_ahead(_predict(data, fits))


def _predict(data: Prepared, fits: Sequence[Fit]) -> Iterator[tuple[str, Block, Tensor]]:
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
