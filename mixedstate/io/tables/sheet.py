"""A field in a table, and the same table with other values."""

import dataclasses
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped

from mixedstate.arrays import Host, first_index
from mixedstate.errors import DataError
from mixedstate.io.axes import time_then_space
from mixedstate.io.field_options import FieldOptions
from mixedstate.io.tables.cells import Cells, Dialect, Row, read_text
from mixedstate.io.tables.layout import Layout, find_layout
from mixedstate.names import Names


@dataclasses.dataclass(frozen=True)
class Sheet:
    """A table: its rows as they were written, their cells, and where the data lies."""

    rows: list[Row]
    cells: Cells
    layout: Layout
    dialect: Dialect

    @classmethod
    def read(cls, file: Path, options: FieldOptions) -> "Sheet":
        """Read a file, or refuse it if its data is not beyond doubt."""
        rows, dialect = read_text(file)
        if not rows:
            raise DataError("holds no numbers")
        cells = Cells.of(rows)
        # Infinite or huge numbers may overflow in the tests for labels and totals.
        with np.errstate(all="ignore"):
            layout = find_layout(cells, list(map(len, rows)), options)
        is_data = np.zeros(cells.text.shape, bool)
        is_data[layout.index] = True
        if (cells.is_text & is_data).any():
            row, col = first_index(cells.is_text & is_data)
            raise DataError(
                f"row {row + 1}, column {col + 1}: "
                f"{cells.text[row, col]!r} is not a number"
            )
        decimal = cells[layout.index].decimal_mark(dialect.delimiter)
        return cls(rows, cells, layout, dataclasses.replace(dialect, decimal=decimal))

    def values(self) -> Float[Host, "..."]:
        """The field, with NaN for its gaps."""
        numbers = self.cells.numbers[self.layout.index]
        if not self.layout.is_long:
            return numbers
        places, _ = self._coordinates()
        field = np.full(places.max(axis=1) + 1, np.nan)
        field[tuple(places)] = numbers[:, 0]
        return field

    def with_sites(self, ids: Names) -> pd.DataFrame:
        """The field with the labels that name its sites, for a graph that has these."""
        layout = self.layout
        rows: Row | None = None
        columns = layout.headings[layout.left : layout.right] or None
        if layout.is_long:
            rows, columns = self._coordinates()[1][-2:]
        elif layout.left:
            rows = self._labels().text[:, -1].tolist()
        if rows is not None and Names(rows).has_members_of(ids):
            return pd.DataFrame(self.values(), index=rows)
        return pd.DataFrame(self.values(), columns=columns)

    def _labels(self) -> Cells:
        return self.cells[self.layout.top : self.layout.bottom, : self.layout.left]

    def _axes(self) -> list[int]:
        """The column of each axis of a long table's field."""
        return time_then_space(self.layout.headings[: self.layout.left])

    def _coordinates(self) -> tuple[Int[Host, "axes rows"], list[Row]]:
        """Each row's place in a long table's field, and the labels along each axis."""
        ranked = [_ranked(self._labels()[:, column]) for column in self._axes()]
        return np.array([ranks for ranks, _ in ranked]), [own for _, own in ranked]

    def rows_with(self, values: Shaped[Host, "..."], dialect: Dialect) -> list[Row]:
        """The rows with other values. Labels and unchanged cells stay as they were."""
        expected = self.values().shape
        if values.shape != expected:
            raise DataError(
                f"the values have shape {values.shape}, but the table has {expected}"
            )
        layout = self.layout
        rows = [list(row) for row in self.rows]
        first = layout.index[1].start
        if layout.is_long:
            rows[layout.bottom : layout.bottom] = self._absent_rows(values, dialect)
            values = values[tuple(self._coordinates()[0])][:, None]
        values = _with_totals(values, layout)

        n_rows, n_cols = values.shape
        old = self.cells.numbers[layout.top :, first:][:n_rows, :n_cols]
        is_new = (values != old) | (dialect.decimal != self.dialect.decimal)
        for row, col in np.argwhere(is_new).tolist():
            rows[layout.top + row][first + col] = dialect.cell(values[row, col])
        return rows

    def _absent_rows(self, values: Shaped[Host, "..."], dialect: Dialect) -> list[Row]:
        """Rows for the values that a long table had none for."""
        places, labels = self._coordinates()
        is_absent = ~np.isnan(values)
        is_absent[tuple(places)] = False
        axes = self._axes()
        rows = []
        for place in np.argwhere(is_absent).tolist():
            row = [""] * len(self.rows[self.layout.top])
            for column, own, position in zip(axes, labels, place):
                row[column] = own[position]
            row[self.layout.right - 1] = dialect.cell(values[tuple(place)])
            rows.append(row)
        return rows


def _ranked(column: Cells) -> tuple[Int[Host, " rows"], Row]:
    """Each cell's place among a column's distinct labels, and those in order.

    They stay in the order in which they first come, unless they are numbers or dates
    that come shuffled.
    """
    codes, labels = pd.factorize(column.text)
    _, firsts = np.unique(codes, return_index=True)
    keys = pd.Index(column.numbers[firsts])
    if keys.hasnans:
        keys = pd.to_datetime(labels, format="ISO8601", errors="coerce", utc=True)
    order = np.arange(len(labels))
    if not keys.hasnans:
        # Gaps may move a label's first row, but not the direction of most steps.
        falls = np.mean(keys[1:] < keys[:-1]) > 0.8
        order = keys.argsort()[::-1] if falls else keys.argsort()
    return np.argsort(order)[codes], labels[order].tolist()


def _with_totals(values: Shaped[Host, "_ _"], layout: Layout) -> Shaped[Host, "_ _"]:
    if layout.row_summary is not None:
        values = np.column_stack([values, layout.row_summary(values, axis=1)])
    if layout.column_summary is not None:
        values = np.vstack([values, layout.column_summary(values, axis=0)])
    return values
