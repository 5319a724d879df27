"""The auto-model: a family, a graph and terms."""

import dataclasses
import math
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mixedstate import centring, covariates, density, lags, limits
from mixedstate.arrays import (
    AnyArray,
    Count,
    Data,
    Numeric,
    Observations,
    Shape,
    Sparse,
    add_batch_axes,
    as_float,
    as_numbers,
    broadcasts_to,
    is_traced,
    unchecked_copy,
)
from mixedstate.declare import Conditional, default_terms, terms_from_conditionals
from mixedstate.errors import DataError, ModelError, NotIntegrableError
from mixedstate.families.base import AbstractFamily
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.graph import Graph
from mixedstate.graphs.lattice import Lattice
from mixedstate.names import (
    Alignment,
    axis_names,
    dimensions_of,
    listed,
    require_even_dates,
)
from mixedstate.natural import NaturalParameters
from mixedstate.table import Column, Table, Tabular, describe
from mixedstate.terms import EdgeTerm, Lag, SiteTerm, Term, terms_holding, with_values
from mixedstate.validation import (
    check_term_shapes,
    check_terms,
    shape_of_terms,
    term_shape,
)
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
        centred: Let each neighbour act through S(xⱼ) less the mean that αⱼ alone would
            give it. The site terms then describe the mean, however many neighbours a
            site has and however strongly they are coupled.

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
    centred: bool = eqx.field(static=True)

    def __init__(
        self,
        family: AbstractFamily,
        graph: AbstractGraph,
        terms: Iterable[Term] | None = None,
        *,
        name: str = "AutoModel",
        centred: bool = False,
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
        self.graph, self.terms = covariates.aligned(graph, tuple(terms))
        self.name = name
        self.centred = bool(centred)

    def __check_init__(self) -> None:
        check_terms(self.terms, self.family, self.graph)
        covariates.replicates_of(self.terms, self.graph.ndim)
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
        return self.replace(terms=with_values(self.terms, values))

    def with_covariates(self, table: Any = None, /, **more: Data) -> "AutoModel":
        """A copy with other covariates, which may be for other replicates.

        Args:
            table: Holds the new weights under the names of their terms. For the terms
                of `covariate_terms`, it is a table like the one that they came from.
            more: Further entries.
        """
        given = {} if table is None else covariates.columns_of(table)
        known = covariates.covariate_names(self.terms)
        unknown = more.keys() - known
        if unknown or not (more or given.keys() & known):
            raise ModelError(
                f"the model has no covariate {listed(sorted(unknown or given))}; "
                f"it has {listed(known) or 'none'}"
            )
        covariates.require_whole_table(given | more, self.terms)
        weights = {name: given[name] for name in known if name in given} | more
        terms = covariates.with_new_weights(self.terms, weights, self.graph)
        return self.replace(terms=terms)

    def replace(self, **changes: Any) -> "AutoModel":
        """A copy with some of the constructor's arguments changed."""
        return dataclasses.replace(self, **changes)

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
        return self.replace(terms=terms)

    def holding(self, params: Mapping[str, Numeric | None]) -> "AutoModel":
        """`with_params` without its checks, for engines that keep values valid."""
        return unchecked_copy(self, terms=terms_holding(self.terms, params))

    def on(self, graph: AbstractGraph) -> "AutoModel":
        """The same family and terms on another graph."""
        return self.replace(graph=graph)

    def given_past(self, x: Observations) -> "AutoModel":
        """The law of each field of a record, given the earlier ones.

        The lags become covariates. Where one is unknown, at the start or after a gap,
        the site's mean stands in for it.
        """
        if not self.lags:
            return self
        field = self._filled(x)
        model, _ = self.with_past(field.values, ~field.missing)
        return model

    def with_past(
        self, values: Float[AnyArray, "..."], seen: Bool[AnyArray, "..."]
    ) -> tuple["AutoModel", Bool[AnyArray, "..."]]:
        """`given_past` for a checked record, and where the past is unknown."""
        if self.graph.mask is not None:
            seen = seen & add_batch_axes(self.graph.mask, seen)
        pasts, unknown = lags.pasts_of(self.lags, self.family, self.graph, values, seen)
        return unchecked_copy(self, terms=lags.bound(self.terms, pasts)), unknown

    def of_replicates(self, numbers: Count) -> "AutoModel":
        """The model of one replicate, or of an array of them, by row-major number."""
        terms = covariates.of_replicates(self.terms, self.graph.ndim, numbers)
        return unchecked_copy(self, terms=terms)

    def explicit(
        self, sites: Shape, present: Bool[AnyArray, "..."] | None = None
    ) -> "AutoModel":
        """The same law as engines take it: not centred, and with nothing to broadcast.

        Args:
            sites: The shape of the sites.
            present: Which of them exist, if a mask besides the graph's says so.
        """
        terms = covariates.at_every_site(self.terms, sites)
        if self.centred:
            terms += centring.correction(terms, self.family, self.graph, sites, present)
        elif all(map(operator.is_, terms, self.terms)):
            return self
        return unchecked_copy(self, terms=terms, centred=False)

    @property
    def ndim(self) -> int:
        """The number of axes of the sites."""
        return self.graph.ndim

    @property
    def homogeneous(self) -> bool:
        """Whether every site has the same α, and every edge of a class the same β."""
        if self.centred or self.lags:
            return False
        for term in self.terms:
            if isinstance(term, EdgeTerm) and term.edges_of_table:
                return False
        return all(term.shared and term.weight is None for term in self.terms)

    @property
    def replicates(self) -> Shape:
        """The leading axes over which the covariates vary, or () if they do not."""
        return covariates.replicates_of(self.terms, self.graph.ndim)

    @property
    def lags(self) -> tuple[Lag, ...]:
        """What the terms read from earlier fields."""
        return lags.lags_of(self.terms)

    @property
    def shape(self) -> Shape | None:
        """The shape of the sites, if the graph, a covariate or a value fixes it."""
        shape = self.graph.shape
        if shape is not None:
            return shape
        return shape_of_terms(self.terms, self.graph.ndim)

    def resolve_shape(self, shape: Data | None) -> Shape:
        """Check a requested shape of the sites, or supply the model's own."""
        own = self.shape
        if shape is None and own is None:
            own = shape_of_terms(self.terms, self.graph.ndim, may_broadcast=False)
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
        if own != sites:
            # This names any array that needs another shape.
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
        lattice with free borders. Lagged terms count as they do after fields of atoms.
        """
        self.require_values()
        sites = self.shape if shape is None else self.resolve_shape(shape)
        graph = self.graph.without_reflection()
        terms = tuple(t for t in self.terms if getattr(t, "lag", None) is None)
        return check_integrability(self.family, graph, terms, sites, self.centred)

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
        """α and β. Those of a centred model have the centring in α."""
        self.require_values()
        terms = self.terms
        if self.centred:
            terms = self.explicit(self.resolve_shape(None)).terms
        return NaturalParameters.of(terms, self.family, self.graph)

    def _natural_at(self, field: density.FilledField) -> NaturalParameters:
        sites = field.missing.shape[-self.graph.ndim :]
        self.require_values()
        return self.explicit(sites).natural_parameters()

    def aligned(self, x: Any, what: str = "the data", event_axes: int = 0) -> Alignment:
        """How to put a labelled array in the order of the sites. Its names must fit."""
        names = axis_names(x)
        if not names:
            return Alignment()
        alignment = Alignment()
        if isinstance(self.graph, Graph):
            alignment = Alignment.of(names, self.graph.ids, -1 - event_axes, what)
            names = alignment.other_names(names)
        else:
            dimensions = dimensions_of(x)[: len(names) - event_axes]
            covariates.require_covariate_dimensions(dimensions, self.terms, what)
        of_sites = names[: len(names) - event_axes]
        covariates.require_covariate_names(of_sites, self.terms, what)
        if self.lags and len(of_sites) > self.ndim:
            require_even_dates(of_sites[-1 - self.ndim])
        return alignment

    def require_replicates(self, batch: Shape) -> None:
        """Raise unless data with these leading axes suits the covariates."""
        own = self.replicates
        if not broadcasts_to(own, batch):
            raise DataError(
                f"the covariates are for replicates of shape {own}, but the data has "
                f"{batch}; model.with_covariates(...) gives it others"
            )

    def _filled(self, x: Observations) -> density.FilledField:
        """Check the shape of a field, and fill its absent and missing sites."""
        event_axes = len(self.family.event_shape)
        if axis_names(x) or isinstance(x, Sparse):
            x = self.aligned(x, event_axes=event_axes).apply(as_numbers(x))
        values = as_float(x)
        batch_and_sites = values.shape[: values.ndim - event_axes]
        self.resolve_shape(batch_and_sites[-self.graph.ndim :])
        self.require_replicates(batch_and_sites[: -self.graph.ndim])
        return density.FilledField.of(values, self.family, self.graph)

    def site_statistics(self, x: Data) -> tuple[Float[Array, "*sites"], ...]:
        """S(xᵢ) at every site: zero at absent sites, and NaN at missing ones."""
        field = self._filled(x)
        statistics = self.family.site_statistics(field.values)
        return tuple(jnp.where(field.missing, jnp.nan, s) for s in statistics)

    def conditionals(self, x: Data) -> tuple[Float[Array, "*sites"], ...]:
        """θᵢ, the natural parameters of every site's law given its neighbours."""
        field = self._filled(x)
        if not self.lags:
            natural = self._natural_at(field)
            return density.conditionals(field, natural, self.family, self.graph)
        model, unknown_past = self.with_past(field.values, ~field.missing)
        theta = model.conditionals(x)
        return tuple(jnp.where(unknown_past, jnp.nan, part) for part in theta)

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
        natural = self._natural_at(field)
        return density.site_potentials(field, natural, self.family, self.graph)

    def edge_potentials(self, x: Data) -> Float[Array, "*edges"]:
        """Vᵢⱼ = −S(xᵢ)ᵀ βᵢⱼ S(xⱼ) on every edge, laid out like an edge's weight."""
        self.graph.require_joint("an energy or an edge potential")
        field = self._filled(x)
        natural = self._natural_at(field)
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
        if self.lags:
            return self.given_past(x).statistics(x)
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
        title = f"{self.name}: {family} on {self.graph}"
        return Table(columns, title + ", centred" if self.centred else title)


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
    if isinstance(term, SiteTerm) and term.lag is not None:
        text += f", times {term.lag}"
    if term.weight is not None:
        text += ", weighted"
    if term.fixed:
        text += ", fixed"
    return text
