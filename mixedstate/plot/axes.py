"""What every plot needs."""

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap
from matplotlib.image import AxesImage

from mixedstate.arrays import Host

NEAR_BLACK = "#2b2b2b"
DIVERGING = "RdBu_r"


def axes_or_new(ax: Axes | None) -> Axes:
    """The caller's axes, or those of a new figure."""
    if ax is None:
        return new_axes(1)[0]
    return ax


def new_axes(columns: int) -> list[Axes]:
    """A row of axes on a new pyplot figure."""
    # A caller who brings axes never needs pyplot, or the backend that it starts.
    from matplotlib import pyplot

    figure = pyplot.figure(figsize=(5 * columns, 4), layout="constrained")
    grid = figure.subplots(1, columns, squeeze=False)
    return list(grid.ravel())


def colour_bar(ax: Axes, scale: ScalarMappable) -> None:
    """A narrow key to the colours, which is as tall as the picture beside it."""
    ax.figure.colorbar(scale, cax=ax.inset_axes((1.02, 0, 0.035, 1)))


def plain(text: object) -> str:
    """Text that Matplotlib shows as it is, and does not read as a formula."""
    return str(text).replace("$", r"\$")


def picture(
    ax: Axes,
    image: Host,
    cmap: Colormap | str | None = None,
    vmin: float | None = None,
    vmax: float | None = None,
) -> AxesImage:
    """Show pixels as they are, with no ticks. The options are those of `imshow`."""
    ax.set(xticks=[], yticks=[])
    return ax.imshow(image, cmap=cmap, vmin=vmin, vmax=vmax, interpolation="nearest")
