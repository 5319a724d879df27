"""Options that several commands share."""

import enum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Option

from mixedstate.errors import DataError
from mixedstate.io.picking import check_pick

if TYPE_CHECKING:
    from mixedstate.io.selection import Selection


class PresetName(enum.StrEnum):
    """Which algorithm a video task uses."""

    default = "default"
    published = "published"


Clips = Annotated[
    list[str],
    typer.Argument(
        metavar="CLIP...",
        help="Videos, stacks, folders or globs of frames, or two stills.",
    ),
]
Downscale = Annotated[int, Option(min=1, help="Reduce frames this many times.")]
Roi = Annotated[
    str | None, Option(metavar="LEFT,TOP,WIDTH,HEIGHT", help="Use only this rectangle.")
]
Start = Annotated[int, Option(min=0, help="The first frame to use.")]
Stop = Annotated[int | None, Option(min=1, help="The frame to stop before.")]
Stride = Annotated[int, Option(min=1, help="Use every this many frames.")]
Mask = Annotated[
    str | None,
    Option(
        metavar="IMAGE", help="Use only the pixels that are bright in this picture."
    ),
]
Stabilise = Annotated[
    bool, Option(help="Remove the camera's shake or pan, and changes of its exposure.")
]
Preset = Annotated[
    PresetName, Option(help="The method that measures best, or the paper's.")
]
Seed = Annotated[
    int, Option(min=0, max=2**31 - 1, help="The same seed gives the same result.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, one object a line.")]
Plot = Annotated[
    Path | None, Option(metavar="FIGURE", help="Save a figure: .png, .pdf or .svg.")
]
Overwrite = Annotated[
    bool, Option("--overwrite", help="Replace results that already exist.")
]
Results = Annotated[
    Path | None,
    Option(
        metavar="FILE.jsonl",
        help="Append each file's result here; a rerun skips those done.",
    ),
]
Scheduler = Annotated[
    str | None, Option(metavar="ADDRESS", help="Run on this Dask cluster.")
]
Variable = Annotated[
    str | None, Option(help="Which array of a file, or column of a long table.")
]
Header = Annotated[
    bool | None,
    Option(
        "--header/--no-header", help="Whether a CSV's first row of numbers is labels."
    ),
]
LabelColumns = Annotated[
    int | None, Option(min=0, help="How many of a table's leading columns are labels.")
]
Totals = Annotated[
    bool | None,
    Option(
        "--totals/--no-totals",
        help="Whether a table's last row or column sums up the rest, and is no data.",
    ),
]
Missing = Annotated[
    str | None,
    Option(metavar="VALUE,...|none", help="Values that stand for no data."),
]
Pick = Annotated[
    list[str] | None,
    Option(
        metavar="AXIS=N|time",
        help="Which channel, depth or position of a stack, counting from 0.",
    ),
]


def whole_numbers(text: str, option: str, count: int | None = None) -> tuple[int, ...]:
    """Parse numbers that are separated by commas or by x.

    Args:
        text: The option's value.
        option: The option's name, for the message.
        count: How many numbers there must be, or None for any number of them.
    """
    parts = text.lower().replace("x", ",").replace("×", ",").split(",")
    all_numbers = all(part.strip().isdecimal() for part in parts)
    right_count = count is None or len(parts) == count
    if not all_numbers or not right_count:
        raise typer.BadParameter(
            f"needs {count or 'some'} whole numbers, not {text!r}", param_hint=option
        )
    return tuple(int(part) for part in parts)


def box(text: str, option: str) -> tuple[int, int, int, int]:
    """Parse a rectangle."""
    left, top, width, height = whole_numbers(text, option, 4)
    return left, top, width, height


def count_or_auto(text: str, option: str) -> int | Literal["auto"]:
    """Parse a count, or the word auto."""
    if text == "auto":
        return "auto"
    (count,) = whole_numbers(text, option, 1)
    return count


def selection(
    downscale: int,
    roi: str | None,
    start: int,
    stop: int | None,
    stride: int,
    mask: str | None = None,
    variable: str | None = None,
    pick: list[str] | None = None,
) -> "Selection":
    """The part of a clip that the options choose."""
    from mixedstate.io.selection import Selection

    rectangle = None
    if roi is not None:
        rectangle = box(roi, "--roi")
    if mask:
        # A cluster's workers run in folders of their own.
        mask = str(Path(mask).absolute())
    return Selection(
        downscale, rectangle, start, stop, stride, mask, variable, _choices(pick)
    )


def _choices(picks: list[str] | None) -> dict[str, int | str] | None:
    """Parse each of `--pick`, such as channel=1."""
    if not picks:
        return None
    choices: dict[str, int | str] = {}
    for text in picks:
        axis, _, choice = text.partition("=")
        choices[axis] = int(choice) if choice.isdecimal() else choice
    try:
        check_pick(choices)
    except DataError as error:
        raise typer.BadParameter(str(error), param_hint="--pick") from None
    return choices


def codes(missing: str | None) -> list[float] | None:
    """Parse `--missing`."""
    if missing is None:
        return None
    if missing.lower() == "none":
        return []
    try:
        return [float(code) for code in missing.split(",")]
    except ValueError:
        raise typer.BadParameter(
            f"needs numbers or none, not {missing!r}", param_hint="--missing"
        ) from None
