"""Cutting data into the blocks of a block-conditional likelihood."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mixedstate.arrays import Host
from mixedstate.families.mixed import MixedState
from mixedstate.fields import Fields
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel


class Units(NamedTuple):
    """Fields whose `free` sites are scored given the rest. `missing` sites are imputed meanwhile."""

    model: AutoModel
    values: Host
    free: Host
    missing: Host


def whole(model: AutoModel, fields: Fields) -> Units:
    """Each replicate as one block: the full likelihood."""
    everywhere = np.ones((len(fields.values), *fields.shape), bool)
    present = everywhere if fields.present is None else fields.present
    return Units(
        model,
        fields.values,
        present,
        ~everywhere if fields.missing is None else fields.missing,
    )


def cut(
    model: AutoModel, fields: Fields, sites: int, most: int, rng: np.random.Generator
) -> Units:
    """Blocks of about that many sites, no two of which touch."""
    units = whole(model, fields)
    if math.prod(fields.shape) <= sites:
        return units
    if isinstance(model.graph, Lattice) and model.homogeneous:
        return _crops(units, round(sites ** (1 / model.graph.ndim)), most, rng)
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    # That order keeps neighbours close, so alternate runs of it are compact and rarely touch.
    order = reverse_cuthill_mckee(
        model.graph.adjacency(fields.shape).tocsr(), symmetric_mode=True
    )
    runs = np.argsort(order).reshape(fields.shape) // sites
    turn = np.arange(len(units.free)).reshape(-1, *[1] * len(fields.shape))
    return units._replace(free=units.free & ((runs + turn) % 2 == 0))


def _crops(units: Units, side: int, most: int, rng: np.random.Generator) -> Units:
    model, lattice, shape = units.model, units.model.graph, units.free.shape[1:]
    assert isinstance(lattice, Lattice)
    sides = [min(side, n - r * lattice.periodic) for n, r in zip(shape, lattice.reach)]
    window = [s + 2 * r for s, r in zip(sides, lattice.reach)]
    steps = tuple(
        slice(None, n - s + 1 - r * lattice.periodic, s + r)
        for n, s, r in zip(shape, sides, lattice.reach)
    )

    def crops(array: Host, fill: float) -> Host:
        widths = [(0, 0), *((r, r) for r in lattice.reach)] + [(0, 0)] * (
            array.ndim - 1 - len(shape)
        )
        padded = (
            np.pad(array, widths, "wrap")
            if lattice.periodic
            else np.pad(array, widths, constant_values=fill)
        )
        axes = tuple(range(1, 1 + len(shape)))
        view = sliding_window_view(padded, window, axes)[(slice(None), *steps)]
        view = (
            np.moveaxis(view, -1 - len(shape), -1)
            if array.ndim > 1 + len(shape)
            else view
        )
        return view.reshape(-1, *view.shape[1 + len(shape) :])

    values, present, missing = (
        crops(units.values, model.family.vacant),
        crops(units.free, 0),
        crops(units.missing, 0),
    )
    inner = np.pad(np.ones(sides, bool), [(r, r) for r in lattice.reach])
    # Choosing by the rim alone keeps the conditional likelihood valid. A rim of atoms says little
    # about the continuous values, and one with gaps can only be imputed roughly.
    weights = np.where(missing[:, ~inner].any(1), 1e-6, 1.0) * np.maximum(
        present[:, inner].mean(1), 1e-12
    )
    if isinstance(model.family, MixedState):
        weights *= 0.02 + (~model.family.is_atom(values[:, ~inner])).mean(1)
    eligible = np.flatnonzero(weights > 1e-5 * weights.max())
    chosen = rng.choice(
        eligible,
        min(most, len(eligible)),
        replace=False,
        p=weights[eligible] / weights[eligible].sum(),
    )
    return Units(
        model.on(Lattice(lattice.offsets)),
        values[chosen],
        present[chosen] & inner,
        missing[chosen],
    )
