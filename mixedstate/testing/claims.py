"""The claims of Crivelli et al. (2013) as properties.

Each check takes the formula under test, by default the library's own, so a formula
from any other source can be held to the same law.
"""

import math
from collections.abc import Callable, Mapping

import jax
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from jaxtyping import Bool, Float, UInt8
from scipy import integrate

from mixedstate import inference, models
from mixedstate.arrays import AnyArray, Components, Host, Shape
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.graphs.lattice import Lattice
from mixedstate.inference.restriction import Restriction
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.testing import strategies
from mixedstate.testing.laws import require, require_close, verify

_SHAPE = (3, 3)
"""The lattice on which the oracle gives exact answers."""
_EXACT = inference.Exact()
_COUPLINGS = ("h_H", "h_V", "h_D", "h_AD")
"""The motion texture's couplings of x with x."""


def _twentieths(lowest: int, highest: int) -> st.SearchStrategy[float]:
    """Round values, which make readable counterexamples."""
    return st.integers(lowest, highest).map(lambda count: count / 20)


def _site_laws() -> st.SearchStrategy[MixedGaussianLaw]:
    rho = _twentieths(1, 19)
    mean = _twentieths(-40, 40)
    sd = _twentieths(4, 60)
    return st.builds(MixedGaussianLaw, rho, mean, sd)


def _textures() -> st.SearchStrategy[AutoModel]:
    return strategies.parameters(models.MotionTexture(), nearness=0.9, strong=False)


def _on_lattice(
    model: AutoModel, *, periodic: bool = False, mask: Host | None = None
) -> AutoModel:
    """A lattice model with the same offsets and other borders."""
    assert isinstance(model.graph, Lattice)
    return model.on(Lattice(model.graph.offsets, periodic=periodic, mask=mask))


def _log_z(model: AutoModel) -> float:
    return float(inference.log_partition(model, _SHAPE, engine=_EXACT))


def check_parameter_maps(
    natural: Callable[[MixedGaussianLaw], Components] = MixedGaussianLaw.natural,
    ordinary: Callable[[Components], MixedGaussianLaw] = MixedGaussianLaw.from_natural,
    *,
    examples: int = 25,
    seed: int = 0,
) -> Table:
    """Check the maps between (ρ, m, σ) and θ."""

    def has_unit_mass(law: MixedGaussianLaw) -> None:
        a, b, c = natural(law)

        def relative_density(x: float) -> float:
            return math.exp(a - b * x * x + c * x)

        # No mass that counts lies beyond twelve standard deviations.
        reach = 12 * law.sd
        odds, _ = integrate.quad(relative_density, law.mean - reach, law.mean + reach)
        require_close("The total mass", law.rho * (1 + odds), 1.0, 1e-6)

    def is_recovered(law: MixedGaussianLaw) -> None:
        require_close("(ρ, m, σ) after the round trip", ordinary(natural(law)), law)

    laws = {
        "θ(ρ, m, σ) gives a density of total mass 1": has_unit_mass,
        "(ρ, m, σ) is recovered from θ": is_recovered,
    }
    return verify(laws, _site_laws(), "The parameter maps hold", examples, seed)


def _threshold(model: AutoModel, shape: Shape) -> float:
    """The b at which the precision 2b·I − H turns singular, from H's eigenvalues."""
    law = Restriction.whole(model, shape)
    x = model.family.index("x")
    n_sites = math.prod(shape)
    heads, tails = law.pairs.T
    couplings = np.zeros((n_sites, n_sites))
    couplings[heads, tails] = law.beta[x, x]
    return float(np.linalg.eigvalsh(couplings + couplings.T).max() / 2)


def check_threshold(
    integrable: Callable[[AutoModel, Shape], object] = AutoModel.integrability,
    *,
    examples: int = 25,
    seed: int = 0,
) -> Table:
    """Check a test of integrability just on either side of the true threshold in b."""
    texture = models.MotionTexture()
    unbounded = (-math.inf, math.inf)
    terms = [term.replace(bounds=unbounded, value=0.0) for term in texture.terms]
    signed = AutoModel(texture.family, texture.graph, terms)

    def is_sharp(case: tuple[tuple[int, ...], Shape, bool]) -> None:
        h, shape, periodic = case
        model = _on_lattice(signed, periodic=periodic)
        model = model.with_params(dict(zip(_COUPLINGS, h)))
        threshold = _threshold(model, shape)
        above = threshold * 1.001 + 1e-6
        below = threshold * 0.999
        for b, truth in ((above, True), (below, False)):
            said = bool(integrable(model.with_params(b=b), shape))
            require(
                said == truth,
                f"The threshold is b = {threshold:.6g}, "
                f"yet at {b:.6g} the test says {said}.",
            )

    coupling = st.integers(-3, 3)
    side = st.integers(3, 8)
    couplings = st.tuples(coupling, coupling, coupling, coupling)
    cases = st.tuples(couplings, st.tuples(side, side), st.booleans())
    name = "Z is finite exactly when the precision matrix is positive definite"
    return verify({name: is_sharp}, cases, "The threshold is sharp", examples, seed)


def _divergence(first: AutoModel, second: AutoModel, shape: Shape) -> float:
    key = jax.random.key(0)
    per_site = inference.divergence(key, first, second, shape, engine=_EXACT)
    return float(per_site) * math.prod(shape)


def _directed_divergence(p: AutoModel, q: AutoModel) -> float:
    """KL(p ‖ q) = (φ_p − φ_q)·E_p[T] − log Z_p + log Z_q."""
    moments = _EXACT.moments(p, _SHAPE)
    linear = sum((p.params[name] - q.params[name]) * moments[name] for name in moments)
    return float(linear - _log_z(p) + _log_z(q))


def check_divergence(
    divergence: Callable[[AutoModel, AutoModel, Shape], float] = _divergence,
    *,
    examples: int = 10,
    seed: int = 0,
) -> Table:
    """Check a formula for the symmetrised divergence of two whole fields.

    It must equal the definition, which involves Z.
    """

    def equals_definition(pair: tuple[AutoModel, AutoModel]) -> None:
        p, q = pair
        forward = _directed_divergence(p, q)
        backward = _directed_divergence(q, p)
        smaller = min(forward, backward)
        require(smaller >= -1e-9, f"A directed divergence is {smaller:.3g}.")
        found = divergence(p, q, _SHAPE)
        require_close("The symmetrised divergence", found, (forward + backward) / 2)

    laws = {"the divergence is non-negative, and free of Z": equals_definition}
    pairs = st.tuples(_textures(), _textures())
    return verify(laws, pairs, "The divergence holds", examples, seed)


def _log_prob_of_zeros(model: AutoModel, removed: Bool[Host, "rows cols"]) -> float:
    """log P(x_U = 0), by the chain rule over exact marginals."""
    zeros = np.zeros((1, *_SHAPE))
    free = np.ones(_SHAPE, bool)
    total = 0.0
    for site in np.flatnonzero(removed):
        law = Restriction.of(model, zeros, free[None])
        position = free.ravel()[:site].sum()
        total += math.log(_EXACT.solve(law).probabilities[position, 0])
        free.flat[site] = False
    return total


def check_site_removal(
    log_ratio: Callable[[AutoModel, Host], float] = _log_prob_of_zeros,
    *,
    examples: int = 10,
    seed: int = 0,
) -> Table:
    """Check a formula for log(Z′/Z), when the sites of a 3×3 mask are removed."""
    n_sites = math.prod(_SHAPE)

    def equals_definition(case: tuple[AutoModel, list[int]]) -> None:
        model, sites = case
        removed = np.zeros(_SHAPE, bool)
        removed.flat[sites] = True
        expected = _log_z(_on_lattice(model, mask=~removed)) - _log_z(model)
        require_close("log(Z′/Z)", log_ratio(model, removed), expected)

    site_sets = st.sets(st.integers(0, n_sites - 1), min_size=1, max_size=n_sites - 1)
    cases = st.tuples(_textures(), site_sets.map(sorted))
    laws = {"Z′/Z = P(x_U = 0)": equals_definition}
    return verify(laws, cases, "Removing sites clamps them", examples, seed)


def _fitted(x: Float[Host, "rows cols"]) -> dict[str, float]:
    return dict(inference.fit(models.MotionTexture(), x).params)


def _swapped(params: Mapping[str, float], first: str, second: str) -> dict[str, float]:
    """The motion texture's parameters with two directions exchanged."""
    swapped = dict(params)
    for coupling in ("d", "h"):
        swapped[f"{coupling}_{first}"] = params[f"{coupling}_{second}"]
        swapped[f"{coupling}_{second}"] = params[f"{coupling}_{first}"]
    return swapped


def _unscaled(params: Mapping[str, float], unit: float) -> dict[str, float]:
    """The motion texture's parameters for x, from those for x · unit."""
    unscaled = dict(params)
    unscaled["a"] += math.log(unit)
    unscaled["c"] *= unit
    for name in ("b", *_COUPLINGS):
        unscaled[name] *= unit**2
    return unscaled


def check_equivariance(*, examples: int = 10, seed: int = 0) -> Table:
    """Check that a fit follows a flip, a transposition or a rescaling of its data."""

    def follows(case: tuple[AutoModel, int, int]) -> None:
        model, field_seed, exponent = case
        key = jax.random.key(field_seed)
        x = np.asarray(inference.sample(key, model, (40, 40), sweeps=30))
        # With hardly any zeros, or hardly anything else, the fit is ill-determined.
        if not 0.05 < np.mean(x == 0) < 0.95:
            return
        unit = 10.0**exponent
        expected = list(_fitted(x).values())
        restored = {
            "a flip": _swapped(_fitted(x[::-1]), "D", "AD"),
            "transposition": _swapped(_fitted(x.T), "H", "V"),
            "a change of units": _unscaled(_fitted(x * np.float32(unit)), unit),
        }
        for change, params in restored.items():
            what = f"After {change}, the parameter"
            require_close(what, list(params.values()), expected, 2e-3)

    cases = st.tuples(_textures(), strategies.seeds, st.integers(-6, 6))
    laws = {"fits follow flips, transposition and changes of unit": follows}
    return verify(laws, cases, "Fits are equivariant", examples, seed)


def check_normal_flow(
    flow: Callable[[Host], AnyArray] | None = None, *, examples: int = 25, seed: int = 0
) -> Table:
    """Check that a measurement of normal flow is defined on flat and still regions.

    It is given frames of shape (2, rows, cols).
    """
    measure = flow or models.motion_texture.normal_flow

    def is_defined(frames: UInt8[Host, "2 rows cols"]) -> None:
        require(np.isfinite(measure(frames)), "The flow is NaN or infinite.")
        repeated = frames[[0, 0]]
        require(measure(repeated) == 0, "A repeated frame has flow.")

    laws = {"normal flow is finite, and zero where nothing changes": is_defined}
    pairs = arrays(np.uint8, (2, 6, 6))
    return verify(laws, pairs, "The flow is defined", examples, seed)
