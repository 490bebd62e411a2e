"""The parser of `--analytic.test`, `t_test` and `f_test`: hypotheses such as "a + 2*b = 1".

    hypotheses:  hypothesis { ";" hypothesis }
    hypothesis:  equation { "," equation }      tested together
    equation:    sum { "=" sum }                a lone sum is compared with 0
    sum:         numbers and terms, with + - * / and brackets

A term is named as the summary prints it, or in backticks.

Every expression is evaluated to a linear form: an array (1 + p + 1,) that holds the multiplier of
the bias, those of the p weights, and a constant.
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from lit_linreg.engine.array_types import Floats
from lit_linreg.engine.stats.records import BIAS
from lit_linreg.engine.terms.schema import Schema
from lit_linreg.errors import InputError, listing

MAX_CHARACTERS = 10_000
MAX_BRACKET_DEPTH = 20
# In the elimination of redundant equations, a scaled entry up to this size counts as zero.
ELIMINATION_TOLERANCE = 1e-12

_BIAS_NAMES = [BIAS, "bias", "(Intercept)"]
_OPERATORS = "+-*/=,;()"
_NUMBER = re.compile(r"(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
# What the user probably meant as a name, brackets included. It is quoted if no term matches.
_UNKNOWN_NAME = re.compile(r"[^\s=+\-*/,;()\[]*(\([^)]*\)|\[[^]]*\]|[^\s=+\-*/,;()\[])*")
# Two neighbouring characters between which a name cannot end.
_INSIDE_NAME = re.compile(r"[\w.]{2}|.[\[:^]")
# A name that has an operator before any bracket, such as "a-b".
_NAME_WITH_OPERATOR = re.compile(r"[^(\[]*[-+*/=,;].*")


@dataclass(frozen=True)
class Restriction:
    """One equation, as the statement that contrast @ [bias, weight] + offset = value.

    The left side is what is estimated, and it holds all the terms. So `a = b + 1` estimates a - b
    and compares it with 1, and the lone sum `a + 1` estimates a + 1 and compares it with 0.

    Attributes:
        text: The equation as the user wrote it.
        contrast: (1 + p,) The multipliers of the coefficients.
        offset: The constant of the left side.
        value: The constant of the right side.
    """

    text: str
    contrast: Floats
    offset: float
    value: float


@dataclass(frozen=True)
class Hypothesis:
    """The linear hypothesis that contrasts @ [bias, weight] = values.

    Attributes:
        text: The hypothesis as the user wrote it.
        contrasts: (df, 1 + p) One row for each restriction. The rows are linearly independent.
        values: (df,) The right-hand sides.
        restrictions: The same rows, as they were written.
    """

    text: str
    contrasts: Tensor
    values: Tensor
    restrictions: list[Restriction]


def parse_hypotheses(text: str, schema: Schema, bias: bool) -> list[Hypothesis]:
    """Return the hypotheses in `text`, or raise an `InputError` that points at the mistake.

    The text may name the terms of `schema`, and also the bias if `bias` is true.
    """
    if not text:  # The parser lists every term, and there may be millions.
        return []
    with np.errstate(all="ignore"):  # A result that is not finite is refused afterwards.
        return _Parser(text, schema, bias, source="--analytic.test").hypotheses()


def parse_hypothesis(
    text: str | Sequence[str], schema: Schema, bias: bool, source: str
) -> Hypothesis:
    """Return the one hypothesis that a text, or a list of equations, states.

    `source` is the method that was given the text, for error messages.
    """
    with np.errstate(all="ignore"):
        first, *others = _Parser(_joined(text, source), schema, bias, source).hypotheses()
    if others:
        raise InputError(
            f"{source} takes one hypothesis. Join equations with a comma to test them together."
        )
    return first


def parse_restrictions(
    text: str | Sequence[str], schema: Schema, bias: bool, source: str
) -> list[Restriction]:
    """Return each equation in `text` by itself, even if it repeats or contradicts another.

    The arguments are those of `parse_hypothesis`.
    """
    with np.errstate(all="ignore"):
        return _Parser(_joined(text, source), schema, bias, source).restrictions()


def _joined(text: Any, source: str) -> str:
    """Return a text as it is, and a list of texts joined by commas. Refuse anything else."""
    parts = text if isinstance(text, list | tuple) else [text]
    if not parts or not all(
        isinstance(part, str) and part.replace(";", "").strip() for part in parts
    ):
        raise InputError(f'{source} takes text that names terms, such as "a = b" or "a + 2*b = 1".')
    return ", ".join(parts)


class _Equation(NamedTuple):
    """An equation's text, and the linear forms of its two sides."""

    text: str
    left: Floats
    right: Floats

    def as_restriction(self) -> Restriction:
        """Return the equation with its terms on the left. `1 = a` is read as `a = 1`."""
        left, right = self.left, self.right
        if _is_constant(left):
            left, right = right, left
        contrast = (left - right)[:-1]
        return Restriction(self.text, contrast, offset=float(left[-1]), value=float(right[-1]))


class _Token(NamedTuple):
    """A token, and where it starts and stops in the text. Only an operand has a linear form."""

    start: int
    stop: int
    symbol: str  # an operator, "operand", or "end" after the last token
    form: Floats | None = None


class _Parser:
    """A recursive-descent parser with one token of lookahead, and a method for each rule."""

    def __init__(self, text: str, schema: Schema, bias: bool, source: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise InputError(f"{source} takes at most {MAX_CHARACTERS:,} characters.")
        self._source = source
        self._text = text
        self._schema = schema
        terms = schema.terms
        self._form_size = len(terms) + 2
        # The index of each name in a linear form.
        self._indices = dict.fromkeys(_BIAS_NAMES if bias else [], 0)
        self._indices |= {term: index for index, term in enumerate(terms, start=1)}
        self._token = self._read_token(0)

    def hypotheses(self) -> list[Hypothesis]:
        """Parse the whole text."""
        hypotheses = []
        while self._token.symbol != "end":
            if not self._accept(";"):
                hypotheses.append(self._hypothesis())
        return hypotheses

    def restrictions(self) -> list[Restriction]:
        """Parse the whole text, and take `,` and `;` alike."""
        equations = []
        while self._token.symbol != "end":
            if not self._accept(";"):
                equations += self._equations()
        for equation in equations:
            self._independent([equation], equation.text)  # This refuses one that cannot be tested.
        return [equation.as_restriction() for equation in equations]

    def _hypothesis(self) -> Hypothesis:
        start = self._token.start
        written = self._equations()
        text = self._text_since(start)
        equations = self._independent(written, text)
        table = torch.from_numpy(np.array([each.left - each.right for each in equations]))
        return Hypothesis(
            text,
            contrasts=table[:, :-1],
            values=-table[:, -1],
            restrictions=[equation.as_restriction() for equation in equations],
        )

    def _independent(self, equations: list[_Equation], text: str) -> list[_Equation]:
        forms = [equation.left - equation.right for equation in equations]
        kept = _independent_forms(forms, place=f"{self._source} {text!r}")
        return [equations[index] for index in kept]

    def _equations(self) -> list[_Equation]:
        """Parse up to the next `;`, or to the end."""
        equations = self._chain()
        while self._accept(","):
            equations += self._chain()
        if self._token.symbol not in (";", "end"):
            self._fail("expected + - * / = , or ;")
        return equations

    def _chain(self) -> list[_Equation]:
        """Parse a chain such as `a = b = 0`, and return an equation for each `=` in it."""
        start = self._token.start
        left = self._sum(depth=0)
        if self._token.symbol != "=":
            return [_Equation(self._text_since(start), left, np.zeros_like(left))]
        equations = []
        while self._accept("="):
            self._accept("=")  # "==" means the same.
            right_start = self._token.start
            right = self._sum(depth=0)
            equations.append(_Equation(self._text_since(start), left, right))
            start = right_start
            left = right
        return equations

    def _text_since(self, start: int) -> str:
        return self._text[start : self._token.start].strip()

    def _sum(self, depth: int) -> Floats:
        total = self._product(depth)
        while self._token.symbol in ("+", "-"):  # The next factor reads the sign as its own.
            total = total + self._product(depth)
        return total

    def _product(self, depth: int) -> Floats:
        left = self._factor(depth)
        while (operator := self._accept("*", "/")) is not None:
            right = self._factor(depth)
            if _is_constant(right):
                left = left * right[-1] if operator.symbol == "*" else left / right[-1]
            elif operator.symbol == "*" and _is_constant(left):
                left = right * left[-1]
            else:
                self._fail("a hypothesis must be linear in the coefficients", operator.start)
        return left

    def _factor(self, depth: int) -> Floats:
        sign = 1
        while (token := self._accept("+", "-")) is not None:
            sign = -sign if token.symbol == "-" else sign
        if depth > MAX_BRACKET_DEPTH:
            self._fail("too many brackets")
        if self._accept("("):
            inner = self._sum(depth + 1)
            if not self._accept(")"):
                self._fail("expected )")
            return sign * inner
        operand = self._accept("operand")
        if operand is None:
            self._fail("expected a term or a number")
        assert operand.form is not None
        return sign * operand.form

    def _accept(self, *symbols: str) -> _Token | None:
        """Consume and return the next token if it is one of `symbols`, and else return None."""
        token = self._token
        if token.symbol not in symbols:
            return None
        self._token = self._read_token(token.stop)
        return token

    def _read_token(self, position: int) -> _Token:
        """Return the first token from `position` on.

        A term's name may hold any character, even a digit or an operator, so the longest match
        wins. A number wins a tie with a name.
        """
        rest = self._text[position:].lstrip()
        start = len(self._text) - len(rest)
        if not rest:
            return _Token(start, start, "end")
        if rest[0] == "`":
            name = rest[1:].partition("`")[0]
            return self._term_token(name, start, length=len(name) + 2)

        name_length, name = _longest_name(rest, list(self._indices))
        number = _NUMBER.match(rest)
        if number and number.end() >= name_length:
            form = np.zeros(self._form_size)
            form[-1] = float(number[0])
            return _Token(start, start + number.end(), "operand", form)
        if not name_length and rest[0] in _OPERATORS:
            return _Token(start, start + 1, rest[0])
        if not name_length:
            word = _UNKNOWN_NAME.match(rest)
            name = word[0] if word and word[0] else rest
        return self._term_token(name, start, name_length)

    def _term_token(self, name: str, start: int, length: int) -> _Token:
        if name not in self._indices:
            self._fail(f"there is no term {name!r}{self._suggestion(name)}", start)
        form = np.zeros(self._form_size)
        form[self._indices[name]] = 1
        return _Token(start, start + length, "operand", form)

    def _suggestion(self, unknown_name: str) -> str:
        terms = self._schema.terms
        if unknown_name in (*_BIAS_NAMES, "Intercept", "const", "_cons"):
            has_bias = BIAS in self._indices
            return " (write bias)" if has_bias else " (the model has no bias, or it is absorbed)"
        if not terms:
            return " (the model has no terms)"
        if respelled := [term for term in terms if _factors_of(term) == _factors_of(unknown_name)]:
            return f" (did you mean {respelled[0]}?)"
        factor = unknown_name.partition("[")[0]
        if indices := self._schema.groups.get(factor):
            return f" (the terms of {factor} are {listing(terms[index] for index in indices)})"
        if close_matches := difflib.get_close_matches(unknown_name, terms, n=1):
            return f" (did you mean {close_matches[0]}?)"
        return f" (the terms are {listing(terms)})" if terms else ""

    def _fail(self, complaint: str, position: int | None = None) -> NoReturn:
        """Raise an error that quotes the text from `position`, or else from the next token."""
        rest = self._text[self._token.start if position is None else position :]
        where = f"at {rest[:30]!r}" if rest else "at its end"
        raise InputError(f"{self._source}, {where}: {complaint}.")


def _factors_of(term: str) -> list[str]:
    """Return a term's factors in one order, and with `lag(x, 1)` spelled as `lag(x)`."""
    return sorted(term.replace(" ", "").replace(",1)", ")").split(":"))


def _is_constant(form: Floats) -> bool:
    return not form[:-1].any()


def _longest_name(text: str, names: list[str]) -> tuple[int, str]:
    """Return (length in `text`, name) for the longest of `names` that `text` starts with.

    Spaces are ignored, but an exact spelling wins a tie. With no match the result is (0, "").
    """
    # Where each character that is not a space ends in the text.
    ends = [index + 1 for index, character in enumerate(text) if not character.isspace()]
    unspaced_text = "".join(text.split())
    best = (0, False, "")
    for name in names:
        unspaced_name = "".join(name.split())
        if not unspaced_name or not unspaced_text.startswith(unspaced_name):
            continue
        end = ends[len(unspaced_name) - 1]
        is_exact = text.startswith(name)
        if _INSIDE_NAME.fullmatch(text[end - 1 : end + 1]):
            continue
        # With terms a and b, "a - b" is their difference, even if "a-b" is a term too.
        if not is_exact and _NAME_WITH_OPERATOR.fullmatch(name):
            continue
        best = max(best, (end, is_exact, name))
    length, _, name = best
    return length, name


def _independent_forms(forms: list[Floats], place: str) -> list[int]:
    """Return the indices of the forms that do not follow from earlier ones.

    Gaussian elimination finds them. It raises an `InputError`, which names `place`, if the forms
    are not finite, contradict one another, or mention no coefficient.
    """
    table = np.array(forms)
    if not np.isfinite(table).all():
        raise InputError(f"{place} divides by zero, or contains a number that is too large.")
    is_constant_column = np.arange(table.shape[1]) == table.shape[1] - 1
    used = table[:, table.any(0) | is_constant_column]
    reduced = used / np.where(used.any(0), np.abs(used).max(0), 1)

    kept = []
    for index, row in enumerate(reduced):  # Each step changes the rows below it in place.
        if np.abs(row[:-1]).max(initial=0) > ELIMINATION_TOLERANCE:
            pivot = np.abs(row[:-1]).argmax()
            reduced[index + 1 :] -= np.outer(reduced[index + 1 :, pivot], row / row[pivot])
            kept.append(index)
        elif abs(row[-1]) > ELIMINATION_TOLERANCE:
            raise InputError(f"{place} contradicts itself.")
    if not kept:
        raise InputError(f"{place} does not restrict any term.")
    return kept
