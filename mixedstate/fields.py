"""Checking the fields that users pass in."""

import math
import typing
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Integer, Shaped

from mixedstate.arrays import (
    AnyArray,
    Data,
    Host,
    Observations,
    Shape,
    as_float,
    as_numbers,
    first_index,
    is_traced,
    namespace,
    unchecked_copy,
)
from mixedstate.covariates import at_every_site
from mixedstate.errors import DataError
from mixedstate.families.base import AbstractContinuous
from mixedstate.families.categorical import AbstractFinite
from mixedstate.families.discrete import AbstractCounts, ZeroTruncated
from mixedstate.families.mixed import MixedState
from mixedstate.graphs.base import AbstractGraph
from mixedstate.graphs.graph import Graph
from mixedstate.model import AutoModel
from mixedstate.names import (
    Alignment,
    AxisNames,
    axis_names,
    labelled_like,
    require_same_names,
)

Flags = Bool[AnyArray, "replicates *sites"]


class Fields(NamedTuple):
    """Replicates of a field, checked against a model.

    Attributes:
        values: The data. Absent and missing sites hold the vacant value.
        present: Which sites exist, or None if all do.
        missing: Which existing sites are unobserved, or None if none is.
        batch: The leading axes that the replicates came in.
        shape: The shape of the sites.
        unscored: Which sites only serve as neighbours, because their values were drawn
            or their past is unknown.
        weights: How much each site counts in a fit, or None if all count once.
        groups: The independent groups of sites, numbered from 0, if the user gave any.
    """

    values: Float[AnyArray, "replicates ..."]
    present: Flags | None
    missing: Flags | None
    batch: Shape
    shape: Shape
    unscored: Flags | None = None
    weights: Float[AnyArray, "replicates *sites"] | None = None
    groups: Integer[Host, "replicates *sites"] | None = None

    @property
    def observed(self) -> Flags:
        """Which sites exist, and have a value that counts."""
        observed = self.present
        if observed is None:
            observed = np.broadcast_to(True, (len(self.values), *self.shape))
        for unseen in (self.missing, self.unscored):
            if unseen is not None:
                observed = observed & ~unseen
        return observed

    def grouped(self, labels: Data) -> "Fields":
        """The same, with a label for each site, or for each replicate, or for both."""
        if is_traced(labels):
            raise DataError("the groups must be known: close over them, under jit")
        array = np.asarray(labels)
        whole = (*self.batch, *self.shape)
        if array.shape == self.batch != whole[len(whole) - array.ndim :]:
            array = array.reshape(*self.batch, *[1] * len(self.shape))
        elif array.shape == self.batch != ():
            raise DataError(
                f"groups of shape {array.shape} could label the replicates or the "
                "sites; give them an axis for each axis of the data"
            )
        names, numbers = np.unique(array, return_inverse=True)
        try:
            groups = np.broadcast_to(numbers.reshape(array.shape), whole)
        except ValueError as error:
            raise DataError(
                f"the groups have shape {array.shape}, but the data has shape {whole}"
            ) from error
        if len(names) < 2:
            raise DataError("errors need at least two groups to compare")
        return self._replace(groups=groups.reshape(-1, *self.shape).astype(np.int32))

    def conditional_weights(
        self, graph: AbstractGraph
    ) -> Shaped[AnyArray, "replicates *sites"]:
        """How much each site's conditional law counts; Boolean if there are no weights.

        The law of a site that is next to a missing one is unknown, so it counts zero.
        """
        usable = self.observed
        if self.missing is not None:
            usable = usable & ~beside(graph, self.missing)
        if self.weights is None:
            return usable
        weights: AnyArray = namespace(usable, self.weights).where(
            usable, self.weights, 0
        )
        return weights


def beside(graph: AbstractGraph, flags: Flags) -> Flags:
    """Which sites have a flagged neighbour."""
    # The sum of two Booleans is their "or".
    found: AnyArray = namespace(flags).asarray(graph.neighbour_sums(flags))
    return found


def in_site_order(model: AutoModel, x: Observations) -> Host:
    """The data as numbers, with labelled sites in the order of the model's graph."""
    return alignment_of(model, x).apply(as_numbers(x))


def alignment_of(model: AutoModel, x: Observations) -> Alignment:
    """How `in_site_order` rearranges the data."""
    return model.aligned(x, event_axes=len(model.family.event_shape))


def labelled_like_data(model: AutoModel, x: Observations, per_site: Host) -> Any:
    """A result for each site of some data, in that data's order and with its labels."""
    return labelled_like(x, alignment_of(model, x).undo(per_site))


def per_site_option(
    model: AutoModel, option: Any, what: str, x: Observations | None = None
) -> Any:
    """A mask or its like in the order of the sites. Its labels must suit the data's."""
    if not axis_names(option):
        return option
    alignment = model.aligned(option, what)
    if x is not None:
        of_data = _unmatched_names(model, x, alignment_of(model, x))
        require_same_names(
            _unmatched_names(model, option, alignment),
            of_data[: len(of_data) - len(model.family.event_shape)],
            f"{what} and the data",
            "Reindex one like the other",
        )
    return alignment.apply(np.asarray(option))


def _unmatched_names(model: AutoModel, x: Any, alignment: Alignment) -> AxisNames:
    """The labels of an array, but for any that were matched to the graph's."""
    names = axis_names(x)
    ids = getattr(model.graph, "ids", None)
    if ids and any(own and own.has_members_of(ids) for own in names):
        return alignment.other_names(names)
    return names


def check_fields(
    model: AutoModel,
    x: Observations,
    mask: Data | None = None,
    weights: Data | None = None,
) -> Fields:
    """Validate data, whose leading axes are replicates.

    NaN is missing, and a site outside `mask` is absent. Traced values cannot be
    refused, so one that lies outside the support gives its field weights of NaN.
    """
    family = model.family
    values = as_float(typing.cast(Data, x)) if is_traced(x) else in_site_order(model, x)
    mask = per_site_option(model, mask, "the mask", x)
    weights = per_site_option(model, weights, "the weights", x)
    batch, shape = _split_axes(model, values.shape)
    model.require_replicates(batch)
    traced = is_traced((values, mask, weights, model.graph.mask, family))
    xp = jnp if traced else np

    present = None
    for region in (model.graph.mask, mask):
        if region is not None:
            flags = as_mask(region, (*batch, *shape))
            present = flags if present is None else present & flags
    site_weights = None
    if weights is not None:
        site_weights = _as_weights(weights, (*batch, *shape))

    usable = family.contains(values)
    missing = None
    if traced or not usable.all():
        unusable = ~usable if present is None else ~usable & present
        missing = unusable & xp.isnan(values).any(family.event_axes)
        invalid = unusable & ~missing
        if traced:
            site_weights = _spoiled_where(invalid, site_weights, values)
        elif invalid.any():
            raise DataError(_outside_support(model, values, first_index(invalid)))
        elif not missing.any():
            missing = None
    if missing is not None or present is not None:
        keep = usable if present is None else usable & present
        vacant = xp.asarray(family.vacant, values.dtype)
        values = xp.where(family.per_event(keep), values, vacant)

    def by_replicate(per_site: AnyArray | None) -> AnyArray | None:
        return None if per_site is None else per_site.reshape(-1, *shape)

    return Fields(
        values.reshape(-1, *shape, *family.event_shape),
        by_replicate(present),
        by_replicate(missing),
        batch,
        shape,
        weights=by_replicate(site_weights),
    )


def for_each_replicate(
    model: AutoModel, fields: Fields, completed: Host | None = None
) -> tuple[AutoModel, Fields]:
    """The model with covariates in the layout of some fields, and its lags among them.

    The fields come back with the sites whose past is unknown marked as unscored. If
    the values are also given with their gaps `completed`, the lags are read from those.
    """
    if model.lags:
        records = (*fields.batch, *fields.shape)
        values = fields.values.reshape(*records, *model.family.event_shape)
        seen = fields.observed.reshape(records)
        given_past, unknown = model.with_past(values, seen)
        if completed is not None:
            assert fields.missing is not None
            exists = seen | fields.missing.reshape(records)
            given_past, _ = model.with_past(completed.reshape(values.shape), exists)
        model = given_past
        unknown = unknown.reshape(-1, *fields.shape)
        if fields.missing is not None:
            unknown = unknown & ~fields.missing
        fields = fields._replace(unscored=unknown)

    replicates = model.replicates
    if replicates:
        numbers = np.arange(math.prod(replicates)).reshape(replicates)
        model = model.of_replicates(np.broadcast_to(numbers, fields.batch).ravel())
    terms = at_every_site(model.terms, fields.shape)
    return unchecked_copy(model, terms=terms), fields


def _split_axes(model: AutoModel, whole: Shape) -> tuple[Shape, Shape]:
    """The leading axes of an array of data, and those of its sites."""
    event = model.family.event_shape
    ndim = model.graph.ndim
    end = len(whole) - len(event)
    if end < ndim or whole[end:] != event:
        axes = "1 axis" if ndim == 1 else f"{ndim} axes"
        if event:
            axes += f", followed by {event} for each value"
        raise DataError(
            f"the data has shape {whole}, but the model's sites take {axes}"
        )
    if 0 in whole:
        raise DataError(f"the data is empty: its shape is {whole}")
    return whole[: end - ndim], model.resolve_shape(whole[end - ndim : end])


def as_mask(mask: Data, shape: Shape, what: str = "the mask") -> Bool[AnyArray, "..."]:
    """A Boolean array of the given shape, from one whose shape is its trailing part."""
    xp = jnp if is_traced(mask) else np
    return _spread(xp.asarray(mask, bool), shape, what)


def _as_weights(weights: Data, shape: Shape) -> Float[AnyArray, "..."]:
    if is_traced(weights):
        traced = as_float(weights)
        return _spread(jnp.where(traced >= 0, traced, jnp.nan), shape, "the weights")
    numbers = as_numbers(weights, "the weights")
    valid = np.isfinite(numbers) & (numbers >= 0)
    if not valid.all():
        at = first_index(~valid)
        raise DataError(
            f"weights must be finite and not negative, but there is {numbers[at]} at "
            f"index {at}"
        )
    return _spread(numbers, shape, "the weights")


def _spread(array: AnyArray, shape: Shape, what: str) -> AnyArray:
    """An array for each replicate, from one that they may all share."""
    if array.shape != shape[len(shape) - array.ndim :]:
        raise DataError(
            f"{what} has shape {array.shape}, but the sites have shape {shape}"
        )
    spread: AnyArray = namespace(array).broadcast_to(array, shape)
    return spread


def _spoiled_where(
    invalid: AnyArray, weights: AnyArray | None, values: AnyArray
) -> AnyArray:
    """Weights that are all NaN if any site is invalid."""
    if weights is None:
        weights = jnp.ones(invalid.shape, as_float(values).dtype)
    return jnp.where(invalid.any(), jnp.nan, weights)


def _outside_support(model: AutoModel, values: AnyArray, at: tuple[int, ...]) -> str:
    family = model.family
    value = values[at]
    place = f"index {at}"
    if isinstance(model.graph, Graph) and model.graph.ids is not None:
        place = f"site {model.graph.site_name(at[-1])}"
        if at[:-1]:
            place += f" of replicate {', '.join(map(str, at[:-1]))}"
    if np.isinf(value).any():
        return f"the data is infinite at {place}; mark a missing value with NaN"
    allowed = []
    law = family
    if isinstance(family, MixedState):
        allowed = [f"the atom {atom!r}" for atom in family.atoms]
        law = family.continuous
    if isinstance(law, AbstractContinuous):
        allowed.append("values in ({:g}, {:g})".format(*law.support))
    elif isinstance(law, ZeroTruncated | AbstractCounts):
        allowed = [_counts_allowed(law)]
    elif isinstance(law, AbstractFinite):
        allowed.append(f"the labels 0 to {law.n_labels - 1}")
    kind = "negative value" if np.all(value < 0) else "value"
    message = f"the {kind} {value!s} at {place} is outside the support"
    if allowed:
        message += f": the family allows {' and '.join(allowed)}"
    return message


def _counts_allowed(law: ZeroTruncated | AbstractCounts) -> str:
    whole = law.base if isinstance(law, ZeroTruncated) else law
    if isinstance(whole, AbstractCounts) and math.isfinite(whole.most):
        return f"counts, which are whole numbers up to {whole.most}"
    return "counts, which are whole numbers"
