"""Aliased terms: which coefficients the training rows do not determine, and how to say so.

If c = a + 2b in the training rows, then c is aliased and gets weight 0. The coefficients of a and b
are then not identified, because each of them also holds a part of the effect of c.
"""

import math
from itertools import compress

import torch
from torch import Tensor

from lit_linreg.engine.linalg.rows import zeros
from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing

# A message names at most this many terms of one factor. With more, it gives their number.
MAX_LISTED_LEVELS = 3
# A note spells out what a coefficient estimates if that involves at most this many aliased terms.
MAX_EXAMPLE_TERMS = 3


def null_directions(problem: Problem) -> Tensor:
    """Return the changes of [bias, weight] that change no fitted value, (1 + p, aliased terms).

    Each aliased term gives one direction. That of a constant term leaves the bias out, because the
    bias is understood to hold whatever is constant. A penalty leaves no such freedom.
    """
    if problem.kept.all() or problem.penalised:
        return zeros(1 + len(problem.kept), 0)
    dependencies = problem.dependencies
    aliased = dependencies.aliased
    weight_changes = -dependencies.recipes * dependencies.involved
    is_constant = ~weight_changes.any(0)
    weight_changes[aliased, torch.arange(len(aliased))] = 1

    bias_changes = problem.centre @ dependencies.recipes - problem.centre[aliased]
    rounding = dependencies.error / math.sqrt(problem.moments.total_weight)
    involves_bias = (bias_changes.abs() > rounding) & ~is_constant
    return torch.cat([(bias_changes * involves_bias)[None], weight_changes])


def unidentified(problem: Problem) -> Tensor:
    """Return a mask (1 + p,) of the coefficients that share their effect with an aliased term.

    The aliased terms themselves are not in it. Under a penalty, the mask is all false.
    """
    estimated = torch.cat([torch.tensor([problem.bias]), problem.kept])
    return null_directions(problem).any(1) & estimated


def name_coefficients(schema: Schema, mask: Tensor) -> str:
    """Return the names of the coefficients in a mask over [bias, weight], as a list for a message.

    Many levels of one factor are shortened to a count, such as "12 terms of district".
    """
    has_bias, *has_term = mask.tolist()
    terms = schema.terms
    names = []
    counted_factors = []
    for factor, indices in schema.groups.items():
        chosen = [terms[index] for index in indices if has_term[index]]
        if len(chosen) > MAX_LISTED_LEVELS:
            counted_factors.append(f"{len(chosen):,} terms of {factor}")
        else:
            names += chosen
    names += counted_factors
    if has_bias:
        names.append("the bias")
    return listing(names, 12)


def collinear_notes(problem: Problem, schema: Schema, aliased: Tensor) -> list[Note]:
    """Return a note on the aliased terms, and on the coefficients that they leave unidentified.

    The mask `aliased` (p,) must leave out the constant terms, which have a note of their own.
    """
    if not aliased.any():
        return []
    names = listing(compress(schema.terms, aliased.tolist()))
    message = (
        "These terms get weight 0, because they are linear combinations of earlier terms "
        f"(aliased): {names}."
    )
    involved = unidentified(problem)
    if involved.any():
        remedy = "--data.drop" if schema.formula is None else "--data.formula"
        message += (
            " As a result, these coefficients are not identified, and have no t, p or interval: "
            f"{name_coefficients(schema, involved)}. Each also includes part of the aliased terms' "
            f"effects{_example(problem, schema, involved)}. Use {remedy} to leave out one column "
            "of each collinear set."
        )
    return [Note("collinear", message)]


def _example(problem: Problem, schema: Schema, involved: Tensor) -> str:
    """Return a clause on what the first unidentified weight estimates.

    It is "" if the clause would be too long, or if only the bias is unidentified.
    """
    if not involved[1:].any():
        return ""
    dependencies = problem.dependencies
    terms = schema.terms
    first = int(involved[1:].nonzero()[0])
    parts = []
    for dependency in dependencies.involved[first].nonzero()[:, 0].tolist():
        multiple = float(dependencies.recipes[first, dependency])
        sign = "-" if multiple < 0 else "+"
        size = f"{abs(multiple):.3g}"
        aliased_term = terms[int(dependencies.aliased[dependency])]
        parts.append(f"{sign} {aliased_term}" if size == "1" else f"{sign} {size} * {aliased_term}")
    if len(parts) > MAX_EXAMPLE_TERMS:
        return ""
    return f": the weight of {terms[first]} estimates {terms[first]} {' '.join(parts)}"
