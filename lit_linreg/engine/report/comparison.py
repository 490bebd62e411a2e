"""The content of a comparison of runs: its table, its warnings and notes, and its figure.

`comparison_lines` builds the table of coefficients, scores and differing options.
`comparison_warnings` says when the scores are not comparable, and `comparison_notes` what to know
before reading the coefficients. `save_gap_curves` plots how SGD converged in each run. A run from
an older version may lack the newer keys of results.json, and then gets empty cells. Nothing here
imports torch.
"""

import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import cycle, product
from typing import TYPE_CHECKING, Any, Literal

from lit_linreg.engine.files import replacing
from lit_linreg.engine.locations import Location
from lit_linreg.engine.report.finished_runs import FinishedRun
from lit_linreg.engine.report.results_fields import BIAS, SPLITS, headline_split
from lit_linreg.errors import InputError, Note, listing, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# The keys repeat names from engine/stats, which cannot be imported without torch.
METRIC_TITLES = {
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
    "huber": "Huber loss",
    "pinball": "pinball loss",
    "below": "share below",
}
# An option that an older run lacks is not a difference while it has one of these values.
_NEUTRAL_VALUES = (None, 0, "auto", "mse")
# A run's warnings are repeated under the table, and so are its notes with these codes.
_REPEATED_NOTES = frozenset(
    {
        "clusters_unused",
        "collinear",
        "errors_too_small",
        "errors_withheld",
        "exact_fit",
        "no_standard_errors",
        "serial_correlation",
    }
)
# These warnings are not repeated. The first has a warning of its own, and the rest are about speed.
_UNREPEATED_WARNINGS = frozenset({"not_converged", "gpu_unusable", "slow_rank"})

# A coefficient gets a star for each of these levels that its p-value is below.
STAR_LEVELS = (0.1, 0.05, 0.01)

Part = Literal["target", "coefficient", "stars", "se", "design", "rows", "score", "fit", "option"]

FIGURE_SUFFIXES = (".png", ".pdf", ".svg")
LINE_STYLES = ("-", "--", ":")  # They alternate, so that a curve cannot hide an identical one.
SMALLEST_DRAWN_GAP = 1e-20  # A log scale cannot show zero.


@dataclass(frozen=True)
class Line:
    """One row of the comparison table.

    Attributes:
        part: The kind of row. The "stars" and "se" rows belong to the coefficients of their name.
        name: The name of the term, the score or the flag.
        cells: A number or a text for each column, or None where that run has no such value.
        understated: The indices of the cells that hold a standard error which may be too small.
    """

    part: Part
    name: str
    cells: list[Any]
    understated: frozenset[int] = frozenset()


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
        is_logarithm = self.from_fit("smearing") is not None
        if is_logarithm:
            return self.from_fit("original_units", split, metric)
        return self.from_fit(split, metric)

    def weights(self) -> dict[str, Any]:
        """Return the coefficients by term, with the word "aliased" for a term that was dropped."""
        aliased = dict.fromkeys(self.run.results.get("aliased", []), "aliased")
        return self._by_term(bias_key="bias", weight_key="weight") | aliased

    def standard_errors(self) -> dict[str, Any]:
        """Return the standard errors by term, with the reason in place of one that is not valid.

        results.json may keep such an error, but it then has no t, and the summary does not show it.
        """
        errors = self._by_term(bias_key="bias_se", weight_key="weight_se")
        if self.from_fit("weight_se") is not None:
            never_estimated = set(self.run.results.get("aliased", []))
            if self.run.results.get("absorbed"):
                never_estimated.add(BIAS)
            for term, t in self._by_term(bias_key="bias_t", weight_key="weight_t").items():
                if t is None and term not in never_estimated:
                    errors[term] = "withheld"
        return errors | dict.fromkeys(self.run.results.get("unidentified", []), "not identified")

    def stars(self) -> dict[str, str]:
        """Return the significance stars by term. A term whose p-value is withheld has no entry."""
        p_values = self._by_term(bias_key="bias_p", weight_key="weight_p")
        return {
            term: "*" * sum(p < level for level in STAR_LEVELS)
            for term, p in p_values.items()
            if p is not None
        }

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


def all_terms(columns: list[RunColumn]) -> list[str]:
    """Return the terms that any run has, with the bias first, and then in the runs' order."""
    terms = dict.fromkeys(term for column in columns for term in column.weights())
    return sorted(terms, key=lambda term: term != BIAS)


def comparison_lines(columns: list[RunColumn], terms: list[str], stars: bool) -> list[Line]:
    """Return the rows of the comparison table, leaving out those in which no run has a value.

    Only the `terms` have their coefficients shown.
    """
    lines = [
        Line("target", "target", [column.target_name for column in columns]),
        *_coefficient_lines(columns, terms, stars),
        *_design_lines(columns),
        *_row_count_lines(columns),
        *_score_lines(columns),
        *_fit_lines(columns),
        *_option_lines(columns),
    ]
    return [line for line in lines if any(cell is not None for cell in line.cells)]


def _coefficient_lines(columns: list[RunColumn], terms: list[str], stars: bool) -> Iterator[Line]:
    weights = [column.weights() for column in columns]
    errors = [column.standard_errors() for column in columns]
    understated = [set(column.run.results.get("understated", [])) for column in columns]
    earned_stars = [column.stars() if stars else {} for column in columns]
    for term in terms:
        yield Line("coefficient", term, [each.get(term) for each in weights])
        yield Line("stars", term, [each.get(term) for each in earned_stars])
        cells = [each.get(term) for each in errors]
        marked = frozenset(
            index
            for index, cell in enumerate(cells)
            if isinstance(cell, float) and term in understated[index]
        )
        yield Line("se", term, cells, understated=marked)


def _design_lines(columns: list[RunColumn]) -> Iterator[Line]:
    """Yield the rows that a paper has under its coefficients: the effects and the errors."""
    runs = [column.run for column in columns]
    absorbed = [run.results.get("absorbed", {}) for run in runs]
    # `a^b` and `b^a` are the same effects, so they share the row of the one that comes first.
    names: dict[frozenset[str], str] = {}
    for name in (name for each in absorbed for name in each):
        names.setdefault(_columns_of(name), name)
    for grouping, name in names.items():
        answers = ["yes" if grouping in map(_columns_of, each) else "no" for each in absorbed]
        yield Line("design", f"{name} effects", answers)
    yield Line("design", "standard errors", [run.fit.get("standard_errors") for run in runs])
    yield Line("design", "hac lags", [run.fit.get("lags") for run in runs])
    yield Line("design", "clustered by", [_cluster_columns(run) for run in runs])
    yield Line("design", "clusters", [run.fit.get("clusters") for run in runs])


def _columns_of(effects_name: str) -> frozenset[str]:
    return frozenset(effects_name.split("^"))


def _cluster_columns(run: FinishedRun) -> str | None:
    """Return the columns that a run's errors are clustered by, if they are, and it names them."""
    names = run.options.get("--data.cluster") if run.fit.get("clusters") else None
    return ", ".join(map(str, names)) if isinstance(names, list | tuple) else names and str(names)


def _row_count_lines(columns: list[RunColumn]) -> Iterator[Line]:
    counts = [column.run.results["rows"] for column in columns]
    for name in dict.fromkeys(name for each in counts for name in each):
        yield Line("rows", f"{name} rows", [each.get(name) or None for each in counts])


def _score_lines(columns: list[RunColumn]) -> Iterator[Line]:
    # A run of classes has one accuracy, which is repeated under each of its classes.
    for split in (*SPLITS, "cv"):
        records = [each.run.results if split == "cv" else each.run.fit for each in columns]
        accuracies = [(record.get(split) or {}).get("accuracy") for record in records]
        yield Line("score", f"{split} accuracy", accuracies)
    for split, metric in product(SPLITS, METRIC_TITLES):
        scores = [column.from_fit(split, metric) for column in columns]
        yield Line("score", f"{split} {METRIC_TITLES[metric]}", scores)
    for metric, title in METRIC_TITLES.items():
        scores = [column.from_results("cv", metric) for column in columns]
        yield Line("score", f"cv {title}", scores)
    if any(column.run.fit.get("original_units") for column in columns):
        for split, metric in product(SPLITS, ("rmse", "mae", "r2", "pinball")):
            scores = [column.unlogged_score(split, metric) for column in columns]
            yield Line("score", f"unlogged {split} {METRIC_TITLES[metric]}", scores)
    yield Line("score", "adjusted R2", [column.from_fit("adjusted_r2") for column in columns])
    yield Line("score", "within R2", [column.from_fit("within_r2") for column in columns])


def _fit_lines(columns: list[RunColumn]) -> Iterator[Line]:
    runs = [column.run for column in columns]
    absorbed = [", ".join(run.results.get("absorbed", ())) or None for run in runs]
    yield Line("fit", "absorbed", absorbed)
    yield Line("fit", "first-stage F", [_first_stage_text(run) for run in runs])
    yield Line("fit", "standard errors", [run.fit.get("standard_errors") for run in runs])
    for penalty in ("ridge", "lasso"):
        yield Line("fit", penalty, [column.from_results(penalty) or None for column in columns])
    yield Line(
        "fit", "Huber scale", [column.from_results("analytic", "scale") for column in columns]
    )
    if any(run.is_wide for run in runs):
        methods = [run.results["analytic"].get("method") for run in runs]
        duality_gaps = [column.from_results("analytic", "duality_gap") for column in columns]
        yield Line("fit", "terms", [run.term_count for run in runs])
        yield Line("fit", "method", methods)
        yield Line("fit", "duality gap", duality_gaps)
    yield Line("fit", "epochs", [(run.results["sgd"] or {}).get("epochs") for run in runs])
    yield Line("fit", "gap", [run.results.get("gap") for run in runs])


def _first_stage_text(run: FinishedRun) -> str | None:
    """Name each instrumented term with its F, or return None for a run without instruments."""
    tests = run.results["analytic"].get("first_stage") or ()
    shown = (
        test["term"] if test["f"] is None else f"{test['term']}: {test['f']:.4g}" for test in tests
    )
    return ", ".join(shown) or None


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


def comparison_warnings(runs: Sequence[FinishedRun]) -> list[str]:
    """Return the warnings to show with a comparison.

    They say if the runs differ in targets, scored rows or quantile, or if SGD has not converged.
    """
    messages = []
    if len({frozenset(run.results["targets"]) for run in runs}) > 1:
        targets = listing(f"{run.name} has {listing(run.results['targets'], 3)}" for run in runs)
        messages.append(
            f"The scores cannot be compared, because the targets are different: {targets}."
        )

    pairs = []
    for position, later in enumerate(runs):
        for earlier in runs[:position]:
            reason = _why_scored_rows_differ(earlier, later)
            if reason is not None:
                pairs.append(f"{earlier.name} and {later.name} ({reason})")
    if pairs:
        messages.append(
            "The scores cannot be compared, because the runs were scored on different rows: "
            f"{listing(pairs, 3)}."
        )

    if len({run.results.get("quantile") for run in runs}) > 1:
        names = listing(run.name for run in runs if run.results.get("quantile"))
        messages.append(
            f"RMSE and R2 are not fair measures of a quantile fit ({names}), because it does not "
            "predict the mean. Compare its pinball loss only with that of a fit of the same "
            "quantile."
        )

    names = listing(run.name for run in runs if run.sgd_failed_to_converge)
    if names:
        messages.append(
            f"SGD has not converged in {names}. The table shows the weights and scores that SGD "
            "reached."
        )
    return messages


def _why_scored_rows_differ(first: FinishedRun, second: FinishedRun) -> str | None:
    """Return the evidence that two runs were scored on different rows, or None if there is none.

    The rows themselves are not stored. The evidence is their number, the options that chose them,
    and the variance of the targets in them.
    """
    split = headline_split(first.results["rows"])
    second_split = headline_split(second.results["rows"])
    rows = first.results["rows"][split]
    second_rows = second.results["rows"][second_split]
    if split != second_split or rows != second_rows:
        return f"{rows:,} {split} rows against {second_rows:,} {second_split} rows"

    has_given_rows = first.results.get(f"{split}_data") or second.results.get(f"{split}_data")
    if split != "train" and not has_given_rows:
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


def _total_rows(run: FinishedRun) -> int:
    return sum(run.results["rows"][split] for split in SPLITS)


def _target_variances(run: FinishedRun, split: str) -> dict[str, float]:
    """Return each varying target's variance in a split, recovered from R2 = 1 - MSE / variance."""
    scores = run.results["baseline"][split]
    return {
        target: mse / (1 - r2)
        for target, mse, r2 in zip(run.results["targets"], scores["mse"], scores["r2"], strict=True)
        if mse and r2 not in (None, 1)
    }


def comparison_notes(runs: Sequence[FinishedRun]) -> list[Note]:
    """Return what a reader has to know about the coefficients and their standard errors."""
    return [*_wide_notes(runs), *_baseline_notes(runs), *_repeated_notes(runs)]


def _wide_notes(runs: Sequence[FinishedRun]) -> Iterator[Note]:
    names = listing(run.name for run in runs if run.is_wide)
    if names:
        message = (
            f"There are too many terms to list in {names}. The table has the largest terms of "
            "each run, by weight per standard deviation of the term."
        )
        yield Note("largest_terms_only", message)


def _baseline_notes(runs: Sequence[FinishedRun]) -> Iterator[Note]:
    """Yield a note for each factor whose levels the runs measure from different baselines."""
    references = [run.results.get("reference_levels", {}) for run in runs]
    for factor in dict.fromkeys(name for each in references for name in each):
        names_by_baseline = defaultdict(list)
        for run, reference in zip(runs, references, strict=True):
            if factor in reference:
                names_by_baseline[f"against {reference[factor]}"].append(run.name)
            elif _has_levels_of(run, factor):
                names_by_baseline["with no reference level"].append(run.name)
        if len(names_by_baseline) > 1:
            baselines = "; ".join(
                f"{baseline} in {listing(names)}" for baseline, names in names_by_baseline.items()
            )
            message = (
                f"The coefficients of {factor} and the bias cannot be compared, because the levels "
                f"are measured from different baselines: {baselines}. Compare the differences "
                "between levels instead."
            )
            yield Note("baselines_differ", message)


def _has_levels_of(run: FinishedRun, factor: str) -> bool:
    """Return whether a run has a term such as `factor[North]` or `area:factor[North]`."""
    if run.is_wide:
        return any(f":{factor}:" in f":{product}:" for product in run.results["term_counts"])
    level = re.compile(rf"(?:^|:){re.escape(factor)}\[")
    return any(map(level.search, run.results["terms"]))


def _repeated_notes(runs: Sequence[FinishedRun]) -> Iterator[Note]:
    """Yield each note of the runs' summaries that bears on the table, once, naming its runs."""
    names_by_note = defaultdict(list)
    for run in runs:
        for note in run.notes:
            is_warning = note.serious and note.code not in _UNREPEATED_WARNINGS
            if is_warning or note.code in _REPEATED_NOTES:
                names_by_note[note].append(run.name)
    for note, names in names_by_note.items():
        yield Note(note.code, f"In {listing(names)}: {note.message}")


def save_gap_curves(runs: Sequence[FinishedRun], path: Location) -> None:
    """Plot each run's gap between SGD and the analytic solution by epoch, and save it at `path`.

    Raises `InputError` if `path` does not end in .png, .pdf or .svg, or if no run has a curve.
    """
    # matplotlib is slow to import, and only the figure needs it.
    import matplotlib
    from matplotlib.figure import Figure

    suffix = path.suffix.lower()
    if suffix not in FIGURE_SUFFIXES:
        allowed = ", ".join(FIGURE_SUFFIXES)
        raise InputError(f"--figure has to end in {allowed}, and {path} does not.")
    curves = {run.name: run.read_gaps() for run in runs}
    if not any(curves.values()):
        raise InputError(
            "--figure has no gap curve to draw, because none of the runs both used SGD and kept a "
            "TensorBoard log."
        )
    # A run's name may hold dollar signs, or characters that the font lacks and warns about.
    plain_text = matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
    with plain_text, warnings.catch_warnings(action="ignore"):
        figure = Figure((8, 4.8), dpi=100, layout="constrained")
        _plot_gap_curves(figure.add_subplot(yscale="log", xlabel="epoch", ylabel="gap"), curves)
        with replacing(path) as partial:
            figure.savefig(partial, format=suffix.removeprefix("."))


def _plot_gap_curves(axes: "Axes", curves: dict[str, dict[int, float]]) -> None:
    from matplotlib.ticker import MaxNLocator, NullLocator

    lines = []
    labels = []
    for (name, gaps), style in zip(curves.items(), cycle(LINE_STYLES)):
        epochs = sorted(gaps)
        heights = [max(gaps[epoch], SMALLEST_DRAWN_GAP) for epoch in epochs]
        lines += axes.plot(epochs, heights, linestyle=style, marker="." if len(epochs) < 50 else "")
        labels.append(printable(name) if gaps else f"{printable(name)} (no curve)")
    axes.set_title("How far SGD is from the analytic solution")
    axes.legend(lines, labels)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter("{x:.0e}")
    axes.yaxis.set_minor_locator(NullLocator())
