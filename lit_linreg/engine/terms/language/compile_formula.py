"""Compiling the text of a formula into a draft `Formula`.

There are two steps. `parse_formula` needs only the text, so a syntax error is reported before any
file is read. `draft_formula` also needs the type of each column. The draft has no levels or bases
yet: `learn_factors` adds them from the training rows.
"""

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
from lit_linreg.engine.terms.language.compile_expression import (
    Kinds,
    compile_number,
    compile_value,
    label_text,
)
from lit_linreg.engine.terms.language.formula_parser import parse
from lit_linreg.engine.terms.language.syntax import Node, Text
from lit_linreg.engine.terms.language.term_algebra import is_bar, multiply_out

MAX_DEGREE = 30
MAX_DF = 100
# A target with one of these functions is log(y + shift), which predictions can undo.
_SHIFTS = {"log": 0.0, "log1p": 1.0}


def parse_formula(typed: str) -> Node:
    """Parse a formula, and raise InputError for any mistake that shows without a table.

    The parts of the returned tree are the left side, the right side, and each column to absorb.
    """
    tree = parse(Text(typed, "--data.formula"))
    if tree.kind != "~":
        raise tree.mistake("there is no '~'. A formula is written like price ~ area + district.")
    left, right = tree.parts
    absorbed: tuple[Node, ...] = ()
    if is_bar(right):
        right, effects, *more = right.parts
        absorbed = effects.parts if effects.kind == "+" else (effects,)
        misplaced = [*more, *(each for each in absorbed if each.kind != "name")]
        if misplaced:
            raise misplaced[0].mistake(
                "after | come the columns to absorb, joined by +, and nothing else."
            )
    multiply_out(right, factor_name=str, others=["."])  # This is called only for its checks.
    return replace(tree, parts=(left, right, *absorbed))


def parse_where(typed: str) -> Node:
    """Parse the row filter of --data.where, and raise InputError for a syntax error."""
    return parse(Text(typed, "--data.where"))


def draft_formula(tree: Node, kinds: Kinds, others: Sequence[str]) -> Formula:
    """Compile the tree from `parse_formula` into a formula that has yet to learn from the rows.

    `kinds` gives the type of each column, and `others` are the columns that `.` stands for.
    """
    left, right, *absorbed = tree.parts
    target_nodes = left.parts if left.calls("cbind") else (left,)
    targets = [_target(node, kinds) for node in target_nodes]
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
    """Map each factor's name to the name that its terms use.

    `C(cyl)` is shortened to `cyl`, for terms such as `cyl[6]`, unless `cyl` is a factor too.
    """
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
    compiled = compile_value(node, kinds)
    if compiled.holds not in ("number", "truth"):
        raise node.mistake(
            f"{node} holds labels or dates, but a target has to be a number. For the chance of one "
            f"label, write I({node} == 'yes')."
        )
    if node.calls(*_SHIFTS):
        original = Original(str(node.parts[0].bare), _SHIFTS[node.value])
        return Target(str(node), compiled.expression, original)
    return Target(str(node), compiled.expression)


class _Factors:
    """Collects a formula's factors, and merges equal ones such as `age^2` and `I(age^2)`."""

    def __init__(self, kinds: Kinds, targets: list[Target]) -> None:
        self.by_name: dict[str, Factor] = {}
        self._names: dict[Hashable, str] = {}
        self._kinds = kinds
        self._targets = {target.value for target in targets}

    def name_of(self, node: Node) -> str:
        """Add the node's factor if it is new, and return the name that it was first given."""
        factor = _factor(node, self._kinds)
        if factor.value in self._targets:
            raise node.mistake("this is the target, which cannot also explain itself.")
        # Two factors are the same if they differ only in their names or reference levels.
        identity = replace(factor, name="")
        if isinstance(identity, Levels):
            identity = replace(identity, reference=None)
        if identity not in self._names:
            if factor.name in self.by_name:
                raise node.mistake(f"a column and a function would both be named {factor.name}.")
            self._names[identity] = factor.name
            self.by_name[factor.name] = factor
        known = self.by_name[self._names[identity]]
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
        df_value = _whole_number(node, df, "ns(x, df) takes a df", MAX_DF)
        value = compile_number(x, kinds).expression
        return Spline(name=f"ns({x},{df_value})", value=value, df=df_value)
    if node.calls("C"):
        return _levels(node, kinds)
    compiled = compile_value(node, kinds)
    if compiled.holds in ("label", "weekday") or node.calls("month", "hour"):
        return Levels(str(node), compiled.expression, compiled.holds)
    return Number(str(node), compiled.expression)


def _polynomial(node: Node, kinds: Kinds) -> Polynomial:
    x, (degree, raw) = _arguments(node, "poly(x, 3) or poly(x, 3, raw=true)", "degree", "raw")
    degree_value = _whole_number(node, degree, "poly(x, d) takes a degree", MAX_DEGREE)
    if raw is not None and str(raw) not in ("0", "1"):
        raise raw.mistake("raw is true or false.")
    is_raw = str(raw) == "1"
    name = f"poly({x},{degree_value}{',raw' if is_raw else ''})"
    value = compile_number(x, kinds).expression
    return Polynomial(name=name, value=value, degree=degree_value, raw=is_raw)


def _levels(node: Node, kinds: Kinds) -> Levels:
    x, (reference,) = _arguments(node, "C(x) or C(x, 'reference')", "reference")
    compiled = compile_value(x, kinds)
    holds = "number" if compiled.holds == "truth" else compiled.holds
    are_labels = holds in ("label", "weekday") or x.bare.calls("month", "hour")
    name = str(x.bare) if are_labels else f"C({x})"
    reference_level = None if reference is None else label_text(reference)
    return Levels(name=name, value=compiled.expression, holds=holds, reference=reference_level)


def _arguments(call: Node, usage: str, *keywords: str) -> tuple[Node, list[Node | None]]:
    """Return a call's first argument, and a list with the argument for each keyword, or None.

    An argument may be given by position or by name. `usage` is the example that an error shows.
    """
    first, *others = call.parts
    given: dict[str, Node] = {}
    for position, part in enumerate(others):
        by_position = keywords[position] if position < len(keywords) else ""
        keyword = part.value if part.kind == "keyword" else by_position
        if keyword not in keywords or keyword in given:
            raise part.mistake(f"this argument has no place in {usage}.")
        given[keyword] = part.parts[0] if part.kind == "keyword" else part
    return first, [given.get(keyword) for keyword in keywords]


def _whole_number(call: Node, node: Node | None, what: str, most: int) -> int:
    """Return an argument that must be a whole number from 1 to `most`. `what` starts the error."""
    if node is None or node.kind != "number" or float(node.value) not in range(1, most + 1):
        raise (node or call).mistake(f"{what} that is a whole number from 1 to {most}.")
    return int(float(node.value))
