"""Cross-validation: the reference solution of each fold, scored on the rows that it did not see."""

import torch

from lit_linreg.errors import Note, listing
from lit_linreg.linalg.folding import Folding
from lit_linreg.linalg.rows import Rows
from lit_linreg.solvers.least_squares import unrefined_fit
from lit_linreg.solvers.posing import posed_again
from lit_linreg.solvers.problem import Fit, Problem
from lit_linreg.solvers.reference import solve_reference
from lit_linreg.stats.scores import CrossValidation, FoldScores
from lit_linreg.stats.scoring import Tally
from lit_linreg.terms.prepared import Prepared


def cross_validate(
    data: Prepared, problem: Problem, scale: torch.Tensor | None
) -> tuple[CrossValidation | None, list[Note]]:
    """None unless folds were asked for. `scale` is as for `score`. Every rank must call this."""
    folding = data.folding
    if folding is None or not folding.asked:
        return None, []
    folds = data.folds()
    fits: dict[int, Fit] = {}  # by the part that each is scored on
    lost = torch.zeros_like(problem.kept)  # terms that some fold's training rows say nothing about
    for moments, (parts, held) in zip(folds.training, folds.splits(), strict=True):
        own = posed_again(problem, moments)
        fits[held] = _solve(own, folding.only(data.train, parts)).to(data.train.ranks.device)
        lost |= (moments.x_spread == 0) & (problem.moments.x_spread > 0)
        if not problem.penalised:
            lost |= problem.kept & ~own.kept
    pooled, tallies = _score(data.train, folding, fits, problem, scale)
    per_fold = [
        FoldScores.of(tally.metrics()[0], rows=folds.parts[held].rows)
        for held, tally in tallies.items()
    ]
    found = CrossValidation.of(
        pooled.metrics()[0],
        rows=sum(fold.rows for fold in per_fold),
        folds=len(per_fold),
        split=folding.order,
        optimistic=problem.path is not None,
        per_fold=per_fold,
    )
    return found, _lost_notes([t for t, gone in zip(data.schema.terms, lost, strict=True) if gone])


def _solve(problem: Problem, rows: Rows) -> Fit:
    """Only a robust loss reads the rows. Refining would change no digit that a score shows."""
    if problem.loss.name == "mse" and not problem.lasso.any():
        return unrefined_fit(problem)
    return solve_reference(problem, rows).fit


def _score(
    rows: Rows, folding: Folding, fits: dict[int, Fit], problem: Problem, scale: torch.Tensor | None
) -> tuple[Tally, dict[int, Tally]]:
    tallies = {held: Tally(rows, 1, problem.loss, scale) for held in fits}
    for part, block in folding.divided(rows):
        if part in fits:
            predicted = torch.cat([fits[part](piece.x) for piece in block.pieces()])
            tallies[part].add(predicted, block.y, block.weight)
    pooled = Tally(rows, 1, problem.loss, scale)
    for tally in tallies.values():
        pooled.merge(tally)
    return pooled, tallies


def _lost_notes(terms: list[str]) -> list[Note]:
    if not terms:
        return []
    message = (
        f"In some folds, the training rows say nothing about {listing(terms, 4)}, which then get "
        "weight 0."
    )
    return [Note("absent_from_folds", message)]
