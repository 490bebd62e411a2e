"""The table of a comparison: the runs' coefficients and scores, and the options that differ.

A run from an older version may lack any of the newer keys of results.json, and gets an empty cell.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, Literal

from lit_linreg.engine.report.compare.runs import SPLITS, FinishedRun

# These repeat names from engine/stats, which cannot be imported without torch.
BIAS = "(bias)"
METRIC_TITLES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "pinball": "pinball loss",
    "below": "share below",
}
# An option that an older run lacks is not a difference while it has one of these values.
_NEUTRAL_VALUES = (None, 0, "auto", "mse")

Part = Literal["target", "coefficient", "se", "rows", "score", "fit", "option"]


@dataclass(frozen=True)
class Line:
    """One row of the comparison table.

    Attributes:
        part: The kind of row. Each "se" row holds the standard errors of the row above it.
        name: The name of the term, the score or the flag.
        cells: A number or a text for each column, or None where that run has no such value.
    """

    part: Part
    name: str
    cells: list[Any]


@dataclass(frozen=True)
class RunColumn:
    """One column of the comparison table: a run, and the index of one of its targets."""

    run: FinishedRun
    target: int

    @property
    def target_name(self) -> str:
        return str(self.run.results["targets"][self.target])

    @property
    def heading(self) -> str:
        """The run's name, followed by the target's name if the run has several targets."""
        has_several = len(self.run.results["targets"]) > 1
        return f"{self.run.name}: {self.target_name}" if has_several else self.run.name

    def from_results(self, *keys: str) -> Any:
        """Return this target's entry of the list at `keys` in results.json, or None if absent."""
        return self._entry(self.run.results, keys)

    def from_fit(self, *keys: str) -> Any:
        """Return this target's entry of the list at `keys` in `run.fit`, or None if absent."""
        return self._entry(self.run.fit, keys)

    def unlogged_score(self, split: str, metric: str) -> Any:
        """Return a score in the units of y, whether this run's target is y or log(y)."""
        score = self.from_fit("original_units", split, metric)
        return self.from_fit(split, metric) if score is None else score

    def weights(self) -> dict[str, Any]:
        """Return the coefficients by term, with the word "aliased" for a term that was dropped."""
        aliased = dict.fromkeys(self.run.results.get("aliased", []), "aliased")
        return self._by_term(bias_key="bias", weight_key="weight") | aliased

    def standard_errors(self) -> dict[str, Any]:
        """Return the standard errors by term, with "not identified" where that applies."""
        unidentified = dict.fromkeys(self.run.results.get("unidentified", []), "not identified")
        return self._by_term(bias_key="bias_se", weight_key="weight_se") | unidentified

    def _by_term(self, bias_key: str, weight_key: str) -> dict[str, Any]:
        bias = {BIAS: self.from_fit(bias_key)} if self.run.results["has_bias"] else {}
        weights = self.from_fit(weight_key) or []
        return bias | dict(zip(self.run.results["terms"], weights, strict=False))

    def _entry(self, record: Any, keys: Sequence[str]) -> Any:
        for key in keys:
            record = record.get(key)
            if not record:
                return None
        return record[self.target]


def run_columns(runs: Sequence[FinishedRun]) -> list[RunColumn]:
    """Return a column for each target of each run."""
    return [RunColumn(run, target) for run in runs for target in range(len(run.results["targets"]))]


def comparison_lines(columns: list[RunColumn]) -> list[Line]:
    """Return the rows of the comparison table, leaving out those in which no run has a value."""
    lines = [
        Line("target", "target", [column.target_name for column in columns]),
        *_coefficient_lines(columns),
        *_row_count_lines(columns),
        *_score_lines(columns),
        *_fit_lines(columns),
        *_option_lines(columns),
    ]
    return [line for line in lines if any(cell is not None for cell in line.cells)]


def _coefficient_lines(columns: list[RunColumn]) -> Iterator[Line]:
    weights = [column.weights() for column in columns]
    errors = [column.standard_errors() for column in columns]
    for term in dict.fromkeys([BIAS, *(term for each in weights for term in each)]):
        yield Line("coefficient", term, [each.get(term) for each in weights])
        yield Line("se", term, [each.get(term) for each in errors])


def _row_count_lines(columns: list[RunColumn]) -> Iterator[Line]:
    counts = [column.run.results["rows"] for column in columns]
    for name in dict.fromkeys(name for each in counts for name in each):
        yield Line("rows", f"{name} rows", [each.get(name) or None for each in counts])


def _score_lines(columns: list[RunColumn]) -> Iterator[Line]:
    for split, metric in product(SPLITS, METRIC_TITLES):
        scores = [column.from_fit(split, metric) for column in columns]
        yield Line("score", f"{split} {METRIC_TITLES[metric]}", scores)
    for metric, title in METRIC_TITLES.items():
        scores = [column.from_results("cv", metric) for column in columns]
        yield Line("score", f"cv {title}", scores)
    if any(column.run.fit.get("original_units") for column in columns):
        for split, metric in product(SPLITS, ("rmse", "mae", "r2")):
            scores = [column.unlogged_score(split, metric) for column in columns]
            yield Line("score", f"unlogged {split} {METRIC_TITLES[metric]}", scores)
    yield Line("score", "adjusted R2", [column.from_fit("adjusted_r2") for column in columns])
    yield Line("score", "within R2", [column.from_fit("within_r2") for column in columns])


def _fit_lines(columns: list[RunColumn]) -> Iterator[Line]:
    runs = [column.run for column in columns]
    absorbed = [", ".join(run.results.get("absorbed", ())) or None for run in runs]
    yield Line("fit", "absorbed", absorbed)
    yield Line("fit", "standard errors", [run.fit.get("standard_errors") for run in runs])
    for penalty in ("ridge", "lasso"):
        yield Line("fit", penalty, [column.from_results(penalty) or None for column in columns])
    yield Line("fit", "epochs", [(run.results["sgd"] or {}).get("epochs") for run in runs])
    yield Line("fit", "gap", [run.results.get("gap") for run in runs])


def _option_lines(columns: list[RunColumn]) -> Iterator[Line]:
    """Yield a row for each option on which the runs differ."""
    options = [column.run.options for column in columns]
    for flag in dict.fromkeys(flag for each in options for flag in each):
        values = [each[flag] for each in options if flag in each]
        differs = any(value != values[0] for value in values)
        # A run with no options at all had no config.yaml, so nothing is known about this flag.
        some_run_lacks_it = any(each and flag not in each for each in options)
        if differs or (some_run_lacks_it and values[0] not in _NEUTRAL_VALUES):
            yield Line("option", flag, [_option_text(each, flag) for each in options])


def _option_text(options: dict[str, Any], flag: str) -> str | None:
    """Return an option's value as text, or None if the run lacks the option or ignored it."""
    is_ignored = flag == "--model.quantile" and options.get("--model.loss") != "quantile"
    if flag not in options or is_ignored:
        return None
    value = options[flag]
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)
