"""Where the data lies in a table, among its titles, labels and totals."""

import dataclasses
import re
from typing import NamedTuple

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.io.field_options import FieldOptions
from mixedstate.io.tables import clues
from mixedstate.io.tables.cells import Cells, Row

# A long table has at most this many columns of coordinates.
_MOST_KEYS = 3
_WORD_OR_DATE = re.compile(r"[^\W\d]{2}|\d+[-/.]\d\d?[-/.]\d+")


@dataclasses.dataclass(frozen=True)
class Layout:
    """The rectangle of the data.

    Attributes:
        headings: The name of every column, the labels' too, or none.
        row_summary: What the column after the data is of each row, if there is one.
        column_summary: What the row below the data is of each column.
        is_long: Whether the labels are coordinates, and the data is one column.
    """

    top: int
    bottom: int
    left: int
    right: int
    headings: Row
    row_summary: clues.Summary | None = None
    column_summary: clues.Summary | None = None
    is_long: bool = False

    @property
    def index(self) -> tuple[slice, slice]:
        """That of the data among all cells."""
        first = self.right - 1 if self.is_long else self.left
        return np.s_[self.top : self.bottom, first : self.right]


def find_layout(cells: Cells, lengths: list[int], options: FieldOptions) -> Layout:
    """The layout of some cells, whose rows had these lengths in the file."""
    top, headings = _find_top(cells, lengths, options.header)
    if top == len(lengths):
        raise DataError("holds a header but no numbers")
    is_filled = cells.text != ""
    right = lengths[top]
    if headings:
        # A spreadsheet may leave empty cells beyond the last heading.
        right = min(right, _filled_length(is_filled[top - 1 :].any(axis=0)))
        headings = headings[:right]
    for row in range(top, len(lengths)):
        if lengths[row] < right or is_filled[row, right:].any():
            raise DataError(
                f"row {row + 1} has {lengths[row]} cells, but the first has {right}"
            )

    bottom = top + _filled_length(is_filled[top:].any(axis=1))
    while len(headings) > 1 and _holds_notes(cells[top:bottom, right - 1]):
        right -= 1
        headings = headings[:right]
    left, is_long = _find_left(cells[top:bottom, :right], headings, options)
    if left == 0:
        # With no labels to end, a last row of empty cells is missing data.
        bottom = len(lengths)
    layout = Layout(top, bottom, left, right, headings)
    if is_long:
        return _choose_column(layout, options.variable)
    return _without_totals(layout, cells, options.totals)


def _filled_length(is_filled: Host) -> int:
    """The length of a line up to its last cell that is not empty."""
    return int(np.flatnonzero(is_filled).max(initial=-1)) + 1


class _Top(NamedTuple):
    row: int
    headings: Row


def _find_top(cells: Cells, lengths: list[int], header: bool | None) -> _Top:
    has_text = np.asarray(cells.is_text.any(axis=1))
    # A title may start with a number, such as a year.
    has_data = cells.is_number[:, 1:].any(axis=1)
    has_data |= cells.is_number.any(axis=1) & ~has_text
    if not has_data.any():
        raise DataError("holds no numbers")
    first = int(has_data.argmax())

    # Rows of labels and gaps come before the first number, so the header is the last
    # row with text beyond the labels.
    labels = _count_text_columns(cells[first:, : lengths[first]])
    is_above = cells.is_text[:first, labels:].any(axis=1)
    is_above |= np.array(lengths[:first]) < lengths[first]
    top = _filled_length(is_above)
    width = _filled_length((cells.text[first:] != "").any(axis=0))
    if top > 0:
        headings = cells.text[top - 1, : lengths[top - 1]].tolist()
        n_names = sum(map(bool, headings))
        # A title has one cell, and a header one for each column but the corner.
        if n_names >= max(width - 1, min(width, 2)):
            # R leaves out the heading of its column of row names.
            corner = [""] if len(headings) == width - 1 else []
            return _Top(top, corner + headings)

    if header is None:
        header = _is_header_beyond_doubt(cells[first:, : lengths[first]])
    if header:
        return _Top(first + 1, cells.text[first, : lengths[first]].tolist())
    # A title that is padded with empty cells looks like a label and a row of gaps.
    if labels:
        top = max(top, _filled_length(has_text[:first]))
    return _Top(top, [])


def _is_header_beyond_doubt(cells: Cells) -> bool:
    """Whether a first row of numbers is a header. Raise if it may be."""
    labels = _count_text_columns(cells[1:])
    has_corner = cells.text[0, 0] == "" or cells.is_text[0, 0]
    skipped = max(labels, int(has_corner))
    row = cells.numbers[0, skipped:]
    below = cells.numbers[1:, skipped:].T
    if len(row) < 2 or not below.size:
        return False
    if cells.text[0, 0] == "" and clues.counts_up(row):
        # This is how pandas writes an array.
        return True
    is_doubtful = len(row) > 2 and clues.counts_up(row)
    is_doubtful |= cells.text[0, 0] == "" and clues.is_ordered(row)
    if is_doubtful or clues.may_be_labels(row, below, _is_heading(cells[:, 0])):
        raise DataError(
            "the numbers in its first row may be labels: say --header or --no-header"
        )
    return False


def _is_heading(column: Cells) -> bool:
    """Whether the first cell of a column is a word above labels of another form."""
    if not column.is_text[0]:
        return False
    has_digit = [any(map(str.isdigit, cell)) for cell in column.text]
    return not has_digit[0] or not any(has_digit[1:])


def _count_text_columns(body: Cells) -> int:
    """How many leading columns hold names. The last column is never one."""
    count = 0
    while count < body.text.shape[1] - 1 and _holds_names(body[:, count]):
        count += 1
    return count


def _holds_names(column: Cells) -> bool:
    """Some names may be numbers. But a flag that repeats among numbers is no name."""
    names = column.text[column.is_text]
    n_numbers = int(column.is_number.sum())
    return len(set(names)) > n_numbers


def _holds_notes(column: Cells) -> bool:
    """Whether it holds only words or dates, unlike "12 mm", "#REF!" or the flag "M"."""
    cells = set(column.text[column.is_text])
    if not cells or column.is_number.any():
        return False
    return all(_WORD_OR_DATE.match(cell) for cell in cells)


def _find_left(body: Cells, headings: Row, options: FieldOptions) -> tuple[int, bool]:
    """How many leading columns are labels, and whether those are a long table's."""
    width = body.text.shape[1]
    left = options.label_columns
    if left is not None and not 0 <= left < width:
        raise DataError(f"--label-columns is {left}, but it has {width} columns")
    if headings:
        counts = range(2, min(_MOST_KEYS + 1, width)) if left is None else [left]
        for count in counts:
            is_chosen = width == count + 1 or options.variable is not None
            if count > 1 and is_chosen and clues.is_grid(body.text[:, :count]):
                return count, True
    if left is not None:
        return left, False

    left = int(bool(headings) and headings[0] == "" and width > 1)
    while left < width - 1:
        columns = body.numbers[:, left:]
        if _holds_names(body[:, left]):
            left += 1
        elif headings and (keys := clues.count_sorted_keys(columns)):
            left += keys
        elif not clues.may_be_labels(columns[:, 0], columns[:, 1:], bool(headings)):
            break
        else:
            name = repr(headings[left]) if headings else str(left + 1)
            raise DataError(
                f"the numbers in column {name} may be labels: say how many leading "
                f"columns are, as with --label-columns {left + 1} or {left}"
            )
    return left, False


def _choose_column(layout: Layout, variable: str | None) -> Layout:
    names = layout.headings[layout.left :]
    if variable is not None and variable not in names:
        raise DataError(f"holds the columns {names}: none is called {variable!r}")
    column = layout.left + (0 if variable is None else names.index(variable))
    return dataclasses.replace(layout, right=column + 1, is_long=True)


def _without_totals(layout: Layout, cells: Cells, totals: bool | None) -> Layout:
    """Leave out a last column or row that sums up the others, if the user agrees."""
    if totals is False:
        return layout
    data = cells[layout.index]
    of_rows = clues.summary_in(
        data.numbers[:, -1],
        data.numbers[:, :-1],
        _unit(data[:, -1]),
        bool(layout.headings),
    )
    of_columns = clues.summary_in(
        data.numbers[-1], data.numbers[:-1].T, _unit(data[-1]), layout.left > 0
    )
    if totals is None and (of_rows or of_columns):
        line = "column" if of_rows else "row"
        names = layout.headings[-1:]
        if not of_rows:
            names = cells.text[layout.bottom - 1, : layout.left][:1].tolist()
        name = f", {names[0]!r}," if names else ""
        raise DataError(
            f"its last {line}{name} sums up the others: say --totals or --no-totals"
        )
    if totals and not of_rows and not of_columns:
        raise DataError("neither its last row nor column is a sum or mean of the rest")
    return dataclasses.replace(
        layout,
        right=layout.right - bool(of_rows),
        bottom=layout.bottom - bool(of_columns),
        row_summary=of_rows,
        column_summary=of_columns,
    )


def _unit(line: Cells) -> float:
    """The step of the last decimal place that is written."""
    cells = set(line.text[line.is_number])
    decimals = [len(cell.replace(",", ".").partition(".")[2]) for cell in cells]
    return float(10.0 ** -max(decimals, default=0))
