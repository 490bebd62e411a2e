"""The names in a formula or a filter, as a table spells them."""

import re

from lit_linreg.errors import InputError
from lit_linreg.tables.columns import readable
from lit_linreg.tables.formats.source import Source
from lit_linreg.tables.names import fold
from lit_linreg.terms.language.parser import COMPARISONS
from lit_linreg.terms.language.tree import Node


def as_spelled(tree: Node, source: Source) -> Node:
    def spelling(node: Node) -> str:
        try:
            name = source.header.spelling(node.value, purpose="named here")
        except InputError as error:
            raise node.mistake(f"{error}{_hint(node, tree, source)}") from None
        if not all(map(readable, source.types(name))):
            raise node.mistake("this column holds lists or binary data.")
        return name

    return tree.respelled(spelling)


def _hint(name: Node, tree: Node, source: Source) -> str:
    typed_from_here = fold(name.text.typed[name.start :])
    for column in source.header.names:
        if re.search(r"[^\w.]", column) and typed_from_here.startswith(fold(column)):
            return f" A name with signs goes in backticks: `{column}`."
    for node in tree.walk():
        takes_labels = node.kind in (*COMPARISONS, "in") or node.calls("C")
        if takes_labels and any(part is name for part in node.parts[1:]):
            return f" A label goes in quotes: '{name.value}'."
    return ""
