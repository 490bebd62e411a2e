"""Rewriting `lag(x, k)` and `diff(x)` as arithmetic on shifted columns.

`lag(diff(log(x)))` becomes `I(log(x1) - log(x2))`, where x1 and x2 are the names of the `Lag`s of x
by one period and by two. The new node keeps the text of the old one as the name of its term.
"""

from dataclasses import replace

from lit_linreg.engine.terms.language.formula_parser import Node
from lit_linreg.engine.terms.timeline import Lag

MAX_LAG = 1_000_000
# Each difference doubles its argument's tree, which may grow to this many nodes.
MAX_DIFFERENCE_SIZE = 2000


def expand_lags(tree: Node) -> tuple[Node, list[Lag]]:
    """Return the tree without calls of `lag` and `diff`, and the shifted columns that it reads."""
    expander = _Expander()
    return expander.shifted(tree, periods=0), list(expander.lags)


def check_lags(tree: Node, *, has_time: bool) -> None:
    """Refuse a call of `lag` or `diff` that has wrong arguments, or no column of periods."""
    expand_lags(tree)
    for node in tree.walk():
        if node.calls("lag", "diff") and not has_time:
            raise node.mistake(
                f"{node.value}(...) needs --data.time, to name the column of periods. If the table "
                "holds several series, name their column in --data.unit too."
            )


class _Expander:
    """Rewrites a tree, and collects its `lags` as the keys of a dict, in the order of the text."""

    def __init__(self) -> None:
        self.lags: dict[Lag, None] = {}

    def shifted(self, node: Node, periods: int) -> Node:
        """Return a node for the value that `node` had so many periods earlier."""
        if node.kind == "name" and periods:
            lag = Lag(column=node.value, periods=periods)
            self.lags[lag] = None
            return replace(node, value=lag.name)
        if not node.calls("lag", "diff"):
            return replace(node, parts=tuple(self.shifted(part, periods) for part in node.parts))
        if not node.parts[0].names():
            raise node.parts[0].mistake(
                f"{node.value}(...) needs a column's name, without quotes or in `backticks`."
            )
        value = self._lag(node, periods) if node.calls("lag") else self._difference(node, periods)
        return replace(node, value="I", parts=(value,), label=str(node))

    def _lag(self, call: Node, periods: int) -> Node:
        x, (k,) = call.arguments("lag(x, k)", "k")
        if k is None:
            return self.shifted(x, periods + 1)
        if k.kind == "-":
            raise k.mistake(
                "leads are not supported. Add the later values to the table as a column."
            )
        if k.kind != "number" or not float(k.value).is_integer() or float(k.value) > MAX_LAG:
            raise k.mistake(
                f"lag(x, k) takes one whole number of periods, from 0 to {MAX_LAG:,}. Several lags "
                "are written lag(x, 1) + lag(x, 2)."
            )
        return self.shifted(x, periods + int(float(k.value)))

    def _difference(self, call: Node, periods: int) -> Node:
        x, _ = call.arguments(
            "diff(x). Write I(x - lag(x, 12)) for the change over 12 periods, and diff(diff(x)) "
            "for a second difference"
        )
        current = self.shifted(x, periods)
        if 2 * current.size > MAX_DIFFERENCE_SIZE:
            raise call.mistake("this has too many nested differences.")
        subtracted = replace(call, kind="-", value="", parts=(self.shifted(x, periods + 1),))
        return replace(call, kind="+", value="", parts=(current, subtracted))
