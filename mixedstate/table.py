"""Plain tables, which give models and results their text, HTML and CSV forms."""

import csv
import dataclasses
import html
import io
from collections.abc import Sequence
from typing import Any

import numpy as np

_SHOWN_ROWS = 60


@dataclasses.dataclass(frozen=True, repr=False)
class Table:
    """Named columns of equal length. `pandas.DataFrame(table.columns)` makes a data frame."""

    columns: dict[str, Sequence[Any]]
    title: str = ""
    notes: Sequence[str] = ()

    def rows(self) -> list[dict[str, Any]]:
        """One dictionary for each row."""
        return [dict(zip(self.columns, row)) for row in zip(*self.columns.values())]

    def to_csv(self) -> str:
        """CSV text. A cell that a spreadsheet would run as a formula gets a leading apostrophe."""
        text = io.StringIO()
        rows = [self.columns, *zip(*self.columns.values())]
        csv.writer(text).writerows([inert(cell) for cell in row] for row in rows)
        return text.getvalue()

    def _cells(self) -> list[list[str]]:
        rows = [list(map(_text, row)) for row in zip(*self.columns.values())]
        if len(rows) > _SHOWN_ROWS:
            rows[_SHOWN_ROWS // 2 : -_SHOWN_ROWS // 2] = [["…"] * len(self.columns)]
        return [list(map(_text, self.columns)), *rows]

    def __repr__(self) -> str:
        cells = self._cells()
        widths = [max(map(len, column)) for column in zip(*cells)]
        numeric = [
            any(isinstance(v, int | float | np.number) for v in c)
            for c in self.columns.values()
        ]
        lines = [
            "  ".join(
                c.rjust(w) if right else c.ljust(w)
                for c, w, right in zip(row, widths, numeric)
            ).rstrip()
            for row in cells
        ]
        return "\n".join(
            filter(None, [_text(self.title), *lines, *map(_text, self.notes)])
        )

    def _repr_html_(self) -> str:
        def row(tag: str, cells: list[str]) -> str:
            return (
                "<tr>"
                + "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in cells)
                + "</tr>"
            )

        header, *body = self._cells()
        rows = row("th", header) + "".join(row("td", cells) for cells in body)
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)
        return (
            f"<table><caption>{html.escape(self.title)}</caption>{rows}</table>{notes}"
        )


class Tabular:
    """Shows an object as its table, in a terminal and in a notebook."""

    def to_table(self) -> Table:
        """The object as a table."""
        raise NotImplementedError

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
    return (
        f"{np.size(value):,} in [{np.min(value):.3g}, {np.max(value):.3g}]"
        if np.size(value)
        else "none"
    )


def _text(cell: Any) -> str:
    if isinstance(cell, float | np.floating):
        return f"{cell:.5g}"
    # Escape control characters, so that a name can neither break a row nor command the terminal.
    return (
        ""
        if cell is None
        else "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(cell))
    )


def inert(cell: Any) -> Any:
    """A cell that a spreadsheet will not run as a formula."""
    return (
        f"'{cell}"
        if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        else cell
    )
