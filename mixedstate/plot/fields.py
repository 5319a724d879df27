"""Plots of fields, models and chains."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from mixedstate.arrays import Host, Numeric
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.fields import as_numbers
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.sampling.run import Trace
from mixedstate.model import AutoModel
from mixedstate.plot.axes import axes_or_new, new_axes, picture, plain
from mixedstate.terms import EdgeTerm

ATOM_COLOURS = ("#2b2b2b", "#e69f00", "#009e73", "#cc79a7")
_MISSING = "#b8b8b8"
_SITES = 4000


def field(
    x: Numeric,
    ax: Axes | None = None,
    *,
    atoms: Sequence[float] = (0.0,),
    limits: tuple[float, float] | None = None,
) -> Axes:
    """A 2-D field, with each atom in a colour of its own (the first near black) and missing sites grey."""
    values, ax = as_numbers(x), axes_or_new(ax)
    if values.ndim != 2:
        raise DataError(f"a picture needs a 2-D field, not shape {values.shape}")
    low, high = limits or _limits(values, atoms)
    colours = colormaps["RdBu_r" if low < 0 < high else "viridis"].with_extremes(
        bad=_MISSING
    )
    image = picture(ax, values, cmap=colours, vmin=low, vmax=high)
    for k, atom in enumerate(atoms):
        solid = ListedColormap([ATOM_COLOURS[k % len(ATOM_COLOURS)]])
        picture(ax, np.ma.masked_where(values != np.float32(atom), values), cmap=solid)
    ax.figure.colorbar(image, cax=ax.inset_axes((1.02, 0, 0.035, 1)))
    return ax


def _limits(values: Host, atoms: Sequence[float]) -> tuple[float, float]:
    continuous = values[np.isfinite(values) & ~np.isin(values, atoms)]
    low, high = np.quantile(continuous, [0.02, 0.98]) if continuous.size else (0.0, 1.0)
    return (-max(-low, high), max(-low, high)) if low < 0 < high else (low, high)


def comparison(
    data: Numeric,
    simulated: Numeric,
    axes: Sequence[Axes] | None = None,
    *,
    atoms: Sequence[float] = (0.0,),
) -> Sequence[Axes]:
    """Data beside a simulation, on one colour scale."""
    axes = new_axes(2) if axes is None else axes
    for ax, values, title in zip(
        axes, (data, simulated), ("Data", "Simulation"), strict=True
    ):
        field(
            values, ax, atoms=atoms, limits=_limits(as_numbers(data), atoms)
        ).set_title(title)
    return axes


def histogram(
    x: Numeric,
    model: AutoModel | None = None,
    ax: Axes | None = None,
    *,
    bins: int = 60,
) -> Axes:
    """The density of the continuous values, and a stem on a scale of its own for each atom's share.

    With a model, its law is drawn too: the mean of each site's conditional law, given the data around it.
    """
    values, ax, family = as_numbers(x), axes_or_new(ax), model and model.family
    if family is not None and (
        not isinstance(family, MixedState) or family.event_shape
    ):
        raise ModelError("the histogram shows a MixedState family of scalars")
    atoms = [z for z in (family.atoms if family else (0.0,)) if not isinstance(z, str)]
    seen = values[np.isfinite(values)]
    continuous = seen[~np.isin(seen, family.codes if family else atoms)]
    edges = np.histogram_bin_edges(
        continuous,
        bins,
        tuple(np.quantile(continuous, [0.005, 0.995])) if continuous.size else None,
    )
    ax.stairs(
        np.histogram(continuous, edges)[0] / np.diff(edges) / max(seen.size, 1),
        edges,
        fill=True,
        color="#9ecae1",
        label="data",
    )
    shares, right = (
        [np.mean(seen == atom) if seen.size else 0.0 for atom in atoms],
        ax.twinx(),
    )
    right.vlines(
        atoms, 0, shares, color=ATOM_COLOURS[0], linewidth=3, label="atom, data"
    )
    if model is not None:
        points = np.linspace(edges[0], edges[-1], 200)
        law = np.asarray(
            _mean_law(
                model,
                values.astype(np.float32),
                np.array([*atoms, *points], np.float32),
            )
        )
        ax.plot(
            points,
            np.where(np.isin(points, atoms), np.nan, law[len(atoms) :]),
            color="#d55e00",
            label="fitted",
        )
        right.plot(atoms, law[: len(atoms)], "o", color="#d55e00", label="atom, fitted")
    ax.set(xlabel="value", ylabel="density")
    right.set(ylim=(0, 1.02), ylabel="share at the atom")
    right.legend(
        handles=[
            *ax.get_legend_handles_labels()[0],
            *right.get_legend_handles_labels()[0],
        ],
        frameon=False,
        fontsize="small",
        loc="upper right",
    )
    return ax


@jax.jit
def _mean_law(model: AutoModel, x: jax.Array, points: jax.Array) -> jax.Array:
    theta = jnp.stack(
        [t.ravel()[:: max(x.size // _SITES, 1) | 1] for t in model.conditionals(x)]
    )
    density = jnp.exp(model.family.log_prob(points[:, None], tuple(theta)))
    return jnp.nanmean(jnp.where(jnp.isnan(theta).any(0), jnp.nan, density), axis=1)


def couplings(
    model: AutoModel, statistics: tuple[str, str] | None = None, ax: Axes | None = None
) -> Axes:
    """One coupling of a 2-D lattice model toward each neighbour; by default, that of the last statistic."""
    graph, ax = model.graph, axes_or_new(ax)
    if (
        not isinstance(graph, Lattice)
        or graph.ndim != 2
        or not any(isinstance(t, EdgeTerm) for t in model.terms)
    ):
        raise ModelError("couplings by direction need edge terms on a 2-D lattice")
    names = statistics or (model.family.names[-1],) * 2
    (u, v), reach = map(model.family.index, names), np.array(graph.reach)
    stencil = np.full(2 * reach + 1, np.nan)
    for offset, matrix in zip(graph.offsets, model.natural_parameters().beta):
        stencil[tuple(reach + offset)], stencil[tuple(reach - offset)] = (
            np.mean(matrix.get(uv, 0.0)) for uv in ((u, v), (v, u))
        )
    top = np.nanmax(np.abs(stencil)) or 1.0
    picture(ax, stencil, cmap="RdBu_r", vmin=-top, vmax=top)
    for row, col in np.argwhere(np.isfinite(stencil)):
        strong = abs(stencil[row, col]) > 0.6 * top
        ax.text(
            col,
            row,
            f"{stencil[row, col]:.3g}",
            ha="center",
            va="center",
            color="white" if strong else "black",
        )
    ax.set_title(plain(f"Coupling of {names[0]} with {names[1]}"))
    return ax


def traces(
    chains: Trace | Mapping[str, Any], name: str | None = None, ax: Axes | None = None
) -> Axes:
    """A traced quantity, by default the first, with one line for each chain."""
    values, ax = chains.values if isinstance(chains, Trace) else chains, axes_or_new(ax)
    name = next(iter(values)) if name is None else name
    ax.plot(np.asarray(values[name]).T, linewidth=0.8)
    ax.set(xlabel="draw", ylabel=plain(name))
    return ax
