"""Plots of a model's couplings."""

from typing import Any

import numpy as np
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize

from mixedstate.arrays import Host
from mixedstate.errors import ModelError
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.structure import require_auto_model
from mixedstate.model import AutoModel
from mixedstate.natural import NaturalParameters
from mixedstate.plot.axes import DIVERGING, axes_or_new, colour_bar, picture, plain
from mixedstate.plot.maps import Places
from mixedstate.terms import EdgeTerm

# Beyond this share of the colour scale, a cell is too dark for black text.
_DARK_CELL = 0.6
# A map with no more sites than this shows their names.
_NAMED_SITES = 30


def couplings(
    model: AutoModel,
    statistics: tuple[str, str] | None = None,
    ax: Axes | None = None,
    *,
    where: Any = None,
) -> Axes:
    """Draw one coupling: toward each neighbour on a 2-D lattice, or on a graph's edges.

    Args:
        model: The model.
        statistics: The names of a site's statistic and of its neighbour's. By default
            both are the last of the family's statistics that is coupled with itself.
        ax: Where to draw.
        where: For a graph, the sites' coordinates or geometries, as in `field`.
    """
    require_auto_model(model, "plot.couplings")
    graph = model.graph
    edge_terms = [term for term in model.terms if isinstance(term, EdgeTerm)]
    is_map = isinstance(graph, Graph) and where is not None
    if not edge_terms or not (is_map or graph.ndim == 2):
        raise ModelError(
            "a picture of couplings needs edge terms, on a 2-D lattice or on a Graph "
            "together with where="
        )
    natural = NaturalParameters.of(edge_terms, model.family, graph)
    names = model.family.names
    if statistics is None:
        coupled = [u for beta in natural.beta for u, v in beta if u == v]
        last = names[max(coupled, default=-1)]
        statistics = (last, last)
    u, v = map(model.family.index, statistics)

    ax = axes_or_new(ax)
    if isinstance(graph, Graph):
        places = Places.of(where, graph.ids, graph.n_sites)
        _draw_edges(ax, graph, places, _entry(natural, 0, u, v))
    else:
        assert isinstance(graph, Lattice)
        _draw_stencil(ax, _stencil(natural, graph, u, v))
    ax.set_title(plain(f"Coupling of {names[u]} with {names[v]}"))
    return ax


def _entry(natural: NaturalParameters, k: int, u: int, v: int) -> Float[Host, "..."]:
    """βᵤᵥ on the edges of class k."""
    entry = np.asarray(natural.beta[k].get((u, v), 0.0), float)
    if k in natural.tables:
        entry = entry + np.asarray(natural.tables[k].dense())[..., u, v]
    return np.asarray(entry)


def _extent(values: Host) -> float:
    """Half the width of a colour scale that is centred on zero."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0


def _draw_edges(ax: Axes, graph: Graph, places: Places, coupling: Host) -> None:
    values = np.broadcast_to(coupling, len(graph.pairs))
    extent = _extent(values)
    # The strongest are drawn last, on top.
    order = np.argsort(np.abs(values))
    lines = LineCollection(
        list(places.centres[graph.pairs[order]]),
        array=values[order],
        cmap=DIVERGING,
        norm=Normalize(-extent, extent),
        linewidths=0.4 + 1.6 * np.minimum(np.abs(values[order]) / extent, 1),
        zorder=1.5,
    )
    places.draw(ax, np.zeros(graph.n_sites), ListedColormap(["white"]))
    ax.add_collection(lines)
    colour_bar(ax, lines)
    if graph.ids is not None and graph.n_sites <= _NAMED_SITES:
        ax.margins(0.12)
        for name, centre in zip(graph.ids, places.centres):
            ax.annotate(plain(name), centre, (6, 6), textcoords="offset points", size=7)


def _stencil(
    natural: NaturalParameters, lattice: Lattice, u: int, v: int
) -> Float[Host, "rows cols"]:
    """The mean coupling at each offset from the centre; NaN where there is no edge."""
    centre = np.array(lattice.reach)
    stencil = np.full(2 * centre + 1, np.nan)
    for k, offset in enumerate(lattice.offsets):
        # Toward the opposite neighbour, the matrix of couplings is transposed.
        stencil[tuple(centre + offset)] = _entry(natural, k, u, v).mean()
        stencil[tuple(centre - offset)] = _entry(natural, k, v, u).mean()
    return stencil


def _draw_stencil(ax: Axes, stencil: Float[Host, "rows cols"]) -> None:
    extent = _extent(stencil)
    picture(ax, stencil, DIVERGING, vmin=-extent, vmax=extent)
    for row, col in np.argwhere(np.isfinite(stencil)):
        value = stencil[row, col]
        colour = "white" if abs(value) > _DARK_CELL * extent else "black"
        ax.text(col, row, f"{value:.3g}", ha="center", va="center", color=colour)
