"""The claims of Crivelli et al. (2013) as properties.

Each check takes the formula under test, by default the library's own, so a formula from any other
source can be held to the same law.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import integrate

import mixedstate as ms
from mixedstate import inference, models
from mixedstate.arrays import Components, Host, Shape
from mixedstate.families.mixed_gaussian import MixedGaussianLaw
from mixedstate.inference.restriction import Restriction
from mixedstate.model import AutoModel
from mixedstate.table import Table
from mixedstate.testing import strategies
from mixedstate.testing.laws import require, require_close, verify

_SHAPE = (3, 3)
_EXACT = inference.Exact()
_site_laws = st.builds(
    MixedGaussianLaw,
    *(
        st.integers(low, high).map(lambda n: n / 20)
        for low, high in ((1, 19), (-40, 40), (4, 60))
    ),
)


def _textures() -> st.SearchStrategy[AutoModel]:
    return strategies.parameters(models.MotionTexture(), nearness=0.9)


def _log_z(model: AutoModel) -> float:
    return float(inference.log_partition(model, _SHAPE, engine=_EXACT))


def check_parameter_maps(
    natural: Callable[[MixedGaussianLaw], Components] = MixedGaussianLaw.natural,
    ordinary: Callable[[Components], MixedGaussianLaw] = MixedGaussianLaw.from_natural,
    *,
    examples: int = 25,
    seed: int = 0,
) -> Table:
    """The maps between (ρ, m, σ) and θ."""

    def mass(law: MixedGaussianLaw) -> None:
        a, b, c = natural(law)
        moving = integrate.quad(
            lambda x: math.exp(a - b * x * x + c * x),
            law.mean - 12 * law.sd,
            law.mean + 12 * law.sd,
        )[0]
        require_close("The total mass", law.rho * (1 + moving), 1.0, 1e-6)

    def inverse(law: MixedGaussianLaw) -> None:
        require_close("(ρ, m, σ) after the round trip", ordinary(natural(law)), law)

    laws = {
        "θ(ρ, m, σ) gives a density of total mass 1": mass,
        "(ρ, m, σ) is recovered from θ": inverse,
    }
    return verify(laws, _site_laws, "The parameter maps hold", examples, seed)


def check_threshold(
    integrable: Callable[[AutoModel, Shape], object] = AutoModel.integrability,
    *,
    examples: int = 25,
    seed: int = 0,
) -> Table:
    """A test of integrability is right just on either side of the true threshold in b."""
    template = models.MotionTexture()
    signed = [
        term.replace(bounds=(-math.inf, math.inf), value=0.0) for term in template.terms
    ]

    def sharp(case: tuple[tuple[int, ...], Shape, bool]) -> None:
        h, shape, periodic = case
        lattice = ms.Lattice(template.graph.offsets, periodic=periodic)  # type: ignore[attr-defined]
        model = AutoModel(template.family, lattice, signed).with_params(
            dict(zip(("h_H", "h_V", "h_D", "h_AD"), h))
        )
        law, couplings = (
            Restriction.whole(model, shape),
            np.zeros((math.prod(shape),) * 2),
        )
        couplings[tuple(law.pairs.T)] = law.beta[2, 2]
        threshold = np.linalg.eigvalsh(couplings + couplings.T)[-1] / 2
        for b, truth in ((threshold * 1.001 + 1e-6, True), (threshold * 0.999, False)):
            said = bool(integrable(model.with_params(b=b), shape))
            require(
                said == truth,
                f"The threshold is b = {threshold:.6g}, yet at {b:.6g} the test says {said}.",
            )

    example = st.tuples(
        st.tuples(*[st.integers(-3, 3)] * 4),
        st.tuples(*[st.integers(3, 8)] * 2),
        st.booleans(),
    )
    name = "Z is finite exactly when the precision matrix is positive definite"
    return verify({name: sharp}, example, "The threshold is sharp", examples, seed)


def _divergence(first: AutoModel, second: AutoModel, shape: Shape) -> float:
    return float(
        inference.divergence(jax.random.key(0), first, second, shape, engine=_EXACT)
    ) * math.prod(shape)


def check_divergence(
    divergence: Callable[[AutoModel, AutoModel, Shape], float] = _divergence,
    *,
    examples: int = 10,
    seed: int = 0,
) -> Table:
    """A formula for the symmetrised divergence of whole fields equals the definition, which involves Z."""

    def equal(pair: tuple[AutoModel, AutoModel]) -> None:
        directed = []
        for p, q in (pair, pair[::-1]):
            moments = _EXACT.moments(p, _SHAPE)
            directed.append(
                sum((p.params[n] - q.params[n]) * moments[n] for n in moments)
                - _log_z(p)
                + _log_z(q)
            )
        require(
            min(directed) >= -1e-9, f"A directed divergence is {min(directed):.3g}."
        )
        require_close(
            "The symmetrised divergence", divergence(*pair, _SHAPE), np.mean(directed)
        )

    name = "the divergence is non-negative, and free of Z"
    return verify(
        {name: equal},
        st.tuples(_textures(), _textures()),
        "The divergence holds",
        examples,
        seed,
    )


def _all_zero(model: AutoModel, removed: Host) -> float:
    """log P(x_U = 0), by the chain rule over exact marginals."""
    total, left = 0.0, np.ones(_SHAPE, bool)
    for site in map(tuple, np.argwhere(removed)):
        law = Restriction.of(model, np.zeros((1, *_SHAPE)), left[None])
        total += math.log(
            _EXACT.solve(law).probabilities[
                left.ravel()[: np.ravel_multi_index(site, _SHAPE)].sum(), 0
            ]
        )
        left[site] = False
    return total


def check_site_removal(
    log_ratio: Callable[[AutoModel, Host], float] = _all_zero,
    *,
    examples: int = 10,
    seed: int = 0,
) -> Table:
    """A formula for log(Z′/Z), when the sites of a 3×3 mask are removed, is right."""

    def equal(case: tuple[AutoModel, list[int]]) -> None:
        model, removed = case[0], np.isin(np.arange(9), list(case[1])).reshape(_SHAPE)
        smaller = model.on(ms.Lattice(model.graph.offsets, mask=~removed))  # type: ignore[attr-defined]
        require_close(
            "log(Z′/Z)", log_ratio(model, removed), _log_z(smaller) - _log_z(model)
        )

    example = st.tuples(
        _textures(), st.sets(st.integers(0, 8), min_size=1, max_size=8).map(sorted)
    )
    return verify(
        {"Z′/Z = P(x_U = 0)": equal},
        example,
        "Removing sites clamps them",
        examples,
        seed,
    )


def check_equivariance(*, examples: int = 10, seed: int = 0) -> Table:
    """Flipping, transposing or rescaling the data changes the fit as the theory says."""

    def swapped(params: dict[str, float], first: str, second: str) -> dict[str, float]:
        return params | {
            f"{t}_{a}": params[f"{t}_{b}"]
            for t in "dh"
            for a, b in ((first, second), (second, first))
        }

    def follows(case: tuple[AutoModel, int, int]) -> None:
        x, unit = (
            np.asarray(
                inference.sample(jax.random.key(case[1]), case[0], (40, 40), sweeps=30)
            ),
            10.0 ** case[2],
        )
        if not 0.05 < np.mean(x == 0) < 0.95:
            return

        def fitted(data: Host) -> dict[str, float]:
            return inference.fit(models.MotionTexture(), data).params

        params, scaled = fitted(x), fitted(x * np.float32(unit))
        scaled |= {n: scaled[n] * unit**2 for n in scaled if n[0] in "bh"} | {
            "a": scaled["a"] + math.log(unit),
            "c": scaled["c"] * unit,
        }
        for what, found in (
            ("a flip", swapped(fitted(x[::-1]), "D", "AD")),
            ("transposition", swapped(fitted(x.T), "H", "V")),
            ("a change of units", scaled),
        ):
            require_close(
                f"After {what}, the parameter",
                list(found.values()),
                list(params.values()),
                2e-3,
            )

    example = st.tuples(_textures(), strategies.seeds, st.integers(-6, 6))
    return verify(
        {"fits follow flips, transposition and changes of unit": follows},
        example,
        "Fits are equivariant",
        examples,
        seed,
    )


def check_normal_flow(
    flow: Callable[[Host], Host] | None = None, *, examples: int = 25, seed: int = 0
) -> Table:
    """A measurement of normal flow, from frames (2, rows, cols), is defined on flat regions and still ones."""
    measure = flow or models.motion_texture.normal_flow

    def defined(frames: Host) -> None:
        require(np.isfinite(measure(frames)), "The flow is NaN or infinite.")
        require(measure(frames[[0, 0]]) == 0, "A repeated frame has flow.")

    pictures = arrays(np.uint8, (2, 6, 6))
    return verify(
        {"normal flow is finite, and zero where nothing changes": defined},
        pictures,
        "The flow is defined",
        examples,
        seed,
    )
