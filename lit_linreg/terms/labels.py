"""Matching the labels that a formula names to the levels that a table has."""

import difflib
from collections.abc import Sequence
from dataclasses import replace

from lit_linreg.errors import InputError, counted, listing
from lit_linreg.terms.expressions import Expression
from lit_linreg.terms.factors import Factor, Levels, level_name
from lit_linreg.terms.schema import Column


def meaning(label: str) -> str | float:
    """The same for 2 and 2.0, and for 1, true and True."""
    try:
        number = float({"true": "1", "false": "0"}.get(label.lower(), label))
    except ValueError:
        return label
    return number if abs(number) < 2**53 else label  # longer ids would round to one another


def level_hint(label: str, levels: Sequence[str]) -> str:
    by_case = {level.casefold(): level for level in levels}
    near = difflib.get_close_matches(label.casefold(), by_case, n=1)
    hint = f" Did you mean '{by_case[near[0]]}'?" if near else ""
    return f"{hint} It has {counted(len(levels), 'level')}: {listing(map(level_name, levels))}."


def with_levels(factor: Levels, levels: tuple[str, ...], shares: tuple[float, ...]) -> Levels:
    reference = levels[0]
    if factor.reference is not None:
        reference = _levels_meant(factor.reference, levels, factor.name)[0]
    return replace(factor, levels=levels, shares=shares, reference=reference)


def with_column_levels(factor: Factor, columns: Sequence[Column]) -> Factor:
    """With what has been learned of the columns of labels that it reads."""
    by_name = {column.name: column for column in columns}
    if isinstance(factor, Levels) and factor.holds == "label":
        column = by_name[factor.column]
        return with_levels(factor, column.levels, column.shares)

    def respelled(expression: Expression) -> Expression:
        if not isinstance(expression, tuple):
            return expression
        if expression[0] != "is":
            return tuple(map(respelled, expression))
        _, name, *labels = expression
        meant = (_levels_meant(label, by_name[name].levels, name) for label in labels)
        return ("is", name, *(level for levels in meant for level in levels))

    return replace(factor, value=respelled(factor.value))


def _levels_meant(label: str, levels: Sequence[str], owner: str) -> list[str]:
    if label in levels:
        return [label]
    if same := [level for level in levels if meaning(level) == meaning(label)]:
        return same
    raise InputError(
        f"--data.formula: {owner} is never '{label}' in the training rows."
        f"{level_hint(label, levels)}"
    )
