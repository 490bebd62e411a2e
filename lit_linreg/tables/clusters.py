"""The groups of --data.cluster or --data.split_by: a code for each id, and no row without one."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from lit_linreg.errors import InputError, Note, listing
from lit_linreg.tables.cells.labels import UNSEEN, Labels, without_zero_decimals
from lit_linreg.tables.cells.reading import Reading
from lit_linreg.tables.cells.text import says_missing
from lit_linreg.tables.formats.part import Chunk
from lit_linreg.terms.schema import MISSING_LEVEL

_ALSO_NAMES = ("na", "none")  # as for Namibia, or the group with no treatment


@dataclass
class Clusters:
    reading: Reading
    flag: str = "--data.cluster"
    codes: dict[str, int] = field(default_factory=dict)
    doubts: dict[str, InputError] = field(default_factory=dict)  # raised if ids are numbered

    def see(self, chunk: Chunk, used: NDArray[np.bool_]) -> None:
        labels = self.reading.labels(chunk)
        new = [label for label in labels.totals(used) if label not in self.codes]
        for label, is_gap in zip(new, says_missing(new), strict=True):
            if is_gap:
                rows = np.array([name == label for name in labels.names])[labels.places] & used
                why = f"is missing, but every row needs a group id ({self.flag})."
                refusal = chunk.refuse(self.reading.name, int(rows.argmax()), why)
                if label == MISSING_LEVEL or label.lower() not in _ALSO_NAMES:
                    raise refusal
                self.doubts[label] = refusal
            self.codes.setdefault(without_zero_decimals(label), len(self.codes))

    def merge(self, other: "Clusters") -> None:
        for label in other.codes:
            self.codes.setdefault(label, len(self.codes))
        self.doubts = other.doubts | self.doubts

    def encode(self, labels: Labels) -> NDArray[np.int32]:
        known = [self.codes.get(without_zero_decimals(name), UNSEEN) for name in labels.names]
        return np.array(known, dtype=np.int32)[labels.places]

    def notes(self) -> list[Note]:
        """Among ids with digits, NA is a missing one and is refused."""
        notes = []
        if self.doubts:
            numbered = sum(any(map(str.isdigit, label)) for label in self.codes)
            if 2 * numbered > len(self.codes) - len(self.doubts):
                raise next(iter(self.doubts.values()))
            message = f"In {self.reading.name}, {listing(self.doubts)} is taken for a group's name."
            notes.append(Note("cluster_named_missing", message))
        padded = (label for label in self.codes if label.startswith("0") and label.isdigit())
        bare = {label: label.lstrip("0") or "0" for label in padded}
        if alike := [f"{a} / {b}" for a, b in bare.items() if a != b and b in self.codes]:
            message = (
                "Ids that differ only in leading zeros are separate groups: "
                f"{self.reading.name} ({listing(alike, 3)})."
            )
            notes.append(Note("labels_differ_in_case", message))
        return notes
