"""Column names, as users type them and as files spell them."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import pandas as pd

from lit_linreg.errors import InputError, listing

Names = str | int | Sequence[str | int] | None
_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|rownames")


def tidy(text: str) -> str:
    """Without the differences that cannot be seen: outer and no-break spaces, Unicode forms."""
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(" \t\r\n\0\ufeff\u200b")


def fold(name: str) -> str:
    return re.sub(r"[\s_]+", " ", tidy(name).casefold())


def header_key(name: str) -> str:
    """Folded, and without the # that NumPy puts before a header."""
    return re.sub(r"^# ?(?=\S)", "", fold(name))


def unnamed(name: str) -> bool:
    """The row index that R or pandas saved, or a column with no header."""
    return bool(_UNNAMED.fullmatch(name))


def name_list(names: Names, header: Sequence[str] = ()) -> list[str]:
    """`a`, `a,b`, `[a,b]` or a list. A name in `header` is whole, commas and brackets included."""
    if names is None:
        return []
    if isinstance(names, pd.Series) and pd.api.types.is_numeric_dtype(names):
        raise InputError("A table's options take the names of its columns, and not their values.")
    if not isinstance(names, str | int) and len(names) == 1:
        (names,) = names
    if isinstance(names, str | int):
        text = str(names).strip()
        if fold(text) in map(fold, header):
            return [text]
        inside = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return [name.strip().strip("'\"") for name in inside.split(",") if name.strip()]
    return [str(name) for name in names]


class Header:
    """A file's column names. The exact spelling wins; failing that, case and spaces are ignored."""

    def __init__(
        self,
        file: str,
        names: Sequence[str],
        on_request: Collection[str] = (),
        lists: Mapping[str, list[str]] | None = None,
    ) -> None:
        self.file = file
        self.names = list(names)
        self.on_request = set(on_request)  # not features unless named, as a frame's index
        self.lists = dict(lists or {})  # the columns that each column of lists is spread over
        self._folded: dict[str, list[int]] = defaultdict(list)
        for place, name in enumerate(names):
            self._folded[header_key(name)].append(place)

    def matches(self, name: str) -> list[int]:
        alike = self._folded.get(header_key(name), [])
        exact = [place for place in alike if self.names[place] == tidy(name)]
        folded = [place for place in alike if fold(self.names[place]) == fold(name)]
        return exact or folded or alike

    def listed(self, names: Names) -> list[str]:
        """The names in an option. A column of lists stands for all of its entries."""
        lists = {fold(name): entries for name, entries in self.lists.items()}
        given = name_list(names, [*self.names, *self.lists])
        return [entry for name in given for entry in lists.get(fold(name), [name])]

    def places(self, name: str, purpose: str) -> list[int]:
        """Where `name` is, at least once. `purpose` says who asks, for the error."""
        if found := self.matches(name):
            return found
        near = difflib.get_close_matches(fold(name), list(self._folded), n=1)
        hint = f" Did you mean '{self.names[self._folded[near[0]][0]]}'?" if near else ""
        if len(self.names) == 1:
            hint += " It has one column only: see --data.separator."
        raise InputError(
            f"{self.file} has no column '{name}' ({purpose}).{hint} "
            f"Its columns: {listing(filter(None, self.names), 20)}."
        )

    def place(self, name: str, purpose: str) -> int:
        found = self.places(name, purpose)
        if len(found) > 1:
            raise InputError(
                f"{self.file}: the header '{name}' is repeated, in columns "
                f"{listing(str(place + 1) for place in found)}. Rename or delete all but one."
            )
        return found[0]

    def spelling(self, name: str, purpose: str) -> str:
        return self.names[self.place(name, purpose)]
