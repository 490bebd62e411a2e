"""What a user should know about a posed problem, in words."""

from itertools import compress

from lit_linreg.errors import Note, counted, listing
from lit_linreg.solvers.least_squares import Analytic
from lit_linreg.solvers.problem import Problem
from lit_linreg.stats.identification import collinear_notes
from lit_linreg.terms.schema import Schema

FEW_DIGITS = 8


def problem_notes(problem: Problem, analytic: Analytic, schema: Schema) -> list[Note]:
    moments, terms, notes = problem.moments, schema.terms, []
    flat = (moments.x_spread == 0) & (~problem.kept | problem.bias)
    if names := listing(compress(terms, flat.tolist())):
        message = f"Constant in the training rows, so given weight 0: {names}."
        notes.append(Note("constant", message))
    notes += collinear_notes(problem, schema, aliased=~problem.kept & ~flat)
    if names := listing(compress(schema.targets, (moments.y_variance == 0).tolist())):
        message = f"The target is constant, so R2 is undefined: {names}."
        notes.append(Note("constant_target", message))
    if len(terms) + problem.bias > moments.rows and not problem.penalised:
        message = (
            f"There are more parameters ({len(terms) + problem.bias:,}) than training rows "
            f"({moments.rows:,}), so many fits are equally good and this one may predict badly. "
            "Try --model.ridge auto."
        )
        notes.append(Note("more_terms_than_rows", message))
    if analytic.term_digits < FEW_DIGITS:
        digits = counted(int(analytic.term_digits), "digit")
        remedy = "" if problem.penalised else ", or use --model.ridge"
        message = (
            f"The data support only about {digits} of the weights: terms are nearly collinear "
            f"(condition number {analytic.condition_number:.1e}) or vary little beside their "
            f"size. Centre or drop terms{remedy}."
        )
        notes.append(Note("few_digits", message))
    return notes + _ridge_notes(problem, schema)


def _ridge_notes(problem: Problem, schema: Schema) -> list[Note]:
    if problem.path is None:
        return []
    edges = {
        "smallest": (problem.path.alphas[0], "ridge does not seem to help"),
        "largest": (problem.path.alphas[-1], "the features seem to predict nothing"),
    }
    notes = []
    for edge, (alpha, meaning) in edges.items():
        if names := listing(compress(schema.targets, (problem.ridge == alpha).tolist())):
            message = (
                f"The best ridge for {names} is at the edge of its grid (the {edge}, "
                f"{float(alpha):.3g}): {meaning}."
            )
            notes.append(Note("ridge_at_edge", message))
    return notes
