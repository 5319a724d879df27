"""Cutting data into the blocks of a block-conditional likelihood."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from numpy.lib.stride_tricks import sliding_window_view

from mixedstate.arrays import Host
from mixedstate.families.mixed import MixedState
from mixedstate.fields import Fields
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.fitting.stencil import suits_stencil
from mixedstate.inference.structure import ranks_by_nearness
from mixedstate.model import AutoModel

# The odds of choosing a block, relative to one whose rim is complete and continuous.
_ODDS_WITH_GAPS = 1e-6
_ODDS_WITH_ATOMS = 0.02
_LEAST_ODDS = 1e-5


class Blocks(NamedTuple):
    """Fields whose `free` sites are scored given the rest.

    Attributes:
        model: The model on one of these fields.
        missing: The sites that are imputed while the fit runs.
        present: Which sites exist, if a centred model needs to know.
    """

    model: AutoModel
    values: Float[Host, "blocks ..."]
    free: Bool[Host, "blocks *sites"]
    missing: Bool[Host, "blocks *sites"]
    present: Bool[Host, "blocks *sites"] | None = None

    @property
    def n_scored(self) -> int:
        """How many observed sites are scored."""
        return int((self.free & ~self.missing).sum())


def whole(model: AutoModel, fields: Fields) -> Blocks:
    """Each replicate as one block, which gives the full likelihood."""
    missing = np.zeros((len(fields.values), *fields.shape), bool)
    if fields.missing is not None:
        missing = np.asarray(fields.missing)
    present = None
    if fields.present is not None and model.centred:
        present = np.asarray(fields.present)
    free = np.asarray(fields.observed) | missing
    return Blocks(model, np.asarray(fields.values), free, missing, present)


def cut(
    model: AutoModel, fields: Fields, sites: int, most: int, rng: np.random.Generator
) -> Blocks:
    """Blocks of about that many sites, no two of which touch."""
    blocks = whole(model, fields)
    if math.prod(fields.shape) <= sites:
        return blocks
    if suits_stencil(model):
        side = round(sites ** (1 / model.graph.ndim))
        crops, rim = _crops(blocks, side)
        return _chosen(crops, rim, most, rng)
    # Alternate runs of this order are compact, and seldom touch. Successive replicates
    # free the even runs and the odd ones in turn.
    runs = ranks_by_nearness(model.graph, fields.shape) // sites
    turns = np.arange(len(blocks.free)).reshape(-1, *[1] * len(fields.shape))
    return blocks._replace(free=blocks.free & ((runs + turns) % 2 == 0))


def _crops(blocks: Blocks, side: int) -> tuple[Blocks, Bool[Host, "*sites"]]:
    """Every cube of that side on a grid, each within its rim, and where that rim is."""
    model = blocks.model
    lattice = model.graph
    assert isinstance(lattice, Lattice)
    ndim = lattice.ndim
    sides, starts = [], []
    for n, reach in zip(blocks.free.shape[1:], lattice.reach):
        # On a torus the last block must not touch the first.
        room = n - reach if lattice.periodic else n
        sides.append(min(side, room))
        starts.append(slice(None, room - sides[-1] + 1, sides[-1] + reach))
    rim_widths = [(reach, reach) for reach in lattice.reach]
    rim = np.pad(np.zeros(sides, bool), rim_widths, constant_values=True)

    site_axes = tuple(range(1, 1 + ndim))

    def crops_of(array: Host, fill: float | bool) -> Host:
        event = array.shape[1 + ndim :]
        widths = [(0, 0), *rim_widths, *[(0, 0)] * len(event)]
        if lattice.periodic:
            padded = np.pad(array, widths, "wrap")
        else:
            padded = np.pad(array, widths, constant_values=fill)
        windows = sliding_window_view(padded, rim.shape, site_axes)
        windows = windows[(slice(None), *starts)]
        if event:  # the windows' own axes were put after it
            windows = np.moveaxis(windows, 1 + ndim, -1)
        return np.reshape(windows, (-1, *rim.shape, *event))

    crops = Blocks(
        model.on(Lattice(lattice.offsets)),
        crops_of(blocks.values, model.family.vacant),
        crops_of(blocks.free, False) & ~rim,
        crops_of(blocks.missing, False),
    )
    return crops, rim


def _chosen(crops: Blocks, rim: Host, most: int, rng: np.random.Generator) -> Blocks:
    """Some of the crops. Choosing by the rim alone keeps the likelihood valid."""
    model, values, free, missing, _ = crops
    # A rim with gaps can only be imputed roughly.
    odds = np.where(missing[:, rim].any(axis=1), _ODDS_WITH_GAPS, 1.0)
    odds *= np.maximum(free[:, ~rim].mean(axis=1), 1e-12)
    if isinstance(model.family, MixedState):
        # A rim of atoms says little about the continuous values.
        continuous = ~model.family.is_atom(values[:, rim])
        odds *= _ODDS_WITH_ATOMS + continuous.mean(axis=1)
    eligible = np.flatnonzero(odds > _LEAST_ODDS * odds.max())
    probabilities = odds[eligible] / odds[eligible].sum()
    count = min(most, len(eligible))
    # They stay in the order of the data, so that runs of them are compact.
    chosen = np.sort(rng.choice(eligible, count, replace=False, p=probabilities))
    return Blocks(model, values[chosen], free[chosen], missing[chosen])
