"""A drawn figure as PNG, encoded once for its file and for TensorBoard."""

import io
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

COMPRESSION = 3  # of 9; the default is slower, and saves little


class Png(NamedTuple):
    content: bytes
    height: int
    width: int

    @classmethod
    def of(cls, rgb: NDArray[np.uint8]) -> "Png":
        Image.fromarray(rgb).save(file := io.BytesIO(), "PNG", compress_level=COMPRESSION)
        return cls(file.getvalue(), height=rgb.shape[0], width=rgb.shape[1])
