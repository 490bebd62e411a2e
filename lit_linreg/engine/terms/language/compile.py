"""From the text of a formula to a `Formula` whose levels and bases are still to be learned."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain

from lit_linreg.engine.terms.formula import (
    Factor,
    Formula,
    Levels,
    Number,
    Original,
    Polynomial,
    Spline,
    Target,
)
from lit_linreg.engine.terms.language.algebra import is_bar, multiply_out
from lit_linreg.engine.terms.language.arithmetic import Kinds, label, number, value
from lit_linreg.engine.terms.language.parser import parse
from lit_linreg.engine.terms.language.syntax import Node, Text

MAX_DEGREE = 30
MAX_DF = 100
_SHIFTS = {"log": 0.0, "log1p": 1.0}


def parse_formula(typed: str) -> Node:
    """Refuses all that can be refused before a table is read.

    The tree's parts are the left side, the right side, and each column to absorb.
    """
    tree = parse(Text(typed, "--data.formula"))
    if tree.kind != "~":
        raise tree.mistake("there is no '~'. A formula is written like price ~ area + district.")
    left, right = tree.parts
    absorbed: tuple[Node, ...] = ()
    if is_bar(right):
        right, effects, *more = right.parts
        absorbed = effects.parts if effects.kind == "+" else (effects,)
        for node in (*more, *(each for each in absorbed if each.kind != "name")):
            raise node.mistake("after | come the columns to absorb, joined by +, and nothing else.")
    multiply_out(right, factor_name=str, others=["."])
    return replace(tree, parts=(left, right, *absorbed))


def parse_where(typed: str) -> Node:
    return parse(Text(typed, "--data.where"))


def draft_formula(tree: Node, kinds: Kinds, others: Sequence[str]) -> Formula:
    """`kinds` says what each column holds, and `others` are the columns that . stands for."""
    left, right, *absorbed = tree.parts
    targets = [_target(part, kinds) for part in (left.parts if left.calls("cbind") else [left])]
    predicted = [each.name for target in targets for each in (target, target.original) if each]
    if len(set(predicted)) < len(predicted):
        raise left.mistake("a target is named twice, or beside its own logarithm.")
    factors = _Factors(kinds, targets)
    dot = next((node for node in right.walk() if node.kind == "."), right)
    named = [factors.name_of(replace(dot, kind="name", value=name)) for name in others]
    products, bias = multiply_out(right, factors.name_of, named)
    if not products:
        raise right.mistake("there are no terms to fit on.")
    if absorbed and not bias:
        raise right.mistake("absorbed effects hold a constant, so the bias cannot be left out.")
    used = [factors.by_name[name] for name in dict.fromkeys(chain(*products))]
    names = _short_names(used)
    return Formula(
        text=tree.text.typed,
        targets=tuple(targets),
        factors=tuple(replace(factor, name=names[factor.name]) for factor in used),
        products=tuple(tuple(names[name] for name in product) for product in products),
        bias=bias,
    )


def _short_names(factors: list[Factor]) -> dict[str, str]:
    """C(cyl) makes the terms cyl[6] and cyl[8], unless the number cyl is a factor too."""
    names = {factor.name: factor.name for factor in factors}
    for factor in factors:
        inner = factor.name.removeprefix("C(").removesuffix(")")
        if isinstance(factor, Levels) and factor.name == f"C({inner})" and inner not in names:
            names[factor.name] = inner
    return names


def _target(node: Node, kinds: Kinds) -> Target:
    node = node.bare
    if node.kind == "+" and all(part.names() and part.kind != "-" for part in node.parts):
        raise node.mistake("write I(a + b) for one target that is a sum, or cbind(a, b) for two.")
    if not node.names():
        raise node.mistake("the target has to be a column, bare or in `backticks`.")
    found = value(node, kinds)
    if found.holds not in ("number", "truth"):
        raise node.mistake(
            f"{node} holds labels or dates, but a target has to be a number. For the chance of one "
            f"label, write I({node} == 'yes')."
        )
    if node.calls(*_SHIFTS):
        original = Original(str(node.parts[0].bare), _SHIFTS[node.value])
        return Target(str(node), found.expression, original)
    return Target(str(node), found.expression)


class _Factors:
    """The factors met so far. Those that mean the same, as age^2 and I(age^2) do, are one."""

    def __init__(self, kinds: Kinds, targets: list[Target]) -> None:
        self.by_name: dict[str, Factor] = {}
        self._names: dict[Hashable, str] = {}
        self._kinds = kinds
        self._targets = {target.value for target in targets}

    def name_of(self, node: Node) -> str:
        factor = _factor(node, self._kinds)
        if factor.value in self._targets:
            raise node.mistake("this is the target, which cannot also explain itself.")
        meaning = replace(factor, name="")
        if isinstance(meaning, Levels):
            meaning = replace(meaning, reference=None)
        if meaning not in self._names:
            if factor.name in self.by_name:
                raise node.mistake(f"a column and a function would both be named {factor.name}.")
            self._names[meaning] = factor.name
            self.by_name[factor.name] = factor
        known = self.by_name[self._names[meaning]]
        if (
            isinstance(factor, Levels)
            and isinstance(known, Levels)
            and factor.reference is not None
        ):
            if known.reference not in (None, factor.reference):
                raise node.mistake(f"{known.name} has the reference '{known.reference}' already.")
            self.by_name[known.name] = replace(known, reference=factor.reference)
        return known.name


def _factor(node: Node, kinds: Kinds) -> Factor:
    if not node.names():
        raise node.mistake("this term uses no column. A name goes bare or in `backticks`.")
    if node.calls("poly"):
        return _polynomial(node, kinds)
    if node.calls("ns"):
        x, (df,) = _arguments(node, "ns(x, 4)", "df")
        df_value = _whole(node, df, "ns(x, df) takes a df", MAX_DF)
        return Spline(f"ns({x},{df_value})", number(x, kinds).expression, df_value)
    if node.calls("C"):
        return _levels(node, kinds)
    found = value(node, kinds)
    if found.holds in ("label", "weekday") or node.calls("month", "hour"):
        return Levels(str(node), found.expression, found.holds)
    return Number(str(node), found.expression)


def _polynomial(node: Node, kinds: Kinds) -> Polynomial:
    x, (degree, raw) = _arguments(node, "poly(x, 3) or poly(x, 3, raw=true)", "degree", "raw")
    degree_value = _whole(node, degree, "poly(x, d) takes a degree", MAX_DEGREE)
    if raw is not None and str(raw) not in ("0", "1"):
        raise raw.mistake("raw is true or false.")
    is_raw = str(raw) == "1"
    name = f"poly({x},{degree_value}{',raw' if is_raw else ''})"
    return Polynomial(name, number(x, kinds).expression, degree_value, is_raw)


def _levels(node: Node, kinds: Kinds) -> Levels:
    x, (reference,) = _arguments(node, "C(x) or C(x, 'reference')", "reference")
    found = value(x, kinds)
    holds = "number" if found.holds == "truth" else found.holds
    are_labels = holds in ("label", "weekday") or x.bare.calls("month", "hour")
    name = str(x.bare) if are_labels else f"C({x})"
    return Levels(name, found.expression, holds, None if reference is None else label(reference))


def _arguments(call: Node, usage: str, *keywords: str) -> tuple[Node, list[Node | None]]:
    """The first argument, and then one for each keyword, whether given by place or by name."""
    first, *others = call.parts
    found: dict[str, Node] = {}
    for place, part in enumerate(others):
        by_place = keywords[place] if place < len(keywords) else ""
        keyword = part.value if part.kind == "keyword" else by_place
        if keyword not in keywords or keyword in found:
            raise part.mistake(f"this argument has no place in {usage}.")
        found[keyword] = part.parts[0] if part.kind == "keyword" else part
    return first, [found.get(keyword) for keyword in keywords]


def _whole(call: Node, node: Node | None, what: str, most: int) -> int:
    if node is None or node.kind != "number" or float(node.value) not in range(1, most + 1):
        raise (node or call).mistake(f"{what} that is a whole number from 1 to {most}.")
    return int(float(node.value))
