"""Plots of the results of video tasks."""

from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float, Shaped
from matplotlib.axes import Axes
from matplotlib.colors import hsv_to_rgb

from mixedstate.arrays import AnyArray, Data, Host
from mixedstate.io import images
from mixedstate.plot.axes import NEAR_BLACK, axes_or_new, picture

# The video tasks are slow to import, and the other plots do not need them.
if TYPE_CHECKING:
    from mixedstate.models.motion_texture import Changes

# Flow has full colour from this quantile of its speed, so that outliers do not pale it.
_FULL_COLOUR_QUANTILE = 0.99
# The least speed that has full colour, in pixels a frame, so that noise stays pale.
_MIN_FULL_COLOUR_SPEED = 0.1
# About this many arrows lie along the longer side.
_ARROWS = 20
# The columns of the table of changes that are drawn, and the style of each line.
_LINE_STYLES = {
    "from_reference": "-",
    "from_previous": ":",
    "score": "-",
    "threshold": "--",
}


def overlay(frame: Data, labels: Data, ax: Axes | None = None) -> Axes:
    """Draw a frame tinted by its labels. Both have shape (rows, cols)."""
    ax = axes_or_new(ax)
    picture(ax, images.overlay(np.asarray(frame), np.asarray(labels)))
    return ax


def flow(vectors: Shaped[AnyArray, "rows cols 2"], ax: Axes | None = None) -> Axes:
    """Draw flow, with its direction as hue, its speed as saturation, and arrows."""
    ax = axes_or_new(ax)
    right, down = np.moveaxis(np.nan_to_num(vectors), -1, 0)
    speed = np.hypot(right, down)
    high_speed = float(np.quantile(speed, _FULL_COLOUR_QUANTILE))
    full_speed = max(high_speed, _MIN_FULL_COLOUR_SPEED)

    picture(ax, _flow_colours(np.arctan2(down, right), speed / full_speed))
    _draw_arrows(ax, right, down, full_speed)
    ax.set_xlabel(f"full colour: {full_speed:.2g} pixels a frame")
    return ax


def _flow_colours(
    angle: Float[Host, "rows cols"], relative_speed: Float[Host, "rows cols"]
) -> Float[Host, "rows cols 3"]:
    hue = angle / (2 * np.pi) % 1
    saturation = np.minimum(relative_speed, 1)
    brightness = np.ones_like(hue)
    return hsv_to_rgb(np.stack([hue, saturation, brightness], axis=-1))


def _draw_arrows(
    ax: Axes,
    right: Shaped[Host, "rows cols"],
    down: Shaped[Host, "rows cols"],
    full_speed: float,
) -> None:
    height, width = right.shape
    spacing = max(max(height, width) // _ARROWS, 1)
    grid = np.s_[spacing // 2 :: spacing, spacing // 2 :: spacing]
    rows, cols = np.mgrid[:height, :width]
    ax.quiver(
        cols[grid],
        rows[grid],
        right[grid],
        down[grid],
        angles="xy",
        scale_units="xy",
        # An arrow at full speed stops a little short of the next one.
        scale=1.2 * full_speed / spacing,
        width=0.003,
    )


def changes(result: "Changes", ax: Axes | None = None) -> Axes:
    """Draw the distances over time, with the threshold and a line at each change."""
    ax = axes_or_new(ax)
    columns = result.to_table().columns
    for name, style in _LINE_STYLES.items():
        # A zero has no place on the logarithmic scale.
        values = np.ma.masked_equal(columns[name], 0)
        label = name.replace("_", " ")
        ax.plot(columns["frame"], values, style, label=label, linewidth=1.2)
    for frame in result.frames:
        ax.axvline(frame, color=NEAR_BLACK, linewidth=0.8)
    ax.set(xlabel="frame", ylabel="distance or score", yscale="log")
    ax.legend(frameon=False, fontsize="small", ncols=2)
    return ax
