"""Warnings that the scores of some runs cannot fairly be compared with one another."""

import math
from collections.abc import Sequence

from lit_linreg.engine.report.compare.runs import SPLITS, FinishedRun
from lit_linreg.errors import listing


def comparison_warnings(runs: Sequence[FinishedRun]) -> list[str]:
    """Return a warning for each of: different targets, rows or quantiles, and unconverged SGD."""
    warnings = []
    if len({frozenset(run.results["targets"]) for run in runs}) > 1:
        targets = listing(f"{run.name} has {listing(run.results['targets'], 3)}" for run in runs)
        warnings.append(f"The targets are different, so the scores do not compare: {targets}.")

    pairs = []
    for position, later in enumerate(runs):
        for earlier in runs[:position]:
            reason = _why_scored_rows_differ(earlier, later)
            if reason is not None:
                pairs.append(f"{earlier.name} and {later.name} ({reason})")
    if pairs:
        warnings.append(
            f"Scored on different rows, so the scores do not compare: {listing(pairs, 3)}."
        )

    if len({run.results.get("quantile") for run in runs}) > 1:
        names = listing(run.name for run in runs if run.results.get("quantile"))
        warnings.append(
            f"A quantile ({names}) does not aim at the mean, so RMSE and R2 do not judge it, "
            "and its pinball loss compares only with that of the same quantile."
        )

    names = listing(run.name for run in runs if run.sgd_failed_to_converge)
    if names:
        warnings.append(f"SGD has not converged in {names}. Its own weights and scores are shown.")
    return warnings


def _why_scored_rows_differ(first: FinishedRun, second: FinishedRun) -> str | None:
    """Return the evidence that two runs were scored on different rows, or None if there is none.

    The rows themselves are not stored. The evidence is their number, the options that chose them,
    and the variance of the targets in them.
    """
    split = _scored_split(first)
    second_split = _scored_split(second)
    rows = first.results["rows"][split]
    second_rows = second.results["rows"][second_split]
    if split != second_split or rows != second_rows:
        return f"{rows:,} {split} rows against {second_rows:,} {second_split} rows"

    if split != "train":
        is_shuffled = first.options.get("--data.split") not in ("ordered", "time")
        flags = ["--data.split", "--data.split_by"]
        if is_shuffled:
            flags.append("--data.seed")
        for flag in flags:
            both_have_it = flag in first.options and flag in second.options
            if both_have_it and first.options[flag] != second.options[flag]:
                return f"{flag} differs"
        if is_shuffled and _total_rows(first) != _total_rows(second):
            return "they were drawn from different numbers of rows"

    variances = _target_variances(first, split)
    second_variances = _target_variances(second, split)
    for target in variances.keys() & second_variances.keys():
        if not math.isclose(variances[target], second_variances[target], rel_tol=1e-8):
            return "the target's values or the rows' weights differ"
    return None


def _scored_split(run: FinishedRun) -> str:
    """Return the split that a run is judged by: "test" if it has rows, else "val", else "train"."""
    return next(split for split in reversed(SPLITS) if run.results["rows"][split])


def _total_rows(run: FinishedRun) -> int:
    return sum(run.results["rows"][split] for split in SPLITS)


def _target_variances(run: FinishedRun, split: str) -> dict[str, float]:
    """Return each target's variance in a split, recovered from R2 = 1 - MSE / variance."""
    scores = run.results["baseline"][split]
    return {
        target: mse / (1 - r2)
        for target, mse, r2 in zip(run.results["targets"], scores["mse"], scores["r2"], strict=True)
        if mse and r2 is not None
    }
