"""Checking the fields of a results.json before a comparison reads them.

The file may have been edited or damaged. It is checked here, once, so that the comparison can trust
every field that it uses. Other fields are not checked, and a field that older runs lack may be
absent. Nothing here imports torch.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

# These repeat names from engine/stats, which cannot be imported without torch.
BIAS = "(bias)"
SPLITS = ("train", "val", "test")


def headline_split(row_counts: Mapping[str, int]) -> str:
    """Return the split that a fit is judged on: "test" if it has rows, or else "val" or "train"."""
    return next(split for split in reversed(SPLITS) if row_counts[split])


class Shape(Protocol):
    """What a JSON value has to look like."""

    def faults(self, value: Any, place: str) -> Iterator[str]:
        """Yield a clause for each fault of `value`, whose name in the file is `place`."""


def first_fault(results: dict[str, Any]) -> str | None:
    """Return a clause on the first damaged field, such as "rows.train is missing", or else None."""
    # The lengths and the presence of the other fields follow from these, so they come first.
    outline = Record(
        {
            "targets": ListOf(Text()),
            "terms": Null() if "coefficients" in results else ListOf(Text()),
            "rows": Record(dict.fromkeys(SPLITS, Count()), others=Count()),
        }
    )
    fault = next(outline.faults(results, place=""), None)
    if fault is not None:
        return fault
    if not results["targets"] or not results["rows"]["train"]:
        return "it has no targets or no training rows"
    return next(_shape_of(results).faults(results, place=""), None)


def _shape_of(results: dict[str, Any]) -> Shape:
    """Return the shape of a results.json with these targets, terms and rows."""
    targets = len(results["targets"])
    names = ListOf(Text())
    by_target = ListOf(Nullable(Number()), length=targets)
    by_term: Shape = Null()
    if results["terms"] is not None:
        by_term = ListOf(ListOf(Nullable(Number()), length=len(results["terms"])), length=targets)
    scores = Record(
        dict.fromkeys(("mse", "rmse", "mae", "r2"), by_target),
        optional={
            **dict.fromkeys(("pinball", "below", "huber"), by_target),
            "accuracy": Nullable(Number()),
        },
    )
    scored_splits = {split: scores for split in SPLITS if results["rows"][split]}
    fit: dict[str, Shape] = {"weight": by_term, "bias": by_target, **scored_splits}
    fit_extras: dict[str, Shape] = {
        **{split: Nullable(scores) for split in SPLITS if split not in scored_splits},
        **dict.fromkeys(("weight_se", "weight_t", "weight_p"), Nullable(by_term)),
        **dict.fromkeys(("bias_se", "bias_t", "bias_p"), Nullable(by_target)),
        **dict.fromkeys(("scale", "duality_gap"), Nullable(by_target)),
        **dict.fromkeys(("clusters", "lags"), Nullable(Count())),
        **dict.fromkeys(("adjusted_r2", "within_r2", "smearing"), Nullable(by_target)),
        "original_units": Nullable(Record({}, others=scores)),
        "first_stage": Nullable(ListOf(Record({"term": Text(), "f": Nullable(Number())}))),
        **dict.fromkeys(("standard_errors", "method"), Nullable(Text())),
    }
    is_wide = "largest_terms" in results or results["terms"] is None
    of_wide_fit: dict[str, Shape] = {
        "largest_terms": names,
        "term_counts": Record({}, others=Count()),
    }
    return Record(
        {
            **(of_wide_fit if is_wide else {}),
            "has_bias": Boolean(),
            "converged": Nullable(Boolean()),
            "analytic": Record(fit, optional=fit_extras),
            "sgd": Nullable(Record({**fit, "epochs": Count()}, optional=fit_extras)),
            "baseline": Record(scored_splits),
        },
        optional={
            **dict.fromkeys(("aliased", "unidentified", "understated"), names),
            **dict.fromkeys(("ridge", "lasso"), by_target),
            **dict.fromkeys(("gap", "quantile"), Nullable(Number())),
            "format": Count(),
            "reference_levels": Record({}, others=Text()),
            "absorbed": Record({}, others=Count()),
            "cv": Nullable(scores),
            "notes": ListOf(Record({"code": Text(), "message": Text()})),
        },
    )


class Text:
    """A string."""

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if not isinstance(value, str):
            yield f"{place} is not text"


class Null:
    """Null, in place of a list that is kept in another file."""

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if value is not None:
            yield f"{place} is not null"


class Boolean:
    """True or false."""

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if not isinstance(value, bool):
            yield f"{place} is not true or false"


class Count:
    """A whole number from 0 up."""

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if type(value) is not int or not 0 <= value <= sys.maxsize:
            yield f"{place} is not a count"


class Number:
    """A finite number that a float can hold."""

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if type(value) not in (int, float) or not abs(value) <= sys.float_info.max:
            yield f"{place} is not a number"


@dataclass(frozen=True)
class Nullable:
    """Either null, or a value of the given shape."""

    shape: Shape

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if value is not None:
            yield from self.shape.faults(value, place)


@dataclass(frozen=True)
class ListOf:
    """A list whose entries all have one shape. Its `length` is checked if it is given."""

    entry: Shape
    length: int | None = None

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if not isinstance(value, list):
            yield f"{place} is not a list"
            return
        if self.length is not None and len(value) != self.length:
            yield f"{place} has length {len(value):,}, and not {self.length:,}"
        for index, entry in enumerate(value):
            yield from self.entry.faults(entry, f"{place}[{index}]")


@dataclass(frozen=True)
class Record:
    """A JSON object.

    Attributes:
        required: The shape of each field that must be present.
        optional: The shape of each field that may be absent.
        others: The shape of every further field, or None to allow any.
    """

    required: Mapping[str, Shape]
    optional: Mapping[str, Shape] = field(default_factory=dict)
    others: Shape | None = None

    def faults(self, value: Any, place: str) -> Iterator[str]:
        if not isinstance(value, dict):
            yield f"{place} is not an object"
            return
        prefix = f"{place}." if place else ""
        yield from (f"{prefix}{name} is missing" for name in self.required if name not in value)
        shapes = {**self.optional, **self.required}
        for name, entry in value.items():
            shape = shapes.get(name, self.others)
            if shape is not None:
                yield from shape.faults(entry, f"{prefix}{name}")
