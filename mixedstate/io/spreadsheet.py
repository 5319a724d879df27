"""A field as a grid of cells in a CSV file."""

import csv
import dataclasses
import io
import math
import re

import numpy as np

from mixedstate.arrays import Host
from mixedstate.errors import DataError
from mixedstate.table import inert

_MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "none"}
_KEYS = {
    "date",
    "time",
    "timestamp",
    "year",
    "month",
    "day",
    "hour",
    "id",
    "index",
    "row",
}
_SUMMARIES = {"total", "totals", "grand total", "sum", "mean", "average"}
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|[+-]?inf(inity)?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


@dataclasses.dataclass
class Sheet:
    """The cells of a CSV file. The numbers start at row `top` and column `left`; the rest are labels."""

    cells: list[list[str]]
    delimiter: str = ","
    decimal: str = "."
    top: int = 0
    left: int = 0

    @classmethod
    def parse(cls, text: str, header: bool | None = None) -> "Sheet":
        """Find the grid of numbers, below any titles and header and beside any column of names.

        Args:
            text: The file's content.
            header: Whether the first full row is labels, for when they look like numbers.
        """
        text = re.sub(r"\A\s*sep=.\s*\n", "", text)
        unquoted = re.sub(r'"[^"]*"', "", text[:65536]).strip().splitlines()[-20:]
        delimiter = next(
            (
                d
                for d in "\t;|"
                if 2 * sum(d in line for line in unquoted) > len(unquoted)
            ),
            ",",
        )
        if not any(mark in line for line in unquoted for mark in "\t;|,") and all(
            _has_number(r.split()) for r in unquoted
        ):
            text = re.sub(r"(?<=\S) +(?=\S)", ",", text)  # as NumPy's savetxt writes it
        rows = [
            [cell.strip() for cell in row]
            for row in csv.reader(io.StringIO(text), delimiter=delimiter)
        ]
        width = max((len(row) for row in rows), default=0)
        # In a single column an empty line is a missing value; elsewhere it is only spacing.
        sheet = cls(
            [row or [""] for row in rows if any(row) or len(row) > 1 or width == 1],
            delimiter,
        )
        sheet._find_labels(header)
        sheet._trim()
        sheet._find_decimal()
        return sheet

    def _find_labels(self, header: bool | None) -> None:
        rows = self.cells
        numeric = [
            _has_number(row[1:]) or (_has_number(row) and not _has_text(row))
            for row in rows
        ]
        if not any(numeric):
            raise DataError("holds no numbers")
        first = numeric.index(True)
        self.top = max((k + 1 for k in range(first) if _has_text(rows[k])), default=0)
        # A header names most of the columns, whereas a title fills a cell or two.
        filled = max(
            k + 1 for row in rows[first:] for k, cell in enumerate(row) if cell
        )
        named = self.top > 0 and sum(map(bool, rows[self.top - 1])) > max(
            filled - 2, filled // 2, filled > 1
        )
        if header and not (named and len(rows[self.top - 1]) == len(rows[first])):
            self.top, named = first + 1, True
        elif header is None and not named and _like_labels(rows[first]):
            if rows[first][0] or not _counts(rows[first][1:]):
                raise DataError(
                    "its first row is in order, so it may be a header: say --header or --no-header"
                )
            self.top, named = first + 1, True  # pandas numbers its columns so
        if named:  # a header ends where its names do; cells past that are a spreadsheet's padding
            width = max(k + 1 for k, cell in enumerate(rows[self.top - 1]) if cell)
            self.cells = rows = [
                row if any(row[width:]) else row[:width] for row in rows
            ]
        body, self.left = rows[self.top :], int(named and not rows[self.top - 1][0])
        while body and all(len(row) > self.left + 1 for row in body):
            column = [row[self.left] for row in body]
            key = named and any(
                _plain(name) in _KEYS
                for name in rows[self.top - 1][self.left : self.left + 1]
            )
            if not key and (_has_number(column) or not _has_text(column)):
                break
            self.left += 1

    def _trim(self) -> None:
        """Drop the padding under labelled rows, and refuse totals, which would pass for sites."""
        while self.left and not any(self.cells[-1]):
            self.cells.pop()
        ends = {
            "row": self.cells[-1][:1],
            "column": self.cells[self.top - 1][-1:] if self.top else [],
        }
        for line, labels in ends.items():
            for label in labels:
                if _plain(label).rstrip(":") in _SUMMARIES and len(
                    self.cells[-1]
                ) > self.left + (line == "column"):
                    raise DataError(
                        f"its last {line}, {label!r}, looks like a summary: delete or rename it"
                    )

    def _find_decimal(self) -> None:
        cells = [
            cell
            for row in self.cells[self.top :]
            for cell in row[self.left :]
            if _has_number([cell])
        ]
        commas, points = ([cell for cell in cells if mark in cell] for mark in ",.")
        if commas and points:
            raise DataError(
                f"mixes decimal marks, as in {commas[0]!r} and {points[0]!r}; save it without grouping"
            )
        marked = commas or (points if self.delimiter == ";" else [])
        if marked and all(map(_GROUPED.fullmatch, marked)):
            raise DataError(
                f"{marked[0]!r} could be a decimal or a thousand; save it with '.' and no grouping"
            )
        self.decimal = "," if commas else "."

    def values(self) -> Host:
        """The grid, with NaN for empty cells."""
        body = self.cells[self.top :]
        if not body:
            raise DataError("holds a header but no numbers")
        grid = np.empty((len(body), len(body[0]) - self.left))
        for i, row in enumerate(body):
            if len(row) != len(body[0]):
                raise DataError(
                    f"row {self.top + i + 1} has {len(row)} cells, but the first has {len(body[0])}"
                )
            for j, cell in enumerate(row[self.left :]):
                if _has_text([cell]):
                    raise DataError(
                        f"row {self.top + i + 1}, column {self.left + j + 1}: {cell!r} is not a number"
                    )
                grid[i, j] = _number(cell) if _has_number([cell]) else math.nan
        return grid

    def text(self, values: Host) -> str:
        """CSV with these numbers under the same labels."""
        labels = [row[: self.left] for row in self.cells[self.top :]] or [
            [] for _ in values
        ]
        rows = [list(map(_label, row)) for row in self.cells[: self.top]]
        for names, row in zip(labels, values, strict=True):
            numbers = (
                "" if math.isnan(v) else str(v).replace(".", self.decimal) for v in row
            )
            rows.append([*map(_label, names), *numbers])
        output = io.StringIO()
        csv.writer(output, delimiter=self.delimiter).writerows(rows)
        return output.getvalue()


def _plain(cell: str) -> str:
    return cell.lower().replace("−", "-")


def _has_number(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(_plain(cell)) for cell in cells)


def _has_text(cells: list[str]) -> bool:
    return any(
        _plain(cell) not in _MISSING and not _NUMBER.fullmatch(_plain(cell))
        for cell in cells
    )


def _counts(cells: list[str]) -> bool:
    return len(cells) >= 2 and cells in [
        [str(k + first) for k in range(len(cells))] for first in (0, 1)
    ]


def _like_labels(row: list[str]) -> bool:
    """Whether a row of numbers counts its columns, or has an empty corner and then runs in order."""
    if row[0]:
        return len(row) >= 3 and _counts(row)
    if len(row) < 3 or not all(_has_number([cell]) for cell in row[1:]):
        return False
    steps = np.diff([_number(cell) for cell in row[1:]])
    return bool((steps > 0).all() or (steps < 0).all())


def _number(cell: str) -> float:
    return float(_plain(cell).replace(",", "."))


def _label(cell: str) -> str:
    return cell if _has_number([cell]) else str(inert(cell))
