"""Finding a code for missing, such as -200 or 9999, that nobody has declared."""

import datetime
import re
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

KEPT = 6  # different values at each end: a few codes, such as 97, 98 and 99, and real ones
_CODE = re.compile(
    r"-[7-9]|-?(9+[6-9](\.9*[6-9])?|8{3,}|7{3,})"  # of surveys and instruments
    r"|-?(3276[78]|65535|214748364[78])"  # the ends of integer types
)
_EPOCH = datetime.date(1970, 1, 1)
_DATES = ("0001-01-01", "1753-01-01", "1899-12-30", "1900-01-01", "1970-01-01", "2099-12-31")
_DATE_CODES = {(datetime.date.fromisoformat(d) - _EPOCH).days: d for d in (*_DATES, "9999-12-31")}


@dataclass
class Extremes:
    """The smallest and the largest values of a column, with how often each occurs."""

    dates: bool
    times: Counter[float] = field(default_factory=Counter)

    def see(self, values: NDArray[np.float64], least: float, most: float) -> None:
        """`values` has no NaN. For most chunks of measurements, its two ends tell enough."""
        if not self._spelling(least) and not self._spelling(most):
            self.times.update({least, most})
        else:
            different, times = np.unique(values, return_counts=True)
            ends = np.ones(len(different), dtype=bool)
            ends[KEPT:-KEPT] = False
            self.times.update(
                dict(zip(different[ends].tolist(), times[ends].tolist(), strict=True))
            )
        if len(self.times) > 100:
            for value in sorted(self.times)[KEPT:-KEPT]:
                del self.times[value]

    def suspects(self) -> dict[str, int]:
        """Codes that repeat far outside the other values, and their numbers of rows."""
        ordered = sorted(self.times)
        for low in range(KEPT // 2, -1, -1):
            for high in range(KEPT // 2, -1, -1):
                below, above = ordered[:low], ordered[len(ordered) - high :]
                others = ordered[low : len(ordered) - high]
                if len(others) > 1 and self._apart(below, others) and self._apart(above, others):
                    return {self._spelling(code): self.times[code] for code in [*below, *above]}
        return {}

    def _apart(self, codes: list[float], others: list[float]) -> bool:
        if not codes:
            return True
        if not all(map(self._spelling, codes)) or sum(self.times[code] for code in codes) < 2:
            return False
        least, most = others[0], others[-1]
        gap = min(max(least - code, code - most) for code in codes)
        if self.dates:
            return gap > 3 * (most - least)
        if all(_CODE.fullmatch(self._spelling(code)) for code in codes):
            wrong_sign = max(codes) < 0 <= least
            return wrong_sign or gap > 2 * (most - least)
        return max(codes) < 0 <= least and gap > most - least

    def _spelling(self, value: float) -> str:
        """Empty unless people use such a value as a code."""
        if self.dates:
            return _DATE_CODES.get(int(value // 1), "")
        text = f"{value:.0f}" if value.is_integer() else f"{value:.7g}"
        return text if _CODE.fullmatch(text) or (value < 0 and value.is_integer()) else ""
