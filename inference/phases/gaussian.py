"""A mixed Gaussian field with no site on an atom, whose Z has a closed form.

Its log density is k + c·x − ½ xᵀQx, so log Z = k + ½ (n log 2π − log det Q + cᵀQ⁻¹c).
That is a lower bound on the log Z of the mixed field.
"""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy import sparse
from scipy.sparse import linalg

from mixedstate.arrays import Host, Shape
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.gaussian import Gaussian
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.restriction import Restriction, on_all_sites
from mixedstate.inference.support import continuous_part, is_discrete
from mixedstate.model import AutoModel

# The factor of Q fills in. These bounds keep its time to a few seconds: on the edges of
# a grid of one or two dimensions, and on the sites of any other graph.
_GRID_EDGES = 2**19
_GRAPH_SITES = 2**12


class GaussianField(NamedTuple):
    """log Z, and independent draws."""

    log_partition: float
    fields: Float[Host, "draws *sites"]


def without_atoms(
    model: AutoModel, shape: Shape, rng: np.random.Generator, n_draws: int
) -> GaussianField | None:
    """The field, or None if it is not Gaussian or is too large to factorise."""
    family = model.family
    if isinstance(family, AbstractFinite) or is_discrete(family):
        return None
    if type(continuous_part(family)) is not Gaussian or not _is_small(model, shape):
        return None
    form = _quadratic_form(Restriction.whole(model, shape))
    if form is None:
        return None
    constant, linear, precision = form

    # With no pivoting, the factors of a symmetric matrix are L and D·Lᵀ.
    factors = linalg.splu(
        precision.tocsc(),
        permc_spec="MMD_AT_PLUS_A",
        diag_pivot_thresh=0,
        options={"SymmetricMode": True},
    )
    pivots = factors.U.diagonal()
    mean = factors.solve(linear)
    log_volume = len(linear) * math.log(2 * math.pi) - np.log(pivots).sum()
    log_partition = constant + (log_volume + linear @ mean) / 2

    # L·√D·z has the covariance Q, so its product with Q⁻¹ has the covariance Q⁻¹.
    noise = np.sqrt(pivots)[:, None] * rng.standard_normal((len(linear), n_draws))
    draws = mean[:, None] + factors.solve((factors.L @ noise)[factors.perm_r])
    fields = on_all_sites(model, shape, draws, family.vacant)
    return GaussianField(float(log_partition), np.moveaxis(fields, -1, 0))


def _is_small(model: AutoModel, shape: Shape) -> bool:
    n_sites = math.prod(shape)
    graph = model.graph
    if isinstance(graph, Lattice) and graph.ndim <= 2:
        return n_sites * len(graph.offsets) * max(graph.reach) <= _GRID_EDGES
    return n_sites <= _GRAPH_SITES


def _quadratic_form(
    law: Restriction,
) -> tuple[float, Float[Host, " sites"], sparse.coo_array] | None:
    """k, c and Q, or None if the log density has a higher power of x."""
    n_sites = len(law.alpha)
    names = law.family.names
    heads, tails = law.pairs.T
    # Off the atoms, s is one and the indicators of the other atoms are zero.
    coefficients = {"s": np.zeros(n_sites), **dict(zip(names, law.alpha.T.copy()))}
    coupling = np.zeros(len(heads))
    for (u, v), values in law.beta.items():
        pair = {names[u], names[v]}
        if pair == {"x"}:
            coupling = values
        elif names[v] == "s":
            coefficients[names[u]] += np.bincount(heads, values, n_sites)
        elif names[u] == "s":
            coefficients[names[v]] += np.bincount(tails, values, n_sites)
        elif pair <= {"x", "-x^2"} and values.any():
            return None

    sites = np.arange(n_sites)
    entries = np.concatenate([2 * coefficients["-x^2"], -coupling, -coupling])
    rows = np.concatenate([sites, heads, tails])
    columns = np.concatenate([sites, tails, heads])
    precision = sparse.coo_array((entries, (rows, columns)))
    return float(coefficients["s"].sum()), coefficients["x"], precision
