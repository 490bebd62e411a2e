"""Column names: matching the names that users type with the names that a file has."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import pandas as pd

from lit_linreg.errors import InputError, listing

# The value of an option that names columns. `name_list` turns it into a list of strings.
Names = str | int | Sequence[str | int] | None

# The search for a header asks for the key of each cell many times, so recent keys are cached.
CACHED_KEYS = 2**12

_UNNAMED = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__|rownames")


class WideVector(NamedTuple):
    """A column of vectors that are too long to be expanded into a column for each entry.

    Attributes:
        width: The length of the vectors.
        entry_name: The pattern of the entries' names, in which the last {} stands for the index.
        is_sparse: Whether only some entries are stored.
        entries: About how many entries are stored for each row.
    """

    width: int
    entry_name: str
    is_sparse: bool
    entries: float


class Header:
    """A file's column names, which can be looked up without regard to case and spacing.

    Attributes:
        file: What messages call the file.
        names: The column names in order. A name may be empty or repeated.
        on_request: Columns that are used only if the user names them, such as a DataFrame's index.
        lists: For each column of lists, the columns that it was expanded to: `e[0]`, `e[1]`, ...
        coded: For each column that has `Chunk.codes`, whether arithmetic may use them. It may not
            if the column's labels are other numbers, which the user may mean instead.
        vectors: The columns that are read as `Chunk.vectors`.
        aliases: Further names by which columns can be read, each with the name of its column.
    """

    def __init__(
        self,
        file: str,
        names: Sequence[str],
        on_request: Collection[str] = (),
        lists: Mapping[str, list[str]] | None = None,
        coded: Mapping[str, bool] | None = None,
        vectors: Mapping[str, WideVector] | None = None,
    ) -> None:
        self.file = file
        self.names = list(names)
        self.on_request = set(on_request)
        self.lists = dict(lists or {})
        self._entries_by_key = {name_key(name): entries for name, entries in self.lists.items()}
        self.coded = dict(coded or {})
        self.vectors = dict(vectors or {})
        self.aliases: dict[str, str] = {}
        self._positions_by_key: dict[str, list[int]] = defaultdict(list)
        for position, name in enumerate(names):
            self._positions_by_key[header_key(name)].append(position)

    def matches(self, name: str) -> list[int]:
        """Return the positions of the columns that match `name` best, or [] if none does.

        The exact spelling is best. Next comes a name with the same `name_key`, and last a name that
        matches only once a leading # is ignored.
        """
        name = self.aliases.get(name, name)
        similar = self._positions_by_key.get(header_key(name), [])
        exact = [at for at in similar if self.names[at] == tidy(name)]
        same_key = [at for at in similar if name_key(self.names[at]) == name_key(name)]
        return exact or same_key or similar

    def positions(self, name: str, purpose: str) -> list[int]:
        """Return the positions of the columns that match `name`, or raise if there is none.

        The `InputError` suggests a similar name, and quotes `purpose` as the reason why the column
        is needed. That is usually a flag, such as "--data.target".
        """
        if found := self.matches(name):
            return found
        if entries := self._entries_by_key.get(name_key(name)):
            raise InputError(
                f"{self.file}: '{name}' ({purpose}) holds vectors, but a single column is needed. "
                f"Name one of its entries, such as {entries[0]}. In a formula, put it in backticks."
            )
        hint = ""
        for key in difflib.get_close_matches(name_key(name), list(self._positions_by_key), n=1):
            hint = f" Did you mean '{self.names[self._positions_by_key[key][0]]}'?"
        if len(self.names) == 1:
            hint += " The file was read as a single column, so check --data.separator."
        raise InputError(
            f"{self.file} has no column '{name}' ({purpose}).{hint} "
            f"Its columns: {listing(filter(None, self.names), 20)}."
        )

    def position(self, name: str, purpose: str) -> int:
        """Return the position of the column `name`, or raise if it is absent or repeated.

        `purpose` tells the user why an absent column is needed, as in "--data.target".
        """
        found = self.positions(name, purpose)
        if len(found) > 1:
            raise InputError(
                f"{self.file}: the header '{name}' is repeated, in columns "
                f"{listing(str(position + 1) for position in found)}. Rename or delete all but one."
            )
        return found[0]

    def spelling(self, name: str, purpose: str) -> str:
        """Return the file's own spelling of the column `name`. It raises as `position` does."""
        return self.names[self.position(name, purpose)]

    def expand(self, names: Names) -> list[str]:
        """Return the names that an option lists, with a column of lists replaced by its entries."""
        given = name_list(names, [*self.names, *self.lists])
        return [
            entry for name in given for entry in self._entries_by_key.get(name_key(name), [name])
        ]


def name_list(names: Names, header: Sequence[str] = ()) -> list[str]:
    """Return an option's value as a list of names. It may be "a", "a,b", "[a,b]", a list or None.

    Text that matches a name in `header` is taken as one name, even if it has commas or brackets.
    """
    if names is None:
        return []
    if isinstance(names, pd.Series) and pd.api.types.is_numeric_dtype(names):
        raise InputError(
            "With a table, give the names of columns in the options, not their values."
        )
    if not isinstance(names, str | int) and len(names) == 1:
        (names,) = names
    if not isinstance(names, str | int):
        return [str(name) for name in names]
    text = str(names).strip()
    if name_key(text) in map(name_key, header):
        return [text]
    inside = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    return [name.strip().strip("'\"") for name in inside.split(",") if name.strip()]


def tidy(text: str) -> str:
    """Return `text` without the differences that a person cannot see.

    The text is put in Unicode's form NFC, no-break spaces become plain spaces, and spaces and
    zero-width characters are stripped from both ends.
    """
    return unicodedata.normalize("NFC", text).replace("\xa0", " ").strip(" \t\r\n\0\ufeff\u200b")


@lru_cache(maxsize=CACHED_KEYS)
def name_key(name: str) -> str:
    """Return the form in which names are compared, so that "Sale_Price" equals "sale price"."""
    return re.sub(r"[\s_]+", " ", tidy(name).casefold())


@lru_cache(maxsize=CACHED_KEYS)
def header_key(name: str) -> str:
    """Return a name's `name_key`, without the # that `numpy.savetxt` puts before a header."""
    return re.sub(r"^# ?(?=\S)", "", name_key(name))


def is_unnamed(name: str) -> bool:
    """Return whether a column name is empty, or is one that R or pandas gives to a saved index."""
    return bool(_UNNAMED.fullmatch(name))
