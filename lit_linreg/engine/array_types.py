"""The names by which type annotations refer to NumPy arrays."""

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Indices = NDArray[np.int64]  # These are integers that give positions, such as row numbers.
Mask = NDArray[np.bool_]
