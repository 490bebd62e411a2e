import numpy as np
import pytest
import torch
from sklearn import metrics

from lit_linreg.engine.stats.scorer import RegressionMetrics
from tests.support import close


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e9, 1), (0, 1e-9)])
def test_weighted_metrics_at_any_offset_and_scale(offset, scale):
    random = np.random.default_rng(0)
    y, weight = offset + scale * random.normal(size=(50, 2)), random.uniform(0.1, 2, 50)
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
    ours, y = RegressionMetrics(1), torch.full((9, 1), 0.1, dtype=torch.float64)
    ours.update(y + 1, y)
    assert ours.compute()["r2"].isnan()
