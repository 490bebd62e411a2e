"""Reading a sparse matrix that SciPy's `save_npz` has written.

Such a file is a zip of .npy arrays. A matrix in the CSR format is read from it a block of rows at a
time, so it may be larger than memory. The other formats do not store rows in order, and are loaded
whole on each pass.
"""

import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from lit_linreg.engine.linalg.sparse_input import canonical
from lit_linreg.engine.tables.readers.chunk import IsMyTurn
from lit_linreg.engine.tables.readers.paths import File
from lit_linreg.engine.tables.readers.remote import RemoteReadError
from lit_linreg.errors import InputError


class NpzMatrix:
    """A sparse matrix in a file. Making this object reads only the matrix's description.

    Attributes:
        shape: The numbers of rows and of columns.
        entries: The number of values that are stored.
    """

    def __init__(self, file: File) -> None:
        self._file = file
        with self._archive() as archive:
            self._format = _whole(archive, "format").astype(str).item()
            rows, width = map(int, _whole(archive, "shape"))
            with archive.open("data.npy") as stream:
                stored_shape, _, dtype = read_npy_header(stream)
        if dtype.kind not in "biuf":
            raise InputError(f"{file} must hold real numbers, not {dtype}.")
        self.shape = (rows, width)
        self.entries = int(np.prod(stored_shape))

    def blocks(self, step: int, is_my_turn: IsMyTurn) -> Iterator[tuple[int, Any]]:
        """Yield this rank's blocks of `step` rows, each with the number of its first row."""
        for number, block in enumerate(self._all_blocks(step)):
            if is_my_turn():
                yield number * step, block

    def _all_blocks(self, step: int) -> Iterator[Any]:
        """Yield the matrix `step` rows at a time, as checked CSR arrays of float64."""
        import scipy.sparse  # Only sparse data needs this import, which is slow.

        rows, width = self.shape
        with self._archive() as archive:
            if self._format != "csr":
                matrix = canonical(scipy.sparse.load_npz(self._file.seekable()))
                for first in range(0, rows, step):
                    yield matrix[first : first + step].astype(np.float64, copy=False)
                return
            all_starts = _whole(archive, "indptr")
            if len(all_starts) != rows + 1 or all_starts[0] or (np.diff(all_starts) < 0).any():
                raise ValueError("its rows are not described correctly")
            with archive.open("indices.npy") as columns, archive.open("data.npy") as values:
                _, _, column_type = read_npy_header(columns)
                _, _, value_type = read_npy_header(values)
                for first in range(0, rows, step):
                    starts = all_starts[first : first + step + 1] - all_starts[first]
                    count = int(starts[-1])
                    parts = (_read(values, value_type, count), _read(columns, column_type, count))
                    block = scipy.sparse.csr_array((*parts, starts), shape=(len(starts) - 1, width))
                    yield canonical(block).astype(np.float64, copy=False)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        """Open the file, and turn any sign that it is no sparse matrix into an `InputError`."""
        try:
            with zipfile.ZipFile(self._file.seekable()) as archive:
                yield archive
        except (KeyError, TypeError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            if isinstance(error, RemoteReadError):
                raise
            raise InputError(
                f"{self._file} cannot be read as a matrix from scipy.sparse.save_npz: {error}. "
                'Save a dense array with numpy.save("x.npy", array).'
            ) from None


def _whole(archive: zipfile.ZipFile, name: str) -> NDArray[Any]:
    with archive.open(f"{name}.npy") as stream:
        return np.lib.format.read_array(stream, allow_pickle=False)


def read_npy_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """Read a .npy header, and return the shape, whether the order is Fortran's, and the type."""
    if np.lib.format.read_magic(stream) == (1, 0):
        return np.lib.format.read_array_header_1_0(stream)
    return np.lib.format.read_array_header_2_0(stream)


def _read(stream: IO[bytes], dtype: np.dtype[Any], count: int) -> NDArray[Any]:
    return np.frombuffer(stream.read(count * dtype.itemsize), dtype, count=count)
