"""Plain tables, which give models and results their text, HTML and CSV forms."""

import csv
import dataclasses
import html
import io
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from mixedstate.arrays import AnyArray

if TYPE_CHECKING:
    import pandas

Column: TypeAlias = Sequence[Any] | AnyArray

_SHOWN_ROWS = 60
"""A longer table is shown without its middle rows."""
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
"""A spreadsheet runs a cell that starts with one of these."""


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Named columns of equal length."""

    columns: dict[str, Column]
    title: str = ""
    notes: Sequence[str] = ()

    def rows(self) -> list[dict[str, Any]]:
        """One dictionary for each row."""
        return [dict(zip(self.columns, row)) for row in zip(*self.columns.values())]

    def to_dataframe(self) -> "pandas.DataFrame":
        """A pandas data frame, indexed by the first column."""
        import pandas

        columns = {name: list(cells) for name, cells in self.columns.items()}
        return pandas.DataFrame(columns).set_index(next(iter(columns)))

    def to_csv(self) -> str:
        """CSV text, with an apostrophe before any cell that would run as a formula."""
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(map(inert, self.columns))
        for row in zip(*self.columns.values()):
            writer.writerow(map(inert, row))
        return text.getvalue()

    def _cells(self) -> list[list[str]]:
        """The text of the header, and of the rows that are shown."""
        header = list(map(_text, self.columns))
        rows = [list(map(_text, row)) for row in zip(*self.columns.values())]
        if len(rows) > _SHOWN_ROWS:
            half = _SHOWN_ROWS // 2
            rows = [*rows[:half], ["…"] * len(header), *rows[-half:]]
        return [header, *rows]

    def __repr__(self) -> str:
        aligned = []
        for column, cells in zip(self.columns.values(), zip(*self._cells())):
            width = max(map(len, cells))
            if any(isinstance(value, int | float | np.number) for value in column):
                aligned.append([cell.rjust(width) for cell in cells])
            else:
                aligned.append([cell.ljust(width) for cell in cells])
        rows = ["  ".join(row).rstrip() for row in zip(*aligned)]
        lines = [_text(self.title), *rows, *map(_text, self.notes)]
        return "\n".join(line for line in lines if line)

    def _repr_html_(self) -> str:
        header, *body = self._cells()
        caption = _elements("caption", [self.title])
        rows = [f"<tr>{_elements('th', header)}</tr>"]
        rows += [f"<tr>{_elements('td', cells)}</tr>" for cells in body]
        return f"<table>{caption}{''.join(rows)}</table>{_elements('p', self.notes)}"


class Tabular:
    """Shows an object as its table, in a terminal and in a notebook."""

    def to_table(self) -> Table:
        """The object as a table."""
        raise NotImplementedError

    def to_dataframe(self) -> "pandas.DataFrame":
        """That table as a pandas data frame."""
        return self.to_table().to_dataframe()

    def __repr__(self) -> str:
        return repr(self.to_table())

    def _repr_html_(self) -> str:
        return self.to_table()._repr_html_()


def describe(value: Any) -> float | str:
    """A parameter as one cell: a number, or the size and range of an array."""
    if value is None:
        return "unset"
    if not isinstance(value, float | np.ndarray | np.number):
        return f"array{np.shape(value)}"
    if np.ndim(value) == 0:
        return float(value)
    if np.size(value) == 0:
        return "none"
    return f"{np.size(value):,} in [{np.min(value):.3g}, {np.max(value):.3g}]"


def inert(cell: object) -> object:
    """A cell that a spreadsheet will not run as a formula."""
    if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS):
        return f"'{cell}"
    return cell


def _text(cell: object) -> str:
    if cell is None:
        return ""
    if isinstance(cell, float | np.floating):
        return f"{cell:.5g}"
    return "".join(map(_printable, str(cell)))


def _printable(character: str) -> str:
    """Escape a control character, which could break a row or command the terminal."""
    if character.isprintable():
        return character
    return repr(character)[1:-1]


def _elements(tag: str, texts: Iterable[str]) -> str:
    """One HTML element for each text."""
    return "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts)
