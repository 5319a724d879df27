"""The laws that every auto-model obeys."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate.inference.sampling.gibbs import Gibbs
from mixedstate.io.saved import load, save
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.testing import density_laws, latent_laws, strategies
from mixedstate.testing.cases import ModelCase, Patch, cases
from mixedstate.testing.laws import Broken, require, require_close, require_mean, verify

_N_DIRECTIONS = 6
"""The pseudo-likelihood is probed along this many directions, each mostly one term."""
_OTHER_TERMS = 0.1
"""The relative size of the other terms in such a direction."""


def check_model(
    model: AutoModel | LatentField,
    shape: Sequence[int] | None = None,
    *,
    examples: int = 8,
    seed: int = 0,
    only: Collection[str] | None = None,
) -> Table:
    """Test a model's conditionals, density, sampler and estimator against theory.

    Args:
        model: The model. Valid values are drawn for its unset terms, up to the edge of
            integrability. A latent field has laws of its own, on its draws and gaps.
        shape: The shape of the sites; by default the model's own, or a small one.
        examples: How many examples each law is tried on.
        seed: Chooses them.
        only: Check just the laws whose names hold one of these words.

    Returns:
        The laws that held.

    Raises:
        LawViolation: With the law in words and a shrunk counterexample.
        NotIntegrableError: If the model's own values fail its family's condition.
    """
    if isinstance(model, LatentField):
        fields = latent_laws.cases(model, shape)
        title = f"{model.name} obeys every law"
        return verify(latent_laws.LAWS, fields, title, examples, seed, only)
    strategy = cases(model, shape)
    if all(term.value is not None for term in model.terms):
        sites = model.resolve_shape(shape or strategies.small_shape(model))
        model.require_integrable(sites)
    return verify(LAWS, strategy, f"{model.name} obeys every law", examples, seed, only)


def _colouring(case: ModelCase) -> None:
    colours = case.model.graph.colouring(case.shape).ravel()
    clashes = np.argwhere(case.neighbours() & (colours[:, None] == colours))
    if len(clashes):
        i, j = clashes[0]
        raise Broken(f"The neighbours {i} and {j} both have colour {colours[i]}.")


def _invariance(case: ModelCase) -> None:
    Patch.of(case).require_kept_by(Gibbs(), sweeps=4)


@jax.jit
def _derivatives(
    model: AutoModel,
    x: Float[Array, "fields ..."],
    counted: Bool[Array, " sites"],
    direction: dict[str, Array],
) -> tuple[Float[Array, " fields"], Float[Array, " fields"]]:
    """The slope and curvature of each field's −log pseudo-likelihood along a line."""

    def loss(distance: Array) -> Array:
        params = model.params
        for name, step in direction.items():
            params[name] = params[name] + distance * step
        log_prob = model.holding(params).conditional_log_prob(x)
        return -jnp.where(counted, log_prob.reshape(len(x), -1), 0).sum(1)

    def slope(distance: Array) -> Array:
        _, tangent = jax.jvp(loss, (distance,), (1.0,))
        return jnp.asarray(tangent)

    first, second = jax.jvp(slope, (0.0,), (1.0,))
    return first, second


def _pseudo_likelihood(case: ModelCase) -> None:
    terms = case.model.terms
    patch = Patch.of(case)
    fields = case.shaped(patch.draws)
    rng = np.random.default_rng(case.seed)
    for position in rng.permutation(len(terms))[:_N_DIRECTIONS]:
        main = terms[position].name
        direction = {}
        for name, value in case.model.params.items():
            direction[name] = rng.normal(size=np.shape(value))
            if name != main:
                direction[name] *= _OTHER_TERMS
        derivatives = _derivatives(case.model, fields, patch.free, direction)
        score, curvature = map(np.asarray, derivatives)
        rounding = 1e-8 * (1 + np.abs(curvature).max())
        evidence = f"The loss curves down, by {curvature.min():.3g}, near {main!r}."
        if not case.model.centred:
            require(curvature >= -rounding, evidence)
        require_mean(f"The expected score, mostly along {main!r},", score, 0.0)


def _round_trip(case: ModelCase) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.json"
        save(path, case.model)
        loaded = load(path, like=case.model)
    assert isinstance(loaded, AutoModel)
    for term, copy in zip(case.model.terms, loaded.terms, strict=True):
        same = bool(eqx.tree_equal(term, copy))
        require(same, f"Term {term.name!r} came back as {copy}.")
    fields = case.fields(4)
    found = density_laws.evaluate(case._replace(model=loaded), fields).energy
    expected = density_laws.evaluate(case, fields).energy
    require_close("The loaded model's energy", found, expected, 0.0)


LAWS = {
    "neighbours never share a colour": _colouring,
    "β_ji is the transpose of β_ij": density_laws.transposes,
    "the conditionals equal ratios of the joint density": density_laws.ratios,
    "Brook's lemma recovers the joint from the conditionals": density_laws.brook,
    "the Markov property: only neighbours change a conditional": density_laws.markov,
    "Möbius inversion of the energy gives the declared pair potentials and no others": (
        density_laws.moebius
    ),
    "the Hammersley–Clifford construction rebuilds the model from its conditionals": (
        density_laws.hammersley_clifford
    ),
    "a Gibbs sweep leaves the joint law invariant": _invariance,
    "the pseudo-likelihood is convex, with zero expected score": _pseudo_likelihood,
    "saving and loading change nothing": _round_trip,
}
