"""The fixed change of coordinates around the layer."""

import torch
from torch import Tensor, nn

from lit_linreg.solvers.problem import Fit
from lit_linreg.solvers.whitening import Coordinates


class Scaling(nn.Module):
    """Takes the layer's weight to the data's units: far cheaper than scaling every row."""

    centre: Tensor  # (p,) taken from x
    offset: Tensor  # (k,) added to the prediction
    gain: Tensor  # (k, p)
    matrix: Tensor | None  # (p, p)

    def __init__(self, coordinates: Coordinates) -> None:
        super().__init__()
        for name, value in vars(coordinates).items():
            self.register_buffer(name, None if value is None else value.clone())

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight * self.gain
        return weight if self.matrix is None else weight @ self.matrix.T

    def pull_back(self, gradient: Tensor) -> Tensor:
        """A gradient (k, p) by the weight in the data's units, as one by the layer's weight."""
        if self.matrix is not None:
            gradient = gradient @ self.matrix
        return gradient * self.gain

    @torch.no_grad()
    def fit_of(self, layer: nn.Linear) -> Fit:
        """A copy of the layer's weights in the data's units, on the CPU."""
        value_at_centre = self.offset.clone()
        if layer.bias is not None:
            value_at_centre += layer.bias
        return Fit.about(self.centre.cpu(), value_at_centre.cpu(), self(layer.weight).cpu())

    def holds(self, coordinates: Coordinates) -> bool:
        buffers = dict(self.named_buffers())
        given = {name: value for name, value in vars(coordinates).items() if value is not None}
        if buffers.keys() != given.keys():
            return False
        return all(value.equal(buffers[name].cpu()) for name, value in given.items())
