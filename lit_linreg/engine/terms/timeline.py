"""What a model knows of time: its columns of periods and units, its step, and its lags.

A lag distributes over an expression: `lag(log(a / b))` is `log(lag(a) / lag(b))`. Every lag and
every difference therefore comes down to columns that are shifted by some periods, each of which is
a `Lag`. `tables/panel.py` adds those to the table, and the rest of a fit takes them for columns
like any other.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, Self

from lit_linreg.errors import counted

Scale = Literal["number", "month", "day", "trading day", "millisecond"]

MILLISECONDS_PER_DAY = 86_400_000
# The spans by which a step of each scale is named, from the longest to the shortest.
_SPANS = {
    "month": {"year": 12, "quarter": 3, "month": 1},
    "day": {"week": 7, "day": 1},
    "trading day": {"trading day": 1},
    "millisecond": {"hour": 3_600_000, "minute": 60_000, "second": 1000, "millisecond": 1},
}


@dataclass(frozen=True)
class Step:
    """The length of one period: `size` on a `scale`. A quarter is `Step("month", 3)`."""

    scale: Scale
    size: int = 1

    def __str__(self) -> str:
        if self.scale == "number":
            return f"{self.size:,}"
        spans = _SPANS[self.scale]
        name = next(name for name, length in spans.items() if self.size % length == 0)
        return counted(self.size // spans[name], name)


@dataclass(frozen=True)
class Lag:
    """The value that a column had some periods earlier, in the same unit."""

    column: str
    periods: int

    @property
    def name(self) -> str:
        """The name of the shifted column in the chunks, in the schema and in messages."""
        return f"lag({self.column},{self.periods})"


@dataclass(frozen=True, kw_only=True)
class Timeline:
    """How a model's rows are placed in time. It is stored by the names of its fields.

    Attributes:
        time: The column of periods.
        unit: The column that says whose series a row belongs to, or None for a single series.
        step: The length of one period in the training table.
        lags: The shifted columns that the formula and the filter read.
    """

    time: str
    unit: str | None
    step: Step
    lags: tuple[Lag, ...] = ()

    @property
    def columns(self) -> list[str]:
        """The columns that place a row: that of the units, if there is one, and of the times."""
        return [self.time] if self.unit is None else [self.unit, self.time]

    def unshifted(self, names: Iterable[str]) -> list[str]:
        """Return the names without repeats, with each lag replaced by the column that it shifts."""
        shifted_from = {lag.name: lag.column for lag in self.lags}
        return list(dict.fromkeys(shifted_from.get(name, name) for name in names))

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> Self:
        """Rebuild a timeline from the result of `dataclasses.asdict`."""
        return cls(
            time=saved["time"],
            unit=saved["unit"],
            step=Step(**saved["step"]),
            lags=tuple(Lag(**lag) for lag in saved["lags"]),
        )
