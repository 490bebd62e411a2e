import numpy as np
import torch

from lit_linreg import Arrays
from lit_linreg.engine.linalg.rows import Batch
from tests.api.test_solving import allocated
from tests.support import fitted


def test_robust_intervals_hold_no_copy_of_the_batch_for_each_target():
    random = np.random.default_rng(0)
    data = Arrays(random.normal(size=(200, 40)), random.normal(size=(200, 30)))
    uncertainty = fitted(data, "hc1", solver="analytic").uncertainty
    x = torch.tensor(random.normal(size=(2000, 40)))
    assert allocated(lambda: uncertainty.interval(Batch(x, x[:, :30]), 0.95)) < 2 * x.nbytes
