"""Choosing one channel, depth and stage position, which are never taken for time."""

from collections.abc import Mapping
from typing import TypeAlias

from mixedstate.errors import DataError

Pick: TypeAlias = Mapping[str, int | str]
"""For "channel", "depth" or "position": its number from 0, or else "time"."""

AXES = ("channel", "depth", "position")
TIME = "time"


def check_pick(pick: Pick) -> None:
    """Refuse an unknown axis or choice."""
    for axis, choice in pick.items():
        if axis not in AXES or (isinstance(choice, str) and choice != TIME):
            raise DataError(
                f"one of {', '.join(AXES)} is picked by a number or as {TIME}, "
                f"so {axis}={choice} will not do"
            )


def picked(axis: str, length: int, pick: Pick) -> slice:
    """The part of an axis that holds the frames."""
    choice = pick.get(axis)
    if choice == TIME or (choice is None and length == 1):
        return slice(None)
    if choice is None:
        raise DataError(
            f"holds {length} {axis}s: choose one channel, depth or position, as with "
            f"--pick {axis}=0, or say --pick {axis}={TIME}"
        )
    number = int(choice)
    if not 0 <= number < length:
        raise DataError(
            f"holds {axis}s 0 to {length - 1}, so {number} cannot be picked"
        )
    return slice(number, number + 1)
