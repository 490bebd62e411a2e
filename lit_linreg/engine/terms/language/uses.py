"""What a formula or a filter does with each column, which is known from its text alone.

Some columns can be read in two ways, such as value labels and their codes. The use decides.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Literal

from lit_linreg.engine.terms.language.compile_formula import is_factor
from lit_linreg.engine.terms.language.formula_parser import Node
from lit_linreg.engine.terms.language.indicators import IndicatorCall
from lit_linreg.engine.terms.tensor_expressions import CALENDAR, COMPARISONS

# any      as a term by itself, or in C(x), factor(x), i(x) or is.na(x), which take any kind
# text     in a test for equality with quoted text
# code     in a test for equality with a number, or in C(x, 3) or i(x, ref=3)
# number   in arithmetic, in a comparison by size, as a target, or as a condition by itself
# date     in a calendar function, or in a comparison by size with quoted text
Use = Literal["any", "text", "code", "number", "date"]


def uses_in(tree: Node) -> dict[str, set[Use]]:
    """Return the uses of each column in the tree of a formula or a filter."""
    if tree.kind == "~":
        left, right, *_ = tree.parts
        found = [*_in_value(left, "number"), *_in_terms(right)]
    else:
        found = list(_in_value(tree, "number"))
    uses: dict[str, set[Use]] = defaultdict(set)
    for name, use in found:
        uses[name].add(use)
    return dict(uses)


def _in_terms(node: Node) -> Iterator[tuple[str, Use]]:
    if is_factor(node):
        yield from _in_value(node, "any")
        return
    for part in node.parts:
        yield from _in_terms(part)


def _in_value(node: Node, use: Use) -> Iterator[tuple[str, Use]]:
    """Yield the uses of the columns in an expression whose own result has this `use`."""
    if node.kind == "name":
        yield node.value, use
    elif node.calls("i"):
        x, multiplier, reference = IndicatorCall.of(node)
        yield from _in_value(x, "any" if reference is None else _use_of_levels(reference))
        if multiplier is not None:
            yield from _in_value(multiplier, "number")
    elif node.calls("ifelse"):
        condition, *branches = node.parts
        yield from _in_value(condition, "number")
        for branch in branches:
            yield from _in_value(branch, "date" if use == "date" else "number")
    else:
        for part in node.parts:
            yield from _in_value(part, _use_of_operands(node, use))


def _use_of_levels(reference: Node) -> Use:
    return "code" if any(each.kind == "number" for each in reference.walk()) else "any"


def _use_of_operands(node: Node, use: Use) -> Use:
    kinds = {part.bare.kind for part in node.parts}
    if node.kind == "()" or node.calls("I"):
        return use
    if node.calls("C", "factor"):
        return _use_of_levels(node.parts[-1])
    if node.calls("is.na"):
        return "any"
    if node.kind in ("==", "!=", "in"):
        return "text" if "text" in kinds else "code"
    is_date = node.calls(*CALENDAR) or (use in ("date", "text") and node.kind in ("+", "-"))
    return "date" if is_date or (node.kind in (*COMPARISONS, "+") and "text" in kinds) else "number"
