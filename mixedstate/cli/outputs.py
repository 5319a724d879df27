"""Checking where results go before any work, and saving figures."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mixedstate.cli import runtime
from mixedstate.errors import DataError, MixedStateError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from mixedstate.arrays import Host
    from mixedstate.inference import Fit
    from mixedstate.io.files import PathLike
    from mixedstate.latent.field import LatentField
    from mixedstate.model import AutoModel
    from mixedstate.target import Target

MOTION_MAP = "Data: a motion map\n(black where still)"
"""The title of one."""
_FIGURE_SUFFIXES = (".png", ".pdf", ".svg", ".jpg")


def claim(
    inputs: "Sequence[PathLike]",
    overwrite: bool,
    *files: Path | None,
    figure: Path | None = None,
) -> None:
    """Refuse outputs that are inputs, that repeat, or that may not be written."""
    from mixedstate.io.files import check_output

    if figure is not None and figure.suffix.lower() not in _FIGURE_SUFFIXES:
        raise DataError(
            f"{figure}: a figure's name ends in one of {', '.join(_FIGURE_SUFFIXES)}"
        )
    claimed = set()
    for path in (*files, figure):
        if path is None:
            continue
        check_output(path, overwrite, inputs)
        if path.resolve() in claimed:
            raise DataError(f"{path}: two outputs cannot share this name")
        claimed.add(path.resolve())


class ResultFolder:
    """A folder of results whose names match a pattern.

    Results appear as they are finished, and go again if the input turns out to be bad.
    Where an earlier run's are to be replaced, the new ones wait in a hidden folder, and
    take their place only if the block succeeds.

    Args:
        folder: Where the results go.
        pattern: A regular expression that matches the name of every result.
        inputs: The command's inputs, which are never replaced.
        overwrite: Whether earlier results may be replaced.
    """

    def __init__(
        self, folder: Path, pattern: str, inputs: "Sequence[PathLike]", overwrite: bool
    ) -> None:
        _refuse_folder_of_frames(folder, inputs)
        self._folder = folder
        self._pattern = pattern
        self._earlier = self._results()
        for path in self._earlier:
            claim(inputs, overwrite, path)
        self._working_folder = folder
        self._made = [path for path in (folder, *folder.parents) if not path.exists()]

    def _results(self) -> list[Path]:
        paths = self._folder.glob("*")
        return [path for path in paths if re.fullmatch(self._pattern, path.name)]

    def __enter__(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._earlier:
            hidden = tempfile.mkdtemp(prefix=".partial-", dir=self._folder)
            self._working_folder = Path(hidden)

    def path(self, name: str) -> Path:
        """Where to write a result."""
        return self._working_folder / name

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        succeeded = error_type is None
        if self._earlier:
            if succeeded:
                self._replace_earlier()
            shutil.rmtree(self._working_folder)
        elif error_type is not None and issubclass(error_type, MixedStateError):
            for path in self._results():
                path.unlink()
            for folder in self._made:
                with contextlib.suppress(OSError):  # Another program has written there.
                    folder.rmdir()
        if succeeded:
            runtime.tell(f"Saved the results in {self._folder}")

    def _replace_earlier(self) -> None:
        for path in self._earlier:
            path.unlink()
        for path in self._working_folder.iterdir():
            path.replace(self._folder / path.name)


def _refuse_folder_of_frames(folder: Path, inputs: "Sequence[PathLike]") -> None:
    """Keep label images out of a folder of frames, where they would pass for frames."""
    from mixedstate.io.files import members
    from mixedstate.io.images import STILLS

    stills = []
    for path in inputs:
        stills += [file for file in members(path) if file.suffix.lower() in STILLS]
    parents = {file.resolve().parent for file in stills}
    # A single pair of stills may have its results beside it.
    if len(stills) > 2 and folder.resolve() in parents:
        raise DataError(
            f"{folder}: this holds the input frames; "
            "choose another folder for the results"
        )


@contextlib.contextmanager
def figure(
    path: Path, rows: int, columns: int, size: tuple[float, float] = (4.2, 3.2)
) -> "Iterator[list[Axes]]":
    """Give a figure's axes, row by row, and save it when the block ends.

    Args:
        path: Where to save it. It must have been claimed.
        rows: The rows of panels.
        columns: The columns of panels.
        size: The width and height of one panel, in inches.
    """
    from matplotlib.figure import Figure

    from mixedstate.io.files import atomic

    width, height = size
    canvas = Figure((width * columns, height * rows), layout="constrained")
    grid = canvas.subplots(rows, columns, squeeze=False)
    yield list(grid.ravel())
    with atomic(path, overwrite=True) as temporary:
        canvas.savefig(temporary, dpi=100)


def draw_frame(ax: "Axes", frame: "Host") -> None:
    """Draw a frame of video."""
    import numpy as np

    from mixedstate import plot

    plot.overlay(frame, np.full(frame.shape, -1), ax)
    ax.set_title("Frame")


def draw_fit(
    axes: "Sequence[Axes]", field: "Host", fitted: "Fit[Any]", seed: int, title: str
) -> None:
    """Draw a field under a title, a simulation of its fit, and its histogram."""
    import jax

    from mixedstate import plot

    field_ax, simulation_ax, histogram_ax = axes
    simulated = fitted.simulate(jax.random.key(seed), field.shape)
    plot.comparison(field, simulated, [field_ax, simulation_ax])
    field_ax.set_title(title)
    simulation_ax.set_title(simulation_title(fitted.model, fitted.target))
    plot.histogram(field, fitted.model, histogram_ax)
    histogram_ax.set_title("Histogram and fitted law")


def simulation_title(model: "AutoModel | LatentField", target: "Target | None") -> str:
    """A title that says what a simulation was held to."""
    from mixedstate.latent.field import LatentField
    from mixedstate.plot.axes import plain

    held = "left alone"
    if isinstance(model, LatentField):
        held = "with the data's histogram"
    elif target is not None and target.taper is not None:
        held = "tapered, with the data's share of zeros"
    elif target is not None:
        held = "held to the data's share of zeros"
    return plain(f"Simulated {model.name},") + f"\n{held}"
