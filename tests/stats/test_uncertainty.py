"""Prediction intervals, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import torch

from lit_linreg import Arrays
from lit_linreg.engine.linalg.rows import Batch
from tests.api.test_solve import allocated
from tests.stats.test_covariance import reference
from tests.support import close, design, fitted, houses


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["classical", "hc3", "cluster"])
def test_prediction_intervals_need_only_the_checkpoint(lit, kind, tmp_path):
    frame = houses()
    new = houses(7, seed=1)
    frame.to_csv("train.csv", index=False)
    new.drop(columns=["price", "street"]).to_csv("new.csv", index=False)
    lit(
        "fit --data.path train.csv --data.target price --data.sample_weight w "
        f"--data.cluster street --data.test_fraction 0 --analytic.standard_errors {kind} "
        "--run_dir run"
    )
    (tmp_path / "train.csv").unlink()
    lit("predict --ckpt_path run/model.ckpt --data.path new.csv --interval 0.9")
    theirs = reference(design(frame), frame.price, frame.w, frame.street, kind)
    prediction = theirs.get_prediction(design(new), weights=new.w.to_numpy())
    if kind == "cluster":  # statsmodels has clusters - 1 for its coefficients, but not here
        prediction.dist_args = (frame.street.nunique() - 1,)
    bounds = pd.read_csv("predictions.csv")[["lower_price", "upper_price"]]
    close(bounds, prediction.conf_int(obs=True, alpha=0.1), 1e-8)


def test_robust_intervals_hold_no_copy_of_the_batch_for_each_target():
    random = np.random.default_rng(0)
    data = Arrays(random.normal(size=(200, 40)), random.normal(size=(200, 30)))
    uncertainty = fitted(data, "hc1", solver="analytic").uncertainty
    x = torch.tensor(random.normal(size=(2000, 40)))
    assert allocated(lambda: uncertainty.interval(Batch(x, x[:, :30]), 0.95)) < 2 * x.nbytes
