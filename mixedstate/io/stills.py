"""Which of a folder's pictures are the frames of a clip, and in what order."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from mixedstate.errors import DataError
from mixedstate.io.files import naming
from mixedstate.io.images import STILLS
from mixedstate.io.picking import AXES, Pick, picked

_NUMBERED = re.compile(r"([a-z]*)[_-]?(\d+)")
# What microscopes and their software write before the number along each axis.
_TAGS = {
    "channel": "c ch chan channel w",
    "depth": "z",
    "position": "p pos position s xy",
}
_DECIMAL_NAME = re.compile(r"\D*(?P<number>\d+\.\d+)\D*")


def stills_among(
    paths: Iterable[Path], name: str, pick: Pick | None = None
) -> list[Path]:
    """The stills that form a sequence, in order.

    A lone picture that is named unlike the numbered ones, such as a mask, is left out.

    Args:
        paths: Files of any kind.
        name: Where they come from, for messages.
        pick: Which to take, if their names tell of channels, depths or positions.
    """
    stills = [path for path in paths if _is_visible_still(path)]
    if not stills:
        raise DataError(f"{name}: no image files found")

    patterns = Counter(_name_pattern(path) for path in stills)
    sequences = [pattern for pattern, count in patterns.most_common() if count > 1]
    if len(sequences) > 1:
        raise DataError(
            f"{name}: holds two sequences, {sequences[0]} and {sequences[1]}; "
            "choose one with a glob"
        )
    if sequences:
        stills = [path for path in stills if _name_pattern(path) == sequences[0]]
    with naming(name):
        return _in_time_order(_picked_stills(stills, pick or {}))


def _picked_stills(stills: list[Path], pick: Pick) -> list[Path]:
    """Those of one channel, depth and position, given names such as t003_ch1_z2."""
    if len(set(map(_name_pattern, stills))) > 1:
        return stills
    fields = {path: _NUMBERED.findall(path.stem.casefold()) for path in stills}
    varying = [n for n, own in enumerate(zip(*fields.values())) if len(set(own)) > 1]
    for n in varying:
        tag, _ = fields[stills[0]][n]
        axis = next((axis for axis in AXES if tag in _TAGS[axis].split()), None)
        # A lone letter before the only number that varies may stand for anything.
        if axis is None or (len(varying) == 1 and len(tag) == 1 and tag != "z"):
            continue
        numbers = sorted({int(own[n][1]) for own in fields.values()})
        chosen = numbers[picked(axis, len(numbers), pick)]
        stills = [path for path in stills if int(fields[path][n][1]) in chosen]
    return stills


def natural_order(path: Path) -> list[str | int]:
    """A sort key under which 2 comes before 10."""
    parts = re.split(r"(\d+)", str(path).casefold())
    return [int(part) if part.isdecimal() else part for part in parts]


def _is_visible_still(path: Path) -> bool:
    is_hidden = path.name.startswith(".")
    return path.suffix.lower() in STILLS and not is_hidden and path.is_file()


def _name_pattern(path: Path) -> str:
    """A file's name with # for each number, such as "frame#.jpg"."""
    name = path.name.casefold().replace(".jpeg", ".jpg").replace(".tiff", ".tif")
    return re.sub(r"\d+", "#", name)


def _in_time_order(paths: Sequence[Path]) -> list[Path]:
    """Sort in natural order, or by value if each name holds one decimal number.

    Natural order alone would put the time 0.5 before 0.25.
    """
    times = {}
    for path in paths:
        match = _DECIMAL_NAME.fullmatch(path.name)
        if match is not None:
            times[path] = float(match["number"])
    folders = {path.parent for path in paths}
    if len(folders) == 1 and all(path in times for path in paths):
        return sorted(paths, key=lambda path: (times[path], path))
    return sorted(paths, key=natural_order)
