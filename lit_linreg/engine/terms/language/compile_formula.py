"""Compiling the text of a formula into a draft `Formula`.

There are two steps. `parse_formula` needs only the text, so a syntax error is reported before any
file is read. `draft_formula` also needs the type of each column. The draft has no levels or bases
yet: `tables.learn_factors` adds them from the training rows.

The right side is multiplied out by R's Wilkinson-Rogers notation. `a:b` is a product, `a * b` is
`a + b + a:b`, `(a + b + c)^2` is every product of up to two of them, and `- a` removes a product.
`0` and `1` remove and add the bias. In fixest's `y ~ x | e ~ z`, the controls x, the instrumented
terms e and the instruments z are each multiplied out by themselves.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from lit_linreg.engine.terms.formula import (
    Factor,
    Formula,
    Indicators,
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
from lit_linreg.engine.terms.language.formula_parser import Node, Text, parse
from lit_linreg.engine.terms.language.indicators import IndicatorCall
from lit_linreg.engine.terms.language.other_notations import INSTRUMENTS, RANDOM_EFFECTS

MAX_DEGREE = 30
MAX_DF = 100
# A target with one of these functions is log(y + shift), which predictions can undo.
_SHIFTS = {"log": 0.0, "log1p": 1.0}

MAX_PRODUCTS = 5000
# The work needs a limit of its own. Since a:a is a, much crossing can still leave few products.
MAX_STEPS = 500_000

_ONLY_EFFECTS = (
    "only the columns to absorb, joined by +, can come after |. For an effect of each pair of "
    "levels, write a^b."
)

# A product is a set of factors, held as a bit mask. Bit i is the i-th factor that is mentioned.
Bits = int


def parse_formula(typed: str) -> Node:
    """Parse a formula, and raise InputError for a mistake in its syntax or in how terms combine.

    Most functions' arguments are checked later, by `draft_formula`. The parts of the returned
    tree are the left side, the right side, and each effect to absorb. An effect is a column's name,
    or a `^` node whose parts are the names of the columns whose levels it combines. With
    instruments, the right side is a `|` node.
    """
    tree = parse(Text(typed, "--data.formula"))
    if tree.kind != "~":
        raise tree.mistake("there is no '~'. A formula is written like price ~ area + district.")
    left, right, *instruments = tree.parts
    right, *after_bars = right.parts if _is_bar(right) else (right,)
    _multiply_out(right, factor_name=str, others=["."])  # This is called only for its checks.
    if instruments:
        if not after_bars or _is_bar(instruments[0]):
            raise instruments[0].mistake(f"this is out of place. {INSTRUMENTS}")
        right = _with_instruments(right, instrumented=after_bars.pop(), instruments=instruments[0])
    absorbed: tuple[Node, ...] = ()
    if after_bars:
        effects, *more = after_bars
        if more:
            raise more[0].mistake(
                "the columns to absorb must follow a single |, joined by +. To cluster the "
                f"standard errors, use --data.cluster. {INSTRUMENTS}"
            )
        absorbed = tuple(map(_effect, effects.parts if effects.kind == "+" else (effects,)))
    for node in right.walk():
        if node.calls("i"):
            IndicatorCall.of(node)  # So is this.
    return replace(tree, parts=(left, right, *absorbed))


def has_instruments(tree: Node) -> bool:
    """Return whether a tree from `parse_formula` has instruments."""
    return tree.parts[1].kind == "|"


def parse_where(typed: str) -> Node:
    """Parse the row filter of --data.where, and raise InputError for a syntax error."""
    return parse(Text(typed, "--data.where"))


def draft_formula(
    tree: Node, kinds: Kinds, others: Sequence[str], class_target: str | None = None
) -> Formula:
    """Compile the tree from `parse_formula` into a formula that has yet to learn from the rows.

    `kinds` gives the type of each column, and `others` are the columns that `.` stands for.
    `class_target` is the column on the left side, if that holds classes.
    """
    left, right, *absorbed = tree.parts
    target_nodes = left.parts if left.calls("cbind") else (left,)
    if class_target is None:
        targets = [_target(node, kinds) for node in target_nodes]
    else:
        targets = [Target(class_target, ("column", class_target))]
    predicted = [each.name for target in targets for each in (target, target.original) if each]
    if len(set(predicted)) < len(predicted):
        raise left.mistake("a target is named twice, or together with its own logarithm.")
    factors = _Factors(kinds, targets)
    right, *stage_nodes = right.parts if has_instruments(tree) else (right,)
    if stage_nodes and class_target is not None:
        raise left.mistake("a target of classes cannot have instruments. Use a numeric target.")
    taken = {name for node in stage_nodes for name in node.names()}
    others = [name for name in others if name not in taken]
    dot = next((node for node in right.walk() if node.kind == "."), right)
    named = [factors.name_of(replace(dot, kind="name", value=name)) for name in others]
    products, bias = _multiply_out(right, factors.name_of, named)
    instrumented, instruments = _instrument_products(stage_nodes, factors, controls=products)
    products = [*products, *instrumented, *instruments]
    names_terms = any(node.kind in ("name", ".") for node in right.walk())
    if not products and (names_terms or not bias):
        raise right.mistake("there are no terms to fit on. For a bias alone, write y ~ 1.")
    if absorbed and not bias:
        raise right.mistake("absorbed effects include a constant, so the bias cannot be left out.")
    expanded = [factors.expand(product) for product in products]
    _refuse_repeats(right, expanded)
    used = [factors.by_name[name] for name in dict.fromkeys(chain(*expanded))]
    names = _short_names(used)

    def final(product: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(names[name] for name in factors.expand(product))

    indicators = [
        Indicators(
            product=final(product),
            factors=tuple(names[name] for name in call.factors),
            drops_reference=call.drops_reference,
        )
        for product in products
        for call in factors.calls_in(product)
    ]
    return Formula(
        text=tree.text.typed,
        targets=tuple(targets),
        factors=tuple(replace(factor, name=names[factor.name]) for factor in used),
        products=tuple(map(final, products)),
        bias=bias,
        indicators=tuple(indicators),
        instrumented=tuple(map(final, instrumented)),
        instruments=tuple(map(final, instruments)),
    )


def _with_instruments(controls: Node, instrumented: Node, instruments: Node) -> Node:
    """Return the right side of a formula with instruments, as a `|` node of its three parts."""
    for part in (instrumented, instruments):
        for node in _operands(part):
            if node.kind == "number":
                raise node.mistake("both stages have the same bias, so write 0 or 1 before the |.")
        if any(node.kind == "." for node in part.walk()):
            raise part.mistake(
                "'.' can be used only for the controls. Write the names of these columns out."
            )
        products, _ = _multiply_out(part, factor_name=str, others=[])
        if not products:
            raise part.mistake("no term is left here.")
    parts = (controls, instrumented, instruments)
    return Node("|", controls.text, start=controls.start, end=instruments.end, parts=parts)


def _instrument_products(
    nodes: Sequence[Node], factors: "_Factors", controls: list[tuple[str, ...]]
) -> tuple[list[tuple[str, ...]], list[tuple[str, ...]]]:
    """Multiply out the instrumented terms and the instruments, which are the two `nodes`, if any.

    A product that has two of the three roles is refused.
    """
    if not nodes:
        return [], []
    roles = dict.fromkeys(map(frozenset, controls), "a control")
    found = []
    for node, role in zip(nodes, ("instrumented", "an instrument"), strict=True):
        products, _ = _multiply_out(node, factors.name_of, others=[])
        for product in products:
            if earlier := roles.get(frozenset(product)):
                raise node.mistake(
                    f"{':'.join(factors.expand(product))} is both {earlier} and {role}. Name it "
                    "once: the controls are part of the first stage already."
                )
            roles[frozenset(product)] = role
        found.append(products)
    instrumented, instruments = found
    return instrumented, instruments


def _refuse_repeats(right: Node, products: list[tuple[str, ...]]) -> None:
    """Refuse a call of `i` that repeats a factor within its product, or repeats another product."""
    seen = set()
    for product in products:
        if len(set(product)) < len(product) or frozenset(product) in seen:
            raise right.mistake(
                f"i(...) repeats terms that the formula already has, in {':'.join(product)}. Keep "
                "one of the two."
            )
        seen.add(frozenset(product))


def _effect(node: Node) -> Node:
    """Return one summand after `|` as a name, or as a `^` node whose parts are all names."""
    if node.kind == "name":
        return node
    columns = [each for each in node.walk() if each.kind not in ("^", ":")]
    for column in columns:
        if column.calls("C", "factor", "i"):
            raise column.mistake(
                "a column to absorb is always read as labels, so write only its name."
            )
        if column.kind != "name":
            raise column.mistake(_ONLY_EFFECTS)
    if len(node.names()) < len(columns):
        raise node.mistake("this combines a column with itself.")
    return replace(node, kind="^", parts=tuple(columns))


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
        raise node.mistake(
            "the target has to be a column's name, without quotes or in `backticks`."
        )
    compiled = compile_value(node, kinds)
    if compiled.holds not in ("number", "truth"):
        raise node.mistake(
            f"{node} holds labels or dates, but a target has to be a number. For the probability "
            f"of one label, write I({node} == 'yes'). For classes, name its column in "
            "--data.categorical."
        )
    if node.calls(*_SHIFTS):
        original = Original(str(node.parts[0].bare), _SHIFTS[node.value])
        return Target(str(node), compiled.expression, original)
    return Target(str(node), compiled.expression)


class _Call(NamedTuple):
    """A call of `i`. Its `factors` and `drops_reference` are those of `Indicators`."""

    factors: tuple[str, ...]
    drops_reference: bool


class _Factors:
    """Collects a formula's factors, and merges equal ones such as `age^2` and `I(age^2)`.

    While the formula is multiplied out, a call of `i` counts as one factor, as it does in R.
    `expand` then replaces it with the one or two factors that it stands for.
    """

    def __init__(self, kinds: Kinds, targets: list[Target]) -> None:
        self.by_name: dict[str, Factor] = {}
        self._names: dict[Hashable, str] = {}
        self._calls: dict[str, _Call] = {}
        self._kinds = kinds
        self._targets = {target.value for target in targets}

    def name_of(self, node: Node) -> str:
        """Add the node's factor if it is new, and return the name that it was first given."""
        if node.calls("i"):
            return self._add_call(node)
        return self._add(_factor(node, self._kinds), node)

    def expand(self, product: tuple[str, ...]) -> tuple[str, ...]:
        """Return the product with each call of `i` replaced by its factors."""
        parts = (self._calls[name].factors if name in self._calls else [name] for name in product)
        return tuple(chain(*parts))

    def calls_in(self, product: tuple[str, ...]) -> list[_Call]:
        """Return the calls of `i` in a product that has not been expanded."""
        return [self._calls[name] for name in product if name in self._calls]

    def _add_call(self, node: Node) -> str:
        x, multiplier, reference = IndicatorCall.of(node)
        if not x.names():
            raise x.mistake("i(...) needs a column's name, without quotes or in `backticks`.")
        names = [self._add(_levels(x, reference, self._kinds), node)]
        if multiplier is None and reference is None:  # fixest codes this as R codes any factor.
            return names[0]
        if multiplier is not None:
            names.insert(0, self._add(_multiplier(multiplier, self._kinds), multiplier))
        call = _Call(factors=tuple(names), drops_reference=reference is not None)
        self._calls[repr(call)] = call
        return repr(call)

    def _add(self, factor: Factor, node: Node) -> str:
        if factor.value in self._targets:
            raise node.mistake("this is the target, so it cannot also be a feature.")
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
        raise node.mistake(
            "this term uses no column. Write a column's name without quotes, or in `backticks`."
        )
    if node.calls("poly"):
        return _polynomial(node, kinds)
    if node.calls("ns"):
        x, (df,) = node.arguments("ns(x, 4)", "df")
        df_value = _whole_number(node, df, "ns(x, df) takes a df", MAX_DF)
        value = compile_number(x, kinds).expression
        return Spline(name=f"ns({x},{df_value})", value=value, df=df_value)
    if node.calls("C"):
        x, (reference,) = node.arguments("C(x) or C(x, 'reference')", "reference")
        return _levels(x, reference, kinds)
    if node.calls("factor"):
        x, _ = node.arguments("factor(x). To choose the reference level, write C(x, 'reference')")
        return _levels(x, None, kinds)
    compiled = compile_value(node, kinds)
    if compiled.holds in ("label", "weekday") or node.calls("month", "hour"):
        return Levels(str(node), compiled.expression, compiled.holds)
    return Number(str(node), compiled.expression)


def _polynomial(node: Node, kinds: Kinds) -> Polynomial:
    x, (degree, raw) = node.arguments("poly(x, 3) or poly(x, 3, raw=true)", "degree", "raw")
    degree_value = _whole_number(node, degree, "poly(x, d) takes a degree", MAX_DEGREE)
    if raw is not None and str(raw) not in ("0", "1"):
        raise raw.mistake("raw must be true or false.")
    is_raw = str(raw) == "1"
    name = f"poly({x},{degree_value}{',raw' if is_raw else ''})"
    value = compile_number(x, kinds).expression
    return Polynomial(name=name, value=value, degree=degree_value, raw=is_raw)


def _levels(x: Node, reference: Node | None, kinds: Kinds) -> Levels:
    compiled = compile_value(x, kinds)
    holds = "number" if compiled.holds == "truth" else compiled.holds
    are_labels = holds in ("label", "weekday") or x.bare.calls("month", "hour")
    name = str(x.bare) if are_labels else f"C({x})"
    reference_level = None if reference is None else label_text(reference)
    return Levels(name=name, value=compiled.expression, holds=holds, reference=reference_level)


def _multiplier(node: Node, kinds: Kinds) -> Number:
    """Compile the second argument of `i(x, number)`."""
    is_labels = node.bare.calls("C", "factor", "i")
    factor = None if is_labels else _factor(node.bare, kinds)
    if not isinstance(factor, Number):
        raise node.mistake(
            "the second argument of i(...) has to be a number, and fixest's pairs of levels are "
            "not supported. To use one label as a number, write I(group == 'treated')."
        )
    return factor


def _whole_number(call: Node, node: Node | None, what: str, most: int) -> int:
    """Return an argument that must be a whole number from 1 to `most`. `what` starts the error."""
    if node is None or node.kind != "number" or float(node.value) not in range(1, most + 1):
        raise (node or call).mistake(f"{what} that is a whole number from 1 to {most}.")
    return int(float(node.value))


def _multiply_out(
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
            case "^" if not is_factor(node):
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
                "^ after several terms makes their interactions, and needs a whole number of 1 or "
                f"more. For a power of their value, write I({node})."
            )
        once = self._crossable(base)
        expanded = once
        for _ in range(int(min(float(exponent.value), len(once))) - 1):
            expanded = self._crossed(node, once, expanded)
        return expanded

    def _crossable(self, node: Node) -> list[Bits]:
        """Expand an operand of `:`, `*` or `^`. A number in it, as in `(a + 1):b`, is refused."""
        for part in _operands(node):
            if part.kind == "number":
                raise part.mistake(
                    "a number cannot be part of an interaction. Put arithmetic in I(...)."
                )
        return self.products(node)

    def _crossed(self, node: Node, left: list[Bits], right: list[Bits]) -> list[Bits]:
        self._check(node, products=0, steps=len(left) * len(right))
        return self._distinct(node, (one | other for one in left for other in right))

    def _distinct(self, node: Node, products: Iterable[Bits]) -> list[Bits]:
        expanded = list(dict.fromkeys(products))
        self._check(node, len(expanded), steps=len(expanded))
        return expanded

    def _check(self, node: Node, products: int, steps: int) -> None:
        """Add `steps` to the work so far, and refuse too much work or too many `products`."""
        self._steps += steps
        if products > MAX_PRODUCTS or self._steps > MAX_STEPS:
            raise node.mistake(
                "this expands to too many terms: an ordinary (dense) fit allows at most "
                f"{MAX_PRODUCTS:,}."
            )

    def _bit(self, name: str) -> Bits:
        if name not in self._bit_indices:
            self._bit_indices[name] = len(self._names)
            self._names.append(name)
        return 1 << self._bit_indices[name]


def _is_bar(node: Node) -> bool:
    """Return whether the node is an `or` typed as `|`, the sign before the columns to absorb."""
    return node.kind == "or" and "|" in node.text.typed[node.parts[0].end : node.parts[1].start]


def is_factor(node: Node) -> bool:
    """Return whether the node is one factor. As in fixest, `x^2` is one, the square of x."""
    node = node.bare
    return node.kind in ("name", "call") or (node.kind == "^" and is_factor(node.parts[0]))


def _operands(node: Node) -> list[Node]:
    if node.kind in ("()", "+", "-"):
        return [operand for part in node.parts for operand in _operands(part)]
    return [node]


def _why_not_a_term(node: Node) -> str:
    if node.kind == "number":
        return (
            "the only numbers among terms are 0 and 1, for the bias. Put arithmetic in I(...). If "
            "this is a column's name, put it in `backticks`."
        )
    if node.kind == "text":
        return "this is text. Write a column's name without quotes, or in `backticks`."
    if node.kind == "/":
        return "write I(a / b) for a ratio, or a + a:b to nest b in a."
    if _is_bar(node):
        return RANDOM_EFFECTS
    return "to use a condition as a term, put it in I(...), as in I(age > 40)."
