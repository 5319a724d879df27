"""What change detection reports."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from mixedstate.models.motion_texture.activity import Box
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
        where: For a change, the box around the parts of the frame that changed most.
    """

    frame: int
    time: float | None
    from_reference: float
    from_previous: float
    score: float
    threshold: float
    change: bool
    where: Box | None = None


_COLUMNS = tuple(name for name in Reading._fields if name != "where")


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

    @property
    def boxes(self) -> list[Box]:
        """Where in the frame each change is."""
        return [reading.where for reading in self.readings if reading.where]

    def to_record(self) -> dict[str, Any]:
        """The changes alone, as plain data."""
        boxes = [list(box) for box in self.boxes]
        return {"frames": self.frames, "times": self.times, "boxes": boxes}

    def to_table(self) -> Table:
        """One row for each reading."""
        title = f"Changes at frames {self.frames}" if self.frames else "No change"
        return table_of(self.readings, _COLUMNS, title)


def table_of(records: Sequence[object], names: Sequence[str], title: str) -> Table:
    """A table with a row for each record, and a column for each named attribute."""
    columns: dict[str, Any] = {}
    for name in names:
        columns[name] = [getattr(record, name) for record in records]
    return Table(columns, title)
