"""Plots of fields, residuals and chains."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Colormap, ListedColormap, Normalize

from mixedstate.arrays import Data, Host, as_numbers
from mixedstate.errors import DataError
from mixedstate.inference import Trace
from mixedstate.names import axis_names
from mixedstate.plot.axes import (
    DIVERGING,
    NEAR_BLACK,
    axes_or_new,
    colour_bar,
    new_axes,
    picture,
    plain,
)
from mixedstate.plot.maps import Places

ATOM_COLOURS = (NEAR_BLACK, "#e69f00", "#009e73", "#cc79a7")
_MISSING_COLOUR = "#b8b8b8"
# The darkest part of viridis would look like the first atom.
_SEQUENTIAL = ListedColormap(colormaps["viridis"](np.linspace(0.25, 1, 192)))
# Scales span these quantiles, so that a few outliers do not flatten the rest.
_COLOUR_QUANTILES = (0.02, 0.98)
_PLOTTED_RANKS = 400


def field(
    x: Data,
    ax: Axes | None = None,
    *,
    atoms: Sequence[float | int] = (0.0,),
    limits: tuple[float | int, float | int] | None = None,
    where: Any = None,
) -> Axes:
    """Draw a field, with each atom in a colour of its own and missing sites grey.

    Args:
        x: The field, of shape (rows, cols), or one value for each site of a map.
        ax: Where to draw.
        atoms: The values to set apart. The first is drawn near black.
        limits: The ends of the colour scale. By default it spans most of the continuous
            values, and is centred on zero if they have both signs.
        where: For a map, the sites' coordinates (x, y) or their geometries, such as a
            `GeoDataFrame`. Its labels are matched to those of `x`.
    """
    values = as_numbers(x)
    ax = axes_or_new(ax)
    if values.ndim != (2 if where is None else 1):
        raise DataError(
            "a picture needs a 2-D field, or one value for each site together with "
            f"where=, not shape {values.shape}"
        )
    continuous = _continuous(values, atoms)
    if limits is None:
        limits = _colour_limits(continuous)
    low, high = limits

    scale = colormaps[DIVERGING] if low < 0 < high else _SEQUENTIAL
    colours = scale.with_extremes(bad=_MISSING_COLOUR)
    draw: Callable[..., ScalarMappable]
    if where is None:
        draw = functools.partial(_image, ax)
    else:
        (ids,) = axis_names(x) or (None,)
        draw = functools.partial(Places.of(where, ids, len(values)).draw, ax)
    key = draw(np.ma.masked_invalid(values), colours, Normalize(low, high))
    if continuous.size:
        colour_bar(ax, key)

    # Each atom is a layer of one colour on top, transparent at the other sites.
    for k, atom in enumerate(atoms):
        is_atom = values.astype(np.float32) == np.float32(atom)
        colour = ATOM_COLOURS[k % len(ATOM_COLOURS)]
        draw(np.ma.masked_array(values, ~is_atom), ListedColormap([colour]))
    return ax


def _image(
    ax: Axes, values: Host, cmap: Colormap, norm: Normalize | None = None
) -> ScalarMappable:
    image = picture(ax, values, cmap)
    image.set_norm(norm)
    return image


def _continuous(values: Host, atoms: Sequence[float | int]) -> Host:
    return np.asarray(values[np.isfinite(values) & ~np.isin(values, atoms)])


def _colour_limits(continuous: Host) -> tuple[float, float]:
    if continuous.size == 0:
        return 0.0, 1.0
    low, high = np.quantile(continuous, _COLOUR_QUANTILES).tolist()
    if low < 0 < high:
        extent = max(-low, high)
        return -extent, extent
    return low, high


def comparison(
    data: Data,
    simulated: Data,
    axes: Sequence[Axes] | Host | None = None,
    *,
    atoms: Sequence[float | int] = (0.0,),
    where: Any = None,
) -> Sequence[Axes] | Host:
    """Draw a field beside a simulation, on two axes with one colour scale."""
    if axes is None:
        axes = new_axes(2)
    limits = _colour_limits(_continuous(as_numbers(data), atoms))
    panels = {"Data": data, "Simulation": simulated}
    for ax, (title, values) in zip(axes, panels.items(), strict=True):
        field(values, ax, atoms=atoms, limits=limits, where=where)
        ax.set_title(title)
    return axes


def residuals(
    u: Data, axes: Sequence[Axes] | Host | None = None, *, where: Any = None
) -> Sequence[Axes] | Host:
    """Draw the result of `inference.residuals` as normal scores, on two axes.

    On the left, a model that fits keeps the scores near the diagonal. The band holds
    95% of independent ones, point by point. On the right, it leaves no pattern. Over
    replicates, that side shows each site's mean score in standard errors.

    Args:
        u: The residuals.
        axes: Where to draw.
        where: The sites' places, as in `field`. Without it, the last two axes are drawn
            as a picture, or a single one as a series.
    """
    from scipy import special, stats

    scores = special.ndtri(as_numbers(u))
    ordered = np.sort(scores[np.isfinite(scores)])
    if not len(ordered):
        raise DataError("there are no residuals to draw: they lie between 0 and 1")
    if axes is None:
        axes = new_axes(2)
    left, right = axes

    count = len(ordered)
    # Ranks that are evenly spread over the scores keep every point in the tails.
    grid = special.ndtr(np.linspace(-1, 1, _PLOTTED_RANKS) * special.ndtri(0.5 / count))
    ranks = np.unique(np.clip(np.ceil(grid * count), 1, count)).astype(int)
    laws = stats.beta(ranks, count + 1 - ranks)
    lower, expected, upper = (special.ndtri(laws.ppf(p)) for p in (0.025, 0.5, 0.975))
    left.fill_between(expected, lower, upper, color=_MISSING_COLOUR, alpha=0.5, lw=0)
    left.plot(expected, ordered[ranks - 1], ".", color=NEAR_BLACK, markersize=3)
    left.set(xlabel="normal quantile", ylabel="residual, as a normal score")

    n_site_axes = min(scores.ndim, 2) if where is None else 1
    by_replicate = np.ma.masked_invalid(scores).reshape(
        -1, *scores.shape[-n_site_axes:]
    )
    pooled = by_replicate.sum(axis=0) / np.ma.sqrt(by_replicate.count(axis=0))
    pooled = pooled.filled(np.nan)
    if where is None and n_site_axes == 1:
        right.plot(pooled, ".", color=NEAR_BLACK, markersize=3)
        right.set(xlabel="site")
    else:
        ids = (axis_names(u) or (None,))[-1]
        if where is not None and ids is not None:
            import pandas

            pooled = pandas.Series(pooled, list(ids))
        field(pooled, right, atoms=(), limits=(-3, 3), where=where)
    right.set_title("Residuals by site")
    return axes


def traces(
    chains: Trace | Mapping[str, Data], name: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw a traced quantity, with one line for each chain.

    Args:
        chains: A trace, or a mapping from names to arrays of shape (chains, draws).
        name: Which quantity to draw; by default, the first.
        ax: Where to draw.
    """
    ax = axes_or_new(ax)
    quantities = chains.values if isinstance(chains, Trace) else chains
    if name is None:
        name = next(iter(quantities))
    ax.plot(np.asarray(quantities[name]).T, linewidth=0.8)
    ax.set(xlabel="draw", ylabel=plain(name))
    return ax
