"""Merged summaries, against NumPy on all the rows at once."""

import numpy as np
import pytest
import torch

from lit_linreg.engine.linalg.gram import shifted_gram
from lit_linreg.engine.linalg.moments import FactorSums, GramSums
from lit_linreg.engine.linalg.rows import Batch, Rows
from tests.support import close


def gram_sums(block):
    return GramSums.of(shifted_gram(Rows(lambda: [block], terms=3, targets=1)))


@pytest.mark.parametrize("summarise", [gram_sums, FactorSums.of])
def test_merged_sums_have_the_moments_of_all_the_rows(summarise):
    random = np.random.default_rng(0)
    table = random.normal(size=(50, 4)) + np.arange(50)[:, None]
    table[:, 2] = 0.1
    weight = random.uniform(0.2, 3, 50)
    batch = Batch(torch.tensor(table[:, :3]), torch.tensor(table[:, 3:]), torch.tensor(weight))
    first = summarise(batch.take(slice(0, 20)))
    second = summarise(batch.take(slice(20, 50)))

    moments = first.merge(second).moments(terms=3)

    covariance = np.cov(table.T, aweights=weight, ddof=0)
    assert moments.rows == 50
    assert moments.x_spread[2] == 0
    close(moments.x_mean, np.average(table[:, :3], axis=0, weights=weight))
    close(moments.x_covariance[:2, :2], covariance[:2, :2])
    close(moments.y_variance, covariance[3, 3])
