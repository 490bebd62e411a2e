"""Exact derivatives of a formula's factors, from which marginal effects are made.

A numeric factor is a basis applied to the value of an expression. By the chain rule, its slope is
the basis's derivative at that value, times the expression's derivative. The latter is found
symbolically, and is itself an expression for `tensor_expressions.evaluate`.

Automatic differentiation would give `abs(x)` a slope of 0 at its kink. The rules here give NaN or
infinity wherever there is no slope, so that the caller can tell.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from lit_linreg.engine.terms.design_matrix import Basis, compile_basis
from lit_linreg.engine.terms.formula import Factor, Polynomial, Spline
from lit_linreg.engine.terms.tensor_expressions import CALENDAR, TESTS, Expression, columns_in, walk

# The results of these operations change only in jumps.
STEPS = (*TESTS, *CALENDAR, "and", "or", "not")

_CPU = torch.device("cpu")

# The derivative of each smooth function of one operand, at the value u.
_FUNCTION_DERIVATIVES: dict[str, Callable[[Expression], Expression]] = {
    "-": lambda u: -1.0,
    "log": lambda u: ("/", 1.0, u),
    "log1p": lambda u: ("/", 1.0, ("+", 1.0, u)),
    "exp": lambda u: ("exp", u),
    "sqrt": lambda u: ("/", 0.5, ("sqrt", u)),
    "abs": lambda u: ("/", u, ("abs", u)),
    "asinh": lambda u: ("/", 1.0, ("sqrt", ("+", 1.0, ("^", u, 2.0)))),
}


def smooth_columns(expression: Expression) -> list[str]:
    """Return the columns that an expression reads outside any of the `STEPS`."""
    return [part[1] for part in walk(expression, leaves=STEPS) if part[0] == "column"]


def stepped_columns(expression: Expression) -> list[str]:
    """Return the columns whose values can make an expression jump.

    A value that changes stays present, so what `is.na` reads does not count.
    """
    parts = walk(expression, leaves=["is.na"])
    steps = [part for part in parts if part[0] in STEPS]
    return [name for step in steps for name in columns_in(step, leaves=["is.na"])]


def derivative(expression: Expression, column: str) -> Expression:
    """Return the derivative of an expression by a column, with the results of `STEPS` held fixed.

    It is the constant 0 if the expression reads the column only inside such steps, or not at all.
    """
    if not isinstance(expression, tuple) or expression[0] in STEPS:
        return 0.0
    operation, *operands = expression
    if operation == "column":
        return float(operands[0] == column)
    if operation == "ifelse":
        condition, *branches = operands
        slopes = [derivative(branch, column) for branch in branches]
        return 0.0 if slopes == [0, 0] else ("ifelse", condition, *slopes)

    parts = []
    for position, operand in enumerate(operands):
        inner = derivative(operand, column)
        if inner != 0:
            parts.append(("*", _partial_derivative(expression, position), inner))
    return ("+", *parts) if parts else 0.0


def _partial_derivative(expression: Expression, position: int) -> Expression:
    """Return the derivative of an operation's result by its operand at `position`."""
    assert isinstance(expression, tuple)
    operation, *operands = expression
    if operation == "+":
        return 1.0
    if operation in _FUNCTION_DERIVATIVES:
        return _FUNCTION_DERIVATIVES[operation](operands[0])
    left, right = operands
    by_left_and_right: dict[str, tuple[Expression, Expression]] = {
        "*": (right, left),
        "/": (("/", 1.0, right), ("-", ("/", expression, right))),
        "^": (("*", right, ("^", left, ("+", right, -1.0))), ("*", expression, ("log", left))),
    }
    return by_left_and_right[operation][position]


def basis_derivative(factor: Factor) -> Basis:
    """Return the function that gives the slope of each of a numeric factor's columns, on the CPU.

    The slopes are by the factor's value, and not by a column of the table.
    """
    if isinstance(factor, Polynomial):
        return partial(_power_slopes if factor.raw else _orthogonal_slopes, factor)
    if isinstance(factor, Spline):
        return compile_basis(_differentiated(factor), _CPU)
    return lambda values: torch.ones_like(values)[None]


def _power_slopes(factor: Polynomial, values: Tensor) -> Tensor:
    return torch.stack([degree * values.pow(degree - 1) for degree in range(1, factor.degree + 1)])


def _orthogonal_slopes(factor: Polynomial, values: Tensor) -> Tensor:
    """Run the derivative of the three-term recurrence that `Polynomial` describes."""
    scales = factor.scales
    polynomials = [torch.full_like(values, 1 / scales[0]), *compile_basis(factor, _CPU)(values)]
    slopes = [torch.zeros_like(values), torch.zeros_like(values)]
    for k, centre in enumerate(factor.centres):
        slope = polynomials[k] + (values - centre) * slopes[-1] - scales[k] * slopes[-2]
        slopes.append(slope / scales[k + 1])
    return torch.stack(slopes[2:])


def _differentiated(spline: Spline) -> Spline:
    """Return the spline whose pieces are the derivatives of this one's cubics."""
    pieces = tuple(
        (linear, tuple(2 * c for c in square), tuple(3 * c for c in cube), (0.0,) * spline.df)
        for _, linear, square, cube in spline.pieces
    )
    return replace(spline, pieces=pieces)
