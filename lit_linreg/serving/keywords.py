"""Checks of the keyword arguments that `fit` and the methods of a fitted model pass on to `Table`.

The command line's parser checks names and types. In Python nothing else does, and a wrong type
would fail deep inside a reader.
"""

import difflib
import inspect
import os
import reprlib
import warnings
from collections.abc import Collection, Iterable, Mapping, Sized
from typing import Any, SupportsFloat

from lit_linreg.data.table import Table
from lit_linreg.engine.tables.roles import OPTIONS_SETTLED_BY_FIT
from lit_linreg.errors import FitWarning, InputError, listing

_NAMES = (Collection | int | None, "a column's name, or a list of names")
_NUMBER = (SupportsFloat, "a number")
# Each option's types, and the words for them in a message. `Table` checks its other options itself.
_TYPES: dict[str, tuple[Any, str]] = {
    "absorb": _NAMES,
    "cache_dir": (str | os.PathLike | None, "a folder's path"),
    "categorical": _NAMES,
    "cluster": _NAMES,
    "columns": _NAMES,
    "drop": _NAMES,
    "encoding": (str, 'the name of an encoding, such as "latin-1"'),
    "escape": (str | None, "one character"),
    "features": _NAMES,
    "keep": _NAMES,
    "memory_mb": _NUMBER,
    "na_values": (Iterable | SupportsFloat | None, "a cell's value, or a list of values"),
    "sample_weight": (Sized | int | None, "a column's name, an expression or an array"),
    "seed": _NUMBER,
    "separator": (str | None, 'one character, "tab" or "space"'),
    "skip_rows": (SupportsFloat | None, "a number of lines"),
    "split_by": _NAMES,
    "test_fraction": _NUMBER,
    "time": _NAMES,
    "unit": _NAMES,
    "val_fraction": _NUMBER,
}
# These options of `Table` shape a fit, and have no effect on the rows to predict.
_ONLY_FOR_FITS = {
    *OPTIONS_SETTLED_BY_FIT,
    "batch_size",
    "folds",
    "seed",
    "split",
    "split_by",
    "target",
    "test_fraction",
    "test_path",
    "val_fraction",
    "val_path",
    "where",
}


def check_options(method: str, options: Mapping[str, Any], own: Collection[str] = ()) -> None:
    """Refuse the options that a fitted model's method cannot use, and warn of those it ignores.

    `own` names the keywords that the method takes besides those of `Table`.
    """
    known = {*inspect.signature(Table).parameters, *own} - {"path"}
    if unknown := options.keys() - known:
        raise unknown_option_error(method, min(unknown), known)
    check_table_types(options)
    if ignored := ignored_options_message(method, options):
        warnings.warn(ignored, FitWarning, stacklevel=4)


def check_table_types(options: Mapping[str, Any]) -> None:
    """Raise `InputError` if an option for a table has a type that cannot be used."""
    for name in sorted(options.keys() & _TYPES.keys()):
        types, wanted = _TYPES[name]
        if not isinstance(options[name], types):
            raise InputError(f"{name}= takes {wanted}, not {reprlib.repr(options[name])}.")


def ignored_options_message(function: str, options: Mapping[str, Any]) -> str | None:
    """Return a warning if `function`, which uses a fitted model, was given options for a fit."""
    ignored = sorted(name for name in options.keys() & _ONLY_FOR_FITS if options[name] is not None)
    if not ignored:
        return None
    message = (
        f"{function} ignores {listing(f'{name}=' for name in ignored)}. It reads the columns as "
        "the fit did, and uses every row."
    )
    return f"{message} Select the rows first." if "where" in ignored else message


def unknown_option_error(function: str, name: str, known: Iterable[str]) -> InputError:
    """Return the error for a keyword that `function` lacks, which suggests a similar one."""
    near = difflib.get_close_matches(name, known, n=1)
    hint = f" Did you mean {near[0]}=?" if near else ""
    return InputError(f"{function} has no option {name}=.{hint}")
