"""Segmentation of motion maps pixel by pixel, with an auto-model for each class."""

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import jax
import numpy as np

from mixedstate import inference
from mixedstate.arrays import Host
from mixedstate.errors import DataError, ModelError
from mixedstate.families.mixed import MixedState
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.graphs.lattice import Lattice
from mixedstate.model import AutoModel
from mixedstate.models.labelling import Labeller, best_labels
from mixedstate.models.motion_texture import cells
from mixedstate.models.motion_texture.channels import NEAR, Channel
from mixedstate.models.potts import Potts

_ROUNDS = 3
_MOST_COST = 8.0
_MARGINAL_WEIGHT = 0.2
_FEWEST_SITES = 30
_TORUS = (28, 28)


@dataclasses.dataclass(frozen=True)
class Energy:
    """How a labelling of a motion map is scored and started. Pass one as `preset` to vary the method.

    Attributes:
        form: "conditional" scores each site given its observed neighbours. "joint" uses each class's
            potentials with its true log Z per site. "published" replaces that by −log P(x = 0), as the
            paper does; the error differs between classes, so one often takes the whole map.
        smoothness: γ, what two neighbouring sites gain by agreeing.
        block: Start as the paper does, by clustering the marginal laws of blocks of this side. With
            None, start from the default search.
    """

    form: Literal["conditional", "joint", "published"] = "conditional"
    smoothness: float = 0.5
    block: int | None = None

    def __post_init__(self) -> None:
        if (
            self.form not in ("conditional", "joint", "published")
            or not 0 <= self.smoothness < math.inf
        ):
            raise DataError(
                f"form is 'conditional', 'joint' or 'published', and smoothness ≥ 0: {self}"
            )


PUBLISHED = Energy("published", 0.6, 20)


def follow(
    maps: Iterable[Host],
    count: int | None,
    known: Sequence[AutoModel] | None,
    template: AutoModel,
    energy: Energy,
    engine: Any,
    seed: int,
) -> Iterator[tuple[Host, int]]:
    """The labels of each map, and the number of classes. Each map starts from the last one's labels."""
    labels, classes = None, [_Class(model) for model in known or ()]
    for x in maps:
        if labels is None and known is None and x.any():
            labels, count = _start(x, count, energy, seed)
            classes = [_Class(template) for _ in range(count)]
            rounds = _ROUNDS
        else:
            rounds = 1
        for _ in range(rounds if classes and (known or x.any()) else 0):
            if known is None:
                classes = [
                    c.refitted(x, np.asarray(labels == k))
                    for k, c in enumerate(classes)
                ]
            labels = _relabel(x, classes, labels, energy, engine)
        yield (
            np.zeros(x.shape, np.int32) if labels is None else labels,
            len(classes) or count or 1,
        )


@dataclasses.dataclass
class _Class:
    """A class's model, with what the joint form charges for each of its sites."""

    model: AutoModel
    zeros: float | None = None
    charge: float | None = None

    @property
    def ready(self) -> bool:
        return all(term.value is not None for term in self.model.terms)

    def refitted(self, x: Host, region: Host) -> "_Class":
        if region.sum() < _FEWEST_SITES:
            return self
        if (
            not x[region].any()
        ):  # a still region: a few faint specks give it a model that is all but zero
            x = np.where(
                np.random.default_rng(0).random(x.shape) < 5 / region.sum(),
                np.float32(np.abs(x).max() / 100),
                0,
            )
            x.flat[np.argmax(region)] = x.max() / 2 or 1.0
        fitted = inference.fit(self.model, x, mask=region, ridge=0.1)
        mixed = isinstance(self.model.family, MixedState)
        return _Class(
            fitted.model, float(MixedGaussianLaw.of(x[region]).rho) if mixed else None
        )

    def per_site(self, form: str) -> float:
        if self.charge is None:
            assert isinstance(self.model.graph, Lattice)
            torus, mixed = (
                self.model.on(Lattice(self.model.graph.offsets, periodic=True)),
                isinstance(self.model.family, MixedState),
            )
            if form == "published" and mixed:
                zeros = (
                    self.zeros
                    or MixedGaussianLaw.of(
                        inference.sample(
                            jax.random.key(0), torus, (128, 128), sweeps=500
                        )
                    ).rho
                )
                self.charge = -math.log(zeros)
            else:
                engine = (
                    inference.ClampedSite(chains=32)
                    if mixed
                    else inference.ThermodynamicIntegration(15, 256)
                )
                self.charge = inference.log_partition(
                    torus, _TORUS, engine=engine
                ).value / math.prod(_TORUS)
        return self.charge


_conditional = jax.jit(AutoModel.conditional_log_prob)
_site_potentials, _edge_potentials = (
    jax.jit(AutoModel.site_potentials),
    jax.jit(AutoModel.edge_potentials),
)


def _relabel(
    x: Host, classes: Sequence[_Class], labels: Host | None, energy: Energy, engine: Any
) -> Host:
    graph, engine = classes[0].model.graph, engine or inference.GraphCut()
    if not isinstance(graph, Lattice) or graph.ndim != 2:
        raise ModelError("class models must be on a 2-D lattice")
    usable = [k for k, c in enumerate(classes) if c.ready]
    unary, coupling = (
        np.full((*x.shape, len(classes)), -np.inf, np.float32),
        np.asarray(energy.smoothness),
    )
    if energy.form == "conditional":
        scores = np.array([_conditional(classes[k].model, x) for k in usable])
        # A model with two phases explains all-zero patches as well as a still class does; its share of zeros does not.
        if all(shares := [classes[k].zeros for k in usable]):
            rho = np.reshape(np.array(shares, np.float32), (-1, 1, 1))
            scores += _MARGINAL_WEIGHT * np.where(x == 0, np.log(rho), np.log1p(-rho))
        unary[..., usable] = np.moveaxis(
            np.maximum(scores - scores.max(0), -_MOST_COST), 0, -1
        )
    else:
        coupling = np.full(
            (len(graph.offsets), *unary.shape), energy.smoothness, np.float32
        )
        for k in usable:
            unary[..., k] = -_site_potentials(classes[k].model, x) - classes[
                k
            ].per_site(energy.form)
            coupling[..., k] -= _edge_potentials(classes[k].model, x)
    return best_labels(
        Labeller.from_labels(engine, labels)(
            Potts(unary, coupling, graph=Lattice(graph.offsets))
        )
    )


def _start(x: Host, count: int | None, energy: Energy, seed: int) -> tuple[Host, int]:
    if energy.block is None:
        evidence = cells.Evidence.of(
            [(Channel(x / np.abs(x[x != 0]).mean(), NEAR), 1.0)]
        )._replace(atoms=1.0)
        partition = cells.search(evidence, count, None, 0.5, seed)
        return cells.to_pixels(partition, evidence.side, x.shape), partition.classes
    if count is None:
        raise DataError(
            "the published start cannot choose the number of textures; give n_textures"
        )
    return _medoid_blocks(x, count, energy.block, seed), count


def _medoid_blocks(x: Host, count: int, side: int, seed: int) -> Host:
    """Blocks clustered around medoids; −1 for those further from theirs than 0.3 of the cluster's diameter."""
    from mixedstate.models.motion_texture.medoids import cluster

    rows, cols = (n // max(side, 1) for n in x.shape)
    if side < 2 or rows * cols < count:
        raise DataError(
            f"a frame of shape {x.shape} is smaller than {count} blocks of {side}×{side}; use a smaller block"
        )
    laws = MixedGaussianLaw.of(
        x[: rows * side, : cols * side].reshape(rows, side, cols, side), (1, 3)
    )
    distances = MixedGaussianLaw(*(part.reshape(-1, 1) for part in laws)).divergence(
        MixedGaussianLaw(*(part.ravel() for part in laws))
    )
    labels, medoids = cluster(np.maximum(distances, 0), count, seed)
    diameters = np.array(
        [
            distances[np.ix_(labels == k, labels == k)].max(initial=0)
            for k in range(count)
        ]
    )
    labels = np.where(
        distances[np.arange(len(labels)), medoids[labels]]
        <= 0.3 * diameters[labels] + 1e-12,
        labels,
        -1,
    )
    blocks = np.kron(labels.reshape(rows, cols), np.ones((side, side), np.int32))
    return np.pad(
        blocks, [(0, n - m) for n, m in zip(x.shape, blocks.shape)], constant_values=-1
    ).astype(np.int32)
