"""Any model whose couplings see only a few states of each site, by elimination.

That is so for labels, for a discrete family with few values, and for a mixed state
whose couplings are all between indicators. Given its states, such a field's continuous
values are independent.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate.arrays import Host
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.mixed import MixedState
from mixedstate.inference.exact.elimination import Elimination
from mixedstate.inference.exact.nodes import all_values
from mixedstate.inference.exact.ordering import Plan, best_plan
from mixedstate.inference.exact.quadrature import draw_sites
from mixedstate.inference.exact.solution import Solved
from mixedstate.inference.factors import Factors
from mixedstate.inference.restriction import Restriction
from mixedstate.inference.structure import couples_only_indicators
from mixedstate.inference.support import is_discrete, off_atoms
from mixedstate.model import AutoModel


def might_suit(model: AutoModel) -> bool:
    """A quick test, on the terms alone, that `count` may find an end to the states."""
    family = model.family
    if isinstance(family, AbstractFinite) or is_discrete(family):
        return True
    return couples_only_indicators(model)


def count(law: Restriction) -> int | None:
    """How many states the couplings tell apart, or None if there is no end to them."""
    family = law.family
    if isinstance(family, AbstractFinite):
        return family.n_labels
    if not _couples_values(law):
        return _n_atoms(family) + 1
    nodes = all_values(family) if is_discrete(family) else None
    return None if nodes is None else len(nodes.values)


def _n_atoms(family: AbstractFamily) -> int:
    return len(family.atoms) if isinstance(family, MixedState) else 0


def _couples_values(law: Restriction) -> bool:
    """Whether any coupling sees more of a site than which atom it is on."""
    # A mixed state's indicators come first, and there is one for each atom.
    n_atoms = _n_atoms(law.family)
    return any(max(pair) >= n_atoms and value.any() for pair, value in law.beta.items())


def plan_for(law: Restriction) -> Plan | None:
    """How to eliminate the sites, or None if it cannot be done."""
    n_states = count(law)
    if n_states is None:
        return None
    return best_plan(law.pairs, law.coordinates, n_states)


class ByElimination(Solved):
    """The exact law, of which each part is computed when it is first asked for."""

    def __init__(self, law: Restriction, plan: Plan) -> None:
        self._law = law
        family = law.family
        self._continuous: AbstractFamily | None = None
        # E[S | state], for the statistics that the state fixes.
        self._statistics: Float[Host, "states statistics"]
        # E[S] off the atoms at each site, for those that it does not.
        self._continuous_means = np.zeros_like(law.alpha)

        if isinstance(family, AbstractFinite):
            self._values = np.arange(family.n_labels, dtype=float)
            self._statistics = np.eye(family.n_labels)[:, family.label_of(0) :]
            factors = Factors.of_labels(law)
        elif _couples_values(law):
            nodes = all_values(family)
            assert nodes is not None
            self._values = nodes.values
            self._statistics = nodes.statistics
            unary = nodes.log_weights + law.alpha @ nodes.statistics.T
            factors = Factors.of(law, unary, nodes.statistics)
        else:
            factors = self._with_continuous_state(law)
        self._elimination = Elimination(factors, plan)

    def _with_continuous_state(self, law: Restriction) -> Factors:
        """Integrate each site's continuous value out, into the weight of its state."""
        family = law.family
        codes = family.codes if isinstance(family, MixedState) else ()
        n_atoms = len(codes)
        self._continuous = off_atoms(family)
        self._values = np.array([*codes, np.nan])
        self._statistics = np.zeros((n_atoms + 1, len(family.names)))
        self._statistics[1:, :n_atoms] = np.eye(n_atoms)
        with jax.enable_x64(True):
            moments = _log_mass_and_mean(self._continuous, law.alpha[:, n_atoms:])
            log_mass, means = jax.device_get(moments)
        self._continuous_means[:, n_atoms:] = means
        unary = law.alpha @ self._statistics.T
        unary[:, -1] += log_mass
        return Factors.of(law, unary, self._statistics)

    @property
    def log_partition(self) -> float:
        return self._elimination.log_partition

    @functools.cached_property
    def _shares(self) -> Float[Host, "sites states"]:
        return self._elimination.beliefs(with_edges=False).sites

    @property
    def probabilities(self) -> Float[Host, "sites states"]:
        if isinstance(self._law.family, AbstractFinite):
            return self._shares
        on_atoms, others = np.split(self._shares, [_n_atoms(self._law.family)], axis=1)
        return np.column_stack([on_atoms, others.sum(axis=1)])

    @property
    def means(self) -> Float[Host, "sites statistics"]:
        off_atoms = self._shares[:, -1:] * self._continuous_means
        return np.asarray(self._shares @ self._statistics + off_atoms)

    @functools.cached_property
    def products(self) -> Float[Host, "edges statistics statistics"]:
        self._shares, joint = self._elimination.beliefs(with_edges=True)
        assert joint is not None
        given_state = np.tile(self._statistics, (len(self._shares), 1, 1))
        given_state[:, -1] += self._continuous_means
        at_heads, at_tails = given_state[self._law.pairs.T]
        return np.asarray(at_heads.swapaxes(1, 2) @ joint @ at_tails)

    @functools.cached_property
    def best(self) -> Float[Host, " sites"] | None:
        if not isinstance(self._law.family, AbstractFinite):
            return None
        return self._elimination.best().astype(float)

    def draw(self, rng: np.random.Generator, count: int) -> Host:
        states = self._elimination.draw(rng, count)
        values: Host = self._values[states]
        if self._continuous is None:
            return values
        theta = self._law.alpha[:, len(self._values) - 1 :]
        with jax.enable_x64(True):
            key = jax.random.key(rng.integers(2**31))
            drawn = draw_sites(self._continuous, key, np.tile(theta, (count, 1)))
        continuous = np.asarray(drawn).reshape(*states.shape, *drawn.shape[1:])
        atoms = self._law.family.per_event(values)
        return np.where(np.isnan(atoms), continuous, atoms)


@jax.jit
def _log_mass_and_mean(
    law: AbstractFamily, theta: Float[Array, "sites statistics"]
) -> tuple[Float[Array, " sites"], Float[Array, "sites statistics"]]:
    components = tuple(theta.T)
    return law.log_normalizer(components), jnp.stack(law.mean(components), axis=1)
