"""Plots of fields, models and chains."""

from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError, ModelError
from mixedstate.fields import as_numbers
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference import Trace
from mixedstate.inference.structure import require_auto_model
from mixedstate.model import AutoModel
from mixedstate.plot.axes import NEAR_BLACK, axes_or_new, new_axes, picture, plain
from mixedstate.terms import EdgeTerm

ATOM_COLOURS = (NEAR_BLACK, "#e69f00", "#009e73", "#cc79a7")
_MISSING_COLOUR = "#b8b8b8"
_DIVERGING = "RdBu_r"
# Scales span these quantiles, so that a few outliers do not flatten the rest.
_COLOUR_QUANTILES = (0.02, 0.98)
# Beyond this share of the colour scale, a cell is too dark for black text.
_DARK_CELL = 0.6


def field(
    x: Data,
    ax: Axes | None = None,
    *,
    atoms: Sequence[float | int] = (0.0,),
    limits: tuple[float | int, float | int] | None = None,
) -> Axes:
    """Draw a 2-D field, with each atom in a colour of its own and missing sites grey.

    Args:
        x: The field, of shape (rows, cols).
        ax: Where to draw.
        atoms: The values to set apart. The first is drawn near black.
        limits: The ends of the colour scale. By default it spans most of the continuous
            values, and is centred on zero if they have both signs.
    """
    values = as_numbers(x)
    ax = axes_or_new(ax)
    if values.ndim != 2:
        raise DataError(f"a picture needs a 2-D field, not shape {values.shape}")
    if limits is None:
        limits = _colour_limits(values, atoms)
    low, high = limits

    name = _DIVERGING if low < 0 < high else "viridis"
    colours = colormaps[name].with_extremes(bad=_MISSING_COLOUR)
    image = picture(ax, values, colours, vmin=low, vmax=high)
    # Each atom is a layer of one colour on top, transparent at the other sites.
    for k, atom in enumerate(atoms):
        layer = np.ma.masked_where(values != np.float32(atom), values)
        colour = ATOM_COLOURS[k % len(ATOM_COLOURS)]
        picture(ax, layer, ListedColormap([colour]))
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.035, 1)))
    return ax


def _colour_limits(values: Host, atoms: Sequence[float | int]) -> tuple[float, float]:
    continuous = values[np.isfinite(values) & ~np.isin(values, atoms)]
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
) -> Sequence[Axes] | Host:
    """Draw a 2-D field beside a simulation, on two axes with one colour scale."""
    if axes is None:
        axes = new_axes(2)
    limits = _colour_limits(as_numbers(data), atoms)
    panels = {"Data": data, "Simulation": simulated}
    for ax, (title, values) in zip(axes, panels.items(), strict=True):
        field(values, ax, atoms=atoms, limits=limits)
        ax.set_title(title)
    return axes


def couplings(
    model: AutoModel, statistics: tuple[str, str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw one coupling of a 2-D lattice model toward each neighbour.

    Args:
        model: The model.
        statistics: The names of a site's statistic and of its neighbour's. By default
            both are the family's last statistic.
        ax: Where to draw.
    """
    ax = axes_or_new(ax)
    require_auto_model(model, "plot.couplings")
    graph = model.graph
    has_edge_terms = any(isinstance(term, EdgeTerm) for term in model.terms)
    if not isinstance(graph, Lattice) or graph.ndim != 2 or not has_edge_terms:
        raise ModelError("couplings by direction need edge terms on a 2-D lattice")
    if statistics is None:
        last = model.family.names[-1]
        statistics = (last, last)
    own, neighbours = statistics

    stencil = _coupling_stencil(model, graph, own, neighbours)
    extent = float(np.abs(stencil[np.isfinite(stencil)]).max(initial=0))
    if extent == 0:
        extent = 1.0
    picture(ax, stencil, _DIVERGING, vmin=-extent, vmax=extent)
    for row, col in np.argwhere(np.isfinite(stencil)):
        value = stencil[row, col]
        colour = "white" if abs(value) > _DARK_CELL * extent else "black"
        ax.text(col, row, f"{value:.3g}", ha="center", va="center", color=colour)
    ax.set_title(plain(f"Coupling of {own} with {neighbours}"))
    return ax


def _coupling_stencil(
    model: AutoModel, lattice: Lattice, own: str, neighbours: str
) -> Float[Host, "rows cols"]:
    """The mean coupling at each offset from the centre; NaN where there is no edge."""
    u = model.family.index(own)
    v = model.family.index(neighbours)
    centre = np.array(lattice.reach)
    stencil = np.full(2 * centre + 1, np.nan)
    natural = model.natural_parameters()
    for k, (offset, beta) in enumerate(zip(lattice.offsets, natural.beta)):
        # Toward the opposite neighbour, the matrix of couplings is transposed.
        forward = np.asarray(beta.get((u, v), 0.0))
        backward = np.asarray(beta.get((v, u), 0.0))
        if k in natural.tables:
            table = np.asarray(natural.tables[k].dense())
            forward = forward + table[..., u, v]
            backward = backward + table[..., v, u]
        stencil[tuple(centre + offset)] = forward.mean()
        stencil[tuple(centre - offset)] = backward.mean()
    return stencil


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
