"""Putting named axes in the order of a field's: time, any others, rows, columns."""

from collections.abc import Mapping, Sequence
from typing import Any

_TIME, _OTHER, _ROWS, _COLUMNS = range(4)
# The CF conventions' values of `axis`, `standard_name` and `units`, and usual names.
_KINDS = {
    _TIME: "t time times valid_time date datetime day",
    _ROWS: "y lat latitude rlat grid_latitude projection_y_coordinate degrees_north "
    "northing south_north row",
    _COLUMNS: "x lon long longitude rlon grid_longitude projection_x_coordinate "
    "degrees_east easting west_east col column",
}


def time_then_space(
    names: Sequence[str], attributes: Sequence[Mapping[Any, Any]] | None = None
) -> list[int]:
    """The order of some axes, from their attributes or else their names."""
    declared = attributes or [{}] * len(names)
    kinds = [_kind(name, own) for name, own in zip(names, declared)]
    if _ROWS not in kinds or _COLUMNS not in kinds:
        # One axis of space does not say where the unnamed ones belong.
        kinds = [min(kind, _OTHER) for kind in kinds]
    return sorted(range(len(names)), key=kinds.__getitem__)


def _kind(name: str, attributes: Mapping[Any, Any]) -> int:
    clues = [str(attributes.get(key)) for key in ("axis", "standard_name", "units")]
    if " since " in clues[-1]:
        return _TIME
    for clue in (*clues, name):
        for kind, words in _KINDS.items():
            if clue.lower() in words.split():
                return kind
    return _OTHER
