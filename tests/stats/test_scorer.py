"""Running scores, against scikit-learn."""

import numpy as np
import pytest
import torch
from sklearn import metrics

from lit_linreg.engine.linalg.ranks import Ranks
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.engine.solvers.losses import HuberLoss, QuantileLoss
from lit_linreg.engine.stats.scorer import RegressionMetrics, Scorer
from tests.support import close


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-9)])
def test_weighted_metrics_at_any_offset_and_scale(offset, scale):
    random = np.random.default_rng(0)
    y = offset + scale * random.normal(size=(50, 2))
    weight = random.uniform(0.1, 2, 50)
    predicted = y + scale * random.normal(0, 0.5, (50, 2))
    ours = RegressionMetrics(2)
    for rows in (slice(0, 1), slice(1, 1), slice(1, 20), slice(20, 50)):
        ours.update(*(torch.from_numpy(part[rows]) for part in (predicted, y, weight)))
    theirs = {
        "mse": metrics.mean_squared_error,
        "rmse": metrics.root_mean_squared_error,
        "mae": metrics.mean_absolute_error,
        "r2": metrics.r2_score,
    }
    for name, value in ours.compute().items():
        close(value, theirs[name](y, predicted, sample_weight=weight, multioutput="raw_values"))


def test_r2_of_a_constant_target_is_undefined():
    ours = RegressionMetrics(1)
    y = torch.full((9, 1), 0.1, dtype=torch.float64)
    ours.update(y + 1, y)
    assert ours.compute()["r2"].isnan()


def test_fits_side_by_side_are_scored_with_their_absorbed_effects():
    y, offset, first, second = torch.from_numpy(np.random.default_rng(0).normal(size=(4, 30, 2)))
    scorer = Scorer(2, Ranks(), fits=2)
    scorer.add(torch.cat([first, second], dim=1), Batch(x=y, y=y, offset=offset))
    actual = (y + offset).numpy()
    wanted = [
        metrics.r2_score(actual, (predicted + offset).numpy(), multioutput="raw_values")
        for predicted in (first, second)
    ]
    close(scorer.compute()["r2"], np.concatenate(wanted))


def test_a_quantile_needs_no_scale_but_huber_does():
    y = torch.arange(10, dtype=torch.float64)[:, None]
    predicted = torch.full_like(y, 7.0)
    quantile = Scorer(1, Ranks(), loss=QuantileLoss(0.8))
    huber = Scorer(1, Ranks(), loss=HuberLoss())
    for scorer in (quantile, huber):
        scorer.add(predicted, Batch(x=y, y=y))
    close(quantile.compute()["pinball"], metrics.mean_pinball_loss(y, predicted, alpha=0.8))
    close(quantile.compute()["below"], 0.7)
    assert list(huber.compute()) == ["mse", "rmse", "mae", "r2"]
