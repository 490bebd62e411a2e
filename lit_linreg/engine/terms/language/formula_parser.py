"""Parsing a formula or a filter: from text to tokens, and by recursive descent to a syntax tree.

Formulas and filters share one grammar, with R's precedence. From the loosest to the tightest:

    ~    or    and    not    comparisons and in    + -    * /    :    unary + -    ^

Every token and node knows its position in the user's text, so that an error can point at it.
"""

import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from lit_linreg.engine.terms.language.other_notations import (
    INSTRUMENTS,
    advice_for_function,
    advice_for_sign,
)
from lit_linreg.engine.terms.tensor_expressions import COMPARISONS
from lit_linreg.errors import InputError, printable

MAX_DEPTH = 40
FUNCTIONS = (
    *("log", "log1p", "exp", "sqrt", "abs", "asinh", "ifelse", "I", "poly", "ns"),
    *("C", "factor", "i", "year", "month", "weekday", "hour", "is.na", "cbind"),
    *("lag", "diff"),
)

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
    |(?P<sign>\*\*|[<>=!]=|&&|\|\||:(?!:)|[-+*/^~(),<>=!&|\u2212])""",
    re.VERBOSE,
)
_SYNONYMS = {"**": "^", "\u2212": "-", "&": "and", "&&": "and", "|": "or", "||": "or", "!": "not"}
_WORD_SIGNS = ("and", "or", "not", "in", ".")
_TRUTHS = {"true": "1", "false": "0"}
_SPECIAL_IN_DOUBLE_QUOTES = re.compile(r'[`$"\\]|!(?!=)')  # A shell such as bash acts on these.


def parse(text: "Text") -> "Node":
    """Return the text's syntax tree, or raise an InputError that points at a syntax error."""
    return _Parser(text).parse()


def quoted_name(column: str) -> str:
    """Return a column's name as it has to be typed: bare if it can be, and else in backticks."""
    is_word = bool(re.fullmatch(r"[^\W\d][\w.]*", column))
    is_reserved = column in _WORD_SIGNS or column.lower() in _TRUTHS
    return column if is_word and not is_reserved else "`" + column.replace("`", "\\`") + "`"


def where_option(condition: str) -> str:
    """Return `--data.where` with a condition, quoted so that a shell passes it on unchanged."""
    is_changed = _SPECIAL_IN_DOUBLE_QUOTES.search(condition)
    return "--data.where " + (shlex.quote(condition) if is_changed else f'"{condition}"')


def where_without(column: str, labels: Sequence[str]) -> str:
    """Return the `where_option` that leaves out the rows with these labels in a column."""
    name = quoted_name(column)
    # The labels get the kind of quotes that the whole condition does not need.
    quote = '"' if _SPECIAL_IN_DOUBLE_QUOTES.search("".join([name, *labels])) else "'"
    texts = [quote + label.replace(quote, "\\" + quote) + quote for label in labels]
    test = f"!= {texts[0]}" if len(texts) == 1 else f"not in ({', '.join(texts)})"
    return where_option(f"{name} {test}")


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
        ~                     a formula's two sides, followed by any effects to absorb
        |                     a right side's controls, instrumented terms and instruments
    """

    kind: str
    text: "Text"
    start: int
    end: int
    value: str = ""
    parts: tuple["Node", ...] = ()
    label: str = ""  # If the node is a rewriting of another, this is the `str` of that one.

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

    @property
    def typed(self) -> str:
        """This node's part of the user's text."""
        return self.text.typed[self.start : self.end]

    def calls(self, *functions: str) -> bool:
        """Return whether this node is a call of one of these functions."""
        return self.kind == "call" and self.value in functions

    def arguments(self, usage: str, *keywords: str) -> tuple["Node", list["Node | None"]]:
        """Return a call's first argument, and a list with the argument for each keyword, or None.

        An argument may be given by position or by name. `usage` is the example that an error shows.
        """
        first, *others = self.parts
        given: dict[str, Node] = {}
        for position, part in enumerate(others):
            by_position = keywords[position] if position < len(keywords) else ""
            keyword = part.value if part.kind == "keyword" else by_position
            if keyword not in keywords or keyword in given:
                raise part.mistake(f"this argument is not allowed in {usage}.")
            given[keyword] = part.parts[0] if part.kind == "keyword" else part
        return first, [given.get(keyword) for keyword in keywords]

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
        if self.label:
            return self.label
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
                f"{self.flag} has {len(self.typed):,} characters, but may have at most "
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
        if self.typed[position] in "`'\"\u2018\u201c":
            why = "this quote is never closed."
        else:
            why = advice_for_sign(self.typed, position)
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


class _Parser:
    """Has one method for each level of precedence, from `parse` (loosest) to `_atom` (tightest)."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._tokens = text.tokens()
        self._position = 0
        self._nesting = 0
        self._has_read_tilde = False

    def parse(self) -> Node:
        node = self._or()
        if self._take("~"):
            self._has_read_tilde = True
            sides = [node, self._or()]
            if self._take("~"):  # The instruments follow, and `parse_formula` puts them in place.
                sides.append(self._or())
            node = self._join("~", *sides)
        if self._next.kind != "end":
            raise self._unexpected()
        return node

    def _or(self) -> Node:
        return self._series("or", self._and)

    def _and(self) -> Node:
        return self._series("and", self._negation)

    def _negation(self) -> Node:
        if sign := self._take("not"):
            return self._prefixed(sign, self._nested(self._negation))
        return self._comparison()

    def _comparison(self) -> Node:
        """Read a comparison. As in Python, `a < b < c` means `a < b and b < c`."""
        left = self._sum()
        if self._take("in"):
            return self._choice(left)
        if sign := self._take("not"):
            self._expect("in")
            return self._prefixed(sign, self._choice(left))
        links = []
        while sign := self._take(*COMPARISONS):
            right = self._sum()
            links.append(self._join(sign.value, left, right))
            left = right
        if len(links) > 1:
            return self._join("and", *links)
        return links[0] if links else left

    def _choice(self, tested: Node) -> Node:
        """Read the bracketed list that follows `in`."""
        self._expect("(")
        choices = self._comma_separated(self._sum)
        return replace(self._join("in", tested, *choices), end=self._expect(")").end)

    def _sum(self) -> Node:
        parts = [self._product()]
        while sign := self._take("+", "-"):
            part = self._product()
            parts.append(part if sign.value == "+" else self._prefixed(sign, part))
        return self._join("+", *parts) if len(parts) > 1 else parts[0]

    def _product(self) -> Node:
        node = self._interaction()
        while sign := self._take("*", "/"):
            node = self._join(sign.value, node, self._interaction())
        return node

    def _interaction(self) -> Node:
        node = self._signed()
        while self._take(":"):
            node = self._join(":", node, self._signed())
        return node

    def _signed(self) -> Node:
        if sign := self._take("+", "-"):
            part = self._nested(self._signed)
            return part if sign.value == "+" else self._prefixed(sign, part)
        base = self._atom()
        return self._join("^", base, self._nested(self._signed)) if self._take("^") else base

    def _atom(self) -> Node:
        token = self._next
        if self._take("("):
            inside = self._nested(self._or)
            return self._node("()", token.start, self._close(token), parts=(inside,))
        if self._take("."):
            return self._node(".", token.start, token.end, ".")
        if token.kind in ("sign", "end"):
            raise self._text.mistake(token.start, token.end, "a column or a value is missing here.")
        self._position += 1
        if token.kind == "name" and (bracket := self._take("(")):
            return self._call(token, bracket)
        return self._node(token.kind, token.start, token.end, token.value)

    def _call(self, function: Token, bracket: Token) -> Node:
        self._check_function(function)
        arguments = self._comma_separated(self._argument)
        if arguments[0].kind == "keyword":
            raise arguments[0].mistake(
                "the first argument cannot have a keyword. To compare, write ==."
            )
        end = self._close(bracket)
        return self._node("call", function.start, end, value=function.value, parts=arguments)

    def _argument(self) -> Node:
        name = self._next
        if name.kind == "name" and self._is_sign(self._tokens[self._position + 1], "="):
            self._position += 2
            value = self._or()
            return self._node("keyword", name.start, value.end, value=name.value, parts=(value,))
        return self._or()

    def _check_function(self, token: Token) -> None:
        """Refuse an unknown function, and say what there is in its place."""
        if token.value not in FUNCTIONS:
            advice = advice_for_function(token.value, FUNCTIONS)
            raise self._text.mistake(token.start, token.end, f"there is no such function. {advice}")

    def _series(self, sign: str, read: Callable[[], Node]) -> Node:
        """Read one or more operands that are joined by `sign`."""
        parts = [read()]
        while self._take(sign):
            parts.append(read())
        return self._join(sign, *parts) if len(parts) > 1 else parts[0]

    def _comma_separated(self, read: Callable[[], Node]) -> tuple[Node, ...]:
        """Read one or more items that are separated by commas."""
        parts = [self._nested(read)]
        while self._take(","):
            parts.append(self._nested(read))
        return tuple(parts)

    def _nested(self, read: Callable[[], Node]) -> Node:
        """Call `read` one level deeper, and refuse text that is nested beyond `MAX_DEPTH`.

        Every recursion passes through this method, so Python's recursion limit is never reached.
        """
        self._nesting += 1
        if self._nesting > MAX_DEPTH:
            raise self._too_deep(self._next.start, self._next.end)
        node = read()
        self._nesting -= 1
        return node

    def _join(self, kind: str, *parts: Node) -> Node:
        return self._node(kind, parts[0].start, parts[-1].end, parts=parts)

    def _prefixed(self, sign: Token, part: Node) -> Node:
        return self._node(sign.value, min(sign.start, part.start), part.end, parts=(part,))

    def _node(
        self, kind: str, start: int, end: int, value: str = "", parts: tuple[Node, ...] = ()
    ) -> Node:
        node = Node(kind, self._text, start, end, value, parts)
        # The size needs a limit too: `a < b < c` holds b twice, so nesting can double the tree.
        if node.depth > MAX_DEPTH or node.size > 2 * MAX_CHARACTERS:
            raise self._too_deep(start, end)
        return node

    def _too_deep(self, start: int, end: int) -> InputError:
        why = f"it is nested too deeply: the limit is {MAX_DEPTH} levels."
        return self._text.mistake(start, end, why)

    @property
    def _next(self) -> Token:
        return self._tokens[self._position]

    @staticmethod
    def _is_sign(token: Token, *signs: str) -> bool:
        return token.kind == "sign" and token.value in signs

    def _take(self, *signs: str) -> Token | None:
        """Consume and return the next token if it is one of these signs, or else return None."""
        token = self._next
        if not self._is_sign(token, *signs):
            return None
        self._position += 1
        return token

    def _expect(self, sign: str) -> Token:
        if token := self._take(sign):
            return token
        raise self._text.mistake(self._next.start, self._next.end, f"'{sign}' is missing here.")

    def _close(self, bracket: Token) -> int:
        """Consume the bracket that closes `bracket`, and return its end position."""
        if closing := self._take(")"):
            return closing.end
        is_before_tilde = self._is_sign(self._next, "~") and not self._has_read_tilde
        if self._next.kind == "end" or is_before_tilde:
            raise self._text.mistake(bracket.start, bracket.end, "this bracket is never closed.")
        raise self._unexpected()

    def _unexpected(self) -> InputError:
        token = self._next
        why = (
            "an operator, such as +, is missing before this. Put a name that contains spaces or "
            "symbols in `backticks`."
        )
        if token.kind == "sign":
            why = {
                ")": "this bracket was never opened.",
                "~": f"there is a '~' already. {INSTRUMENTS}",
                "=": "write == to compare, and ~ after a formula's target.",
                ",": "join terms with + and conditions with 'and'. Write decimals with a point.",
            }.get(token.value, why)
        return self._text.mistake(token.start, token.end, why)
