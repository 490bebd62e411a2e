"""The tokens and the syntax tree of a formula or a filter.

Every token and node knows its position in the user's text, so that an error can point at it.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lit_linreg.errors import InputError, printable

MAX_CHARACTERS = 20_000
SHOWN_CHARACTERS = 30  # An error shows this much of the text on each side of the mistake.

# A name may use the letters and accents of any script. So every character beyond ASCII counts as a
# letter, except for spaces, punctuation such as dashes and quotes, and mathematical signs.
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
_SYNONYMS = {"**": "^", "\u2212": "-", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_WORD_SIGNS = ("and", "or", "not", "in", ".")
_TRUTHS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Token:
    """One word or sign. `value` is its text without quotes, and `start:end` is its position."""

    kind: Literal["number", "name", "text", "sign", "end"]
    value: str
    start: int
    end: int


@dataclass(frozen=True)
class Text:
    """The text of a formula or a filter as the user typed it, and the flag it was given to."""

    typed: str
    flag: str

    def mistake(self, start: int, end: int, why: str) -> InputError:
        """Return a one-line error that quotes the text, with `start:end` marked »like this«."""
        before = self.typed[:start]
        inside = self.typed[start:end]
        after = self.typed[end:]
        if len(before) > SHOWN_CHARACTERS:
            before = "..." + before[-SHOWN_CHARACTERS:]
        shown = re.sub(r"\s+", " ", f"{before}»{_shortened(inside)}«{_shortened(after)}")
        return InputError(printable(f'{self.flag} "{shown}", character {start + 1:,}: {why}'))

    def tokens(self) -> list[Token]:
        """Split the text into tokens, the last of which has the kind "end"."""
        if len(self.typed) > MAX_CHARACTERS:
            raise InputError(
                f"{self.flag} has {len(self.typed):,} characters, and may have at most "
                f"{MAX_CHARACTERS:,}. In a formula, '.' stands for all the other columns."
            )
        tokens = []
        position = 0
        while position < len(self.typed):
            match = _TOKEN.match(self.typed, position)
            if match is None:
                raise self._stray_character(position)
            if match.lastgroup != "space":
                tokens.append(_token(match))
            position = match.end()
        return [*tokens, Token("end", "", position, position)]

    def _stray_character(self, position: int) -> InputError:
        character = self.typed[position]
        if character in "`'\"\u2018\u201c":
            why = "this quote is never closed."
        elif self.typed.startswith("%in%", position) or character == "[":
            why = "a choice of values is written like x in ('a', 'b')."
        else:
            why = f"'{character}' has no meaning here. A name that holds it goes in `backticks`."
        return self.mistake(position, position + 1, why)


def _shortened(text: str) -> str:
    return text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "..."


def _token(match: re.Match[str]) -> Token:
    typed = match.group()
    kind = match.lastgroup
    start, end = match.span()
    if kind == "number":
        return Token("number", typed, start, end)
    if kind in ("name", "text"):
        quote = typed[0]
        inside = typed[1:-1].replace("\\" + quote, quote)
        return Token("name" if kind == "name" else "text", inside, start, end)
    if kind == "sign" or typed in _WORD_SIGNS:
        return Token("sign", _SYNONYMS.get(typed, typed), start, end)
    if typed.lower() in _TRUTHS:
        return Token("number", _TRUTHS[typed.lower()], start, end)
    return Token("name", typed, start, end)


@dataclass(frozen=True)
class Node:
    """A node of the syntax tree. It covers `start:end` of the text, and `parts` are its children.

    `kind` is one of these:

        name, number, text    a leaf, whose content is in `value`
        .                     a leaf that stands for all the other columns
        call                  the function `value`, with its arguments as parts
        keyword               the named argument `value=part` of a call
        ()                    one part in brackets
        +, and, or            any number of parts; a - b is the sum of a and -b
        -, not                one part
        in                    the tested value, followed by the choices
        * / : ^ < <= ...      two parts
        ~                     a formula's two sides, followed by any columns to absorb
    """

    kind: str
    text: Text
    start: int
    end: int
    value: str = ""
    parts: tuple["Node", ...] = ()

    @cached_property
    def depth(self) -> int:
        """The number of levels in this tree."""
        return 1 + max((part.depth for part in self.parts), default=0)

    @cached_property
    def size(self) -> int:
        """The number of nodes in this tree."""
        return 1 + sum(part.size for part in self.parts)

    @property
    def bare(self) -> "Node":
        """This node without any brackets around it."""
        return self.parts[0].bare if self.kind == "()" else self

    def calls(self, *functions: str) -> bool:
        """Return whether this node is a call of one of these functions."""
        return self.kind == "call" and self.value in functions

    def mistake(self, why: str) -> InputError:
        """Return an error that points at this node in the user's text."""
        return self.text.mistake(self.start, self.end, why)

    def walk(self) -> Iterator["Node"]:
        """Yield this node and then all the nodes below it."""
        yield self
        for part in self.parts:
            yield from part.walk()

    def names(self) -> list[str]:
        """Return the names of the columns that this tree mentions, in order and without repeats."""
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "name"))

    def respelled(self, spelling: Callable[["Node"], str]) -> "Node":
        """Return a copy of the tree in which each column's name is replaced by `spelling(node)`."""
        if self.kind == "name":
            return replace(self, value=spelling(self))
        return replace(self, parts=tuple(part.respelled(spelling) for part in self.parts))

    def __str__(self) -> str:
        """Return the text that names a term. It ignores how the user spaced and quoted it."""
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
