"""What change detection reports."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from mixedstate.table import Table, Tabular


class Reading(NamedTuple):
    """What the detector made of one pair.

    Attributes:
        frame: The number of the pair's second frame in the source.
        time: That frame's time in seconds, if known.
        from_reference: The distance from the first pair since the last change.
        from_previous: The distance from the pair before.
        score: The step between the pairs before this one and those from it on, relative
            to their own variation.
        threshold: The score that a change must exceed.
        change: Whether `frame` is the first after a change.
    """

    frame: int
    time: float | None
    from_reference: float
    from_previous: float
    score: float
    threshold: float
    change: bool


@dataclasses.dataclass(frozen=True, repr=False)
class Changes(Tabular):
    """A reading for each pair that is not a repeat."""

    readings: list[Reading]

    @property
    def frames(self) -> list[int]:
        """The first frame after each change."""
        return [reading.frame for reading in self.readings if reading.change]

    @property
    def times(self) -> list[float | None]:
        """The same in seconds, or None if the source has no times."""
        return [reading.time for reading in self.readings if reading.change]

    def to_table(self) -> Table:
        """One row for each reading."""
        title = f"Changes at frames {self.frames}" if self.frames else "No change"
        return table_of(self.readings, Reading._fields, title)


def table_of(records: Sequence[object], names: Sequence[str], title: str) -> Table:
    """A table with a row for each record, and a column for each named attribute."""
    columns: dict[str, Any] = {}
    for name in names:
        columns[name] = [getattr(record, name) for record in records]
    return Table(columns, title)
