"""Multiplying out the right side of a formula, by R's Wilkinson-Rogers notation.

`a:b` is a product, `a * b` is `a + b + a:b`, `(a + b + c)^2` is every product of up to two of them,
and `- a` removes a product. `0` and `1` remove and add the bias.
"""

from collections.abc import Callable, Iterable, Sequence

from lit_linreg.engine.terms.language.syntax import Node

MAX_PRODUCTS = 5000
# The work needs a limit of its own. Since a:a is a, much crossing can still leave few products.
MAX_STEPS = 500_000

# A product is a set of factors, held as a bit mask. Bit i is the i-th factor that is mentioned.
Bits = int


def multiply_out(
    right: Node, factor_name: Callable[[Node], str], others: Sequence[str]
) -> tuple[list[tuple[str, ...]], bool]:
    """Return the products on a formula's right side, and whether the formula has a bias.

    Each product is the names of its factors. As in R, products with fewer factors come first.
    `factor_name` names a node, and should give two spellings of one factor the same name. `others`
    are the names of the factors that `.` stands for.
    """
    algebra = _Algebra(factor_name, others)
    products = sorted(algebra.products(right), key=int.bit_count)
    return [algebra.factors_of(product) for product in products], algebra.bias


class _Algebra:
    """Expands a tree into products, while it numbers the factors and keeps track of the bias."""

    def __init__(self, factor_name: Callable[[Node], str], others: Sequence[str]) -> None:
        self.bias = True
        self._factor_name = factor_name
        self._others = others
        self._bit_indices: dict[str, int] = {}
        self._names: list[str] = []
        self._steps = 0

    def factors_of(self, product: Bits) -> tuple[str, ...]:
        names = []
        while product:
            lowest = product & -product
            names.append(self._names[lowest.bit_length() - 1])
            product -= lowest
        return tuple(names)

    def products(self, node: Node, removing: bool = False) -> list[Bits]:
        """Expand a node. `removing` says that it follows a minus, where 1 removes the bias."""
        match node.kind:
            case "()":
                return self.products(node.parts[0], removing)
            case "+":
                return self._sum(node, node.parts, removing)
            case "-":
                return self._sum(node, [node], removing)
            case "number" if float(node.value) in (0, 1):
                self.bias = bool(float(node.value)) != removing
                return []
            case ".":
                return self._distinct(node, map(self._bit, self._others))
            case ":" | "*":
                left, right = (self._crossable(part) for part in node.parts)
                alone = [*left, *right] if node.kind == "*" else []
                return self._distinct(node, [*alone, *self._crossed(node, left, right)])
            case "^" if not _is_factor(node):
                return self._power(node)
            case "name" | "call" | "^":
                return [self._bit(self._factor_name(node))]
        raise node.mistake(_why_not_a_term(node))

    def _sum(self, whole: Node, parts: Iterable[Node], removing: bool) -> list[Bits]:
        """Expand a sum from left to right, so that a minus removes only what came before it."""
        expanded: dict[Bits, None] = {}
        for part in parts:
            if part.kind == "-":
                for product in self.products(part.parts[0], not removing):
                    expanded.pop(product, None)
            else:
                expanded.update(dict.fromkeys(self.products(part, removing)))
            self._check(whole, len(expanded), steps=1)
        return list(expanded)

    def _power(self, node: Node) -> list[Bits]:
        """Expand `(a + b + c)^n` into every product of up to n of the summands."""
        base = node.parts[0]
        exponent = node.parts[1].bare
        if exponent.kind != "number" or not exponent.value.isdigit() or not float(exponent.value):
            raise node.mistake(
                "^ after several terms crosses them, and takes a whole number from 1 up. For a "
                f"power of their value, write I({node})."
            )
        once = self._crossable(base)
        expanded = once
        for _ in range(int(min(float(exponent.value), len(once))) - 1):
            expanded = self._crossed(node, once, expanded)
        return expanded

    def _crossable(self, node: Node) -> list[Bits]:
        """Expand an operand of `:`, `*` or `^`, which may not be or sum a bare number."""
        for part in _operands(node):
            if part.kind == "number":
                raise part.mistake("a number cannot be crossed. Arithmetic goes in I(...).")
        return self.products(node)

    def _crossed(self, node: Node, left: list[Bits], right: list[Bits]) -> list[Bits]:
        self._check(node, products=0, steps=len(left) * len(right))
        return self._distinct(node, (one | other for one in left for other in right))

    def _distinct(self, node: Node, products: Iterable[Bits]) -> list[Bits]:
        expanded = list(dict.fromkeys(products))
        self._check(node, len(expanded), steps=len(expanded))
        return expanded

    def _check(self, node: Node, products: int, steps: int) -> None:
        """Count `steps` of work, and refuse a formula that takes too many or is too large."""
        self._steps += steps
        if products > MAX_PRODUCTS or self._steps > MAX_STEPS:
            raise node.mistake(
                f"this multiplies out to too many terms: a dense solve takes {MAX_PRODUCTS:,}."
            )

    def _bit(self, name: str) -> Bits:
        if name not in self._bit_indices:
            self._bit_indices[name] = len(self._names)
            self._names.append(name)
        return 1 << self._bit_indices[name]


def is_bar(node: Node) -> bool:
    """Return whether the node is an `or` typed as `|`, the sign before the columns to absorb."""
    return node.kind == "or" and "|" in node.text.typed[node.parts[0].end : node.parts[1].start]


def _is_factor(node: Node) -> bool:
    """Return whether the node is one factor. As in fixest, `x^2` is: it is the square of x."""
    node = node.bare
    return node.kind in ("name", "call") or (node.kind == "^" and _is_factor(node.parts[0]))


def _operands(node: Node) -> list[Node]:
    if node.kind in ("()", "+", "-"):
        return [operand for part in node.parts for operand in _operands(part)]
    return [node]


def _why_not_a_term(node: Node) -> str:
    if node.kind == "number":
        return (
            "the only numbers among terms are 0 and 1, for the bias. Arithmetic goes in I(...), "
            "and a column named by a number in `backticks`."
        )
    if node.kind == "text":
        return "this is text. The name of a column goes bare, or in `backticks`."
    if node.kind == "/":
        return "write I(a / b) for a ratio, or a + a:b to nest b in a."
    if is_bar(node):
        return "there are no random effects. To absorb fixed ones, end the formula with | a + b."
    return "a condition among terms goes in I(...), as in I(age > 40)."
