"""The combinations of levels that occur in a cross, which is a product of several labels.

A million users crossed with a thousand sites have a billion combinations, of which the rows hold
very few. A wide model therefore has terms only for those in its training rows. Each combination is
known by one integer, its *key*, whose digits are the codes of its levels.
"""

import base64
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
from torch import Tensor

from lit_linreg.engine.array_types import Integers

Codes = TypeVar("Codes", Integers, Tensor)

MAX_KEY = 2**63 - 1


@dataclass(frozen=True)
class Combinations:
    """The combinations that the training rows have, of the levels of some factors.

    Attributes:
        packed: The ascending keys, as little-endian int64. Unlike an array, bytes can be compared.
    """

    packed: bytes = field(repr=False)

    @classmethod
    def of(cls, keys: Integers) -> "Combinations":
        """Return the combinations with these distinct, ascending keys."""
        return cls(keys.astype("<i8").tobytes())

    @classmethod
    def from_text(cls, text: str) -> "Combinations":
        """Rebuild the combinations from the result of `to_text`."""
        return cls(base64.b64decode(text))

    def to_text(self) -> str:
        """Return the keys in Base64, for JSON."""
        return base64.b64encode(self.packed).decode()

    @cached_property
    def keys(self) -> Integers:
        """The ascending keys, as a read-only array."""
        return np.frombuffer(self.packed, "<i8")

    def __len__(self) -> int:
        return len(self.keys)


def keys_of(codes: Sequence[Codes], level_counts: Sequence[int]) -> Codes:
    """Return each row's key, given its int64 code in each factor, none of which may be `UNSEEN`.

    The first factor's code is the lowest digit, so that factor changes fastest among the terms.
    """
    keys = codes[0]
    for position in range(1, len(codes)):
        keys = keys + codes[position] * math.prod(level_counts[:position])
    return keys


def digits_of(numbers: Integers, bases: Sequence[int]) -> list[Integers]:
    """Return the numbers' digits, the lowest first, where each digit has a base of its own.

    With the factors' level counts as the bases, this turns keys back into codes.
    """
    digits = []
    for base in bases[:-1]:
        numbers, digit = np.divmod(numbers, base)
        digits.append(digit)
    return [*digits, numbers]
