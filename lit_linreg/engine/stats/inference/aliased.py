"""Which coefficients the training rows do not determine, and what they then stand for."""

import math
from itertools import compress

import torch
from torch import Tensor

from lit_linreg.engine.solvers.problem import Problem
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, listing

MAX_LISTED_LEVELS = 3
MAX_SPELLED_PARTS = 3


def null_directions(problem: Problem) -> Tensor:
    """(1 + p, a): the changes in [bias, weight] that change no fitted value.

    There is one for each aliased term. That of a constant leaves the bias out, since everyone
    reads the bias as holding whatever is constant.
    """
    found, centre = problem.dependencies, problem.centre
    directions = -found.recipes * found.involved
    is_constant = ~directions.any(0)
    directions[found.aliased, torch.arange(len(found.aliased))] = 1
    exact_offset = centre @ found.recipes - centre[found.aliased]
    needs_bias = exact_offset.abs() > found.error / math.sqrt(problem.moments.total_weight)
    return torch.cat([(exact_offset * (needs_bias & ~is_constant))[None], directions])


def unidentified(problem: Problem) -> Tensor:
    """A mask (1 + p,) of the bias and the kept terms that take part in a dependency."""
    fitted = torch.cat([torch.tensor([problem.bias]), problem.kept])
    if problem.kept.all() or problem.penalised:
        return torch.zeros_like(fitted)
    return null_directions(problem).any(1) & fitted


def name_coefficients(schema: Schema, mask: Tensor) -> str:
    """Those of [bias, weight] in `mask`, for a message. Many levels of a factor count as one."""
    bias, *flags = mask.tolist()
    terms, names, runs = schema.terms, [], []
    for factor, places in schema.groups.items():
        chosen = [terms[place] for place in places if flags[place]]
        if len(chosen) > MAX_LISTED_LEVELS:
            runs.append(f"{len(chosen):,} terms of {factor}")
        else:
            names += chosen
    return listing([*names, *runs, *(["the bias"] if bias else [])], 12)


def collinear_notes(problem: Problem, schema: Schema, aliased: Tensor) -> list[Note]:
    """`aliased` (p,) leaves out the constants, which have a note of their own."""
    if not aliased.any():
        return []
    names = listing(compress(schema.terms, aliased.tolist()))
    message = f"Aliased (collinear with earlier terms), so given weight 0: {names}."
    involved = unidentified(problem)
    if involved.any():
        remedy = "--data.drop" if schema.formula is None else "--data.formula"
        message += (
            " Not identified, so with no t, p or interval: "
            f"{name_coefficients(schema, involved)}. Each of these coefficients also holds part of "
            f"the aliased terms' effects{_example(problem, schema, involved)}. Leave out a column "
            f"of each dependency ({remedy})."
        )
    return [Note("collinear", message)]


def _example(problem: Problem, schema: Schema, involved: Tensor) -> str:
    """What the first unidentified weight estimates, if that is short enough to spell out."""
    if not involved[1:].any():
        return ""
    found, terms = problem.dependencies, schema.terms
    first = int(involved[1:].nonzero()[0])
    parts = []
    for place in found.involved[first].nonzero()[:, 0].tolist():
        share = float(found.recipes[first, place])
        size = f"{abs(share):.3g}"
        multiple = "" if size == "1" else f"{size} * "
        parts.append(f"{'-' if share < 0 else '+'} {multiple}{terms[int(found.aliased[place])]}")
    if len(parts) > MAX_SPELLED_PARTS:
        return ""
    return f": that of {terms[first]} estimates {terms[first]} {' '.join(parts)}"
