"""From a tree to an expression: what stands inside I(...) or a function, and a filter."""

import math
import unicodedata
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import Literal, NamedTuple

from lit_linreg.engine.terms.expressions import CALENDAR, WEEKDAYS, Expression, columns_in
from lit_linreg.engine.terms.language.parser import COMPARISONS
from lit_linreg.engine.terms.language.syntax import Node

Holds = Literal["number", "truth", "date", "weekday", "label"]
Kinds = Mapping[str, Holds]  # of each column


class Value(NamedTuple):
    expression: Expression
    holds: Holds


def condition(node: Node, kinds: Kinds) -> Expression:
    """What is true or false. A column of 1 and 0 may stand by itself."""
    found = value(node, kinds)
    if found.holds == "truth" or (found.holds == "number" and node.bare.kind == "name"):
        return found.expression
    raise node.mistake("this is neither true nor false. Compare it, as in age > 40 or sex == 'f'.")


def number(node: Node, kinds: Kinds) -> Value:
    """What arithmetic can be done on."""
    found = value(node, kinds)
    if found.holds in ("label", "weekday"):
        raise node.mistake(
            f"{node} holds labels, and numbers are needed here. Labels can be compared with text, "
            f"as in {node} == '{'Sat' if found.holds == 'weekday' else 'a'}'."
        )
    return found


def value(node: Node, kinds: Kinds) -> Value:
    parts = node.parts
    match node.kind:
        case "()":
            return value(parts[0], kinds)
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
            inner = number(parts[0], kinds).expression
            return Value(("-", inner) if isinstance(inner, tuple) else -inner, "number")
        case "*" | "/" | "^":
            return Value((node.kind, *(number(part, kinds).expression for part in parts)), "number")
        case "and" | "or" | "not":
            return Value((node.kind, *(condition(part, kinds) for part in parts)), "truth")
        case kind if kind in (*COMPARISONS, "in"):
            return Value(_comparison(node, kinds), "truth")
        case "keyword":
            raise node.mistake("write == to compare.")
    raise node.mistake(f"'{node.kind}' has a meaning only among a formula's terms.")


def _call(node: Node, kinds: Kinds) -> Value:
    function = node.value
    if function in ("poly", "ns", "C", "cbind"):
        raise node.mistake(f"{function}(...) makes several columns, so it has to stand by itself.")
    if len(node.parts) > 1:
        raise node.parts[1].mistake(f"{function}(...) takes one argument.")
    (argument,) = node.parts
    if function == "I":
        return value(argument, kinds)
    if function not in CALENDAR:
        return Value((function, number(argument, kinds).expression), "number")
    date = value(argument, kinds)
    if date.holds != "date":
        raise argument.mistake(f"{function}(...) takes a date, and {argument} is not read as one.")
    return Value((function, date.expression), "weekday" if function == "weekday" else "number")


def _sum(node: Node, kinds: Kinds) -> Value:
    """A date plus days is a date, and one date less another is a number of days."""
    operands, dates = [], 0
    for part in node.parts:
        subtracted = part.kind == "-"
        operand = number(part.parts[0] if subtracted else part, kinds)
        operands.append(("-", operand.expression) if subtracted else operand.expression)
        if operand.holds == "date":
            dates += -1 if subtracted else 1
    return Value(("+", *operands), "date" if dates == 1 else "number")


def _comparison(node: Node, kinds: Kinds) -> Expression:
    """Text is read as whatever it is compared with: a label, a weekday, a date or a number."""
    flipped = node.kind != "in" and not node.parts[0].names()
    subject, *others = reversed(node.parts) if flipped else node.parts
    if not subject.names():
        raise node.mistake("this compares no column. A name goes bare or in `backticks`.")
    tested = value(subject, kinds)
    if tested.holds == "label":
        if node.kind not in ("==", "!=", "in"):
            raise node.mistake(f"{subject} holds labels, which have no order: use ==, != or in.")
        among = ("is", *columns_in(tested.expression), *map(label, others))
        return ("not", among) if node.kind == "!=" else among
    operands = [tested.expression, *(_compared(other, tested.holds, kinds) for other in others)]
    return (node.kind, *(reversed(operands) if flipped else operands))


def _compared(node: Node, holds: Holds, kinds: Kinds) -> Expression:
    text = node.bare.value if node.bare.kind == "text" else None
    if holds == "weekday":  # programs number the days in three different ways
        if text is None or text[:3].title() not in WEEKDAYS:
            raise node.mistake(
                f"a weekday is compared with one of {', '.join(map(repr, WEEKDAYS))}."
            )
        return float(WEEKDAYS.index(text[:3].title()))
    if text is not None and holds != "date":
        return _finite(node.bare)
    other = number(node, kinds)
    if (holds == "date") != (other.holds == "date"):
        raise node.mistake(
            "this compares a date with a number. Write a date in quotes, as in sold >= "
            "'2024-01-31', or take its year(...)."
        )
    return other.expression


def label(node: Node) -> str:
    """Text, or a number as it was typed."""
    node = node.bare
    signed_number = node.kind == "-" and node.parts[0].kind == "number"
    if node.kind == "text":
        return unicodedata.normalize("NFC", node.value).strip()  # as a table's labels are
    if node.kind == "number" or signed_number:
        return node.text.typed[node.start : node.end].replace(" ", "")
    raise node.mistake("a label is needed here, written in quotes.")


def _finite(node: Node) -> float:
    try:
        found = float({"true": "1", "false": "0"}.get(node.value.lower(), node.value))
    except ValueError:
        raise node.mistake("this text is compared with numbers, but it is not one.") from None
    if not math.isfinite(found):
        raise node.mistake("this number is not finite.")
    return found


def _days(node: Node) -> float:
    try:
        moment = datetime.fromisoformat(node.value)
    except ValueError:
        raise node.mistake(
            "text here has to be a date, such as '2024-01-31' or '2024-01-31 09:30'. The name of "
            "a column goes bare, or in `backticks`."
        ) from None
    since = moment.replace(tzinfo=moment.tzinfo or UTC) - datetime(1970, 1, 1, tzinfo=UTC)
    # Summed as a cell's days are, so that the same moment gives the very same number.
    return since.days + (since - timedelta(days=since.days)) / timedelta(days=1)
