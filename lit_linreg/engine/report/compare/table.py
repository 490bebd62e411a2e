"""Runs side by side: their coefficients, rows and scores, and the options that differ."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any, Literal, NamedTuple

from lit_linreg.engine.report.compare.runs import Run
from lit_linreg.errors import listing

BIAS = "(bias)"
SPLITS = ("train", "val", "test")
METRICS = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "pinball": "pinball loss",
    "below": "share below",
}
Part = Literal["target", "coefficient", "se", "rows", "score", "fit", "option"]


class Line(NamedTuple):
    part: Part
    name: str
    cells: list[Any]  # one for each column: a number, text, or None where the run has none


class Fitted(NamedTuple):
    """One column: a run, and one of its targets."""

    run: Run
    target: int

    @property
    def target_name(self) -> str:
        return str(self.run.results["targets"][self.target])

    @property
    def heading(self) -> str:
        several = len(self.run.results["targets"]) > 1
        return f"{self.run.name}: {self.target_name}" if several else self.run.name

    def at(self, record: dict[str, Any] | None, *keys: str) -> Any:
        """This target's entry of the list under these keys, or None if any is absent."""
        found: Any = record
        for key in keys:
            found = found and found.get(key)
        return found[self.target] if found else None

    def in_own_units(self, split: str, key: str) -> Any:
        """A score of y, whether the target is y or log(y)."""
        logged = self.at(self.run.fit, "original_units", split, key)
        return self.at(self.run.fit, split, key) if logged is None else logged

    def by_term(self, suffix: str) -> dict[str, Any]:
        results, fit = self.run.results, self.run.fit
        bias = {BIAS: self.at(fit, f"bias{suffix}")} if results["has_bias"] else {}
        weights = self.at(fit, f"weight{suffix}") or []
        return bias | dict(zip(results["terms"], weights, strict=False))


def columns_of(runs: Sequence[Run]) -> list[Fitted]:
    return [Fitted(run, target) for run in runs for target in range(len(run.results["targets"]))]


def comparison_lines(columns: list[Fitted]) -> list[Line]:
    """Only those in which some run has a value."""
    lines = [Line("target", "target", [column.target_name for column in columns])]
    lines += [*_coefficients(columns), *_scores(columns), *_options(columns)]
    return [line for line in lines if any(cell is not None for cell in line.cells)]


def _coefficients(columns: list[Fitted]) -> Iterator[Line]:
    aliased = [dict.fromkeys(each.run.results.get("aliased", []), "aliased") for each in columns]
    weights = [each.by_term("") | marks for each, marks in zip(columns, aliased, strict=True)]
    errors = [
        each.by_term("_se")
        | dict.fromkeys(each.run.results.get("unidentified", []), "not identified")
        for each in columns
    ]
    for term in dict.fromkeys([BIAS, *(term for each in weights for term in each)]):
        yield Line("coefficient", term, [each.get(term) for each in weights])
        yield Line("se", term, [each.get(term) for each in errors])


def _scores(columns: list[Fitted]) -> Iterator[Line]:
    def line(part: Part, name: str, cell: Callable[..., Any], *keys: str) -> Line:
        return Line(part, name, [cell(column, *keys) for column in columns])

    for name in dict.fromkeys(name for each in columns for name in each.run.results["rows"]):
        yield line(
            "rows", f"{name} rows", lambda c, key: c.run.results["rows"].get(key) or None, name
        )
    for split in SPLITS:
        for key, name in METRICS.items():
            yield line("score", f"{split} {name}", lambda c, *at: c.at(c.run.fit, *at), split, key)
    for key, name in METRICS.items():
        yield line("score", f"cv {name}", lambda c, *at: c.at(c.run.results, *at), "cv", key)
    if any(each.run.fit.get("original_units") for each in columns):
        for split, key in product(SPLITS, ("rmse", "mae", "r2")):
            yield line("score", f"unlogged {split} {METRICS[key]}", Fitted.in_own_units, split, key)
    yield line("score", "adjusted R2", lambda c: c.at(c.run.fit, "adjusted_r2"))
    yield line("score", "within R2", lambda c: c.at(c.run.fit, "within_r2"))
    yield line("fit", "absorbed", lambda c: ", ".join(c.run.results.get("absorbed", ())) or None)
    yield line("fit", "standard errors", lambda c: c.run.fit.get("standard_errors"))
    for penalty in ("ridge", "lasso"):
        yield line("fit", penalty, lambda c, key: c.at(c.run.results, key) or None, penalty)
    yield line("fit", "epochs", lambda c: (c.run.results["sgd"] or {}).get("epochs"))
    yield line("fit", "gap", lambda c: c.run.results.get("gap"))


def _options(columns: list[Fitted]) -> Iterator[Line]:
    """An option that an older run lacks is a difference only where a newer one has set it."""
    options = [column.run.options for column in columns]
    for flag in dict.fromkeys(flag for each in options for flag in each):
        values = [each[flag] for each in options if flag in each]
        differs = any(value != values[0] for value in values)
        lacked = any(each and flag not in each for each in options)
        if differs or (lacked and values[0] not in (None, 0, "auto", "mse")):
            yield Line("option", flag, [_option_text(each, flag) for each in options])


def _option_text(options: dict[str, Any], flag: str) -> str | None:
    is_idle = flag == "--model.quantile" and options.get("--model.loss") != "quantile"
    if flag not in options or is_idle:
        return None
    value = options[flag]
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)


def doubts(runs: Sequence[Run]) -> list[str]:
    """Why the scores may not be set against each other."""
    first, found = runs[0], []
    if any(set(run.results["targets"]) != set(first.results["targets"]) for run in runs):
        each = listing(f"{run.name} has {listing(run.results['targets'], 3)}" for run in runs)
        found.append(f"The targets are different, so the scores do not compare: {each}.")
    unlike = [
        f"{one.name} and {other.name} ({why})"
        for place, other in enumerate(runs)
        for one in runs[:place]
        if (why := _other_rows(one, other))
    ]
    if unlike:
        found.append(
            f"Scored on different rows, so the scores do not compare: {listing(unlike, 3)}."
        )
    if len({run.results.get("quantile") for run in runs}) > 1:
        quantiles = listing(run.name for run in runs if run.results.get("quantile"))
        found.append(
            f"A quantile ({quantiles}) does not aim at the mean, so RMSE and R2 do not judge it, "
            "and its pinball loss compares only with that of the same quantile."
        )
    if short := listing(run.name for run in runs if run.fell_short):
        found.append(f"SGD has not converged in {short}. Its own weights and scores are shown.")
    return found


def _other_rows(one: Run, other: Run) -> str | None:
    """How the rows that two runs are judged by differ: the held-out ones, or else all."""
    splits = [next(s for s in reversed(SPLITS) if run.results["rows"][s]) for run in (one, other)]
    split, counts = splits[0], [run.results["rows"] for run in (one, other)]
    if splits[0] != splits[1] or counts[0][split] != counts[1][split]:
        return " against ".join(
            f"{rows[name]:,} {name} rows" for rows, name in zip(counts, splits, strict=True)
        )
    if split != "train":
        shuffled = one.options.get("--data.split") not in ("ordered", "time")
        for flag in ["--data.split", "--data.split_by", *(["--data.seed"] if shuffled else [])]:
            values = [run.options[flag] for run in (one, other) if flag in run.options]
            if len(values) == 2 and values[0] != values[1]:
                return f"{flag} differs"
        if shuffled and len({sum(rows[name] for name in SPLITS) for rows in counts}) > 1:
            return "they were drawn from different numbers of rows"
    ours, theirs = _variances(one, split), _variances(other, split)
    if any(
        not math.isclose(ours[name], theirs[name], rel_tol=1e-8) for name in ours.keys() & theirs
    ):
        return "the target's values or the rows' weights differ"
    return None


def _variances(run: Run, split: str) -> dict[str, float]:
    """Each target's variance in a split. Any run's scores hold it, and it tells rows apart."""
    scores = run.results["baseline"][split]
    each = zip(run.results["targets"], scores["mse"], scores["r2"], strict=True)
    return {name: mse / (1 - r2) for name, mse, r2 in each if mse and r2 is not None}
