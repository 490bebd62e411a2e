"""What the options say about a table's columns, and the part that this gives each.

The names in a formula or a filter, as a table spells them.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from lit_linreg.engine.tables.infer_types import Locale, NaValues, readable
from lit_linreg.engine.tables.readers.chunk import Header, Names, fold, name_list
from lit_linreg.engine.tables.readers.source import Source
from lit_linreg.engine.terms.language.compile import parse_formula, parse_where
from lit_linreg.engine.terms.language.parser import COMPARISONS
from lit_linreg.engine.terms.language.syntax import Node
from lit_linreg.engine.terms.schema import check_size
from lit_linreg.errors import InputError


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


Missing = Literal["drop", "mean", "error"]


@dataclass(frozen=True)
class ColumnSpec:
    """What the user has said about the columns."""

    target: Names
    features: Names
    drop: Names
    categorical: Names
    sample_weight: str | None
    cluster: Names
    missing: Missing
    locale: Locale
    na_values: NaValues
    formula: str | None
    where: str | None
    split_by: str | None
    by_time: bool  # and not by group
    absorb: Names

    def __post_init__(self) -> None:
        """A mistake in the text is refused before any file is read."""
        for flag, text in (("formula", self.formula), ("where", self.where)):
            if not isinstance(text, str | None):
                raise InputError(f"--data.{flag} takes text, not {type(text).__name__}.")
        if self.formula is not None:
            if self.target is not None or self.features is not None:
                raise InputError(
                    "--data.formula names the target and the features itself, so leave out "
                    "--data.target and --data.features."
                )
            parse_formula(self.formula)
        if self.where:
            parse_where(self.where)

    @property
    def expected(self) -> Names:
        """Names that the header is known to have."""
        return self.target if self.formula is None else parse_formula(self.formula).names()

    @property
    def absorbs(self) -> bool:
        has_bar = self.formula is not None and len(parse_formula(self.formula).parts) > 2
        return has_bar or bool(name_list(self.absorb))

    @property
    def times(self) -> list[str]:
        return [self.split_by] if self.by_time and self.split_by is not None else []

    @property
    def numeric_targets(self) -> list[str]:
        if self.formula is None:
            return name_list(self.target)
        left = parse_formula(self.formula).parts[0]
        return [] if any(node.kind == "text" for node in left.walk()) else left.names()


@dataclass(frozen=True)
class Roles:
    """The columns that the options name, as the file spells them."""

    targets: list[str]
    named: list[str]  # as features
    labels: list[str]
    weight: list[str]
    cluster: list[str]
    absorbed: list[str]
    group: list[str]  # of --data.split_by, which is one of these two
    time: list[str]
    features: list[str]  # those named, or else all that are left
    formula: Node | None = None
    others: Sequence[str] = ()  # what the formula's . stands for
    where: Node | None = None


def assign_roles(source: Source, spec: ColumnSpec) -> Roles:
    header = source.header
    labels = _spelled(header, spec.categorical, "categorical")
    weight = _spelled(header, spec.sample_weight, "sample_weight")
    cluster = _spelled(header, spec.cluster, "cluster")
    key = _spelled(header, spec.split_by, "split_by")
    absorbed = _spelled(header, spec.absorb, "absorb")
    if max(len(weight), len(key)) > 1:
        raise InputError("--data.sample_weight and --data.split_by each take one column.")
    if len(cluster) > 2:
        raise InputError("--data.cluster takes one column or two.")
    group, time = ([], key) if spec.by_time else (key, [])
    dropped = {
        header.names[place]
        for name in header.listed(spec.drop)
        for place in header.places(name, "--data.drop")
    }
    asked_for = [name for name in labels if name in header.on_request]

    def all_but(taken: list[str]) -> list[str]:
        left_out = {*dropped, *taken, *group, *absorbed}
        return [name for name in [*source.every_name(), *asked_for] if name not in left_out]

    formula: Node | None = None
    others: list[str] = []
    if spec.formula is None:
        targets = _spelled(header, spec.target, "target")
        named = _spelled(header, spec.features, "features")
        taken = [*targets, *weight, *(n for n in cluster if n not in named)]  # else fixed effects
        _refuse_two_parts(taken, [*named, *(name for name in labels if name in targets)])
        features = [name for name in named if name not in dropped] if named else all_but(taken)
    else:
        formula = as_spelled(parse_formula(spec.formula), source)
        left, right, *after_bar = formula.parts
        targets, named = left.names(), right.names()
        absorbed = list(dict.fromkeys([*(node.value for node in after_bar), *absorbed]))
        _refuse_two_parts([*targets, *weight, *cluster], [])
        for node in formula.walk():
            if node.kind == "name" and node.value in dropped:
                raise node.mistake("this column is left out by --data.drop.")
            if node.kind == "." and not others:
                others = all_but([*targets, *weight, *cluster])
        features = list(dict.fromkeys([*named, *others]))
    _refuse_two_parts(targets, absorbed)
    for name in features:
        header.place(name, "which other files of the table have")
    if formula is None or features:  # a formula with none has its own message
        check_size(dict.fromkeys(features, 1))
    where = as_spelled(parse_where(spec.where), source) if spec.where else None
    return Roles(
        targets=targets,
        named=named,
        labels=labels,
        weight=weight,
        cluster=cluster,
        absorbed=absorbed,
        group=group,
        time=time,
        features=features,
        formula=formula,
        others=others,
        where=where,
    )


def _refuse_two_parts(taken: list[str], others: list[str]) -> None:
    if twice := [name for name in taken if [*taken, *others].count(name) > 1]:
        raise InputError(f"Column '{twice[0]}' is given two parts to play; check the --data flags.")


def _spelled(header: Header, names: Names, flag: str) -> list[str]:
    spellings = (header.spelling(name, f"--data.{flag}") for name in header.listed(names))
    return list(dict.fromkeys(spellings))


NAME_LIST_OPTIONS = ("target", "features", "drop", "categorical", "absorb", "cluster")
OPTIONS_SETTLED_BY_FIT = (
    "features",
    "drop",
    "categorical",
    "sample_weight",
    "cluster",
    "formula",
    "absorb",
)
