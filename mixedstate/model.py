"""The auto-model: a family, a graph and terms."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from mixedstate import limits
from mixedstate.arrays import (
    Components,
    Numeric,
    Shape,
    as_float,
    cast,
    first_index,
    is_traced,
)
from mixedstate.declare import default_terms, terms_from_conditionals
from mixedstate.errors import DataError, ModelError, NotIntegrableError
from mixedstate.families.base import AbstractFamily
from mixedstate.families.categorical import AbstractFinite
from mixedstate.graphs.base import AbstractGraph, Offset
from mixedstate.graphs.lattice import Lattice
from mixedstate.table import Table, Tabular, describe
from mixedstate.terms import EdgeTerm, NaturalParameters, SiteTerm, Term, apply
from mixedstate.verdict import Integrability, check_integrability


class AutoModel(Tabular, eqx.Module):
    """A Markov random field with log density Σᵢ αᵢ·S(xᵢ) + Σᵢⱼ S(xᵢ)ᵀ βᵢⱼ S(xⱼ) − log Z.

    A model is an immutable pytree whose leaves are its values, covariates and mask. Methods that
    take a field treat its leading axes as a batch.

    Args:
        family: The law of one site.
        graph: A `Lattice` or a `Graph`.
        terms: The parameters. By default, `default_terms(family, graph)`.
        name: A title for summaries.

    Example:
        >>> import mixedstate as ms
        >>> model = ms.AutoModel(
        ...     ms.MixedState(ms.Gaussian()),
        ...     ms.Lattice(offsets=[(0, 1), (1, 0)]),
        ...     [ms.SiteTerm("a", "s"), ms.SiteTerm("b", "-x^2"), ms.EdgeTerm("h", ("x", "x"))],
        ... )
        >>> bool(model.with_params(a=0, b=1, h=0.4).integrability())
        True
    """

    family: AbstractFamily
    graph: AbstractGraph
    terms: tuple[Term, ...]
    name: str = eqx.field(static=True)

    def __init__(
        self,
        family: AbstractFamily,
        graph: AbstractGraph,
        terms: Iterable[Term] | None = None,
        *,
        name: str = "AutoModel",
    ) -> None:
        if not isinstance(family, AbstractFamily) or not isinstance(
            graph, AbstractGraph
        ):
            raise ModelError(
                "AutoModel takes a family, such as MixedState(Gaussian()), then a Lattice or Graph"
            )
        self.family, self.graph, self.name = family, graph, name
        self.terms = tuple(default_terms(family, graph) if terms is None else terms)

    def __check_init__(self) -> None:
        names = [term.name for term in self.terms]
        if len(set(names)) < len(names):
            raise ModelError(f"two terms are named {max(names, key=names.count)!r}")
        for term in self.terms:
            for used, _ in term.statistics:
                for statistic in [used] if isinstance(used, str) else used:
                    self.family.index(statistic)
            if isinstance(term, EdgeTerm):
                self.graph.select(term.offsets)
            concrete = isinstance(term.value, np.ndarray)
            labels = isinstance(term, SiteTerm) and isinstance(
                self.family, AbstractFinite
            )
            if (
                concrete
                and not labels
                and not (finite := np.isfinite(term.value)).all()
            ):
                where = f" at {first_index(~finite)}" if finite.ndim else ""
                raise ModelError(
                    f"the value of term {term.name!r} must be finite, but it is -inf{where}"
                )
        if (shape := self.shape) is not None:
            self._check_arrays(shape)

    @classmethod
    def from_conditionals(
        cls,
        family: AbstractFamily,
        graph: Lattice,
        conditional: Callable[[Mapping[Offset, Array]], Sequence[Numeric]],
    ) -> "AutoModel":
        """Build the joint model that has the given conditionals (Hammersley–Clifford).

        Args:
            family: The law of one site.
            graph: The lattice.
            conditional: A site's natural parameters, given a mapping from each offset and its
                opposite to the values of that neighbour. It must act elementwise.

        Raises:
            ModelError: If no joint distribution has these conditionals; the message says why.
        """
        model = cls(family, graph, terms_from_conditionals(family, graph, conditional))
        model.require_integrable()
        return model

    @property
    def params(self) -> dict[str, Any]:
        """The value of each term by name: a float, an array, or None if unset."""
        return {
            term.name: float(v)
            if isinstance(v := term.value, np.ndarray) and v.ndim == 0
            else v
            for term in self.terms
        }

    def with_params(
        self, params: Mapping[str, Numeric] | None = None, /, **more: Numeric
    ) -> "AutoModel":
        """A copy with new values for the named terms."""
        return self._changed({**(params or {}), **more})

    def fix(
        self, params: Mapping[str, Numeric] | None = None, /, **more: Numeric
    ) -> "AutoModel":
        """A copy in which the named terms have these values, which fits leave alone."""
        return self._changed({**(params or {}), **more}, fixed=True)

    def _changed(self, params: Mapping[str, Numeric], **flags: bool) -> "AutoModel":
        if unknown := sorted(params.keys() - self.params.keys()):
            raise ModelError(
                f"the model has no parameter {unknown[0]!r}; it has {list(self.params)}"
            )
        terms = [
            t.replace(value=params[t.name], **flags) if t.name in params else t
            for t in self.terms
        ]
        return AutoModel(self.family, self.graph, terms, name=self.name)

    def with_unchecked(self, params: Mapping[str, Numeric | None]) -> "AutoModel":
        """`with_params` without its checks, for engines that keep values valid."""

        def is_part(node: object) -> bool:
            return isinstance(node, AbstractFamily | AbstractGraph | Term)

        def updated(part: AbstractFamily | AbstractGraph | Term) -> object:
            if isinstance(part, Term) and part.name in params:
                return part.with_unchecked(params[part.name])
            return part

        copy: AutoModel = jax.tree.map(updated, self, is_leaf=is_part)
        return copy

    def on(self, graph: AbstractGraph) -> "AutoModel":
        """The same family and terms on another graph."""
        return AutoModel(self.family, graph, self.terms, name=self.name)

    @property
    def homogeneous(self) -> bool:
        """Whether every site has the same α, and every edge of a class the same β."""
        return all(term.shared and term.weight is None for term in self.terms)

    @property
    def shape(self) -> Shape | None:
        """The shape of the sites if the graph, a covariate or a value fixes it."""
        if self.graph.shape is not None:
            return self.graph.shape
        arrays = (
            a for term in self.terms for a in (term.value, term.weight) if np.ndim(a)
        )
        return next((tuple(np.shape(a)[-self.graph.ndim :]) for a in arrays), None)

    def resolve_shape(self, shape: Sequence[int] | int | None) -> Shape:
        """Check a requested shape of the sites, or supply the model's own."""
        own = self.shape
        if shape is None and own is None:
            raise DataError(
                "this model fits a lattice of any size, so it needs a shape"
            )
        sites = own if shape is None else tuple(int(n) for n in np.atleast_1d(shape))
        assert sites is not None
        self.graph.check_shape(sites)
        limits.require(math.prod(sites), limits.SITES, "sites")
        if own is not None and own != sites:
            self._check_arrays(sites)
        return sites

    def term_shape(self, term: Term, sites: Shape) -> Shape:
        """The shape of a term's weight, and of its value if that is not shared."""
        if isinstance(term, SiteTerm):
            return sites
        return self.graph.edge_shape(len(self.graph.select(term.offsets)), sites)

    def _check_arrays(self, sites: Shape) -> None:
        for term in self.terms:
            expected = self.term_shape(term, sites)
            for what, array in (("weight", term.weight), ("value", term.value)):
                if (
                    np.ndim(array) or (what == "weight" and array is not None)
                ) and np.shape(array) != expected:
                    kind = "site" if isinstance(term, SiteTerm) else "edge"
                    raise ModelError(
                        f"the {what} of term {term.name!r} has shape {np.shape(array)}, "
                        f"but one per {kind} needs shape {expected}"
                    )

    def require_values(self) -> None:
        """Raise if any term is unset."""
        if unset := [term.name for term in self.terms if term.value is None]:
            raise ModelError(
                f"the model has no value for {', '.join(unset)}: fit it, or use with_params"
            )

    def integrability(self, shape: Sequence[int] | None = None) -> Integrability:
        """Whether the joint density can be normalised: on a lattice of any size, or of this shape."""
        self.require_values()
        sites = self.shape if shape is None else self.resolve_shape(shape)
        return check_integrability(self.family, self.graph, self.terms, sites)

    def require_integrable(self, shape: Shape | None = None) -> None:
        """Raise if a condition for integrability fails. Traced models are not checked."""
        self.require_values()
        if not is_traced(self) and (verdict := self.integrability(shape)).failures:
            raise NotIntegrableError(f"the model is {verdict}")

    def natural_parameters(self) -> NaturalParameters:
        """α and β."""
        self.require_values()
        return NaturalParameters.of(self.terms, self.family, self.graph)

    def site_statistics(self, x: Numeric) -> Components:
        """S(xᵢ) at every site: zero at absent sites, and NaN at missing ones."""
        x = as_float(x)
        missing = jnp.isnan(x).any(self.family.event_axes)
        self.resolve_shape(missing.shape[-self.graph.ndim :])
        if self.graph.mask is not None:
            x = jnp.where(self.family.per_event(self.graph.mask), x, self.family.vacant)
            missing &= self.graph.mask
        return tuple(
            jnp.where(missing, jnp.nan, s) for s in self.family.site_statistics(x)
        )

    def conditionals(self, x: Numeric) -> Components:
        """θᵢ, the natural parameters of every site's law given its neighbours."""
        statistics = self.site_statistics(x)
        theta = cast(self.natural_parameters(), statistics[0].dtype).conditional(
            self.graph, statistics
        )
        return tuple(
            jnp.broadcast_to(theta.get(u, 0.0), s.shape)
            for u, s in enumerate(statistics)
        )

    def conditional_log_prob(self, x: Numeric) -> Array:
        """log p(xᵢ | the rest) at every site; zero at absent sites."""
        log_prob = self.family.log_prob(x, self.conditionals(x))
        return self._existing(
            jnp.where(
                jnp.isnan(as_float(x)).any(self.family.event_axes), jnp.nan, log_prob
            )
        )

    def site_potentials(self, x: Numeric) -> Array:
        """Vᵢ = −αᵢ·S(xᵢ) − log k(xᵢ) at every site."""
        x, statistics = as_float(x), self.site_statistics(x)
        total = 0 * statistics[0] + self.family.log_base_measure(x)
        for u, alpha in cast(self.natural_parameters().alpha, x.dtype).items():
            total += self._times(alpha, statistics[u])
        return self._existing(
            jnp.where(self.family.contains(x) | jnp.isnan(total), -total, jnp.inf)
        )

    def edge_potentials(self, x: Numeric) -> Array:
        """Vᵢⱼ = −S(xᵢ)ᵀ βᵢⱼ S(xⱼ) on every edge, laid out like an edge term's weight."""
        statistics = self.site_statistics(x)
        parts = []
        for k, matrix in enumerate(
            cast(self.natural_parameters().beta, statistics[0].dtype)
        ):
            heads, tails = zip(*(self.graph.ends(k, s) for s in statistics))
            parts.append(
                -sum(
                    (heads[u] * pull for u, pull in apply(matrix, tails).items()),
                    0 * heads[0],
                )
            )
        return jnp.asarray(self.graph.join(parts))

    def energy(self, x: Numeric) -> Array:
        """The sum of all potentials: the negative log density, up to log Z."""
        sites = self.site_potentials(x).sum(tuple(range(-self.graph.ndim, 0)))
        return sites + self.edge_potentials(x).reshape(*sites.shape, -1).sum(-1)

    def log_density(self, x: Numeric) -> Array:
        """The log density up to the constant log Z, which depends on the parameters."""
        return -self.energy(x)

    def statistics(self, x: Numeric) -> dict[str, Array]:
        """The sufficient statistic T of each term, such that the log density is linear in φ·T."""
        return self.statistics_of(self.site_statistics(x))

    def statistics_of(self, site_statistics: Components) -> dict[str, Array]:
        """The same from S(xᵢ) at every site, or from its mean if sites are independent."""
        statistics = dict(zip(self.family.names, site_statistics))
        first = next(iter(statistics.values()))
        batch = first.shape[: first.ndim - self.graph.ndim]
        totals = {}
        for term in self.terms:
            if isinstance(term, SiteTerm):
                local = sum(c * statistics[u] for u, c in term.statistics)
            else:
                local = self.graph.join(
                    [
                        self._products(term, k, statistics)
                        for k in self.graph.select(term.offsets)
                    ]
                )
            if term.weight is not None:
                local = local * jnp.asarray(term.weight, first.dtype)
            totals[term.name] = (
                jnp.reshape(local, (*batch, -1)).sum(-1)
                if term.shared
                else jnp.asarray(local)
            )
        return totals

    def _products(
        self, term: EdgeTerm, k: int, statistics: Mapping[str, Array]
    ) -> Numeric:
        ends = self.graph.ends
        return sum(
            c * ends(k, statistics[u])[0] * ends(k, statistics[v])[1]
            for (u, v), c in term.statistics
        )

    def _times(self, alpha: Array, statistic: Array) -> Array:
        if isinstance(self.family, AbstractFinite):  # a forbidden label has α = −∞
            return jnp.where(statistic == 0, 0, alpha) * statistic
        return alpha * statistic

    def _existing(self, per_site: Array) -> Array:
        return (
            per_site
            if self.graph.mask is None
            else jnp.where(self.graph.mask, per_site, 0)
        )

    def to_table(self) -> Table:
        """One row for each term."""
        family = " ".join(eqx.tree_pformat(self.family, width=10_000).split())
        return Table(
            {
                "parameter": list(self.params),
                "value": [describe(value) for value in self.params.values()],
                "multiplies": [_formula(term) for term in self.terms],
            },
            title=f"{self.name}: {family} on {self.graph}",
        )


def _formula(term: Term) -> str:
    def part(used: str | tuple[str, str], c: float) -> str:
        product = used if isinstance(used, str) else " · ".join(used)
        return product if c == 1 else f"{c:g} {product}"

    parts = [part(used, c) for used, c in term.statistics]
    text = " + ".join(parts if len(parts) <= 3 else [*parts[:2], "…"])
    if isinstance(term, EdgeTerm) and term.offsets is not None:
        text += " along " + " ".join(map(str, term.offsets))
    return (
        text
        + (", weighted" if term.weight is not None else "")
        + (", fixed" if term.fixed else "")
    )
