"""The fixed change of coordinates around the layer."""

from torch import Tensor, nn

from lit_linreg.solvers.whitening import Coordinates


class Scaling(nn.Module):
    """Takes the layer's weight to the data's units: far cheaper than scaling every row."""

    centre: Tensor  # (p,) taken from x
    offset: Tensor  # (k,) added to the prediction
    gain: Tensor  # (k, p)
    matrix: Tensor | None  # (p, p)

    def __init__(self, frame: Coordinates) -> None:
        super().__init__()
        for name, value in vars(frame).items():
            self.register_buffer(name, None if value is None else value.clone())

    def forward(self, weight: Tensor) -> Tensor:
        weight = weight * self.gain
        return weight if self.matrix is None else weight @ self.matrix.T

    def holds(self, frame: Coordinates) -> bool:
        buffers = dict(self.named_buffers())
        given = {name: value for name, value in vars(frame).items() if value is not None}
        return buffers.keys() == given.keys() and all(
            value.equal(buffers[name].cpu()) for name, value in given.items()
        )
