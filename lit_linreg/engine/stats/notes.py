"""What a user should know about a posed problem, in words."""

from itertools import compress

from lit_linreg.engine.solvers.problem import Problem, ReferenceSolution
from lit_linreg.engine.solvers.robust.solve import negligible_residual
from lit_linreg.engine.stats.inference.aliased import collinear_notes
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import Note, counted, listing

FEW_DIGITS = 8
CERTIFIED = 1e-9  # a larger duality gap than this draws a warning


def problem_notes(problem: Problem, analytic: ReferenceSolution, schema: Schema) -> list[Note]:
    moments, terms, notes = problem.moments, schema.terms, []
    flat = (moments.x_spread == 0) & (~problem.kept | problem.bias)
    if names := listing(compress(terms, flat.tolist())):
        message = f"Constant in the training rows, so given weight 0: {names}."
        if schema.absorbed:
            message = f"Aliased, as the absorbed effects explain them, so given weight 0: {names}."
        notes.append(Note("collinear" if schema.absorbed else "constant", message))
    if not problem.penalised:  # a lasso leaves out one of two twins as a matter of course
        notes += collinear_notes(problem, schema, aliased=~problem.kept & ~flat)
    if names := listing(compress(schema.targets, (moments.y_variance == 0).tolist())):
        message = f"The target is constant, so R2 is undefined: {names}."
        if schema.absorbed:
            message = f"The absorbed effects explain all of {names}, and leave the terms nothing."
        notes.append(Note("constant_target", message))
    parameters = len(terms) + problem.bias + moments.absorbed
    if parameters > moments.rows and not problem.penalised:
        message = (
            f"There are more parameters ({parameters:,}) than training rows "
            f"({moments.rows:,}), so many fits are equally good and this one may predict badly. "
            f"Try {'--model.ridge auto' if problem.loss.name == 'mse' else 'fewer terms'}."
        )
        notes.append(Note("more_terms_than_rows", message))
    if analytic.term_digits < FEW_DIGITS:
        digits = counted(int(analytic.term_digits), "digit")
        remedy = "" if problem.penalised or problem.loss.name != "mse" else ", or use --model.ridge"
        message = (
            f"The data support only about {digits} of the weights: terms are nearly collinear "
            f"(condition number {analytic.condition_number:.1e}) or vary little beside their "
            f"size. Centre or drop terms{remedy}."
        )
        notes.append(Note("few_digits", message))
    return notes + _edge_notes(problem, schema) + _solver_notes(problem, analytic, schema)


def _edge_notes(problem: Problem, schema: Schema) -> list[Note]:
    if problem.path is None:
        return []
    penalty, alphas = ("lasso", problem.lasso) if problem.lasso.any() else ("ridge", problem.ridge)
    meanings = {
        "smallest": f"{penalty} does not seem to help",
        "largest": "the features seem to predict nothing",
    }
    notes = []
    for (edge, meaning), targets in zip(meanings.items(), problem.path.at_edge, strict=True):
        if names := listing(compress(schema.targets, targets.tolist())):
            message = (
                f"The best {penalty} for {names} is at the edge of its grid (the {edge}, "
                f"{float(alphas[targets][0]):.3g}): {meaning}."
            )
            notes.append(Note(f"{penalty}_at_edge", message))
    return notes


def _solver_notes(problem: Problem, analytic: ReferenceSolution, schema: Schema) -> list[Note]:
    if analytic.duality_gap is None:
        return []
    notes, unproven = [], ~(analytic.duality_gap <= CERTIFIED)
    if names := listing(compress(schema.targets, unproven.tolist())):
        message = (
            f"The analytic solution for {names} is not proven to be the best: its duality gap is "
            f"{float(analytic.duality_gap.max()):.1e}, where {CERTIFIED:.0e} is wanted. Nearly "
            "collinear terms are the usual cause."
        )
        notes.append(Note("not_certified", message))
    if analytic.scale is not None:
        collapsed = analytic.scale <= negligible_residual(analytic)
        if names := listing(compress(schema.targets, collapsed.tolist())):
            message = (
                f"Huber's scale for {names} has collapsed to zero, as most rows can be fitted "
                "exactly. All the others count as outliers, and the fit is the median's."
            )
            notes.append(Note("scale_collapsed", message))
    return notes
