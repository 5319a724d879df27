"""A text file as rows of cells, and the numbers in them."""

import csv
import dataclasses
import io
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, TypeAlias

import charset_normalizer
import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Shaped

from mixedstate import limits
from mixedstate.arrays import Host
from mixedstate.errors import DataError

Row: TypeAlias = list[str]

# Any other code page of one byte passes through the last two, and is written back so.
_ENCODINGS = ["utf_8", "utf_16", "cp1252", "latin_1"]
# Cells that stand for a missing value.
_MISSING = {"", "na", "nan", "n/a", "#n/a", "null", "none"}
_NUMBER = r"[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)(e[+-]?[0-9]+)?|[+-]?inf(inity)?"
# A number such as 1,234, whose mark may be a decimal one or may group thousands.
_GROUPED = r"[+-]?[1-9]\d{0,2}[.,]\d{3}"
# The delimiter is judged from the last lines of the file's start, below any titles.
_SAMPLE_CHARACTERS = 65536
_SAMPLE_LINES = 20


@dataclasses.dataclass(frozen=True)
class Dialect:
    """How a table is punctuated and encoded."""

    delimiter: str = ","
    decimal: str = "."
    encoding: str = "utf_8"

    def encoded(self, rows: Iterable[Iterable[str]]) -> bytes:
        """The file of some rows."""
        text = io.StringIO()
        csv.writer(text, delimiter=self.delimiter).writerows(rows)
        return text.getvalue().encode(self.encoding)

    def cell(self, number: float | np.generic) -> str:
        """A number with all its digits, or nothing for NaN."""
        if np.isnan(number):
            return ""
        return str(number).replace(".", self.decimal)


@dataclasses.dataclass(frozen=True)
class Cells:
    """A rectangle of cells.

    Attributes:
        text: What each holds, without the spaces around it.
        numbers: Their values, and NaN for the other cells.
        is_text: Which are neither numbers nor missing.
    """

    text: Shaped[Host, "..."]
    numbers: Float[Host, "..."]
    is_text: Bool[Host, "..."]

    @classmethod
    def of(cls, rows: list[Row]) -> "Cells":
        """Short rows are filled with empty cells."""
        width = max(map(len, rows), default=0)
        limits.require(len(rows) * width, limits.TABLE_CELLS, "cells in a table")
        table = np.array([row + [""] * (width - len(row)) for row in rows], object)
        # Measurements repeat, so each distinct cell is read once.
        codes, distinct = pd.factorize(table.ravel())
        text = pd.Series(distinct, dtype=object).str.strip()
        plain = text.str.lower().str.replace("−", "-")
        is_number = plain.str.fullmatch(_NUMBER).astype(bool)
        numbers = plain.where(is_number).str.replace(",", ".").astype(float)
        is_text = ~is_number & ~plain.isin(_MISSING)
        codes = codes.reshape(table.shape)
        return cls(*(part.to_numpy()[codes] for part in (text, numbers, is_text)))

    def __getitem__(self, index: object) -> "Cells":
        parts = (self.text, self.numbers, self.is_text)
        return Cells(*(part[index] for part in parts))  # type: ignore[call-overload]

    @property
    def is_number(self) -> Bool[Host, "..."]:
        """Which hold numbers."""
        return np.asarray(~np.isnan(self.numbers))

    def decimal_mark(self, delimiter: str) -> str:
        """That of the numbers, which must be beyond doubt."""
        numbers = pd.unique(self.text[self.is_number])
        with_comma = [cell for cell in numbers if "," in cell]
        with_point = [cell for cell in numbers if "." in cell]
        if with_comma and with_point:
            raise DataError(
                f"mixes decimal marks, as in {with_comma[0]!r} and {with_point[0]!r}; "
                "save it without grouping"
            )
        # Where cells are separated by semicolons, points often group thousands.
        doubtful = with_comma or (with_point if delimiter == ";" else [])
        if doubtful and all(re.fullmatch(_GROUPED, cell) for cell in doubtful):
            raise DataError(
                f"{doubtful[0]!r} could be a decimal or a thousand; "
                "save it with '.' and no grouping"
            )
        return "," if with_comma else "."


class Text(NamedTuple):
    """The rows of a file exactly as they stand in it, less any blank lines."""

    rows: list[Row]
    dialect: Dialect


def read_text(file: Path) -> Text:
    """Split a file into cells."""
    limits.require(file.stat().st_size, limits.TABLE_BYTES, "bytes in a table")
    decoded = charset_normalizer.from_path(
        file, cp_isolation=_ENCODINGS, threshold=np.inf
    ).best()
    text = str(decoded)
    if decoded is None or "\0" in text:
        raise DataError("this is not text")
    encoding = decoded.encoding
    if decoded.bom and encoding == "utf_8":
        encoding = "utf_8_sig"

    # Excel may start a file with a line such as "sep=;".
    text = re.sub(r"\A\s*sep=.\s*\n", "", text)
    delimiter = _find_delimiter(text)
    lines: Iterable[str] = io.StringIO(text, newline="")
    if delimiter == " ":
        lines = map(str.strip, lines)
    rows = list(
        csv.reader(lines, delimiter=delimiter, skipinitialspace=delimiter == " ")
    )
    # In a single column an empty line is a missing value. Elsewhere it is spacing.
    if max(map(len, rows), default=0) == 1:
        rows = [row or [""] for row in rows]
    else:
        rows = [row for row in rows if len(row) > 1 or "".join(row).strip()]
    return Text(rows, Dialect(delimiter, encoding=encoding))


def _find_delimiter(text: str) -> str:
    """The mark that most lines hold. A comma comes late, as it may be a decimal one."""
    unquoted = re.sub(r'"[^"]*"', "x", text[:_SAMPLE_CHARACTERS])
    lines = [line for line in unquoted.splitlines() if line.strip(" ")]
    lines = lines[-_SAMPLE_LINES:]
    for mark in "\t;|,":
        if sum(mark in line for line in lines) > len(lines) / 2:
            return mark
    if sum(" " in line.strip() for line in lines) > len(lines) / 2:
        return " "
    return ","
