"""Formulas on a frame in memory, without the reading of tables."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from lit_linreg.engine.terms.language.compile_expression import compile_condition
from lit_linreg.engine.terms.language.compile_formula import (
    draft_formula,
    parse_formula,
    parse_where,
)
from lit_linreg.engine.terms.tensor_expressions import evaluate

KINDS = dict.fromkeys("xyzuvw", "number") | dict.fromkeys("abc", "label") | {"t": "date"}


@dataclass
class FrameCells:
    frame: pd.DataFrame
    device = torch.device("cpu")

    def numbers(self, column):
        values = self.frame[column]
        if values.dtype.kind == "M":
            values = (values - pd.Timestamp("1970-01-01")) / pd.Timedelta(days=1)
        return torch.tensor(values.to_numpy(np.float64))

    def among(self, column, levels):
        return torch.tensor(self.frame[column].isin(levels).to_numpy())


def drafted(text, others=()):
    tree = parse_formula(text)
    return draft_formula(tree, dict.fromkeys(tree.names(), "number") | KINDS, others)


def filtered(text, frame):
    return evaluate(compile_condition(parse_where(text), KINDS), FrameCells(frame)).numpy()


def computed(text, frame):
    (factor,) = drafted(f"target ~ {text}").factors
    return evaluate(factor.value, FrameCells(frame)).numpy()
