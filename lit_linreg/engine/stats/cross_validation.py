"""Cross-validation: each fold's analytic solution, scored on the rows that it did not train on."""

from itertools import compress

import torch
from torch import Tensor

from lit_linreg.engine.linalg.folds import FoldAssignment
from lit_linreg.engine.linalg.rows import Rows
from lit_linreg.engine.solvers.build import rebuild_problem
from lit_linreg.engine.solvers.least_squares import unrefined_fit
from lit_linreg.engine.solvers.losses import Loss
from lit_linreg.engine.solvers.problem import Fit, Problem
from lit_linreg.engine.solvers.solve import solve_reference
from lit_linreg.engine.stats.metrics import CrossValidation, FoldScores, metrics_of_fit
from lit_linreg.engine.stats.scorer import Scorer, column_major
from lit_linreg.engine.store.dataset import Dataset
from lit_linreg.errors import Note, listing


def cross_validate(
    data: Dataset, problem: Problem, scale: Tensor | None
) -> tuple[CrossValidation | None, list[Note]]:
    """Fit and score each fold of the training rows. Every rank must call this.

    The folds keep the alphas of `problem`, and `scale` is the result of `scoring_scale`. The scores
    are None unless the user asked for folds.
    """
    folding = data.folding
    if folding is None or not folding.asked:
        return None, []
    folds = data.folds()

    fits: dict[int, Fit] = {}  # by the number of the part that the fold holds out
    undetermined = torch.zeros_like(problem.kept)  # (p,) terms that some fold cannot estimate
    for moments, (training_parts, held_out) in zip(folds.training, folds.splits(), strict=True):
        fold_problem = rebuild_problem(problem, moments)
        fit = _solve_fold(fold_problem, folding.rows_in(data.train, training_parts))
        fits[held_out] = fit.to(data.train.ranks.device)
        undetermined |= (moments.x_spread == 0) & (problem.moments.x_spread > 0)
        if not problem.penalised:
            undetermined |= problem.kept & ~fold_problem.kept

    scorers = _score_held_out_rows(data.train, folding, fits, problem.loss, scale)
    pooled = Scorer(data.train.targets, data.train.ranks, loss=problem.loss, scale=scale)
    for scorer in scorers.values():
        pooled.merge(scorer)
    per_fold = [
        FoldScores.of(metrics_of_fit(scorer.compute()), rows=folds.parts[held_out].rows)
        for held_out, scorer in scorers.items()
    ]
    scores = CrossValidation.of(
        metrics_of_fit(pooled.compute()),
        rows=sum(fold.rows for fold in per_fold),
        folds=len(per_fold),
        split=folding.order,
        optimistic=problem.path is not None,
        per_fold=per_fold,
    )
    return scores, _undetermined_notes(list(compress(data.schema.terms, undetermined.tolist())))


def _solve_fold(problem: Problem, rows: Rows) -> Fit:
    """Return a fold's solution. Only a robust loss reads the rows for it.

    Least squares skips iterative refinement, which would change no digit that a score shows.
    """
    if problem.loss.is_quadratic and not problem.lasso.any():
        return unrefined_fit(problem)
    return solve_reference(problem, rows).fit


def _score_held_out_rows(
    rows: Rows, folding: FoldAssignment, fits: dict[int, Fit], loss: Loss, scale: Tensor | None
) -> dict[int, Scorer]:
    """Score each part of the rows with the fit that held it out, all in one pass."""
    scorers = {part: Scorer(rows.targets, rows.ranks, loss=loss, scale=scale) for part in fits}
    for part, block in folding.blocks_by_part(rows):
        if part in fits:
            predicted = torch.cat([fits[part](piece.x) for piece in block.pieces()])
            # The targets are laid out as in the scoring pass, since the layout affects rounding.
            scorers[part].add(predicted, block._replace(y=column_major(block.y)))
    return scorers


def _undetermined_notes(terms: list[str]) -> list[Note]:
    if not terms:
        return []
    message = (
        f"In some folds, the training rows say nothing about {listing(terms, 4)}, which then get "
        "weight 0."
    )
    return [Note("absent_from_folds", message)]
