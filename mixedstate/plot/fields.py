"""Plots of fields, models and chains."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from mixedstate.arrays import Data, Host
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import as_numbers
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference import Trace
from mixedstate.model import AutoModel
from mixedstate.plot.axes import NEAR_BLACK, axes_or_new, new_axes, picture, plain
from mixedstate.terms import EdgeTerm

ATOM_COLOURS = (NEAR_BLACK, "#e69f00", "#009e73", "#cc79a7")
_MISSING_COLOUR = "#b8b8b8"
_DATA_COLOUR = "#9ecae1"
_FITTED_COLOUR = "#d55e00"
_DIVERGING = "RdBu_r"
# Scales span these quantiles, so that a few outliers do not flatten the rest.
_COLOUR_QUANTILES = (0.02, 0.98)
_HISTOGRAM_QUANTILES = (0.005, 0.995)
# The fitted density is drawn through this many points.
_CURVE_POINTS = 200
# It is averaged over about this many sites, which bounds its cost on a large field.
_CURVE_SITES = 4000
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


def histogram(
    x: Data, model: AutoModel | None = None, ax: Axes | None = None, *, bins: int = 60
) -> Axes:
    """Draw the density of the continuous values, and a stem for each atom's share.

    The stems have a scale of their own, on the right.

    Args:
        x: The field.
        model: A model whose law is drawn too, as the mean of each site's conditional
            law given the data around it. Without one, the only atom is zero.
        ax: Where to draw.
        bins: The number of bins.
    """
    values = as_numbers(x)
    ax = axes_or_new(ax)
    atoms, codes = _atoms_and_codes(model)
    observed = values[np.isfinite(values)]
    continuous = observed[~np.isin(observed, codes)]
    # Both parts are shares of all observed sites, so that their masses add up to one.
    n_observed = max(observed.size, 1)

    edges = _bin_edges(continuous, bins)
    counts, _ = np.histogram(continuous, edges)
    density = counts / np.diff(edges) / n_observed
    ax.stairs(density, edges, fill=True, color=_DATA_COLOUR, label="data")
    ax.set(xlabel="value", ylabel="density")

    shares = [np.count_nonzero(observed == atom) / n_observed for atom in atoms]
    atom_ax = ax.twinx()
    atom_ax.vlines(atoms, 0, shares, color=NEAR_BLACK, linewidth=3, label="atom, data")
    atom_ax.set(ylim=(0, 1.02), ylabel="share at the atom")

    if model is not None:
        points = np.linspace(edges[0], edges[-1], _CURVE_POINTS)
        masses, curve = _fitted_law(model, values, atoms, points)
        ax.plot(points, curve, color=_FITTED_COLOUR, label="fitted")
        atom_ax.plot(atoms, masses, "o", color=_FITTED_COLOUR, label="atom, fitted")

    density_handles, _ = ax.get_legend_handles_labels()
    atom_handles, _ = atom_ax.get_legend_handles_labels()
    handles = density_handles + atom_handles
    atom_ax.legend(handles=handles, frameon=False, fontsize="small", loc="upper right")
    return ax


def _atoms_and_codes(model: AutoModel | None) -> tuple[list[float], list[float]]:
    """The atoms that lie on the axis of values, and the codes of all the atoms."""
    if model is None:
        return [0.0], [0.0]
    family = model.family
    if not isinstance(family, MixedState) or family.event_shape:
        raise ModelError("the histogram shows a MixedState family of scalars")
    numeric_atoms = [atom for atom in family.atoms if not isinstance(atom, str)]
    return numeric_atoms, list(family.codes)


def _bin_edges(values: Float[Host, " values"], bins: int) -> Float[Host, " edges"]:
    if values.size == 0:
        return np.histogram_bin_edges(values, bins)
    low, high = np.quantile(values, _HISTOGRAM_QUANTILES)
    return np.histogram_bin_edges(values, bins, range=(low, high))


def _fitted_law(
    model: AutoModel, values: Host, atoms: list[float], points: Float[Host, " points"]
) -> tuple[Float[Host, " atoms"], Float[Host, " points"]]:
    """A model's mass at each atom, and its continuous density at each point."""
    atoms_and_points = np.array([*atoms, *points], np.float32)
    law = _mean_conditional_law(model, values.astype(np.float32), atoms_and_points)
    masses, density = np.split(np.asarray(law), [len(atoms)])
    # At a point that falls on an atom, the law gave the mass. Leave a gap there.
    return masses, np.where(np.isin(points, atoms), np.nan, density)


@jax.jit
def _mean_conditional_law(
    model: AutoModel, x: Float[Array, "*sites"], points: Float[Array, " points"]
) -> Float[Array, " points"]:
    """The mean over sites i of p(point | the neighbours of i), at each point."""
    # The stride is odd, so that an even width does not keep it to the same columns.
    stride = max(x.size // _CURVE_SITES, 1)
    if stride % 2 == 0:
        stride += 1
    theta = jnp.stack([jnp.ravel(part)[::stride] for part in model.conditionals(x)])

    # The axes are (point, site).
    log_density = model.family.log_prob(points[:, None], tuple(theta[:, None, :]))
    undefined = jnp.isnan(theta).any(axis=0, keepdims=True)
    density = jnp.where(undefined, jnp.nan, jnp.exp(log_density))
    return jnp.nanmean(density, axis=1)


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
