"""Plots of the results of video tasks."""

from typing import TYPE_CHECKING

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb

from mixedstate.arrays import Host
from mixedstate.io import images
from mixedstate.plot.axes import axes_or_new, picture

if TYPE_CHECKING:
    from mixedstate.models.motion_texture.changes import Changes


def overlay(frame: Host, labels: Host, ax: Axes | None = None) -> Axes:
    """A frame tinted by its labels."""
    ax = axes_or_new(ax)
    picture(ax, images.overlay(np.asarray(frame), np.asarray(labels)))
    return ax


def flow(vectors: Host, ax: Axes | None = None) -> Axes:
    """Flow of shape (rows, cols, 2): hue is its direction and saturation its speed, with arrows on top."""
    ax, (right, down) = axes_or_new(ax), np.moveaxis(np.nan_to_num(vectors), -1, 0)
    speed = np.hypot(right, down)
    top = max(float(np.quantile(speed, 0.99)), 0.1)
    picture(
        ax,
        hsv_to_rgb(
            np.stack(
                [
                    np.arctan2(down, right) / (2 * np.pi) % 1,
                    np.minimum(speed / top, 1),
                    np.ones_like(speed),
                ],
                -1,
            )
        ),
    )
    step = max(max(speed.shape) // 20, 1)
    at = (slice(step // 2, None, step),) * 2
    rows, cols = (index[at] for index in np.indices(speed.shape))
    ax.quiver(
        cols,
        rows,
        right[at],
        down[at],
        angles="xy",
        scale_units="xy",
        scale=1.2 * top / step,
        width=0.003,
    )
    ax.set_xlabel(f"full colour: {top:.2g} pixels a frame")
    return ax


def changes(result: "Changes", ax: Axes | None = None) -> Axes:
    """Distances over time, with the threshold and a line at each change."""
    ax, columns = axes_or_new(ax), result.to_table().columns
    for name, style in (
        ("from_reference", "-"),
        ("from_previous", ":"),
        ("score", "-"),
        ("threshold", "--"),
    ):
        ax.plot(
            columns["frame"],
            np.ma.masked_equal(columns[name], 0),
            style,
            label=name.replace("_", " "),
            linewidth=1.2,
        )
    for frame in result.frames:
        ax.axvline(frame, color="#2b2b2b", linewidth=0.8)
    ax.set(xlabel="frame", ylabel="distance or score", yscale="log")
    ax.legend(frameon=False, fontsize="small", ncols=2)
    return ax
