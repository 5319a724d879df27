"""Checking where results go before any work, and saving figures."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mixedstate.errors import DataError

_FIGURES = (".png", ".pdf", ".svg", ".jpg")


def claim(inputs: Sequence[Any], overwrite: bool, *files: Path | None, figure: Path | None = None) -> None:
    """Refuse outputs that are inputs, that repeat, or that may not be written."""
    from mixedstate.io.files import check_output

    if figure is not None and figure.suffix.lower() not in _FIGURES:
        raise DataError(f"{figure}: a figure's name ends in one of {', '.join(_FIGURES)}")
    paths = [path for path in (*files, figure) if path is not None]
    for n, path in enumerate(paths):
        check_output(path, overwrite, inputs)
        if any(path.resolve() == other.resolve() for other in paths[:n]):
            raise DataError(f"{path}: two outputs cannot share this name")


def claim_folder(folder: Path, pattern: str, inputs: Sequence[Any], overwrite: bool) -> list[Path]:
    """Make a folder for results whose names match a pattern. Returns the earlier ones that it holds."""
    if any(Path(path).resolve() == folder.resolve() for path in inputs):
        raise DataError(f"{folder}: this is an input; choose another folder for the results")
    earlier = sorted(path for path in folder.iterdir() if re.fullmatch(pattern, path.name)) if folder.exists() else []
    claim(inputs, overwrite, *earlier[:1])
    for path in earlier:
        claim(inputs, True, path)
    folder.mkdir(parents=True, exist_ok=True)
    return earlier


@contextlib.contextmanager
def figure(path: Path, rows: int, columns: int, size: tuple[float, float] = (4.2, 3.2)) -> Iterator[Any]:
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
    simulated = inference.sample(jax.random.key(seed), model, field.shape, sweeps=200, atom_share=share)
    plot.comparison(field, simulated, [axes[-3], axes[-1]])
    axes[-3].set_title("Data" if frame is None else "Motion map (black: still)")
    plot.histogram(field, model, axes[-2]).set_title("Histogram and fitted law")
