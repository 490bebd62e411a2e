"""Putting values of the training rows in the order of time, one unit after another.

A pass gives the rows in any order, spread over the ranks, and they may not fit in memory. So this
is an external sort. Each rank sorts its rows in runs, and keeps every full run in a temporary file.
A sample of the rows divides time into stretches of about the size of a run. Rank 0 then gets one
stretch at a time, put together from every rank's runs. Each row is read, written and sent once.
"""

import tempfile
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lit_linreg.engine.linalg.ranks import Ranks, raise_on_all_ranks
from lit_linreg.engine.linalg.rows import Batch
from lit_linreg.errors import InputError

MAX_RUN_ENTRIES = 2**23  # A run, and a stretch, holds about this many numbers (64 MB).
SAMPLES_PER_STRETCH = 256
NO_EARLIER_ROW = 2**62  # The gap before a unit's first row, which is longer than any other.

# Records have the fields `unit`, `period` and `values`. A key is a record's unit and period.
Records = NDArray[np.void]
Key = tuple[int, int]


class Stretch(NamedTuple):
    """Some rows that follow one another in the order of unit and period, on the CPU.

    Attributes:
        gap: (n,) The periods since the unit's previous row, which may be in an earlier stretch.
            It is 1 where no period is missing, and `NO_EARLIER_ROW` for a unit's first row.
        values: (n, width) The values of each row.
    """

    gap: Tensor
    values: Tensor


def in_time_order(
    blocks: Iterable[tuple[Batch, Tensor]], width: int, ranks: Ranks
) -> Iterator[Stretch]:
    """Yield the values (n, width) that come with the blocks of all ranks, by unit and period.

    Only rank 0 gets any stretches, but every rank must iterate over this to its end.
    """
    with ExitStack() as open_files:
        runs = _SortedRuns(width, open_files)
        with raise_on_all_ranks(ranks):
            for block, values in blocks:
                runs.add(block, values)
        runs.finish()
        sample = sorted(key for keys in ranks.collect(runs.sample) for key in keys)
        last_key = (-1, 0)
        for end in [*sample[runs.samples_per_run :: runs.samples_per_run], (NO_EARLIER_ROW, 0)]:
            pieces = [piece for of_rank in ranks.gather(runs.take_before(end)) for piece in of_rank]
            if not pieces:
                continue
            records = pieces[0] if len(pieces) == 1 else _sorted(np.concatenate(pieces))
            del pieces
            is_same_unit = np.diff(records["unit"], prepend=last_key[0]) == 0
            elapsed = np.diff(records["period"], prepend=last_key[1])
            last_key = _key(records[-1])
            yield Stretch(
                gap=torch.from_numpy(np.where(is_same_unit, elapsed, NO_EARLIER_ROW)),
                values=torch.from_numpy(records["values"]),
            )


class _SortedRuns:
    """One rank's rows, in sorted runs. The last run stays in memory, and the others are in a file.

    Attributes:
        sample: The keys of a random sample of the rows.
        samples_per_run: How many of those keys stand for as many rows as a run holds.
    """

    def __init__(self, width: int, open_files: ExitStack) -> None:
        self._dtype = np.dtype([("unit", "i8"), ("period", "i8"), ("values", "f8", (width,))])
        self._run_rows = max(1, MAX_RUN_ENTRIES // (2 + width))
        self._open_files = open_files
        self._file: IO[bytes] | None = None
        self._waiting = [np.empty(0, self._dtype)]
        self._waiting_rows = 0
        self._untaken: list[range] = []  # The places in the file of each run's remaining rows.
        self._last_run = self._waiting[0]
        self._random = np.random.default_rng(0)
        self.sample: list[Key] = []
        self.samples_per_run = min(SAMPLES_PER_STRETCH, self._run_rows)

    def add(self, block: Batch, values: Tensor) -> None:
        assert block.unit is not None
        assert block.period is not None
        records = np.empty(len(values), self._dtype)
        records["unit"] = block.unit.cpu().numpy()
        records["period"] = block.period.cpu().numpy()
        records["values"] = values.cpu().numpy()
        is_sampled = self._random.random(len(records)) < self.samples_per_run / self._run_rows
        self.sample += map(_key, records[is_sampled])
        self._waiting.append(records)
        self._waiting_rows += len(records)
        if self._waiting_rows >= self._run_rows:
            self._write(self._sort_waiting())

    def finish(self) -> None:
        """Make the last run, after all the rows have been added."""
        self._last_run = self._sort_waiting()

    def take_before(self, end: Key) -> list[Records]:
        """Remove the rows whose keys are below `end`, and return them in sorted pieces."""
        count = bisect_left(self._last_run, end, key=_key)
        pieces = [self._last_run[:count]]
        self._last_run = self._last_run[count:]
        for index, places in enumerate(self._untaken):
            assert self._file is not None
            # The file is mapped anew each time, so that the pages that were read are released.
            run = np.memmap(self._file, self._dtype, mode="r")[places.start : places.stop]
            count = bisect_left(run, end, key=_key)
            pieces.append(np.array(run[:count]))
            self._untaken[index] = places[count:]
        return [piece for piece in pieces if len(piece)]

    def _sort_waiting(self) -> Records:
        records = np.concatenate(self._waiting)
        self._waiting = [np.empty(0, self._dtype)]
        self._waiting_rows = 0
        return _sorted(records)

    def _write(self, run: Records) -> None:
        try:
            if self._file is None:
                self._file = self._open_files.enter_context(tempfile.TemporaryFile(buffering=0))  # noqa: SIM115
            run.tofile(self._file)
        except OSError as error:
            raise InputError(
                f"The rows cannot be sorted by --data.time in {tempfile.gettempdir()}: "
                f"{error.strerror or 'the disk is full'}. Set TMPDIR to a folder with more room."
            ) from None
        start = self._untaken[-1].stop if self._untaken else 0
        self._untaken.append(range(start, start + len(run)))


def _key(record: np.void) -> Key:
    return int(record["unit"]), int(record["period"])


def _sorted(records: Records) -> Records:
    unit = records["unit"]
    period = records["period"]
    span = int(period.max(initial=0)) + 1
    # One key sorts several times faster than two, but very fine periods would make it overflow.
    if (int(unit.max(initial=0)) + 1) * span < 2**63:
        return records.take(np.argsort(unit * span + period))
    return records.take(np.lexsort((period, unit)))
