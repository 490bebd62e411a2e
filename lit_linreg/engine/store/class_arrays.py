"""Reading an array `y` as classes, and matching them with those of the training rows."""

from itertools import compress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.array_types import Indices
from lit_linreg.engine.linalg.conversion import Values
from lit_linreg.engine.linalg.sparse_input import is_sparse_input
from lit_linreg.engine.terms.classes import (
    Classes,
    ClassValue,
    check_class_count,
    looks_like_quantity,
    rare_class_notes,
    unseen_class_notes,
)
from lit_linreg.engine.terms.formula import MISSING_WORDS, UNSEEN
from lit_linreg.errors import InputError, Note, listing

# `astype(str)` and R write these for a missing value.
_WORDS_FOR_MISSING = ("nan", "<na>", "na")


def holds_classes(y: Values, declared: bool) -> bool:
    """Return whether `y` is to be read as classes: it is `declared` to be, or it holds only words.

    Text that spells plain numbers is not classes. Other text is refused if an entry looks like a
    quantity.
    """
    if not isinstance(declared, bool | np.bool_):
        raise InputError("classes= must be True or False. The classes themselves are found in y.")
    if declared:
        return True
    if isinstance(y, Tensor) or is_sparse_input(y):
        return False
    try:
        values = np.asarray(y)
    except (TypeError, ValueError, RuntimeError):  # Reading it as numbers will say what is wrong.
        return False
    if values.dtype.kind not in "OUT":
        return False
    entries = values.ravel().tolist()
    words = {entry for entry in entries if isinstance(entry, str)}
    if not any(word.strip().lower() not in MISSING_WORDS for word in words):
        return False
    others = {str(entry) for entry in entries if not isinstance(entry, str)}
    quantity = next(filter(looks_like_quantity, sorted(words | others)), None)
    if quantity is not None and not all(map(_is_float, words)):
        raise InputError(
            f"y must hold numbers or classes, but has text, of which '{quantity}' looks like a "
            "quantity. Convert y to plain numbers, or pass classes=True if its values are classes."
        )
    return quantity is None


def check_one_column(y: Values) -> None:
    """Refuse a `y` of classes that is not one dense column."""
    shape = tuple(getattr(y, "shape", None) or np.array(y, dtype=object).shape)
    if is_sparse_input(y) or not shape or shape[1:] not in ((), (1,)):
        raise InputError(
            f"A y of classes must be one dense column with each row's class, but has shape {shape}."
        )


def encode_classes(y: NDArray[Any]) -> tuple[Classes, Indices]:
    """Return the distinct values of `y`, sorted, and each row's index among them as (rows, 1)."""
    entries = y.ravel()
    if entries.dtype == object:
        entries = _of_one_type(entries)
    if entries.dtype.kind not in "biufUT":
        raise InputError(f"A y of classes must hold text or numbers, not {entries.dtype}.")
    if entries.dtype.kind == "f" and np.isinf(entries).any():
        raise InputError(f"y[{np.isinf(entries).argmax()}] is infinite, so it cannot be a class.")
    distinct, codes = np.unique(entries, return_inverse=True)
    check_class_count("y", len(distinct))
    values = tuple(distinct.tolist())
    if "" in values:
        raise InputError(f"y[{(entries == '').argmax()}] is empty, but every row needs a class.")
    return Classes("y", labels=tuple(map(_label, values)), values=values), codes.reshape(-1, 1)


def classes_among(classes: Classes, codes: Indices) -> Classes:
    """Return those of the classes that occur in `codes`, the training rows' indices into them."""
    present = np.unique(codes).tolist()
    return Classes.for_fit(
        classes.name,
        labels=tuple(classes.labels[code] for code in present),
        values=tuple(classes.values[code] for code in present),
    )


def recode(codes: Indices, old: Classes, new: Classes) -> Indices:
    """Turn indices into the `old` classes into indices into the `new` ones, or into `UNSEEN`."""
    by_label = {label: code for code, label in enumerate(new.labels)}
    by_value = {value: code for code, value in enumerate(new.values)}
    new_codes = [
        by_value.get(value, by_label.get(label, UNSEEN))
        for label, value in zip(old.labels, old.values, strict=True)
    ]
    return np.array(new_codes, dtype=np.int64)[codes]


def array_class_notes(codes: Indices, old: Classes, new: Classes, for_fit: bool) -> list[Note]:
    """Return warnings about rows with these indices into the `old` classes.

    The `new` classes are those of the model, which is about to be fitted if `for_fit` is true.
    """
    present, counts = np.unique(codes, return_counts=True)
    labels = [old.labels[code] for code in present]
    rows = dict(zip(labels, counts.tolist(), strict=True))
    unseen = compress(labels, recode(present, old, new) == UNSEEN)
    notes = unseen_class_notes(new.name, {label: rows[label] for label in unseen})
    if not for_fit:
        return notes
    if suspects := [label for label in labels if label.lower() in _WORDS_FOR_MISSING]:
        message = (
            f"y contains the text {listing(suspects)}, which is treated as an ordinary class. If "
            "it means missing, leave those rows out."
        )
        notes.append(Note("target_named_missing", message))
    return [*notes, *rare_class_notes(new.name, rows)]


def _of_one_type(entries: NDArray[np.object_]) -> NDArray[Any]:
    """Return an array of objects as text or as numbers. A mix is refused, as 1 is not '1'."""
    values = entries.tolist()
    if len({isinstance(value, str) for value in values}) > 1:
        raise InputError("y mixes text with other values. Give every class as text or as a number.")
    return np.array(values)


def _label(value: ClassValue) -> str:
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _is_float(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
