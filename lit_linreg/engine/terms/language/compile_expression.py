"""Type checking and compiling of arithmetic and conditions, from a syntax tree to an `Expression`.

This covers a filter, a formula's targets, and what is inside `I(...)` or any other function. There
`+`, `*` and `^` have their arithmetic meaning, and not the one that they have between terms.
"""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from lit_linreg.engine.terms.formula import MISSING_WORDS
from lit_linreg.engine.terms.language.formula_parser import Node
from lit_linreg.engine.terms.tensor_expressions import (
    CALENDAR,
    COMPARISONS,
    LONG_INTEGER,
    WEEKDAYS,
    Expression,
    columns_in,
)

# In a filter, three kinds of column have labels, for == and in, and numbers too:
#   numerals   labels that spell numbers, such as a category of integers
#   coded      the value labels of a Stata or SPSS file. A bare number is compared with their codes.
#   ids        numbers that are also group ids. Quoted text is compared with their spelling.
Holds = Literal["number", "truth", "date", "weekday", "label", "numerals", "coded", "ids"]
Kinds = Mapping[str, Holds]  # The type of each column, by name.


class Value(NamedTuple):
    """A compiled expression and the type of its result."""

    expression: Expression
    holds: Holds


def compile_value(node: Node, kinds: Kinds) -> Value:
    """Compile a node of any type. `kinds` gives the type of each column that the node mentions."""
    parts = node.parts
    match node.kind:
        case "()":
            return compile_value(parts[0], kinds)
        case "name":
            return Value(("column", node.value), kinds[node.value])
        case "number":
            return Value(_finite(node), "number")
        case "text":
            return Value(_days(node), "date")
        case "call":
            return _call(node, kinds)
        case "+":
            return _sum(node, kinds)
        case "-":
            inner = compile_number(parts[0], kinds).expression
            return Value(("-", inner) if isinstance(inner, tuple) else -inner, "number")
        case "*" | "/" | "^":
            return Value(
                (node.kind, *(compile_number(part, kinds).expression for part in parts)), "number"
            )
        case "and" | "or" | "not":
            return Value((node.kind, *(compile_condition(part, kinds) for part in parts)), "truth")
        case kind if kind in (*COMPARISONS, "in"):
            return Value(_comparison(node, kinds), "truth")
        case "keyword":
            raise node.mistake("write == to compare.")
    raise node.mistake(f"'{node.kind}' can be used only between the terms of a formula.")


def compile_condition(node: Node, kinds: Kinds) -> Expression:
    """Compile a node that has to be true or false. A column of 1 and 0 may stand by itself."""
    compiled = compile_value(node, kinds)
    is_column = node.bare.kind == "name"
    if compiled.holds == "truth" or (compiled.holds in ("number", "coded", "ids") and is_column):
        return compiled.expression
    raise node.mistake("this is neither true nor false. Compare it, as in age > 40 or sex == 'f'.")


def compile_number(node: Node, kinds: Kinds) -> Value:
    """Compile an operand of arithmetic. Raise InputError if it holds labels or weekdays."""
    compiled = compile_value(node, kinds)
    if compiled.holds in ("label", "weekday"):
        raise node.mistake(
            f"{node} holds labels, but numbers are needed here. Labels can be compared with text, "
            f"as in {node} == '{'Sat' if compiled.holds == 'weekday' else 'a'}'."
        )
    return compiled


def label_text(node: Node) -> str:
    """Return the label that a node names: its quoted text, or a number exactly as it was typed."""
    node = node.bare
    signed_number = node.kind == "-" and node.parts[0].kind == "number"
    if node.kind == "text":
        # A table's labels are normalised in the same way.
        return unicodedata.normalize("NFC", node.value).strip()
    if node.kind == "number" or signed_number:
        return node.typed.replace(" ", "").replace("\u2212", "-")
    raise node.mistake("a label is needed here, written in quotes.")


def _call(node: Node, kinds: Kinds) -> Value:
    function = node.value
    if function in ("poly", "ns", "C", "factor", "i", "cbind"):
        raise node.mistake(
            f"{function}(...) makes several columns, so it cannot be inside an expression."
        )
    if function == "ifelse":
        return _ifelse(node, kinds)
    if len(node.parts) > 1:
        raise node.parts[1].mistake(f"{function}(...) takes one argument.")
    (argument,) = node.parts
    if function == "I":
        return compile_value(argument, kinds)
    if function == "is.na":
        if not argument.names():
            raise argument.mistake(
                "is.na(...) needs a column's name, without quotes or in `backticks`."
            )
        return Value((function, compile_value(argument, kinds).expression), "truth")
    if function not in CALENDAR:
        return Value((function, compile_number(argument, kinds).expression), "number")
    date = compile_value(argument, kinds)
    if date.holds != "date":
        raise argument.mistake(f"{function}(...) takes a date, and {argument} is not read as one.")
    return Value((function, date.expression), "weekday" if function == "weekday" else "number")


def _ifelse(node: Node, kinds: Kinds) -> Value:
    """Compile `ifelse(condition, yes, no)`, whose branches are both numbers or both dates."""
    usage = "ifelse(condition, yes, no)"
    test, (yes, no) = node.arguments(usage, "yes", "no")
    if yes is None or no is None:
        raise node.mistake(f"this takes three arguments: {usage}.")
    condition = compile_condition(test, kinds)
    if test.bare.kind == "name":
        condition = ("!=", condition, 0.0)
    branches = [_branch(yes, kinds), _branch(no, kinds)]
    are_dates = [branch.holds == "date" for branch in branches]
    if any(are_dates) and not all(are_dates):
        raise node.mistake(
            "one branch is a date and the other is a number. Make both dates or both numbers."
        )
    expression = ("ifelse", condition, *(branch.expression for branch in branches))
    if all(branch.holds == "truth" or branch.expression in (0, 1) for branch in branches):
        return Value(expression, "truth")
    return Value(expression, "date" if all(are_dates) else "number")


def _branch(node: Node, kinds: Kinds) -> Value:
    bare = node.bare
    is_text = bare.kind == "text" and not re.match(r"\d{4}-\d\d-\d\d", bare.value)
    if is_text or (bare.kind == "name" and kinds[bare.value] == "label"):
        raise node.mistake(
            "the branches of ifelse cannot be labels. Give each label a number, and write "
            "factor(ifelse(condition, 1, 2))."
        )
    return compile_number(node, kinds)


def _sum(node: Node, kinds: Kinds) -> Value:
    """Compile a sum. A date plus a number of days is a date, and a date minus a date is days."""
    operands = []
    dates = 0
    for part in node.parts:
        subtracted = part.kind == "-"
        operand = compile_number(part.parts[0] if subtracted else part, kinds)
        operands.append(("-", operand.expression) if subtracted else operand.expression)
        if operand.holds == "date":
            dates += -1 if subtracted else 1
    return Value(("+", *operands), "date" if dates == 1 else "number")


def _comparison(node: Node, kinds: Kinds) -> Expression:
    """Compile a comparison or an `in`. Quoted text takes the type of what it is compared with."""
    flipped = node.kind != "in" and not node.parts[0].names()
    subject, *others = reversed(node.parts) if flipped else node.parts
    if not subject.names():
        raise node.mistake(
            "this comparison uses no column. Write a column's name without quotes, or in "
            "`backticks`."
        )
    tested = compile_value(subject, kinds)
    is_equality = node.kind in ("==", "!=", "in")
    if tested.holds == "label" and not is_equality:
        raise node.mistake(f"{subject} holds labels, which have no order: use ==, != or in.")

    if is_equality and _compares_labels(tested.holds, others):
        equal: Expression = ("is", *columns_in(tested.expression), *map(label_text, others))
    elif is_equality and any(map(_says_missing, others)):
        equal = ("is.na", tested.expression)
        choices = [
            _compared(each, tested.holds, kinds) for each in others if not _says_missing(each)
        ]
        if choices:
            equal = ("or", equal, ("in", tested.expression, *choices))
    else:
        operands = [tested.expression, *(_compared(each, tested.holds, kinds) for each in others)]
        return (node.kind, *(reversed(operands) if flipped else operands))
    return ("not", equal) if node.kind == "!=" else equal


def _compares_labels(holds: Holds, others: Sequence[Node]) -> bool:
    """Return whether a test for equality with `others` is about labels, and not about numbers."""
    if holds == "coded":
        return any(each.bare.kind == "text" for each in others)
    if holds == "ids":
        return all(each.bare.kind == "text" and not _says_missing(each) for each in others)
    if holds == "numerals":
        return not any(each.names() for each in others)
    return holds == "label"


def _says_missing(node: Node) -> bool:
    """Return whether a node is text such as '' or 'NA', which is missing among numbers or dates."""
    return node.bare.kind == "text" and node.bare.value.strip().lower() in MISSING_WORDS


def _compared(node: Node, holds: Holds, kinds: Kinds) -> Expression:
    """Compile the other side of a comparison with a value of the type `holds`."""
    text = node.bare.value if node.bare.kind == "text" else None
    if holds == "weekday":
        # Only names are accepted, because programs number the days in three different ways.
        if text is None or text[:3].title() not in WEEKDAYS:
            raise node.mistake(
                f"a weekday is compared with one of {', '.join(map(repr, WEEKDAYS))}."
            )
        return float(WEEKDAYS.index(text[:3].title()))
    if text is not None and holds != "date":
        return _finite(node.bare)
    other = compile_number(node, kinds)
    if (holds == "date") != (other.holds == "date"):
        raise node.mistake(
            "this compares a date with a number. Write a date in quotes, as in sold >= "
            "'2024-01-31', or take its year(...)."
        )
    return other.expression


def _finite(node: Node) -> float:
    """Return the number that a node spells: a float, or an int if a float would round it."""
    try:
        number = float({"true": "1", "false": "0"}.get(node.value.lower(), node.value))
    except ValueError:
        raise node.mistake("this text is compared with numbers, but it is not a number.") from None
    if not math.isfinite(number):
        raise node.mistake("this number is not finite.")
    whole = re.fullmatch(r"\s*([-+]?[0-9]{1,308})(?:\.0*)?\s*", node.value)
    return int(whole[1]) if whole and abs(number) >= LONG_INTEGER else number


def _days(node: Node) -> float:
    """Convert an ISO date in quotes to days since 1970. A time with no offset is in UTC."""
    try:
        moment = datetime.fromisoformat(node.value)
    except ValueError:
        raise node.mistake(
            "text here has to be a date, such as '2024-01-31' or '2024-01-31 09:30'. Write a "
            "column's name without quotes, or in `backticks`."
        ) from None
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    # Whole days and the fraction are added as they are for a table's cells, so that the same moment
    # gives exactly the same float.
    return since.days + (since - timedelta(days=since.days)) / timedelta(days=1)
