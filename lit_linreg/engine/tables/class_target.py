"""Deciding whether a table's target holds classes, and finding them.

A target holds classes if `--data.categorical` names it, or if none of its cells looks like a
quantity. A column of numbers with a few stray words is therefore never taken for classes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

from lit_linreg.engine.tables.assign_roles import Assignment
from lit_linreg.engine.tables.cells.column_parser import ColumnParser
from lit_linreg.engine.tables.cells.labels import (
    TRUTH_VALUES,
    LevelCodes,
    label_value,
    merged_spellings,
    sorted_levels,
)
from lit_linreg.engine.tables.cells.profile import Profile
from lit_linreg.engine.tables.cells.text import is_text, says_missing
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.tables.roles import Role
from lit_linreg.engine.terms.classes import (
    Classes,
    ClassValue,
    looks_like_quantity,
    unseen_class_notes,
)
from lit_linreg.engine.terms.formula import UNSEEN
from lit_linreg.engine.terms.schema import ColumnKind
from lit_linreg.errors import InputError, Note


def find_class_target(
    source: Source,
    roles: Assignment,
    profiles: Mapping[str, Profile],
    kinds: Mapping[str, ColumnKind],
) -> str | None:
    """Return the target of a new fit if it holds classes, or else None.

    In a formula, only a bare column can hold them, and only if it has no numbers or codes for the
    formula to use: its entry in `kinds` must be "label". Classes beside other targets are refused.
    """
    targets = roles.columns[Role.TARGET]
    count = len(targets)
    if roles.formula is not None:
        left = roles.formula.parts[0]
        nodes = [node.bare for node in (left.parts if left.calls("cbind") else [left])]
        count = len(nodes)
        targets = [node.value for node in nodes if node.kind == "name"]
        targets = [name for name in targets if kinds[name] == "label"]
    found = [
        name for name in targets if name in roles.labels or _has_only_words(source, profiles[name])
    ]
    if found and count > 1:
        flag = "--data.target" if roles.formula is None else "--data.formula"
        raise InputError(
            f"{source.name}, column '{found[0]}' holds classes, so it has to be the only target in "
            f"{flag}. Fit each target by itself."
        )
    return found[0] if found else None


def numeric_target_notes(roles: Assignment, kinds: Mapping[str, ColumnKind]) -> list[Note]:
    """Return a warning if `--data.categorical` names a target that a formula reads as numbers."""
    if roles.formula is None:
        return []
    left = roles.formula.parts[0].bare
    if left.kind != "name" or left.value not in roles.labels or kinds[left.value] != "number":
        return []
    message = (
        f"{left.value} is fitted as numbers, although --data.categorical names it. A formula uses "
        "the numbers or codes of the target's categories. To fit classes, name the column in "
        "--data.target."
    )
    return [Note("target_not_classes", message)]


def learn_classes(source: Source, parser: ColumnParser, weights: Counter[str]) -> Classes:
    """Return the classes of a target, given the weight of the training rows with each label."""
    labels = sorted_levels(merged_spellings(weights, parser.day_first))
    is_stored_as_text = source.typed and all(map(is_text, source.types(parser.name)))
    values = labels if is_stored_as_text else _as_written(labels)
    return Classes.for_fit(parser.name, labels=labels, values=values)


def class_notes(name: str, codes: LevelCodes, rows_by_label: Counter[str]) -> list[Note]:
    """Return a warning if some of a table's rows have a class that is not among `codes`."""
    labels = list(rows_by_label)
    unseen = compress(labels, codes.find(labels) == UNSEEN)
    return unseen_class_notes(name, {label: rows_by_label[label] for label in unseen})


def _has_only_words(source: Source, profile: Profile) -> bool:
    """Return whether a column has labels, and neither a quantity among them nor codes for them."""
    if profile.kind != "label" or source.has_codes(profile.name):
        return False
    counts = profile.counts
    if counts.numbers or counts.booleans or counts.dates:
        return False
    labels = list(profile.labels)
    is_empty = profile.as_labels and all(says_missing(labels))
    return not is_empty and not any(map(looks_like_quantity, labels))


def _as_written(labels: Sequence[str]) -> tuple[ClassValue, ...]:
    """Return the labels as truth values, integers or floats if all are plainly those, or as text.

    A label such as 007 stays text, because a prediction of 7 would not match it.
    """
    if all(label.lower() in TRUTH_VALUES for label in labels):
        return tuple(label.lower() == "true" for label in labels)
    numbers = [value for value in map(label_value, labels) if value is not None]
    if [str(int(number)) for number in numbers] == list(labels):
        return tuple(map(int, numbers))
    if [str(number).removesuffix(".0") for number in numbers] == [
        label.removesuffix(".0") for label in labels
    ]:
        return tuple(numbers)
    return tuple(labels)
