"""What the model's `forward` takes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lit_linreg.errors import InputError
from lit_linreg.linalg.arrays import column_names
from lit_linreg.terms.schema import Schema


def as_features(x: Any, schema: Schema, layer: nn.Linear) -> Tensor:
    """Rows of terms in float64, on the layer's device.

    They are checked, because broadcasting would accept a wrong shape and give a wrong answer.
    """
    if not isinstance(x, Tensor):
        schema.check_order(column_names(x))
        x = torch.as_tensor(np.array(x))
    terms = layer.in_features
    if x.ndim == 1 and terms == 1:
        x = x[:, None]
    if x.ndim == 0 or x.shape[-1] != terms:
        raise InputError(f"The model takes rows of {terms} terms, not shape {tuple(x.shape)}.")
    features: Tensor = x.to(layer.weight.device, torch.float64)
    return features
