"""Rows to predict that the training rows say nothing about."""

import io
from dataclasses import asdict

import numpy as np
import pytest
import torch

from lit_linreg.engine.linalg.moments import measure_moments
from lit_linreg.engine.solvers.build import build_problem
from lit_linreg.engine.solvers.objective import Objective
from lit_linreg.engine.stats.diagnostics.extrapolation import Support, SupportCheck
from lit_linreg.engine.store.matrices import Matrices
from lit_linreg.engine.terms.schema import Schema


def checked(x, new, **options):
    """Check `new` against a saved and reloaded support of `x`. Return the flags and the notes."""
    moments = measure_moments(Matrices.of(x, np.cos(np.arange(len(x))), None).rows())
    problem = build_problem(moments, Objective(**options))
    file = io.BytesIO()
    torch.save(asdict(Support.of(problem)), file)
    support = Support.from_entry(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    check = SupportCheck(support, Schema.numbered(x.shape[1], 1), torch.device("cpu"))
    flags = [check.add(batch) for batch in torch.tensor(new).split(1000)]
    return torch.cat(flags).tolist(), [note.message for note in check.notes()]


def related(rows, seed=0):
    """Return four columns in which x2 = x0 / 3 + x1, and x3 is always 20."""
    a, b = np.random.default_rng(seed).normal(5, 2, (2, rows))
    return np.column_stack([a, b, a / 3 + b, np.full(rows, 20.0)])


@pytest.mark.parametrize("rows", [30, 60_000])
@pytest.mark.parametrize("ridge", [0.0, 2.0])
def test_broken_relations_are_counted_and_named(rows, ridge):
    new = related(5, seed=1)
    new[1, 3] = 900
    new[2, 0] += 0.01
    new[3] = [np.nan, 0, 0, 900]
    flags, (message,) = checked(related(rows), new, ridge=ridge)
    assert flags == [False, True, True, False, False]
    assert "2 rows" in message
    assert "x3 was constant" in message
    assert "x2 was determined by other terms" in message


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("seed", range(5))
def test_units_offsets_and_rounding_flag_nothing(seed, bias):
    random = np.random.default_rng(seed)
    scale = 10.0 ** random.integers(-9, 9, 4)
    offset = 10.0 ** random.integers(0, 7, 4)
    both = np.vectorize(lambda value: float(f"{value:.15g}"))((related(400) + offset) * scale)
    assert checked(both[:200], both, bias=bias) == ([False] * 400, [])


def test_without_a_bias_a_constant_has_a_weight_of_its_own():
    new = related(2, seed=1)
    new[0, 3] = 21
    new[1, 2] += 1
    assert checked(related(30), new, bias=False)[0] == [False, True]


def test_more_terms_than_rows_is_what_ridge_is_for():
    x, new = np.random.default_rng(0).normal(size=(2, 10, 40))
    assert not any(checked(x, new, ridge=1.0)[0])
    assert all(checked(x, new)[0])


def test_the_shares_of_an_unseen_level_keep_the_dummies_sum():
    dummies = np.eye(3)[np.arange(20) % 3]
    new = np.array([dummies.mean(0), [0, 0, 0]])
    assert checked(dummies, new)[0] == [False, True]


def test_only_an_absurd_distance_is_flagged():
    flags, (message,) = checked(np.arange(11.0)[:, None], np.array([[100.0], [-999_999]]))
    assert flags == [False, True]
    assert ": x is over 100 standard deviations" in message
