"""A field as a grid of cells in a CSV file."""

import csv
import dataclasses
import io
import math
import re
from typing import TypeAlias

import numpy as np
from jaxtyping import Float, Shaped

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.table import inert

Row: TypeAlias = list[str]

# Cells that stand for a missing value.
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "none"}
# Headings of leading columns whose numbers are labels.
_LABEL_HEADINGS = {
    *("date", "time", "timestamp", "year", "month", "day", "hour"),
    *("id", "index", "row"),
}
# Labels of rows and columns that sum up the others.
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?")
# A number such as 1,234, whose mark may be a decimal one or may group thousands.
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# The delimiter is judged from the last lines of the file's start, below any titles.
_SAMPLE_CHARACTERS = 65536
_SAMPLE_LINES = 20


@dataclasses.dataclass
class Sheet:
    """The cells of a CSV file: a grid of numbers, with labels above and to its left.

    Attributes:
        cells: The text of each cell, row by row.
        delimiter: What separates the cells of a row.
        decimal: The decimal mark.
        top: The first row of the grid.
        left: The first column of the grid.
    """

    cells: list[Row]
    delimiter: str = ","
    decimal: str = "."
    top: int = 0
    left: int = 0

    @classmethod
    def parse(cls, text: str, header: bool | None = None) -> "Sheet":
        """Find the grid of numbers, below any titles and beside any column of names.

        Args:
            text: The file's content.
            header: Whether the first full row is labels, for when they are numbers.
        """
        cells, delimiter = _split_cells(text)
        top, has_header = _find_top(cells, header)
        headings = []
        if has_header:
            cells = _drop_padding_columns(cells, cells[top - 1])
            headings = cells[top - 1]
        left = _count_label_columns(cells[top:], headings)
        if left > 0:
            # Each row of the grid has a label, so empty ones at the end are padding.
            while not any(cells[-1]):
                cells.pop()

        sheet = cls(cells, delimiter, top=top, left=left)
        sheet._refuse_summaries()
        sheet.decimal = sheet._find_decimal_mark()
        return sheet

    def _refuse_summaries(self) -> None:
        """Refuse a last row or column of totals, which would pass for sites."""
        last_row = self.cells[-1]
        grid_columns = len(last_row) - self.left
        if grid_columns > 0:
            _refuse_summary("row", last_row[0])
        # A column that is alone in the grid is the data, whatever it is called.
        if grid_columns > 1 and self.top > 0:
            headings = self.cells[self.top - 1]
            _refuse_summary("column", headings[-1])

    def _find_decimal_mark(self) -> str:
        numbers = []
        for row in self.cells[self.top :]:
            numbers += [cell for cell in row[self.left :] if _is_number(cell)]
        with_comma = [cell for cell in numbers if "," in cell]
        with_point = [cell for cell in numbers if "." in cell]

        if with_comma and with_point:
            raise DataError(
                f"mixes decimal marks, as in {with_comma[0]!r} and {with_point[0]!r}; "
                "save it without grouping"
            )
        if with_comma:
            _refuse_possible_grouping(with_comma)
            return ","
        # Where cells are separated by semicolons, points often group thousands.
        if with_point and self.delimiter == ";":
            _refuse_possible_grouping(with_point)
        return "."

    def values(self) -> Float[Host, "rows cols"]:
        """The grid, with NaN for empty cells."""
        body = self.cells[self.top :]
        if not body:
            raise DataError("holds a header but no numbers")
        width = len(body[0])
        grid = np.full((len(body), width - self.left), math.nan)
        for i, row in enumerate(body):
            row_number = self.top + i + 1
            if len(row) != width:
                raise DataError(
                    f"row {row_number} has {len(row)} cells, but the first has {width}"
                )
            for j, cell in enumerate(row[self.left :]):
                if _is_number(cell):
                    grid[i, j] = _to_number(cell)
                elif _is_text(cell):
                    raise DataError(
                        f"row {row_number}, column {self.left + j + 1}: "
                        f"{cell!r} is not a number"
                    )
        return grid

    def labels(self) -> tuple[Row | None, Row | None]:
        """The names of the grid's rows and of its columns, where it has any."""
        body = self.cells[self.top :]
        rows = [row[self.left - 1] for row in body] if self.left else None
        above = self.cells[self.top - 1][self.left :] if self.top else []
        is_header = all(above) and len(above) == len(body[0]) - self.left
        return rows, above if is_header else None

    def text(self, values: Shaped[Host, "rows cols"]) -> str:
        """CSV with these numbers under the same labels."""
        row_labels = [row[: self.left] for row in self.cells[self.top :]]
        if not row_labels:
            row_labels = [[] for _ in values]

        output = io.StringIO()
        writer = csv.writer(output, delimiter=self.delimiter)
        for row in self.cells[: self.top]:
            writer.writerow(_format_labels(row))
        for labels, numbers in zip(row_labels, values, strict=True):
            writer.writerow(_format_labels(labels) + self._format_numbers(numbers))
        return output.getvalue()

    def _format_numbers(self, numbers: Shaped[Host, " cols"]) -> Row:
        return [
            "" if math.isnan(number) else str(number).replace(".", self.decimal)
            for number in numbers
        ]


def _split_cells(text: str) -> tuple[list[Row], str]:
    """The rows of cells in a file's text, and the delimiter between the cells."""
    # Excel may start a file with a line such as "sep=;".
    text = re.sub(r"\A\s*sep=.\s*\n", "", text)
    unquoted = re.sub(r'"[^"]*"', "", text[:_SAMPLE_CHARACTERS])
    sample = unquoted.strip().splitlines()[-_SAMPLE_LINES:]
    delimiter = _find_delimiter(sample)
    if all(_is_space_separated(line) for line in sample):
        text = re.sub(r"(?<=\S) +(?=\S)", ",", text)

    rows = []
    for row in csv.reader(io.StringIO(text), delimiter=delimiter):
        rows.append([cell.strip() for cell in row])
    width = max((len(row) for row in rows), default=0)
    # In a single column an empty line is a missing value. Elsewhere it is spacing.
    if width == 1:
        return [row or [""] for row in rows], delimiter
    return [row for row in rows if any(row) or len(row) > 1], delimiter


def _find_delimiter(lines: list[str]) -> str:
    """The mark that most lines hold. A comma comes last, as it may be a decimal one."""
    for mark in "\t;|":
        if sum(mark in line for line in lines) > len(lines) / 2:
            return mark
    return ","


def _is_space_separated(line: str) -> bool:
    """Whether a line has numbers and no delimiter, as NumPy's `savetxt` writes it."""
    has_delimiter = any(mark in line for mark in "\t;|,")
    return not has_delimiter and _has_number(line.split())


def _find_top(rows: list[Row], header: bool | None) -> tuple[int, bool]:
    """The first row of the grid, and whether the row above it names the columns."""
    first = _first_row_of_numbers(rows)
    top = max((k + 1 for k in range(first) if _has_text(rows[k])), default=0)
    has_text_header = top > 0 and _names_most_columns(rows[top - 1], rows[first:])

    if header:
        if has_text_header and len(rows[top - 1]) == len(rows[first]):
            return top, True
        return first + 1, True

    if header is None and not has_text_header and _looks_like_labels(rows[first]):
        # Only the header that pandas writes is beyond doubt: it leaves the corner
        # empty, and then counts the columns.
        corner, *labels = rows[first]
        if corner or not _counts_up(labels):
            raise DataError(
                "its first row is in order, so it may be a header: "
                "say --header or --no-header"
            )
        return first + 1, True

    return top, has_text_header


def _first_row_of_numbers(rows: list[Row]) -> int:
    for k, row in enumerate(rows):
        # A title may start with a number, such as a year, so one in the first cell
        # counts only if the row has no text.
        if _has_number(row[1:]) or (_has_number(row) and not _has_text(row)):
            return k
    raise DataError("holds no numbers")


def _names_most_columns(row: Row, body: list[Row]) -> bool:
    """Whether a row of text is a header, and not a title that fills a cell or two."""
    columns = max(_filled_width(line) for line in body)
    names = sum(1 for cell in row if cell)
    return names > columns - 2 and names > columns // 2


def _looks_like_labels(row: Row) -> bool:
    """Whether a row counts its columns, or runs in order after an empty corner."""
    if len(row) < 3:
        return False
    corner, *rest = row
    if corner:
        return _counts_up(row)
    if not all(_is_number(cell) for cell in rest):
        return False
    steps = np.diff([_to_number(cell) for cell in rest])
    return bool((steps > 0).all() or (steps < 0).all())


def _counts_up(cells: Row) -> bool:
    """Whether the cells are 0, 1, 2, … or 1, 2, 3, …."""
    counting = [str(k) for k in range(len(cells) + 1)]
    return cells in (counting[:-1], counting[1:])


def _drop_padding_columns(rows: list[Row], headings: Row) -> list[Row]:
    """Drop the empty cells that a spreadsheet leaves beyond the last heading."""
    width = _filled_width(headings)
    return [row if any(row[width:]) else row[:width] for row in rows]


def _filled_width(row: Row) -> int:
    """The length of a row up to its last cell that is not empty."""
    return max((k + 1 for k, cell in enumerate(row) if cell), default=0)


def _count_label_columns(body: list[Row], headings: Row) -> int:
    """How many leading columns hold labels. `headings` is empty if there are none."""
    has_empty_corner = len(headings) > 0 and headings[0] == ""
    left = 1 if has_empty_corner else 0
    # The last column is never taken for labels.
    width = min((len(row) for row in body), default=0)
    while left < width - 1:
        column = [row[left] for row in body]
        heading = headings[left] if left < len(headings) else ""
        only_text = _has_text(column) and not _has_number(column)
        if not only_text and _normalise(heading) not in _LABEL_HEADINGS:
            break
        left += 1
    return left


def _refuse_summary(row_or_column: str, label: str) -> None:
    if _normalise(label).rstrip(":") in _SUMMARIES:
        raise DataError(
            f"its last {row_or_column}, {label!r}, looks like a summary: "
            "delete or rename it"
        )


def _refuse_possible_grouping(numbers: list[str]) -> None:
    if all(_GROUPED.fullmatch(number) for number in numbers):
        raise DataError(
            f"{numbers[0]!r} could be a decimal or a thousand; "
            "save it with '.' and no grouping"
        )


def _normalise(cell: str) -> str:
    """A cell in lower case, with a hyphen for the typographic minus sign."""
    return cell.lower().replace("−", "-")


def _is_number(cell: str) -> bool:
    return _NUMBER.fullmatch(_normalise(cell)) is not None


def _is_text(cell: str) -> bool:
    """Whether a cell is neither missing nor a number."""
    return _normalise(cell) not in _MISSING and not _is_number(cell)


def _has_number(cells: list[str]) -> bool:
    return any(_is_number(cell) for cell in cells)


def _has_text(cells: list[str]) -> bool:
    return any(_is_text(cell) for cell in cells)


def _to_number(cell: str) -> float:
    return float(_normalise(cell).replace(",", "."))


def _format_labels(cells: Row) -> Row:
    """Labels that a spreadsheet will not run as formulas. Numbers stay as they are."""
    return [cell if _is_number(cell) else str(inert(cell)) for cell in cells]
