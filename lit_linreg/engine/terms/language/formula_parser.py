"""A recursive-descent parser for formulas and filters.

Both share one grammar, which has R's precedence. From the loosest to the tightest binding:

    ~    or    and    not    comparisons and in    + -    * /    :    unary + -    ^
"""

import difflib
from collections.abc import Callable
from dataclasses import replace

from lit_linreg.engine.terms.language.syntax import MAX_CHARACTERS, Node, Text, Token
from lit_linreg.errors import InputError

MAX_DEPTH = 40
COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
FUNCTIONS = (
    *("log", "log1p", "exp", "sqrt", "abs", "I", "poly", "ns", "C"),
    *("year", "month", "weekday", "hour", "cbind"),
)
# For functions of other programs, such as R and patsy, an error suggests what to write here.
_EQUIVALENTS = {
    **dict.fromkeys(("factor", "as.factor", "c"), "C(x)"),
    **dict.fromkeys(("relevel", "Treatment"), "C(x, 'reference')"),
    **dict.fromkeys(("bs", "cr", "s", "rcs"), "ns(x, 4)"),
    "ln": "log(x)",
    "log10": "I(log(x) / log(10))",
    "log2": "I(log(x) / log(2))",
    "offset": "I(y - x) ~ ...",
    "Q": "`a name in backticks`",
}


def parse(text: Text) -> Node:
    """Return the text's syntax tree, or raise an InputError that points at a syntax error."""
    return _Parser(text).parse()


class _Parser:
    """Has one method for each level of precedence, from `parse` (loosest) to `_atom` (tightest)."""

    def __init__(self, text: Text) -> None:
        self._text = text
        self._tokens = text.tokens()
        self._position = 0
        self._nesting = 0

    def parse(self) -> Node:
        node = self._or()
        if self._take("~"):
            node = self._join("~", node, self._or())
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
            raise arguments[0].mistake("the first argument has no keyword. To compare, write ==.")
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
        """Refuse an unknown function, and suggest the one that was probably meant."""
        if token.value in FUNCTIONS:
            return
        name = token.value.removeprefix("np.")
        by_case = {function.lower(): function for function in FUNCTIONS}
        if name in _EQUIVALENTS:
            hint = f"Did you mean {_EQUIVALENTS[name]}?"
        elif near := difflib.get_close_matches(name.lower(), by_case, n=1):
            hint = f"Did you mean {by_case[near[0]]}?"
        else:
            hint = f"There are {', '.join(FUNCTIONS)}. A name with brackets goes in `backticks`."
        raise self._text.mistake(token.start, token.end, f"there is no such function. {hint}")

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
        if self._next.kind == "end" or self._is_sign(self._next, "~"):
            raise self._text.mistake(bracket.start, bracket.end, "this bracket is never closed.")
        raise self._unexpected()

    def _unexpected(self) -> InputError:
        token = self._next
        why = "a sign is missing before this. A name with spaces or signs goes in `backticks`."
        if token.kind == "sign":
            why = {
                ")": "this bracket was never opened.",
                "~": "there is a '~' already.",
                "=": "write == to compare, and ~ after a formula's target.",
                ",": "terms are joined by +, conditions by 'and', and decimals have a point.",
            }.get(token.value, why)
        return self._text.mistake(token.start, token.end, why)
