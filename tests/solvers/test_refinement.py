"""Compensated arithmetic, against exact fractions."""

from fractions import Fraction

import torch

from lit_linreg.engine.solvers.refinement import product


def test_a_product_has_26_digits():
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(s, generator=generator, dtype=torch.float64) for s in [(1, 900), (900, 1)])
    terms = [
        Fraction(x) * Fraction(y) for x, y in zip(a[0].tolist(), b[:, 0].tolist(), strict=True)
    ]
    found = sum(Fraction(part.item()) for part in product(a, b))
    assert abs(found - sum(terms)) < 1e-26 * sum(map(abs, terms))
