"""Whitening that changes from epoch to epoch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from lit_linreg.terms.prepared import Prepared


@dataclass(frozen=True)
class Preconditioner:
    """Multiplies each target's gradient by root root', so that SGD steps as if it were whitened.

    The MSE's bowl never changes, so `Scaling` whitens it once. That of another objective does.
    """

    roots: Tensor  # (k, 1 + p, 1 + p) for the bias, then the weights

    @classmethod
    def of(cls, roots: Tensor, largest_rows: Sequence[float], data: Prepared) -> "Preconditioner":
        """With each target's stable rate folded in: no batch overshoots, even with that row."""
        if data.steps == 1:
            return cls(roots.to(data.train.ranks.device))
        rates = [min(8 / data.steps, 1 / (1 + row / data.batch_rows)) for row in largest_rows]
        scaled = roots * roots.new_tensor(rates).sqrt()[:, None, None]
        return cls(scaled.to(data.train.ranks.device))

    def apply(self, layer: nn.Linear) -> None:
        weight, bias = layer.weight.grad, None if layer.bias is None else layer.bias.grad
        assert weight is not None
        first = weight.new_zeros(len(weight)) if bias is None else bias
        gradient = torch.column_stack([first, weight])[:, None]  # (k, 1, 1 + p)
        step = (gradient @ self.roots @ self.roots.mT)[:, 0]
        weight.copy_(step[:, 1:])
        if bias is not None:
            bias.copy_(step[:, 0])
