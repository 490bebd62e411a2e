"""DataModules for numbers already in memory."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from lit_linreg.data.base import RowData
from lit_linreg.data.ranks import ranks_of
from lit_linreg.engine.linalg.arrays import LARGEST, Matrix, Values, as_float64
from lit_linreg.engine.linalg.rows import block_rows
from lit_linreg.engine.store.batches import Query, Stream
from lit_linreg.engine.store.matrices import Matrices, group_codes, time_codes
from lit_linreg.engine.store.prepare import BatchSize, Loaded
from lit_linreg.engine.tables.encode import EncodedRows
from lit_linreg.engine.tables.provenance import Provenance, RowMask
from lit_linreg.engine.tables.split import Indices, Order, Segments
from lit_linreg.engine.tables.split_by import by_group, by_time, cluster_notes
from lit_linreg.engine.terms.fixed_effects import Effects
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError


class Arrays(RowData):
    """NumPy arrays or tensors of any real type.

    Args:
        x: Rows by features; a vector is one feature.
        y: Rows by targets; a vector is one target.
        sample_weight: A precision weight for each row. Zero is the same as no row.
        cluster: A group id for each row, for clustered standard errors.
        test_fraction: The share of the rows held out to score the fit.
        val_fraction: The share held out to watch each epoch, and to choose an alpha.
        split: `random`; `ordered` holds out the last rows, `group` whole groups, and `time` the
            latest rows.
        seed: Of the split and the shuffle.
        batch_size: Rows in a step, over all devices.
        split_by: The group or the time of each row, for those splits.
        folds: For cross-validation inside the training rows.
    """

    def __init__(
        self,
        x: Values,
        y: Values,
        sample_weight: Values | None = None,
        cluster: Values | None = None,
        test_fraction: float = 0.2,
        val_fraction: float = 0.0,
        split: Order = "random",
        seed: int = 0,
        batch_size: BatchSize = "auto",
        split_by: Values | None = None,
        folds: int = 0,
    ) -> None:
        super().__init__(test_fraction, val_fraction, split, seed, batch_size, folds)
        self.split.check_key(given=split_by is not None)
        self._data = Matrices.of(x, y, sample_weight, cluster)
        self._keys = None
        if split_by is not None:
            self._keys = (time_codes if split == "time" else group_codes)(split_by, "split_by")
            if len(self._keys) != len(self._data.x):
                rows = len(self._data.x)
                raise InputError(f"x has {rows:,} rows, but split_by has {len(self._keys):,}.")

    def load(self, streamed: bool) -> Loaded:
        data = self._data
        used = np.arange(len(data.x)) if data.weight is None else data.weight.numpy().nonzero()[0]
        row = np.empty(len(used), dtype=np.int64)
        segments = self._segments(used)
        row[segments.placer()(np.arange(len(used)))] = np.arange(len(used))
        order, digests = used[row], []
        store: EncodedRows = {"row": row}
        for key, part in {"numbers": data.x, "y": data.y, "weight": data.weight}.items():
            if part is not None:
                store[key], found = self._gather(part, order)
                digests += found
        notes = []
        if data.cluster is not None:
            store["cluster"] = data.cluster.numpy()[order]
            notes = cluster_notes(segments, data.cluster_codes, [(row, store["cluster"])])
        checksum = xxhash.xxh3_64_hexdigest(b"".join(digests))
        weighted = [] if data.weight is None else [RowMask.of("x", 0, data.weight.numpy() > 0)]
        provenance = Provenance(
            name=type(self).__name__,
            rows=len(used),
            dropped=len(data.x) - len(used),
            clusters=[] if data.cluster is None else [data.cluster_codes],
            checksum=checksum,
            notes=notes,
            stretches=weighted,
            held_out=segments.checksum,
        )
        return Loaded(data.schema, provenance, store, segments)

    def _segments(self, used: Indices) -> Segments:
        if self._keys is None:
            return Segments(self.split, len(used))
        present, codes = np.unique(self._keys[used], return_inverse=True)
        if self.split.order == "time":
            return by_time(self.split, len(used), times=lambda: [codes.astype(np.float64)])
        return by_group(self.split, len(used), groups=len(present), codes=lambda: [codes])

    def load_for(self, schema: Schema) -> Loaded:
        self._check_columns(schema)
        return self._loaded or self.load(False)

    def queries(self, schema: Schema, effects: Effects | None = None) -> Iterable[Query]:
        self._check_columns(schema)
        return Stream(self._queries)

    def _queries(self) -> Iterator[Query]:
        x, device = self._data.x, ranks_of(self.trainer).device
        for start in range(0, len(x), step := block_rows(x.shape[1])):
            yield Query(as_float64(x[start : start + step]).to(device), None, {})

    def _check_columns(self, schema: Schema) -> None:
        own = (self._data.x.shape[1], self._data.y.shape[1])
        wanted = (len(schema.terms), len(schema.targets))
        if own != wanted or schema.labels or schema.formula or schema.absorbed:
            raise InputError(
                f"The model takes {wanted[0]} terms and gives {wanted[1]} targets, but x and y "
                f"have {own[0]} and {own[1]} columns of numbers. A model with labels, effects or "
                "a formula needs a Table."
            )
        schema.check_order(self._data.schema.terms)

    def _gather(self, part: Matrix, order: Indices) -> tuple[NDArray[np.float64], list[bytes]]:
        """The rows in this order as checked float64, and checksums of them as they were given."""
        if isinstance(part, torch.Tensor):
            part = (part.float() if part.dtype == torch.bfloat16 else part).cpu().numpy()
        source: NDArray[Any] = part
        gathered = np.empty((len(order), *source.shape[1:]))
        step = max(1, 2**17 // gathered[0].size)

        def fill(start: int) -> None:
            block, rows = gathered[start : start + step], order[start : start + step]
            if source.dtype == np.float64 and source.flags.c_contiguous:
                source.take(rows, 0, block, "clip")  # with no temporary
            else:
                block[:] = source[rows]
            if not (block.min() >= -LARGEST and block.max() <= LARGEST):  # false with NaN
                raise self._data.first_bad_value()

        def digest(start: int) -> bytes:
            return xxhash.xxh3_64_digest(np.ascontiguousarray(source[start : start + step]).data)

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            list(pool.map(fill, range(0, len(order), step)))
            return gathered, list(pool.map(digest, range(0, len(source), step)))
