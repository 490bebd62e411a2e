"""Where a table starts in a grid of cells, as in a text file or a sheet, and its names."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from lit_linreg.errors import counted
from lit_linreg.tables.formats.part import Layout, cell_text
from lit_linreg.tables.names import header_key, name_list, tidy

TOP_LINES = 200  # the header is looked for among these
MOST_HEADER_LINES = 4  # of names that are wrapped in their cells
SPACES = " "  # as a separator, any run of spaces and tabs
COMMENT = re.compile(r"\s*#(?:[\s#]|$)")
NUMERIC = re.compile(r"[-+]?(?=.*\d)[\d.,]+([eE][-+]?\d+)?")
_NOT_A_NAME = re.compile(r"\W*(\d.*)?|n/?an?|null|none", re.IGNORECASE)


class Line(NamedTuple):
    """A row of the grid."""

    number: int  # where it starts, as an editor counts
    cells: list[Any]
    texts: Sequence[str] = ()  # in a text file, the lines that it was parsed from

    @property
    def end(self) -> int:
        return self.number + max(len(self.texts), 1) - 1

    @property
    def looks_like_comment(self) -> bool:
        """`#N/A` and `#1` start rows of data, so a # alone is not enough."""
        if not self.texts:
            return False
        lone_cell = len(self.cells) == 1 and self.texts[0].startswith("#")
        return lone_cell or bool(COMMENT.match(self.texts[0]))


@dataclass(frozen=True)
class Top:
    """A guess at where the table starts."""

    names: list[str]
    header: Line | None  # None where the names are those of --data.columns
    above: int  # lines above the data
    rows: list[Line]  # the first rows of data
    found: int  # how many of the expected names it has
    problem: str = ""  # why the file cannot be read this way
    passed_over: int = 0  # titles and headers above the data, where --data.columns has the names

    @property
    def agreement(self) -> float:
        """The share of the rows that are as wide as the header."""
        alike = sum(len(row.cells) == len(self.names) for row in self.rows)
        return alike / len(self.rows) if self.rows else 1


def is_blank(cells: Sequence[Any]) -> bool:
    return all(isinstance(cell, str) and not cell.strip() for cell in cells)


def find_top(lines: Iterable[Line], layout: Layout, separator: str | None = None) -> Top | None:
    filled = [
        line._replace(cells=[tidy(cell_text(cell)) for cell in line.cells])
        for line in lines
        if not is_blank(line.cells)
    ]
    if not filled:
        return None
    uncommented = [line for line in filled if not line.looks_like_comment] or filled
    usual = Counter(len(line.cells) for line in uncommented).most_common(1)[0][0]
    own = _own_header(filled, usual, layout, separator)
    if layout.columns is None:
        return own
    given = [tidy(name) for name in name_list(layout.columns)]
    if layout.skip_rows is not None:
        top = _named_by_option(uncommented, given, layout)
        return replace(top, passed_over=layout.skip_rows if layout.for_model else 0)
    own_keys = list(map(header_key, own.names))
    needed = name_list(layout.expected, own.names) if layout.for_model else given
    moved = [
        name
        for place, name in enumerate(given)
        if header_key(name) in own_keys and own_keys[place : place + 1] != [header_key(name)]
    ]
    if own.found and moved and not layout.for_model and not _has_number(own.names):
        problem = (
            f"has '{moved[0]}' in another place on line {own.above} than --data.columns has. To "
            "choose columns, use --data.features; to rename them, add --data.skip_rows "
            f"{own.above}."
        )
        return replace(own, problem=problem)
    if own.found and set(map(header_key, needed)) <= set(own_keys):
        return own
    return _named_by_option(uncommented, given, layout)


def _words(names: list[str]) -> int:
    return sum(bool(name) and not NUMERIC.fullmatch(name) for name in names)


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMERIC.fullmatch, cells))


def _own_header(filled: list[Line], usual: int, layout: Layout, separator: str | None) -> Top:
    """The line with the expected names; if there is none, the first that is as wide as most."""

    def found(line: Line) -> int:
        wanted = set(map(header_key, name_list(layout.expected, line.cells)))
        could_be_data = not _words(line.cells) and line.number != filled[0].number
        if could_be_data and any(map(NUMERIC.fullmatch, wanted)):
            return 0
        return len(wanted & set(map(header_key, line.cells)))

    lines = []
    for line, following in zip(filled, [*filled[1:], None], strict=True):
        if not line.looks_like_comment or (len(line.cells) == usual and separator != SPACES):
            lines.append(line)
        elif following is None or not following.looks_like_comment:  # where NumPy has its header
            bare = line._replace(cells=line.cells[-usual:])
            if len(line.cells) - usual in (0, 1) and separator == SPACES and found(bare):
                lines.append(bare)
    lines = lines or filled
    most = max(sum(map(bool, line.cells)) for line in lines)

    def merit(line: Line) -> tuple[int, ...]:
        names = found(line)
        full = 2 * sum(map(bool, line.cells)) > most  # a title fills few cells
        return (names, len(line.cells) == usual, full, _words(line.cells) if names else 0)

    header = max(lines, key=merit) if layout.skip_rows is None else lines[0]
    rows = [line for line in lines if line.number > header.number]
    names = list(header.cells)
    if rows and re.fullmatch(r"# \S+", names[0]) and not _words(rows[0].cells):
        names[0] = names[0].removeprefix("# ")
    if _has_row_names(rows, len(names), separator):
        names.insert(0, "")
    top = Top(names, header, header.end, rows, found(header))
    quoted = [line for line in lines if len(line.texts) > 1 and line.number <= header.number]
    if quoted and not top.found and len(quoted[0].texts) > MOST_HEADER_LINES:
        problem = (
            f"has a quote on line {quoted[0].number} that is not closed there, and may hide the "
            "header. Remove it, or pass over the lines above the header with --data.skip_rows."
        )
        return replace(top, problem=problem)
    if top.found or 2 * _words(names) > sum(map(bool, names)):
        return top
    problem = (
        f"seems to have no header: line {header.number} holds data ({', '.join(names[:4])}...). "
        f"Name its {counted(len(names), 'column')} in order with --data.columns a,b,c."
    )
    if layout.skip_rows is not None:
        problem += " Or check --data.skip_rows, which counts the lines above the header."
    return replace(top, problem=problem)


def _has_row_names(rows: list[Line], width: int, separator: str | None) -> bool:
    """R's write.table starts each row with its name, and gives that column no header cell."""
    if separator is None or any(len(row.cells) != width + 1 for row in rows):
        return False
    firsts = [row.cells[0] for row in rows]
    if len(set(firsts)) < len(firsts) or not any(row.cells[-1] for row in rows):
        return False
    if all(row.texts[0].startswith('"') for row in rows):
        return True
    if separator == ",":  # a comma inside a number makes such rows too
        return False
    numbered = firsts == [str(number + 1) for number in range(len(rows))]
    return numbered or _words(firsts) == len(firsts)


def _named_by_option(lines: list[Line], names: list[str], layout: Layout) -> Top:
    """The data start at the first line that fits the names and is no title or header."""

    def fits(line: Line) -> bool:
        return len(line.cells) >= len(names) and not any(line.cells[len(names) :])

    def is_title(line: Line) -> bool:
        return 2 * sum(map(bool, line.cells)) <= len(names) and not _has_number(line.cells)

    if 2 * sum(map(fits, lines)) < len(lines):
        usual = Counter(len(line.cells) for line in lines).most_common(1)[0][0]
        problem = f"has {counted(usual, 'column')}, but --data.columns names {len(names)}."
        return Top(lines[-1].cells, None, 0, lines, found=0, problem=problem)
    rows = lines
    if layout.skip_rows is None:
        start = next((n for n, line in enumerate(lines) if fits(line) and not is_title(line)), 0)
        rows = lines[start:]
        if len(rows) > 1 and _is_header(rows[0].cells, rows[1].cells):
            rows = rows[1:]
    return Top(names, None, rows[0].number - 1, rows, found=1, passed_over=len(lines) - len(rows))


def _is_header(cells: list[str], below: list[str]) -> bool:
    """Whether there are only names here, and one stands above a number."""
    names = [cell for cell in cells if cell]
    above_number = any(cell and NUMERIC.fullmatch(n) for cell, n in zip(cells, below, strict=False))
    return above_number and not any(map(_NOT_A_NAME.fullmatch, names))
