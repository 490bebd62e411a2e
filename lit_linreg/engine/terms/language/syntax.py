"""The words of a formula or a filter, and messages that point at them.

The tree that the parser makes.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lit_linreg.errors import InputError, printable

MAX_CHARACTERS = 20_000
SHOWN_CHARACTERS = 30  # of the text on each side of a mistake

# Any letter of any script, with its marks: all past ASCII but spaces, dashes and quotes.
_LETTER = r"[A-Za-z_.]|[^\x00-\xa0\u2000-\u206f\u2200-\u22ff\u3000\ufeff]"
_TOKEN = re.compile(
    rf"""(?P<space>[\s\u200b\ufeff]+)
    |(?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)
    |(?P<word>(?:{_LETTER})(?:{_LETTER}|[0-9])*)
    |(?P<name>`(?:\\`|[^`])*`)
    |(?P<text>'(?:\\'|[^'])*'|"(?:\\"|[^"])*"|\u2018[^\u2019]*\u2019|\u201c[^\u201d]*\u201d)
    |(?P<sign>\*\*|[<>=!]=|&&|\|\||[-+*/:^~(),<>=!&|\u2212])""",
    re.VERBOSE,
)
_SAME_SIGN = {"**": "^", "\u2212": "-", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_WORD_SIGNS = ("and", "or", "not", "in", ".")
_TRUTHS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Token:
    kind: Literal["number", "name", "text", "sign", "end"]
    value: str  # without its quotes
    start: int
    end: int


@dataclass(frozen=True)
class Text:
    """What the user typed, and the option that it was given to."""

    typed: str
    flag: str

    def mistake(self, start: int, end: int, why: str) -> InputError:
        """One line that shows the place between marks, however long the text is."""
        before = self.typed[:start]
        inside = self.typed[start:end]
        after = self.typed[end:]
        if len(before) > SHOWN_CHARACTERS:
            before = "..." + before[-SHOWN_CHARACTERS:]
        shown = re.sub(r"\s+", " ", f"{before}»{_shortened(inside)}«{_shortened(after)}")
        return InputError(printable(f'{self.flag} "{shown}", character {start + 1:,}: {why}'))

    def tokens(self) -> list[Token]:
        if len(self.typed) > MAX_CHARACTERS:
            raise InputError(
                f"{self.flag} has {len(self.typed):,} characters, and may have at most "
                f"{MAX_CHARACTERS:,}. In a formula, '.' stands for all the other columns."
            )
        tokens, place = [], 0
        while place < len(self.typed):
            match = _TOKEN.match(self.typed, place)
            if match is None:
                raise self._stray_character(place)
            if match.lastgroup != "space":
                tokens.append(_token(match))
            place = match.end()
        return [*tokens, Token("end", "", place, place)]

    def _stray_character(self, place: int) -> InputError:
        character = self.typed[place]
        if character in "`'\"\u2018\u201c":
            why = "this quote is never closed."
        elif self.typed.startswith("%in%", place) or character == "[":
            why = "a choice of values is written like x in ('a', 'b')."
        else:
            why = f"'{character}' has no meaning here. A name that holds it goes in `backticks`."
        return self.mistake(place, place + 1, why)


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "..."


def _token(match: re.Match[str]) -> Token:
    typed, kind = match.group(), match.lastgroup
    start, end = match.span()
    if kind == "number":
        return Token("number", typed, start, end)
    if kind in ("name", "text"):
        quote = typed[0]
        inside = typed[1:-1].replace("\\" + quote, quote)
        return Token("name" if kind == "name" else "text", inside, start, end)
    if kind == "sign" or typed in _WORD_SIGNS:
        return Token("sign", _SAME_SIGN.get(typed, typed), start, end)
    if typed.lower() in _TRUTHS:
        return Token("number", _TRUTHS[typed.lower()], start, end)
    return Token("name", typed, start, end)


@dataclass(frozen=True)
class Node:
    """A stretch of the text, and what it is made of.

    `kind` is one of:
        name, number, text    a leaf, held in `value`
        .                     the other columns
        call, keyword         `value(parts)`, and `value=part` among a call's parts
        ()                    brackets
        +, and, or            any number of parts. a - b is the sum of a and -b
        -, not                one part
        in                    what is tested, and then the choices
        * / : ^ < <= ...      two parts
        ~                     the two sides, and perhaps then the columns to absorb
    """

    kind: str
    text: Text
    start: int
    end: int
    value: str = ""
    parts: tuple["Node", ...] = ()

    @cached_property
    def depth(self) -> int:
        return 1 + max((part.depth for part in self.parts), default=0)

    @cached_property
    def size(self) -> int:
        return 1 + sum(part.size for part in self.parts)

    @property
    def bare(self) -> "Node":
        """Without outer brackets."""
        return self.parts[0].bare if self.kind == "()" else self

    def calls(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def mistake(self, why: str) -> InputError:
        return self.text.mistake(self.start, self.end, why)

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def names(self) -> list[str]:
        """The columns that it mentions, in order."""
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "name"))

    def respelled(self, spelling: Callable[["Node"], str]) -> "Node":
        """With each column's name as a table spells it."""
        if self.kind == "name":
            return replace(self, value=spelling(self))
        return replace(self, parts=tuple(part.respelled(spelling) for part in self.parts))

    def __str__(self) -> str:
        """As a term is named: the same however it was spaced and quoted."""
        parts = [str(part) for part in self.parts]
        match self.kind:
            case "name" | "number" | ".":
                return self.value
            case "text":
                return f"'{self.value}'"
            case "call" | "()":
                return f"{self.value}({','.join(parts)})"
            case "keyword":
                return f"{self.value}={parts[0]}"
            case "-":
                return f"-{parts[0]}"
            case "not":
                return f"not {parts[0]}"
            case "+":
                later = (part if part.startswith("-") else f"+{part}" for part in parts[1:])
                return parts[0] + "".join(later)
            case "in":
                return f"{parts[0]} in ({','.join(parts[1:])})"
            case "and" | "or":
                return f" {self.kind} ".join(parts)
        return self.kind.join(parts)
