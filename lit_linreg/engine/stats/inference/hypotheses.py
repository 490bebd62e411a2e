"""Reading `--analytic.test`: linear hypotheses about the coefficients, as in "a + 2*b = 1".

    hypotheses:  hypothesis { ";" hypothesis }
    hypothesis:  equation { "," equation }      tested together
    equation:    sum { "=" sum }                a lone sum is compared with 0
    sum:         numbers and terms, with + - * / and brackets

A term is named as the summary prints it, or in backticks.
"""

import difflib
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.stats.metrics import Array
from lit_linreg.engine.stats.records import BIAS
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, listing

MAX_CHARACTERS = 10_000
MAX_DEPTH = 20
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_WORD = re.compile(r"[^\s=+\-*/,;()\[]*(\([^)]*\)|\[[^]]*\]|[^\s=+\-*/,;()\[])*")


@dataclass(frozen=True)
class Hypothesis:
    """contrasts @ [bias, weight] = values"""

    text: str
    contrasts: Tensor  # (df, 1 + p), with independent rows
    values: Tensor  # (df,)


class _Token(NamedTuple):
    start: int
    symbol: str  # an operator; "" for an operand, and "end" after the last
    form: Array | None = None  # an operand as a linear form: (1 + p + 1,), with its constant last


def parse_hypotheses(text: str, schema: Schema, bias: bool) -> list[Hypothesis]:
    if len(text) > MAX_CHARACTERS:
        raise InputError(f"--analytic.test takes at most {MAX_CHARACTERS:,} characters.")
    with np.errstate(all="ignore"):  # what is not finite is refused
        return _Parser(text, schema, bias).hypotheses()


class _Parser:
    def __init__(self, text: str, schema: Schema, bias: bool) -> None:
        self._text, self._schema = text, schema
        terms = schema.terms
        self._width = len(terms) + 2
        self._places = dict.fromkeys([BIAS, "bias", "(Intercept)"] if bias else [], 0)
        self._places |= {term: place for place, term in enumerate(terms, start=1)}
        self._token = self._read(0)

    def hypotheses(self) -> list[Hypothesis]:
        found = []
        while self._token.symbol != "end":
            if not self._accept(";"):
                found.append(self._hypothesis())
        return found

    def _hypothesis(self) -> Hypothesis:
        start, forms = self._token.start, self._equation()
        while self._accept(","):
            forms += self._equation()
        if self._token.symbol not in (";", "end"):
            self._fail("expected + - * / = , or ;")
        text = self._text[start : self._token.start].strip()
        table = torch.from_numpy(_independent(forms, text))
        return Hypothesis(text, contrasts=table[:, :-1], values=-table[:, -1])

    def _equation(self) -> list[Array]:
        sides = [self._sum(0)]
        while self._accept("="):
            self._accept("=")
            sides.append(self._sum(0))
        return [left - right for left, right in pairwise(sides)] or sides

    def _sum(self, depth: int) -> Array:
        total = self._product(depth)
        while self._token.symbol in ("+", "-"):  # the sign is read with the next factor
            total = total + self._product(depth)
        return total

    def _product(self, depth: int) -> Array:
        left = self._factor(depth)
        while (operator := self._accept("*", "/")) is not None:
            right = self._factor(depth)
            if not right[:-1].any():
                left = left * right[-1] if operator.symbol == "*" else left / right[-1]
            elif operator.symbol == "*" and not left[:-1].any():
                left = right * left[-1]
            else:
                self._fail("a hypothesis must be linear in the coefficients", operator.start)
        return left

    def _factor(self, depth: int) -> Array:
        sign = 1
        while (token := self._accept("+", "-")) is not None:
            sign = -sign if token.symbol == "-" else sign
        if depth > MAX_DEPTH:
            self._fail("too many brackets")
        if self._accept("("):
            inner = self._sum(depth + 1)
            if not self._accept(")"):
                self._fail("expected )")
            return sign * inner
        operand = self._accept("")
        if operand is None or operand.form is None:
            self._fail("expected a term or a number")
        return sign * operand.form

    def _accept(self, *symbols: str) -> _Token | None:
        token = self._token
        if token.symbol not in symbols:
            return None
        self._token = self._read(self._end)
        return token

    def _read(self, start: int) -> _Token:
        """The token from `start` on. Names may hold any character, so the longest match wins."""
        start = len(self._text) - len(self._text[start:].lstrip())
        rest, form = self._text[start:], np.zeros(self._width)
        if not rest:
            return _Token(start, "end")
        length, name = _longest_name(rest, list(self._places))
        number = _NUMBER.match(rest)
        if rest[0] == "`":
            name = rest[1:].partition("`")[0]
            length = len(name) + 2
        elif number and number.end() >= length:
            self._end, form[-1] = start + number.end(), float(number[0])
            return _Token(start, "", form)
        elif not length and rest[0] in "+-*/=,;()":
            self._end = start + 1
            return _Token(start, rest[0])
        elif not length:
            name = (_WORD.match(rest) or [rest])[0] or rest
        if name not in self._places:
            self._fail(f"there is no term {name!r}{self._suggestion(name)}", start)
        self._end, form[self._places[name]] = start + length, 1
        return _Token(start, "", form)

    def _suggestion(self, name: str) -> str:
        terms, factor = self._schema.terms, name.partition("[")[0]
        if places := self._schema.groups.get(factor):
            return f" (those of {factor} are {listing(terms[place] for place in places)})"
        if near := difflib.get_close_matches(name, terms, n=1):
            return f" (did you mean {near[0]}?)"
        return f" (the terms are {listing(terms)})"

    def _fail(self, complaint: str, place: int | None = None) -> NoReturn:
        rest = self._text[self._token.start if place is None else place :]
        where = f"at {rest[:30]!r}" if rest else "at its end"
        raise InputError(f"--analytic.test, {where}: {complaint}.")


def _longest_name(text: str, names: list[str]) -> tuple[int, str]:
    """The length in `text` of the name that it starts with, whatever the spaces; or 0."""
    ends = [place + 1 for place, character in enumerate(text) if not character.isspace()]
    packed, best = "".join(text.split()), (0, False, "")
    for name in names:
        letters = "".join(name.split())
        if letters and packed.startswith(letters):
            end = ends[len(letters) - 1]
            inside_word = re.fullmatch(r"[\w.]{2}|.[\[:^]", text[end - 1 : end + 1])
            # Beside terms a and b, "a - b" is their difference, even if "a-b" is a term too.
            respaced = not text.startswith(name) and re.fullmatch(r"[^(\[]*[-+*/=,;].*", name)
            if not inside_word and not respaced:
                best = max(best, (end, text.startswith(name), name))
    return best[0], best[2]


def _independent(forms: list[Array], text: str) -> Array:
    """The forms that do not follow from earlier ones."""
    table = np.array(forms)
    if not np.isfinite(table).all():
        raise InputError(f"--analytic.test {text!r} divides by zero, or holds too large a number.")
    used = table[:, table.any(0) | (np.arange(table.shape[1]) == table.shape[1] - 1)]
    left = used / np.where(used.any(0), np.abs(used).max(0), 1)
    kept = []
    for place, row in enumerate(left):  # Gaussian elimination, which changes the rows below
        if np.abs(row[:-1]).max(initial=0) > 1e-12:
            pivot = np.abs(row[:-1]).argmax()
            left[place + 1 :] -= np.outer(left[place + 1 :, pivot], row / row[pivot])
            kept.append(place)
        elif abs(row[-1]) > 1e-12:
            raise InputError(f"--analytic.test {text!r} contradicts itself.")
    if not kept:
        raise InputError(f"--analytic.test {text!r} says nothing about any term.")
    return table[kept]
