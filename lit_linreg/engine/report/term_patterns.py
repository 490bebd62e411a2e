"""Choosing terms by regular expressions, for `compare` and for `Results.plot_coefficients`."""

import re
from collections.abc import Sequence
from typing import Any

from lit_linreg.errors import InputError, listing


def matching_terms(terms: list[str], patterns: str | Sequence[str], flag: str) -> set[str]:
    """Return the terms in which any of the regular expressions finds a match.

    A term's exact name, such as `log(area)` or `district[South]`, is taken as plain text, since
    it would not match itself. A pattern that finds nothing is refused, as it is likely a slip.
    """
    found: set[str] = set()
    listed: Sequence[Any] = patterns if isinstance(patterns, list | tuple) else [patterns]
    for pattern in listed:
        try:
            expression = re.compile(re.escape(pattern) if pattern in terms else pattern)
        except (re.error, TypeError) as error:
            raise InputError(f"{flag} {pattern!r} is not a regular expression: {error}.") from None
        matches = set(filter(expression.search, terms))
        if not matches:
            raise InputError(f"{flag} {pattern!r} matches no term. The terms are {listing(terms)}.")
        found |= matches
    return found
