"""The derivatives of each loss against autograd, and the tables that list the losses."""

from typing import get_args

import pytest
import torch

from lit_linreg.engine.solvers.losses import LOSSES, LossName, make_loss
from lit_linreg.engine.solvers.solve import ROBUST_SOLVERS
from tests.support import close

RESIDUALS = torch.linspace(-5, 5, 40, dtype=torch.float64)
SCALE = torch.tensor(0.7, dtype=torch.float64)


def test_every_loss_has_its_name_and_a_solver():
    assert tuple(LOSSES) == get_args(LossName)
    assert [loss.name for loss in LOSSES.values()] == list(LOSSES)
    assert set(ROBUST_SOLVERS) == {loss for loss in LOSSES.values() if not loss.is_quadratic}


@pytest.mark.parametrize("name", LOSSES)
def test_slope_and_curvature_are_the_derivatives(name):
    loss = make_loss(name, quantile=0.8)
    residual = RESIDUALS.clone().requires_grad_()
    (slope,) = torch.autograd.grad(loss.value(residual, SCALE).sum(), residual)
    (curvature,) = torch.autograd.grad(loss.slope(residual, SCALE).sum(), residual)
    close(loss.slope(RESIDUALS, SCALE), slope)
    close(loss.curvature(RESIDUALS, SCALE), curvature)


@pytest.mark.parametrize("name", LOSSES)
def test_the_majorising_parabola_lies_above_the_loss(name):
    loss = make_loss(name, quantile=0.8)
    touching = RESIDUALS[:, None]
    distance = RESIDUALS - touching
    parabola = (
        loss.value(touching, SCALE)
        + loss.slope(touching, SCALE) * distance
        + loss.majorising_curvature(touching, SCALE) * distance.square() / 2
    )
    assert (parabola >= loss.value(RESIDUALS, SCALE) - 1e-12).all()
