"""Formulas on a frame in memory, without the reading of tables."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from lit_linreg.engine.terms.decisions import Evaluator
from lit_linreg.engine.terms.language.compile_expression import compile_condition
from lit_linreg.engine.terms.language.compile_formula import (
    draft_formula,
    parse_formula,
    parse_where,
)

KINDS = dict.fromkeys("xyzuvw", "number") | dict.fromkeys("abc", "label") | {"t": "date"}


@dataclass
class FrameColumns:
    frame: pd.DataFrame

    @property
    def size(self):
        return len(self.frame)

    def values(self, column):
        values = self.frame[column]
        if values.dtype.kind == "M":
            values = (values - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)
        return values.to_numpy(np.float64)

    exact_values = values

    def is_missing(self, column):
        return self.frame[column].isna().to_numpy()

    def among(self, column, levels):
        return self.frame[column].isin(levels).to_numpy()


def drafted(text, others=()):
    tree = parse_formula(text)
    return draft_formula(tree, dict.fromkeys(tree.names(), "number") | KINDS, others)


def filtered(text, frame):
    return Evaluator(FrameColumns(frame)).evaluate(compile_condition(parse_where(text), KINDS))


def computed(text, frame):
    (factor,) = drafted(f"target ~ {text}").factors
    return Evaluator(FrameColumns(frame)).evaluate(factor.value)
