"""Reading a call of fixest's `i`, which makes an indicator for each level of a column.

i(year)                    the same as C(year)
i(year, ref=2003)          every level but 2003, whatever else the model has
i(year, treat)             `treat` times every level
i(year, treat, ref=2003)   `treat` times every level but 2003
"""

from typing import NamedTuple

from lit_linreg.engine.terms.language.formula_parser import Node

_LACKING_ARGUMENTS = ("keep", "bin", "ref2", "keep2", "bin2")


class IndicatorCall(NamedTuple):
    """The arguments of `i(levels, multiplier, ref=reference)`. The last two are optional."""

    levels: Node
    multiplier: Node | None
    reference: Node | None

    @classmethod
    def of(cls, call: Node) -> "IndicatorCall":
        """Read a call's arguments, and refuse those of fixest that are not built in."""
        for part in call.parts:
            if part.kind == "keyword" and part.value in _LACKING_ARGUMENTS:
                raise part.mistake(
                    f"fixest's {part.value}= is not supported. Add the levels that you want to the "
                    "table as a column."
                )
        levels, (multiplier, reference) = call.arguments("i(x, number, ref=level)", "var", "ref")
        if multiplier is not None and reference is None and not multiplier.names():
            # A constant in second place, as in i(year, 2003), is the reference.
            reference = multiplier
            multiplier = None
        if multiplier is not None and multiplier.kind == "name" and multiplier.value[:2] == "i.":
            raise multiplier.mistake("fixest's i(a, i.b), for pairs of levels, is not supported.")
        if reference is not None and reference.bare.kind == ":":
            raise reference.mistake("several reference levels are not supported. Name one.")
        if reference is not None and reference.typed.lower() == "true":
            raise reference.mistake(
                "fixest's ref=TRUE, for the first level, is not supported. Name the level, in "
                "quotes if it is 'true'."
            )
        return cls(levels=levels, multiplier=multiplier, reference=reference)
