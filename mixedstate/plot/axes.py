"""What every plot needs."""

from typing import Any

from matplotlib.axes import Axes


def axes_or_new(ax: Axes | None) -> Axes:
    """The caller's axes, or those of a new figure."""
    return new_axes(1)[0] if ax is None else ax


def new_axes(columns: int) -> list[Axes]:
    """A row of axes on a new pyplot figure."""
    from matplotlib import pyplot

    return list(
        pyplot.subplots(
            1, columns, squeeze=False, layout="constrained", figsize=(5 * columns, 4)
        )[1][0]
    )


def plain(text: object) -> str:
    """Text that Matplotlib shows as it is, and does not read as a formula."""
    return str(text).replace("$", r"\$")


def picture(ax: Axes, image: Any, **options: Any) -> Any:
    """Show pixels as they are, with no ticks."""
    ax.set(xticks=[], yticks=[])
    return ax.imshow(image, interpolation="nearest", **options)
