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
        delimiter = next((d for d in "\t;|" if 2 * sum(d in line for line in unquoted) > len(unquoted)), ",")
        rows = [[cell.strip() for cell in row] for row in csv.reader(io.StringIO(text), delimiter=delimiter)]
        width = max((len(row) for row in rows), default=0)
        # In a single column an empty line is a missing value; elsewhere it is only spacing.
        sheet = cls([row or [""] for row in rows if any(row) or len(row) > 1 or width == 1], delimiter)
        sheet._find_labels(header)
        sheet._find_decimal()
        return sheet

    def _find_labels(self, header: bool | None) -> None:
        rows = self.cells
        numeric = [
            k
            for k, row in enumerate(rows)
            if _has_number(row[len(row) > 1 :]) or (_has_number(row) and not _has_text(row))
        ]
        if not numeric:
            raise DataError("holds no numbers")
        labelled = [k for k in range(numeric[0] + 1) if _has_text(rows[k][k == numeric[0] and len(rows[k]) > 1 :])]
        if (
            numeric[0] in labelled
            and 2 * sum(_has_text([c]) for c in rows[numeric[0]]) <= len(rows[numeric[0]])
            and not header
        ):
            labelled.pop()  # a stray word in the first row of numbers is an error, not a header
        self.top = labelled[-1] + 1 if labelled else 0
        if self.top < len(rows) and header is None and _counts(rows[self.top][rows[self.top][0] == "" :]):
            if rows[self.top][0] != "":
                raise DataError("its first row counts upward, so it may be a header: say --header or --no-header")
            header = True
        named = self.top > 0 and sum(map(bool, rows[self.top - 1])) > 1  # a title fills one cell
        if header and not named:
            self.top += 1
        # A header ends where its names do; cells past that are a spreadsheet's padding.
        if named or header:
            heading = rows[self.top - 1]
            width = max(k + 1 for k, cell in enumerate(heading) if cell)
            self.cells = rows = [row if any(row[width:]) else row[:width] for row in rows]
        body = rows[self.top :]
        corner = (named or header) and rows[self.top - 1][0] == ""
        while all(len(row) > self.left + 1 for row in body) and body:
            column = [row[self.left] for row in body]
            if not (corner and self.left == 0) and not (_has_text(column) and not _has_number(column)):
                break
            self.left += 1

    def _find_decimal(self) -> None:
        cells = [cell for row in self.cells[self.top :] for cell in row[self.left :] if _has_number([cell])]
        commas, points = ([cell for cell in cells if mark in cell] for mark in ",.")
        if commas and points:
            raise DataError(f"mixes decimal marks, as in {commas[0]!r} and {points[0]!r}; save it without grouping")
        marked = commas or (points if self.delimiter == ";" else [])
        if marked and all(map(_GROUPED.fullmatch, marked)):
            raise DataError(f"{marked[0]!r} could be a decimal or a thousand; save it with '.' and no grouping")
        self.decimal = "," if commas else "."

    def values(self) -> Host:
        """The grid, with NaN for empty cells."""
        body = self.cells[self.top :]
        if not body:
            raise DataError("holds a header but no numbers")
        grid = np.empty((len(body), len(body[0]) - self.left))
        for i, row in enumerate(body):
            if len(row) != len(body[0]):
                raise DataError(f"row {self.top + i + 1} has {len(row)} cells, but the first has {len(body[0])}")
            for j, cell in enumerate(row[self.left :]):
                if _has_text([cell]):
                    raise DataError(f"row {self.top + i + 1}, column {self.left + j + 1}: {cell!r} is not a number")
                grid[i, j] = float(_plain(cell).replace(",", ".")) if _has_number([cell]) else math.nan
        return grid

    def text(self, values: Host) -> str:
        """CSV with these numbers under the same labels."""
        labels = [row[: self.left] for row in self.cells[self.top :]] or [[] for _ in values]
        rows = [list(map(inert, row)) for row in self.cells[: self.top]]
        for names, row in zip(labels, values, strict=True):
            numbers = ("" if math.isnan(v) else str(v).replace(".", self.decimal) for v in row)
            rows.append([*map(inert, names), *numbers])
        output = io.StringIO()
        csv.writer(output, delimiter=self.delimiter).writerows(rows)
        return output.getvalue()


def _plain(cell: str) -> str:
    return cell.lower().replace("−", "-")


def _has_number(cells: list[str]) -> bool:
    return any(_NUMBER.fullmatch(_plain(cell)) for cell in cells)


def _has_text(cells: list[str]) -> bool:
    return any(_plain(cell) not in _MISSING and not _NUMBER.fullmatch(_plain(cell)) for cell in cells)


def _counts(cells: list[str]) -> bool:
    return len(cells) >= 3 and cells in [[str(k + first) for k in range(len(cells))] for first in (0, 1)]
