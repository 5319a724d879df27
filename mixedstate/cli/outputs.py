"""Checking where results go before any work, and saving figures."""

import contextlib
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mixedstate.cli import runtime
from mixedstate.errors import DataError

_FIGURES = (".png", ".pdf", ".svg", ".jpg")


def claim(
    inputs: Sequence[Any],
    overwrite: bool,
    *files: Path | None,
    figure: Path | None = None,
) -> None:
    """Refuse outputs that are inputs, that repeat, or that may not be written."""
    from mixedstate.io.files import check_output

    if figure is not None and figure.suffix.lower() not in _FIGURES:
        raise DataError(
            f"{figure}: a figure's name ends in one of {', '.join(_FIGURES)}"
        )
    paths = [path for path in (*files, figure) if path is not None]
    for n, path in enumerate(paths):
        check_output(path, overwrite, inputs)
        if any(path.resolve() == other.resolve() for other in paths[:n]):
            raise DataError(f"{path}: two outputs cannot share this name")


class ResultFolder:
    """A folder of results whose names match a pattern.

    Results appear as they are finished. But where an earlier run's are to be replaced, the new ones
    wait in a hidden folder, and take their place only if the block succeeds.
    """

    def __init__(
        self, folder: Path, pattern: str, inputs: Sequence[Any], overwrite: bool
    ) -> None:
        from mixedstate.io.files import members
        from mixedstate.io.images import STILLS

        frames = [
            file
            for path in inputs
            for file in members(path)
            if file.suffix.lower() in STILLS
        ]
        if len(frames) > 2 and folder.resolve() in {
            file.resolve().parent for file in frames
        }:
            raise DataError(
                f"{folder}: this holds the input frames; choose another folder for the results"
            )
        self._earlier = [
            path for path in folder.glob("*") if re.fullmatch(pattern, path.name)
        ]
        for path in self._earlier:
            claim(inputs, overwrite, path)
        self._folder = self._target = folder

    def __enter__(self) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if self._earlier:
            self._target = Path(tempfile.mkdtemp(prefix=".partial-", dir=self._folder))

    def path(self, name: str) -> Path:
        """Where to write a result."""
        return self._target / name

    def __exit__(self, failure: object, *_: object) -> None:
        if self._earlier:
            if failure is None:
                for path in self._earlier:
                    path.unlink()
                for path in self._target.iterdir():
                    path.replace(self._folder / path.name)
            shutil.rmtree(self._target)
        if failure is None:
            runtime.tell(f"Saved the results in {self._folder}")


@contextlib.contextmanager
def figure(
    path: Path, rows: int, columns: int, size: tuple[float, float] = (4.2, 3.2)
) -> Iterator[Any]:
    """A flat array of axes, saved to a claimed path when the block ends."""
    from matplotlib.figure import Figure

    from mixedstate.io.files import atomic

    canvas = Figure((size[0] * columns, size[1] * rows), layout="constrained")
    yield canvas.subplots(rows, columns, squeeze=False).ravel()
    with atomic(path, overwrite=True) as temporary:
        canvas.savefig(temporary, dpi=100)


def draw_fit(axes: Any, frame: Any, field: Any, model: Any, seed: int) -> None:
    """A frame if there is one, its field, the histogram, and a simulation with as many atoms."""
    import jax
    import numpy as np

    from mixedstate import inference, plot

    if frame is not None:
        plot.overlay(frame, np.full(frame.shape, -1), axes[0]).set_title("Frame")
    share = float(np.clip(np.mean(field[np.isfinite(field)] == 0), 0.001, 0.999))
    simulated = inference.sample(
        jax.random.key(seed), model, field.shape, sweeps=200, atom_share=share
    )
    plot.comparison(field, simulated, [axes[-3], axes[-1]])
    axes[-3].set_title("Data" if frame is None else "Motion map (black: still)")
    plot.histogram(field, model, axes[-2]).set_title("Histogram and fitted law")
