"""The auto-model: a family, a graph and terms."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mixedstate import density, limits
from mixedstate.arrays import AnyArray, Data, Numeric, Shape, as_float, is_traced
from mixedstate.declare import Conditional, default_terms, terms_from_conditionals
from mixedstate.errors import DataError, ModelError, NotIntegrableError
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.lattice import Lattice
from mixedstate.natural import NaturalParameters
from mixedstate.table import Column, Table, Tabular, describe
from mixedstate.terms import EdgeTerm, Term, terms_holding, with_values
from mixedstate.validation import check_term_shapes, check_terms, term_shape
from mixedstate.verdict import Integrability, check_integrability

_SHOWN_SUMMANDS = 3
"""A term with more summands than this is abbreviated in a summary."""


class AutoModel(Tabular, eqx.Module):
    """A Markov random field with log density Σᵢ αᵢ·S(xᵢ) + Σᵢⱼ S(xᵢ)ᵀβᵢⱼS(xⱼ) − log Z.

    A model is an immutable pytree whose leaves are its values, covariates and mask.
    Methods that take a field treat its leading axes as a batch, and compute in its
    precision. NaN marks a missing site, and makes NaN of each result that depends on
    that site. The gradients of the other results stay finite.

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
        ...     [
        ...         ms.SiteTerm("a", "s"),
        ...         ms.SiteTerm("b", "-x^2"),
        ...         ms.EdgeTerm("h", ("x", "x")),
        ...     ],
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
        is_family = isinstance(family, AbstractFamily)
        if not is_family or not isinstance(graph, AbstractGraph):
            raise ModelError(
                "AutoModel takes a family, such as MixedState(Gaussian()), "
                "then a Lattice or Graph"
            )
        if terms is None:
            terms = default_terms(family, graph)
        self.family = family
        self.graph = graph
        self.terms = tuple(terms)
        self.name = name

    def __check_init__(self) -> None:
        check_terms(self.terms, self.family, self.graph)
        shape = self.shape
        if shape is not None:
            check_term_shapes(self.terms, self.graph, shape)

    @classmethod
    def from_conditionals(
        cls, family: AbstractFamily, graph: Lattice, conditional: Conditional
    ) -> "AutoModel":
        """Build the joint model that has the given conditionals (Hammersley–Clifford).

        Args:
            family: The law of one site.
            graph: The lattice.
            conditional: A site's natural parameters, given a mapping from each offset
                and its opposite to the values of that neighbour. It must act
                elementwise.

        Raises:
            ModelError: If no joint distribution has these conditionals. The message
                says why.
        """
        model = cls(family, graph, terms_from_conditionals(family, graph, conditional))
        model.require_integrable()
        return model

    @property
    def params(self) -> dict[str, Any]:
        """The value of each term by name: a float, an array, or None if it is unset."""
        params = {}
        for term in self.terms:
            value = term.value
            if isinstance(value, np.ndarray) and value.ndim == 0:
                value = float(value)
            params[term.name] = value
        return params

    def with_params(
        self, params: Mapping[str, Data | None] | None = None, /, **more: Data | None
    ) -> "AutoModel":
        """A copy with new values for the named terms."""
        values = {**(params or {}), **more}
        _check_names(values, self.terms)
        terms = with_values(self.terms, values)
        return AutoModel(self.family, self.graph, terms, name=self.name)

    def fix(
        self, params: Mapping[str, Data | None] | None = None, /, **more: Data | None
    ) -> "AutoModel":
        """A copy in which the named terms have these values, which fits leave alone."""
        values = {**(params or {}), **more}
        _check_names(values, self.terms)
        terms = list(self.terms)
        for position, term in enumerate(terms):
            if term.name in values:
                terms[position] = term.replace(value=values[term.name], fixed=True)
        return AutoModel(self.family, self.graph, terms, name=self.name)

    def holding(self, params: Mapping[str, Numeric | None]) -> "AutoModel":
        """`with_params` without its checks, for engines that keep values valid."""

        def updated(field: object) -> object:
            if field is self.terms:
                return terms_holding(self.terms, params)
            return field

        # Mapping over the model's own fields rebuilds it without its constructor.
        copy: AutoModel = jax.tree.map(
            updated, self, is_leaf=lambda node: node is not self
        )
        return copy

    def on(self, graph: AbstractGraph) -> "AutoModel":
        """The same family and terms on another graph."""
        return AutoModel(self.family, graph, self.terms, name=self.name)

    @property
    def ndim(self) -> int:
        """The number of axes of the sites."""
        return self.graph.ndim

    @property
    def homogeneous(self) -> bool:
        """Whether every site has the same α, and every edge of a class the same β."""
        for term in self.terms:
            if isinstance(term, EdgeTerm) and term.edges_of_table:
                return False
        return all(term.shared and term.weight is None for term in self.terms)

    @property
    def shape(self) -> Shape | None:
        """The shape of the sites, if the graph, a covariate or a value fixes it."""
        shape = self.graph.shape
        if shape is not None:
            return shape
        for term in self.terms:
            for array in (term.value, term.weight):
                own: Shape = getattr(array, "shape", ())
                if own:
                    return own[-self.graph.ndim :]
            if isinstance(term, EdgeTerm) and term.edges_of_table:
                return term.edges_of_table[-self.graph.ndim :]
        return None

    def resolve_shape(self, shape: Data | None) -> Shape:
        """Check a requested shape of the sites, or supply the model's own."""
        own = self.shape
        if shape is not None:
            sites = tuple(int(n) for n in np.atleast_1d(shape))
        elif own is not None:
            sites = own
        else:
            raise DataError(
                "this model fits a lattice of any size, so it needs a shape"
            )
        # Every fit passes here. Going through the class spares it the construction of
        # a bound method, which in Equinox takes longer than all these checks.
        type(self.graph).check_shape(self.graph, sites)
        limits.require(math.prod(sites), limits.SITES, "sites")
        if own is not None and own != sites:
            # This raises, and names the array that fixes another shape.
            check_term_shapes(self.terms, self.graph, sites)
        return sites

    def term_shape(self, term: Term, sites: Shape) -> Shape:
        """The shape of a term's weight, and of its value if that is not shared."""
        return term_shape(term, self.graph, sites)

    def require_values(self) -> None:
        """Raise if any term is unset."""
        unset = [term.name for term in self.terms if term.value is None]
        if unset:
            raise ModelError(
                f"the model has no value for {', '.join(unset)}: "
                "fit it, or use with_params"
            )

    def integrability(self, shape: Sequence[int] | None = None) -> Integrability:
        """Whether the joint density can be normalised, at any size or at this shape.

        A reflecting lattice has no joint density, so the same terms are judged on a
        lattice with free borders.
        """
        self.require_values()
        sites = self.shape if shape is None else self.resolve_shape(shape)
        graph = self.graph.without_reflection()
        return check_integrability(self.family, graph, self.terms, sites)

    def require_integrable(self, shape: Shape | None = None) -> None:
        """Raise unless the model has a joint law. Traced values are not checked."""
        self.graph.require_joint("sampling or labelling")
        self.require_values()
        if is_traced(self):
            return
        verdict = self.integrability(shape)
        if verdict.failures:
            raise NotIntegrableError(f"the model is {verdict}")

    def natural_parameters(self) -> NaturalParameters:
        """α and β."""
        self.require_values()
        return NaturalParameters.of(self.terms, self.family, self.graph)

    def _filled(self, x: Data) -> density.FilledField:
        """Check the shape of a field, and fill its absent and missing sites."""
        values = as_float(x)
        batch_and_sites = values.shape[: values.ndim - len(self.family.event_shape)]
        self.resolve_shape(batch_and_sites[-self.graph.ndim :])
        return density.FilledField.of(values, self.family, self.graph)

    def site_statistics(self, x: Data) -> tuple[Float[Array, "*sites"], ...]:
        """S(xᵢ) at every site: zero at absent sites, and NaN at missing ones."""
        field = self._filled(x)
        statistics = self.family.site_statistics(field.values)
        return tuple(jnp.where(field.missing, jnp.nan, s) for s in statistics)

    def conditionals(self, x: Data) -> tuple[Float[Array, "*sites"], ...]:
        """θᵢ, the natural parameters of every site's law given its neighbours."""
        field = self._filled(x)
        natural = self.natural_parameters()
        return density.conditionals(field, natural, self.family, self.graph)

    def conditional_log_prob(self, x: Data) -> Float[Array, "*sites"]:
        """log p(xᵢ | the rest) at every site.

        It is zero at absent sites, and NaN at missing sites and their neighbours, so
        `jnp.nansum` of it is the log pseudo-likelihood of what was observed.
        """
        theta = self.conditionals(x)
        field = self._filled(x)
        return density.conditional_log_prob(field, theta, self.family, self.graph)

    def site_potentials(self, x: Data) -> Float[Array, "*sites"]:
        """Vᵢ = −αᵢ·S(xᵢ) − log k(xᵢ) at every site."""
        field = self._filled(x)
        natural = self.natural_parameters()
        return density.site_potentials(field, natural, self.family, self.graph)

    def edge_potentials(self, x: Data) -> Float[Array, "*edges"]:
        """Vᵢⱼ = −S(xᵢ)ᵀ βᵢⱼ S(xⱼ) on every edge, laid out like an edge's weight."""
        self.graph.require_joint("an energy or an edge potential")
        field = self._filled(x)
        natural = self.natural_parameters()
        return density.edge_potentials(field, natural, self.family, self.graph)

    def energy(self, x: Data) -> Float[Array, "*batch"]:
        """The sum of all potentials: the negative log density, up to log Z."""
        site_axes = tuple(range(-self.graph.ndim, 0))
        of_sites = self.site_potentials(x).sum(site_axes)
        of_edges = self.edge_potentials(x).reshape(*of_sites.shape, -1).sum(-1)
        return of_sites + of_edges

    def log_density(self, x: Data) -> Float[Array, "*batch"]:
        """The log density up to the constant log Z, which depends on the parameters."""
        return -self.energy(x)

    def statistics(self, x: Data) -> dict[str, Float[Array, "..."]]:
        """The sufficient statistic T of each term: the log density holds value · T."""
        return self.statistics_of(self.site_statistics(x))

    def statistics_of(
        self, site_statistics: Sequence[Float[AnyArray, "*sites"]]
    ) -> dict[str, Float[Array, "..."]]:
        """The same from S(xᵢ), or from its mean if the sites are independent."""
        self.graph.require_joint("a sufficient statistic")
        by_name = dict(zip(self.family.names, map(jnp.asarray, site_statistics)))
        return {
            term.name: density.term_statistic(term, by_name, self.graph)
            for term in self.terms
        }

    def to_table(self) -> Table:
        """One row for each term."""
        family = " ".join(eqx.tree_pformat(self.family, width=10_000).split())
        params = self.params
        columns: dict[str, Column] = {
            "parameter": list(params),
            "value": [describe(value) for value in params.values()],
            "multiplies": [_formula(term) for term in self.terms],
        }
        return Table(columns, title=f"{self.name}: {family} on {self.graph}")


def _check_names(values: Mapping[str, object], terms: Sequence[Term]) -> None:
    names = [term.name for term in terms]
    unknown = values.keys() - names
    if unknown:
        raise ModelError(f"the model has no parameter {min(unknown)!r}; it has {names}")


def _formula(term: Term) -> str:
    """What a term multiplies, as a summary shows it."""
    summands = []
    for names, coefficient in term.statistics:
        summand = names if isinstance(names, str) else " · ".join(names)
        if coefficient != 1:
            summand = f"{coefficient:g} {summand}"
        summands.append(summand)
    if len(summands) > _SHOWN_SUMMANDS:
        summands[_SHOWN_SUMMANDS - 1 :] = ["…"]
    if isinstance(term, EdgeTerm) and term.table is not None:
        summands = [f"a table of shape {term.table.shape}"]
    text = " + ".join(summands)
    if isinstance(term, EdgeTerm) and term.offsets is not None:
        text += " along " + " ".join(map(str, term.offsets))
    if term.weight is not None:
        text += ", weighted"
    if term.fixed:
        text += ", fixed"
    return text
