"""Every operation of a formula is a step, or has a derivative that agrees with a difference."""

from types import SimpleNamespace

import pytest
import torch

from lit_linreg.engine.terms.derivatives import STEPS, derivative
from lit_linreg.engine.terms.tensor_expressions import _ASSOCIATIVE, _OPERATIONS, evaluate
from tests.support import close

X = ("column", "x")
SCALED = ("*", X, 1.5)
OPERANDS = {
    **{operation: [SCALED, ("exp", X)] for operation in "+*/^"},
    "ifelse": [(">", X, 0.5), ("log", ("+", X, -0.5)), ("exp", X)],
}


def at(expression, x):
    cells = SimpleNamespace(
        device=x.device, numbers=lambda _: x, truth=lambda _: (x > 0.5).double()
    )
    return evaluate(expression, cells)


@pytest.mark.parametrize("operation", sorted({*_OPERATIONS, *_ASSOCIATIVE} - set(STEPS)))
def test_the_derivative_of_each_operation(operation):
    expression = (operation, *OPERANDS.get(operation, [SCALED]))
    x = torch.tensor([0.3, 1.0, 2.2], dtype=torch.float64)
    difference = (at(expression, x + 1e-6) - at(expression, x - 1e-6)) / 2e-6
    close(at(derivative(expression, "x"), x).expand(3), difference, rtol=1e-7, atol=1e-9)
    assert derivative(expression, "other") == 0
