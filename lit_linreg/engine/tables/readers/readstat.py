"""Reading Stata, SPSS and SAS files with pyreadstat, which is an optional dependency.

These formats store some columns as numbers, and show them as something else: codes as their value
labels, and counts of months as dates. Such a column is read as it is shown. Its stored numbers go
along as `Chunk.codes`, for arithmetic.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lit_linreg.engine.tables.readers import paths
from lit_linreg.engine.tables.readers.arrow import ArrowReader, Codes, to_arrow
from lit_linreg.engine.tables.readers.chunk import Layout, cell_text
from lit_linreg.engine.tables.readers.header import name_key, name_list
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.errors import InputError

# Stata counts weeks, months, quarters and half years from the start of 1960.
_PERIODS_A_YEAR = {"%tw": 52, "%tm": 12, "%tq": 4, "%th": 2}
_MAX_YEARS = 8000  # Stata's calendar ends with the year 9999.


def readstat_reader(file: File, layout: Layout) -> ArrowReader:
    """Load a whole file, and return its reader.

    A column is read as its value labels if every code has one, or if it is in `layout.labels`.
    """
    frame, metadata = _load(file)
    names: list[str] = metadata.column_names
    as_labels = set(map(name_key, name_list(layout.labels, names)))
    undated = set(map(name_key, name_list(layout.undated, names)))
    arrays = []
    codes = {}
    for position, name in enumerate(names):
        stored = frame[name]
        if metadata.readstat_variable_types[name] == "float" and stored.dtype == np.float64:
            stored = stored.astype(np.float32)  # pyreadstat has widened it.
        labels = metadata.variable_value_labels.get(name, {})
        used_codes = stored.dropna().unique().tolist() if labels else []
        has_every_label = all(code in labels for code in used_codes)
        display_format = (metadata.original_variable_types[name] or "").replace("%-", "%")
        periods_a_year = _PERIODS_A_YEAR.get(display_format[:3])

        if labels and (has_every_label or name_key(name) in as_labels):
            shown = stored.map(_distinct_labels(used_codes, labels)).astype("category")
            arrays.append(to_arrow(shown))
            codes[position] = Codes(to_arrow(stored), is_usable=not _spell_other_numbers(labels))
        elif (
            periods_a_year
            and name_key(name) not in undated
            and _are_periods(stored, periods_a_year)
        ):
            arrays.append(_first_days(stored, periods_a_year))
            codes[position] = Codes(to_arrow(stored), is_usable=True)
        else:
            arrays.append(to_arrow(stored))
    return ArrowReader(str(file), pa.table(arrays, names=names), codes=codes)


def _load(file: File) -> tuple[pd.DataFrame, Any]:
    try:
        import pyreadstat
    except ImportError:
        raise InputError(
            f"Reading {file} needs the package pyreadstat: pip install 'lit-linreg[readstat]'."
        ) from None
    # pyreadstat would hide the error of a stream that fails while it reads.
    source = file.in_memory() if file.is_remote else file.seekable()
    try:
        frame, metadata = getattr(pyreadstat, paths.READSTAT[file.suffix])(source)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
        raise InputError(f"{file} cannot be read; is it damaged or incomplete? {error}") from None
    return frame, metadata


def _distinct_labels(codes: Iterable[Any], labels: dict[Any, str]) -> dict[Any, str]:
    """Return a label for each of the `codes`, which are the values that a column stores.

    `labels` has the file's label for each code. A code that has none is written as text. If codes
    share a label, as two counties called Lincoln do, the code is appended to keep them apart.
    """
    uses = Counter(labels.values())
    named = {code: labels.get(code, cell_text(code)) for code in codes}
    return {
        code: f"{label} ({cell_text(code)})" if uses[label] > 1 else label
        for code, label in named.items()
    }


def _spell_other_numbers(labels: dict[Any, str]) -> bool:
    """Return whether all the value labels are numbers, and they are not just their codes.

    pandas saves a category of 4, 6 and 8 as the codes 0, 1 and 2, with those numbers as labels.
    """
    try:
        return [float(label) for label in labels.values()] != list(labels)
    except ValueError:
        return False


def _are_periods(counts: "pd.Series[Any]", periods_a_year: int) -> bool:
    present = pd.to_numeric(counts, errors="coerce").dropna()
    return bool(((present % 1 == 0) & (present.abs() < _MAX_YEARS * periods_a_year)).all())


def _first_days(counts: "pd.Series[Any]", periods_a_year: int) -> pa.Array:
    """Convert counts of periods since 1960 to the dates on which those periods begin."""
    is_missing = counts.isna().to_numpy()
    whole = counts.astype(np.float64).fillna(0).to_numpy(np.int64)
    years, periods = np.divmod(whole, periods_a_year)
    january = np.datetime64("1960-01") + 12 * years
    if periods_a_year == _PERIODS_A_YEAR["%tw"]:  # Every year's first week begins on 1 January.
        days = january.astype("datetime64[D]") + 7 * periods
    else:
        days = (january + periods * (12 // periods_a_year)).astype("datetime64[D]")
    return pa.array(days, mask=is_missing)
