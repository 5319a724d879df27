"""A histogram of some data, with the law that was fitted to it."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from matplotlib.axes import Axes

from mixedstate.arrays import Data, Host, as_numbers
from mixedstate.errors import ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.inference.support import is_discrete
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.plot.axes import NEAR_BLACK, axes_or_new

_DATA_COLOUR = "#9ecae1"
_FITTED_COLOUR = "#d55e00"
# The bins span these quantiles, so that a few outliers do not flatten the rest.
_QUANTILES = (0.005, 0.995)
# An auto-model's density is taken at so many points of each bin, and is averaged over
# about this many sites. A latent field's law is read from so many of its quantiles.
_POINTS_IN_A_BIN = 4
_CURVE_SITES = 4000
_LATENT_QUANTILES = 2**15
# A gap around the atom is a hole if this many values beside it span less than it does.
_VALUES_BESIDE_A_HOLE = 20
# A law misses the hole if it has this share of its highest density there.
_MISSED = 0.25
_NO_HOLE = "This family of laws has no\nhole for the dead band."


def histogram(
    x: Data,
    model: AutoModel | LatentField | None = None,
    ax: Axes | None = None,
    *,
    bins: int = 60,
) -> Axes:
    """Draw the density of the continuous values, and a stem for each atom's share.

    The stems have a scale of their own, on the right. A hole around the atom, such as a
    dead band leaves, gets its own bin, and a note if the model cannot follow it.

    Args:
        x: The field.
        model: A model whose law is drawn too. That of an auto-model is the mean of each
            site's conditional law given the data around it. Without a model, the only
            atom is zero.
        ax: Where to draw.
        bins: The number of bins.
    """
    values = as_numbers(x)
    ax = axes_or_new(ax)
    atoms, codes = _atoms_and_codes(model)
    observed = values[np.isfinite(values)]
    distinct = np.unique(observed[~np.isin(observed, np.array(codes, values.dtype))])
    hole = _hole(distinct, atoms[0]) if atoms else None
    edges = _bin_edges(observed[np.isin(observed, distinct)], distinct, bins, hole)

    shares, density = _law_of(observed, atoms, edges)
    ax.stairs(density, edges, fill=True, color=_DATA_COLOUR, label="data")
    ax.set(xlabel="value", ylabel="density")
    atom_ax = ax.twinx()
    atom_ax.vlines(atoms, 0, shares, color=NEAR_BLACK, linewidth=1, label="atom, data")
    atom_ax.set(ylim=(0, 1.02), ylabel="share at the atom")

    if model is not None:
        masses, curve = _fitted_law(model, values, atoms, edges)
        ax.plot(
            (edges[:-1] + edges[1:]) / 2, curve, color=_FITTED_COLOUR, label="fitted"
        )
        atom_ax.plot(atoms, masses, "o", color=_FITTED_COLOUR, label="atom, fitted")
        if hole and curve[np.searchsorted(edges, atoms[0]) - 1] > _MISSED * curve.max():
            ax.annotate(
                _NO_HOLE,
                (0.02, 0.97),
                xycoords="axes fraction",
                va="top",
                color=_FITTED_COLOUR,
                fontsize="x-small",
            )

    density_handles, _ = ax.get_legend_handles_labels()
    atom_handles, _ = atom_ax.get_legend_handles_labels()
    handles = density_handles + atom_handles
    atom_ax.legend(
        handles=handles, frameon=False, fontsize="x-small", loc="upper right"
    )
    return ax


def _atoms_and_codes(
    model: AutoModel | LatentField | None,
) -> tuple[list[float], list[float]]:
    """The atoms that lie on the axis of values, and the codes of all the atoms."""
    if model is None:
        return [0.0], [0.0]
    if isinstance(model, LatentField):
        return list(model.atoms), list(model.atoms)
    family = model.family
    if not isinstance(family, MixedState) or family.event_shape:
        raise ModelError("the histogram shows a MixedState family of scalars")
    numeric_atoms = [atom for atom in family.atoms if not isinstance(atom, str)]
    return numeric_atoms, list(family.codes)


def _hole(distinct: Float[Host, " values"], atom: float) -> tuple[float, float] | None:
    """The values on either side of an atom, if chance cannot explain their gap."""
    count = _VALUES_BESIDE_A_HOLE
    below = distinct[distinct < atom][-count:]
    above = distinct[distinct > atom][:count]
    if min(len(below), len(above)) < count:
        return None
    if above[0] - below[-1] < np.ptp(below) + np.ptp(above):
        return None
    return float(below[-1]), float(above[0])


def _bin_edges(
    values: Host, distinct: Host, bins: int, hole: tuple[float, float] | None
) -> Float[Host, " edges"]:
    if len(distinct) < 2:
        return np.histogram_bin_edges(values, bins)
    low, high = np.quantile(values, _QUANTILES)
    edges: Host = np.linspace(low, high, bins + 1)
    # Rounded values would fill some bins more than others, unless edges fall midway.
    ends = np.pad(distinct, 1, "reflect", reflect_type="odd")
    midpoints = (ends[:-1] + ends[1:]) / 2
    edges = midpoints[np.searchsorted(distinct, edges)]
    if hole is not None:
        half_bin = (edges[-1] - edges[0]) / bins / 2
        is_clear = (edges < hole[0] - half_bin) | (edges > hole[1] + half_bin)
        edges = np.append(edges[is_clear], np.multiply(hole, 1 - 1e-6))
    edges = np.unique(edges)
    return edges if len(edges) > 1 else midpoints


def _law_of(
    values: Float[Host, " values"], atoms: list[float], edges: Float[Host, " edges"]
) -> tuple[Float[Host, " atoms"], Float[Host, " bins"]]:
    """Each atom's share of some values, and the density of the others in each bin."""
    at_atoms = values[:, None] == np.array(atoms, values.dtype)
    counts, _ = np.histogram(values[~at_atoms.any(axis=1)], edges)
    # Both parts are shares of all the values, so that their masses add up to one.
    total = max(len(values), 1)
    return at_atoms.sum(axis=0) / total, counts / np.diff(edges) / total


def _fitted_law(
    model: AutoModel | LatentField,
    values: Host,
    atoms: list[float],
    edges: Float[Host, " edges"],
) -> tuple[Float[Host, " atoms"], Float[Host, " bins"]]:
    """The same for a model."""
    if isinstance(model, LatentField):
        from scipy.special import ndtri

        marginal, _ = model.parts()
        scores = ndtri((np.arange(_LATENT_QUANTILES) + 0.5) / _LATENT_QUANTILES)
        by_station = np.multiply.outer(scores, np.ones(marginal.scores.shape[:-1]))
        return _law_of(np.ravel(marginal.quantile(by_station)), atoms, edges)

    within = (np.arange(_POINTS_IN_A_BIN) + 0.5) / _POINTS_IN_A_BIN
    points = edges[:-1, None] + np.diff(edges)[:, None] * within
    if is_discrete(model.family):
        points = np.round(points)
    atoms_and_points = np.append(atoms, points).astype(np.float32)
    law = _mean_conditional_law(model, values.astype(np.float32), atoms_and_points)
    masses, density = np.split(np.asarray(law), [len(atoms)])
    # At a point that falls on an atom, the law gave the mass.
    is_density = ~np.isin(points, atoms)
    return masses, density.reshape(points.shape).mean(axis=1, where=is_density)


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
