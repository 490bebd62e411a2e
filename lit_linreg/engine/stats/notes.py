"""Notes on a problem and its analytic solution, such as aliased terms or a loss of digits.

They need no scores and no pass over the rows, so `solve` and `LitRegressor` give them too.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

from torch import Tensor

from lit_linreg.engine.solvers.error_bounds import FEW_DIGITS
from lit_linreg.engine.solvers.problem import PenaltyPath, Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.solve import negligible_residual
from lit_linreg.engine.stats.inference.aliased import collinear_notes
from lit_linreg.engine.terms.formula import MAX_WIDE_TERMS
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, counted, listing

# The user is warned if an iterative solver ends with a larger duality gap than this.
MAX_DUALITY_GAP = 1e-9


def problem_notes(
    problem: Problem, analytic: ReferenceSolution, schema: Schema, absorbed_levels: int = 0
) -> list[Note]:
    """Return what a user should know about the terms, the targets and the solution's accuracy.

    `absorbed_levels` is the number of levels in all the absorbed columns together.
    """
    return [
        *_dropped_term_notes(problem, schema),
        *_constant_target_notes(problem, schema),
        *_too_many_terms_notes(problem, schema, absorbed_levels),
        *_few_digits_notes(problem, analytic),
        *_alpha_at_edge_notes(problem, schema),
        *_duality_gap_notes(analytic, schema),
        *_collapsed_scale_notes(analytic, schema),
    ]


def remedy_for_many_effects(schema: Schema, absorbed_levels: int) -> str:
    """Return the words that follow "Try" if the absorbed effects are too many for the rows.

    A penalty never reaches absorbed effects. It does reach terms, so the levels should become
    terms, if a fit can take that many.
    """
    penalised = replace(schema.effective_formula, every_level=True)
    if sum(penalised.widths.values()) + absorbed_levels > MAX_WIDE_TERMS:
        return "absorbing only columns that have many rows for each level"
    columns = listing(schema.absorbed)
    if schema.pairs:
        return (
            f"--model.ridge auto, and write {columns} in a formula as C(a):C(b) instead of "
            "absorbing them"
        )
    if schema.formula is None:
        return f"--model.ridge auto, with {columns} in --data.categorical instead of --data.absorb"
    return (
        f"--model.ridge auto, and add {columns} to the formula, each in C(), instead of absorbing "
        "them"
    )


def _dropped_term_notes(problem: Problem, schema: Schema) -> list[Note]:
    if schema.is_wide:  # Terms that no training row has are usual there.
        return []
    notes = []
    # Without a bias, a constant term that was kept takes the bias's place and has a weight.
    is_constant = (problem.moments.x_spread == 0) & (~problem.kept | problem.bias)
    names = _list_names(schema.terms, is_constant)
    if names and schema.absorbed:
        message = (
            "These terms get weight 0, because the absorbed effects explain them completely "
            f"(aliased): {names}."
        )
        notes.append(Note("collinear", message))
    elif names:
        message = (
            f"These terms get weight 0, because they are constant in the training rows: {names}."
        )
        notes.append(Note("constant", message))
    # A penalty is there to cope with collinear terms, so with one they need no note.
    if not problem.penalised:
        notes += collinear_notes(problem, schema, aliased=~problem.kept & ~is_constant)
    return notes


def _constant_target_notes(problem: Problem, schema: Schema) -> list[Note]:
    names = _list_names(schema.targets, problem.moments.y_variance == 0)
    if not names:
        return []
    if schema.absorbed:
        message = (
            f"The absorbed effects explain {names} completely, so nothing is left for the terms to "
            "explain."
        )
    else:
        message = f"R2 is undefined for {names}, because the target is constant."
    return [Note("constant_target", message)]


def _too_many_terms_notes(problem: Problem, schema: Schema, absorbed_levels: int) -> list[Note]:
    moments = problem.moments
    parameters = schema.width + problem.bias + moments.absorbed
    if parameters <= moments.rows or problem.penalised:
        return []
    remedy = "--model.ridge auto" if problem.loss.is_quadratic else "fewer terms"
    if moments.absorbed > schema.width:
        remedy = remedy_for_many_effects(schema, absorbed_levels)
    message = (
        f"The model may predict badly: it has more parameters ({parameters:,}) than training rows "
        f"({moments.rows:,}), so many different weights fit equally well. Try {remedy}."
    )
    return [Note("more_terms_than_rows", message)]


def _few_digits_notes(problem: Problem, analytic: ReferenceSolution) -> list[Note]:
    if not analytic.term_digits < FEW_DIGITS:
        return []
    digits = counted(int(analytic.term_digits), "digit")
    can_add_ridge = problem.loss.is_quadratic and not problem.penalised
    remedy = ", or use --model.ridge" if can_add_ridge else ""
    message = (
        f"Only about {digits} of the weights can be trusted. Some terms are nearly collinear "
        f"(condition number {analytic.condition_number:.1e}), or vary little compared with their "
        f"size. Centre or drop terms{remedy}."
    )
    return [Note("few_digits", message)]


def _alpha_at_edge_notes(problem: Problem, schema: Schema) -> list[Note]:
    if problem.path is None:
        return []
    if schema.is_wide:
        return _wide_alpha_at_edge_notes(problem.path, alpha=float(problem.ridge[0]))
    penalty = "lasso" if problem.lasso.any() else "ridge"
    alphas = problem.lasso if problem.lasso.any() else problem.ridge
    at_smallest, at_largest = problem.path.at_edge
    edges = [
        ("smallest", at_smallest, f"The {penalty} penalty does not seem to help"),
        ("largest", at_largest, "The features seem to predict nothing"),
    ]
    notes = []
    for edge, is_at_edge, meaning in edges:
        names = _list_names(schema.targets, is_at_edge)
        if names:
            message = (
                f"{meaning}: the best {penalty} alpha for {names} is the {edge} that was tried "
                f"({float(alphas[is_at_edge][0]):.3g})."
            )
            notes.append(Note(f"{penalty}_at_edge", message))
    return notes


def _wide_alpha_at_edge_notes(path: PenaltyPath, alpha: float) -> list[Note]:
    """Return a note if the search for the one alpha of all targets ended before the error rose."""
    at_smallest, at_largest = path.at_edge
    if at_smallest.any():
        edge = "smallest"
        meaning = "A smaller --model.ridge may predict better"
    elif at_largest.any():
        # The error is also flat there if a few strong terms predict well, and only the rest do not.
        edge = "largest"
        meaning = "Most or all of the terms seem to predict nothing"
    else:
        return []
    message = f"{meaning}: the best ridge alpha is the {edge} that was tried ({alpha:.3g})."
    return [Note("ridge_at_edge", message)]


def _duality_gap_notes(analytic: ReferenceSolution, schema: Schema) -> list[Note]:
    if analytic.duality_gap is None:
        return []
    wanted = MAX_DUALITY_GAP if analytic.wanted_gap is None else analytic.wanted_gap
    is_proven = analytic.duality_gap <= wanted  # A gap of NaN proves nothing.
    names = _list_names(schema.targets, ~is_proven)
    if not names:
        return []
    gap = float(analytic.duality_gap[~is_proven].max())
    cause = "Nearly collinear terms are the usual cause."
    if analytic.wanted_gap is not None:
        wanted = float(analytic.wanted_gap[~is_proven].min())
        cause = (
            "Raise --model.ridge or, if the terms differ greatly in size, use "
            "--model.standardize_penalty true."
        )
    message = (
        f"The analytic solution for {names} is not proven to be the best. Its duality gap, a bound "
        f"on how much better a fit could be, is {gap:.1e} and should be at most {wanted:.0e}. "
        f"{cause}"
    )
    return [Note("not_certified", message)]


def _collapsed_scale_notes(analytic: ReferenceSolution, schema: Schema) -> list[Note]:
    if analytic.scale is None:
        return []
    names = _list_names(schema.targets, analytic.scale <= negligible_residual(analytic))
    if not names:
        return []
    message = (
        f"The fit of {names} has become a median regression. Most rows can be fitted exactly, so "
        "Huber's scale has collapsed to zero, and all the other rows count as outliers."
    )
    return [Note("scale_collapsed", message)]


def _list_names(names: Sequence[str], mask: Tensor) -> str:
    """Return the names that `mask` selects as a list for a message, or "" if it selects none."""
    return listing(compress(names, mask.tolist()))
