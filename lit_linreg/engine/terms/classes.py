"""A target of classes, which is fitted by least squares on one 0/1 indicator for each class.

Encoded rows keep such a target as one code, the index of the row's class. The indicators are made
a batch at a time. A model's outputs are the classes' *scores*, and it predicts the class with the
highest score. `tables/class_target.py` finds the classes of a table, and `store/class_arrays.py`
those of an array.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lit_linreg.errors import InputError, Note, counted, listing

ClassValue = str | bool | int | float

MAX_CLASSES = 1000

_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
_QUANTITY = re.compile(
    r"[\W_]*\d.*"  # 12, 3 kg, $5, <0.5 and 2024-01-31
    r"|[^\W\d_]+\W*\d+[.,]\d.*"  # USD 12.50
    rf"|(?:{_MONTH})[a-z]*\W+\d.*"  # Jan 5, 2024
    r"|true|false|[-+]?inf(?:inity)?",
    re.IGNORECASE | re.DOTALL,
)


@dataclass(frozen=True)
class Classes:
    """The classes of a target. Those of a model are the ones that its training rows have.

    Attributes:
        name: The name of the target's column.
        labels: The classes as text, in the order of the model's outputs.
        values: The same classes as predictions give them, which is as numbers or truth values if
            the training rows held those.
    """

    name: str
    labels: tuple[str, ...]
    values: tuple[ClassValue, ...]

    @classmethod
    def for_fit(
        cls, name: str, labels: tuple[str, ...], values: tuple[ClassValue, ...]
    ) -> "Classes":
        """Return the classes of some training rows, or raise InputError if there is only one."""
        if len(labels) < 2:
            raise InputError(
                f"In the training rows, {name} is always '{labels[0]}'. A fit needs at least two "
                "classes to tell apart."
            )
        return cls(name, labels=labels, values=values)

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "Classes":
        """Rebuild the classes from their fields, which may have been JSON."""
        return cls(saved["name"], labels=tuple(saved["labels"]), values=tuple(saved["values"]))

    @property
    def targets(self) -> tuple[str, ...]:
        """The name of each class's indicator, such as `species[cat]`."""
        return tuple(f"{self.name}[{label}]" for label in self.labels)

    def indicators(self, codes: Tensor) -> Tensor:
        """Return the float64 indicators (rows, classes) of `codes`, which are shaped (rows, 1).

        A row whose code is `UNSEEN` gets only zeros, so no prediction of it counts as correct.
        """
        return (codes == torch.arange(len(self.labels), device=codes.device)).double()


def looks_like_quantity(label: str) -> bool:
    """Return whether a label looks like a number, a measurement, a date or a truth value.

    A target with even one such label is taken for classes only if the user says so.
    """
    return bool(_QUANTITY.fullmatch(label.strip()))


def check_class_count(name: str, count: int) -> None:
    """Raise InputError if the target `name` has more than `MAX_CLASSES` classes."""
    if count > MAX_CLASSES:
        raise InputError(
            f"{name} has at least {count:,} different values, but a fit allows at most "
            f"{MAX_CLASSES:,} classes. Merge the rare ones, or leave their rows out."
        )


def unseen_class_notes(name: str, rows_by_label: Mapping[str, int]) -> list[Note]:
    """Return a warning about these rows, if there are any, whose classes no training row has."""
    if not rows_by_label:
        return []
    message = (
        f"In {name}, the class of {counted(sum(rows_by_label.values()), 'row')} does not occur in "
        f"the training rows: {listing(sorted(rows_by_label), 4)}. The model cannot predict such a "
        "class, so those rows count as wrong."
    )
    return [Note("unseen_classes", message)]


def rare_class_notes(name: str, rows_by_label: Mapping[str, int]) -> list[Note]:
    """Return a warning if most classes have a single row, as ids and measurements would."""
    single = [label for label, rows in rows_by_label.items() if rows == 1]
    if 2 * len(single) <= len(rows_by_label):
        return []
    message = (
        f"{name} is fitted as classes, but {len(single):,} of its {len(rows_by_label):,} values "
        f"occur only once: {listing(sorted(single), 3)}. If they are amounts, write them as plain "
        "numbers."
    )
    return [Note("rare_classes", message)]
