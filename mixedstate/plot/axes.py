"""What every plot needs."""

from typing import Any

from matplotlib.axes import Axes


def axes_or_new(ax: Axes | None, columns: int = 1) -> Any:
    """The caller's axes, or those of a new pyplot figure."""
    if ax is not None:
        return ax
    from matplotlib import pyplot

    return pyplot.subplots(1, columns, layout="constrained", figsize=(5 * columns, 4))[1]


def plain(text: object) -> str:
    """Text that Matplotlib shows as it is, and does not read as a formula."""
    return str(text).replace("$", r"\$")


def picture(ax: Axes, image: Any, **options: Any) -> Any:
    """Show pixels as they are, with no ticks."""
    ax.set(xticks=[], yticks=[])
    return ax.imshow(image, interpolation="nearest", **options)
