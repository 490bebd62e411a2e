"""The tree that the parser makes."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from lit_linreg.errors import InputError
from lit_linreg.terms.language.tokens import Text


@dataclass(frozen=True)
class Node:
    """A stretch of the text, and what it is made of.

    `kind` is one of:
        name, number, text    a leaf, held in `value`
        .                     the other columns
        call, keyword         `value(parts)`, and `value=part` among a call's parts
        ()                    brackets
        +, and, or            any number of parts. a - b is the sum of a and -b
        -, not                one part
        in                    what is tested, and then the choices
        * / : ^ < <= ...      two parts
        ~                     the two sides, and perhaps then the columns to absorb
    """

    kind: str
    text: Text
    start: int
    end: int
    value: str = ""
    parts: tuple["Node", ...] = ()

    @cached_property
    def depth(self) -> int:
        return 1 + max((part.depth for part in self.parts), default=0)

    @cached_property
    def size(self) -> int:
        return 1 + sum(part.size for part in self.parts)

    @property
    def bare(self) -> "Node":
        """Without outer brackets."""
        return self.parts[0].bare if self.kind == "()" else self

    def calls(self, *functions: str) -> bool:
        return self.kind == "call" and self.value in functions

    def mistake(self, why: str) -> InputError:
        return self.text.mistake(self.start, self.end, why)

    def walk(self) -> Iterator["Node"]:
        yield self
        for part in self.parts:
            yield from part.walk()

    def names(self) -> list[str]:
        """The columns that it mentions, in order."""
        return list(dict.fromkeys(node.value for node in self.walk() if node.kind == "name"))

    def respelled(self, spelling: Callable[["Node"], str]) -> "Node":
        """With each column's name as a table spells it."""
        if self.kind == "name":
            return replace(self, value=spelling(self))
        return replace(self, parts=tuple(part.respelled(spelling) for part in self.parts))

    def __str__(self) -> str:
        """As a term is named: the same however it was spaced and quoted."""
        parts = [str(part) for part in self.parts]
        match self.kind:
            case "name" | "number" | ".":
                return self.value
            case "text":
                return f"'{self.value}'"
            case "call" | "()":
                return f"{self.value}({','.join(parts)})"
            case "keyword":
                return f"{self.value}={parts[0]}"
            case "-":
                return f"-{parts[0]}"
            case "not":
                return f"not {parts[0]}"
            case "+":
                later = (part if part.startswith("-") else f"+{part}" for part in parts[1:])
                return parts[0] + "".join(later)
            case "in":
                return f"{parts[0]} in ({','.join(parts[1:])})"
            case "and" | "or":
                return f" {self.kind} ".join(parts)
        return self.kind.join(parts)
