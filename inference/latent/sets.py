"""Choosing the sets of sites whose likelihood a fit adds up."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mixedstate.arrays import Host
from mixedstate.inference.latent.coordinates import KernelCoordinates
from mixedstate.inference.latent.readings import Readings
from mixedstate.latent.field import LatentField

# This share of a set is the sites nearest to its centre.
_PATCH_SHARE = 0.4
# A lattice has this many patterns of offsets. Among stations each centre has a pattern
# of its own, and they are the dearer part, so there are at most this many.
_LATTICE_PATTERNS = 6
_MOST_PATTERNS = 48
# Centres are chosen among this many sites, and those on an atom have these odds.
_CANDIDATES = 2**14
_ODDS_ON_ATOMS = 0.05


class Selection(NamedTuple):
    """Sets of sites, which come in patterns.

    Attributes:
        places: Where the sites of each pattern lie, up to a shift.
        replicates: The replicate of each set.
        sites: The number of each of its sites, or −1 for one beyond the field.
        spacing: The typical distance between neighbouring sites.
        extent: The side of the field.
    """

    places: Float[Host, "patterns sites axes"]
    replicates: Int[Host, "patterns sets"]
    sites: Int[Host, "patterns sets sites"]
    spacing: float
    extent: float

    def of(
        self, values: Float[Host, "replicates _"]
    ) -> Float[Host, "patterns sets sites"]:
        """The values at the sets' sites, with NaN beyond the field."""
        found = values[self.replicates[..., None], self.sites]
        return np.where(self.sites < 0, np.nan, found)

    def n_observed(self, values: Float[Host, "replicates _"]) -> int:
        """How many observed sites are in any of the sets, which overlap."""
        numbers = self.replicates[..., None] * values.shape[1] + self.sites
        return len(np.unique(numbers[np.isfinite(self.of(values))]))

    def positions(self, readings: Readings) -> Float[Host, " sets"]:
        """Where each centre lies in the flattened data, in units of a replicate."""
        within = self.sites[..., 0] / readings.values.shape[1]
        return np.ravel(self.replicates + within)


def select(
    model: LatentField,
    readings: Readings,
    n_sets: int,
    n_sites: int,
    rng: np.random.Generator,
) -> Selection:
    """About so many sets, of up to so many sites.

    A patch that is all atoms says little, so most sets are centred off the atoms. That
    does not bias a likelihood which is conditional on the centre.
    """
    if model.coordinates is None:
        return _on_lattice(model, readings, n_sets, n_sites, rng)
    return _among_stations(model, readings, n_sets, n_sites, rng)


def _centres(
    model: LatentField, values: Host, count: int, rng: np.random.Generator
) -> Host:
    """The positions of up to so many of some values. None is missing."""
    read = np.flatnonzero(np.isfinite(values))
    candidates = rng.choice(read, min(len(read), _CANDIDATES), replace=False)
    on_atom = np.isin(values[candidates], np.array(model.atoms, values.dtype))
    odds = np.where(on_atom, _ODDS_ON_ATOMS, 1)
    return rng.choice(candidates, count, count > len(candidates), odds / odds.sum())


def _widening(distances: Host, count: int, rng: np.random.Generator) -> Host:
    """The nearest sites, and others that are spread evenly over the log of distance."""
    order = np.argsort(distances, kind="stable")
    if len(order) <= count:
        return order
    n_near = math.ceil(_PATCH_SHARE * count)
    odds = 1 / np.arange(n_near, len(order))
    further = rng.choice(order[n_near:], count - n_near, False, odds / odds.sum())
    return np.concatenate([order[:n_near], further])


def _on_lattice(
    model: LatentField,
    readings: Readings,
    n_sets: int,
    n_sites: int,
    rng: np.random.Generator,
) -> Selection:
    shape = np.array(readings.shape)
    reach = KernelCoordinates.on_lattice(1, readings.shape).reach
    half_sides = np.minimum(shape // 2, int(reach) // 2)
    box = np.indices(2 * half_sides + 1).reshape(len(shape), -1).T - half_sides
    distances = np.linalg.norm(box, axis=1)
    patterns = [_widening(distances, n_sites, rng) for _ in range(_LATTICE_PATTERNS)]
    offsets = box[np.array(patterns)]

    count = (_LATTICE_PATTERNS, math.ceil(n_sets / _LATTICE_PATTERNS))
    centres = _centres(model, readings.values.ravel(), math.prod(count), rng).reshape(
        count
    )
    replicates, *indices = np.unravel_index(centres, (len(readings.values), *shape))
    places = np.stack(indices, axis=-1)[:, :, None] + offsets[:, None]
    is_inside = ((places >= 0) & (places < shape)).all(-1)
    numbers = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), shape, "clip")
    sites = np.where(is_inside, numbers, -1)
    return Selection(offsets.astype(float), replicates, sites, 1.0, float(shape.max()))


def _among_stations(
    model: LatentField,
    readings: Readings,
    n_sets: int,
    n_sites: int,
    rng: np.random.Generator,
) -> Selection:
    places = np.asarray(model.coordinates)
    is_read = np.isfinite(readings.values)
    reporting = np.flatnonzero(is_read.any(0))
    n_patterns = min(math.ceil(4 * len(reporting) / n_sites), _MOST_PATTERNS)
    if len(reporting) <= n_sites:
        n_patterns = 1
    n_each = min(math.ceil(n_sets / n_patterns), len(is_read))

    patterns = []
    spacings = []
    for centre in rng.choice(reporting, n_patterns):
        distances = np.linalg.norm(places[reporting] - places[centre], axis=1)
        patterns.append(reporting[_widening(distances, n_sites, rng)])
        spacings.append(distances.min(where=distances > 0, initial=np.inf))
    records = [readings.values[:, pattern[0]] for pattern in patterns]
    replicates = np.array([_centres(model, record, n_each, rng) for record in records])
    sites = np.repeat(np.array(patterns)[:, None], n_each, axis=1)
    extent = float(np.ptp(places, axis=0).max()) or 1.0
    spacing = min(float(np.median(spacings)), extent)
    return Selection(places[np.array(patterns)], replicates, sites, spacing, extent)
