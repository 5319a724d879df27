"""The result of a fit."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Generic

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray, PyTree
from typing_extensions import TypeVar

from mixedstate.arrays import (
    AnyArray,
    Flag,
    Host,
    Numeric,
    is_traced,
    namespace,
    unchecked_copy,
)
from mixedstate.errors import ModelError
from mixedstate.inference import site_laws
from mixedstate.inference.fitting import places, wald
from mixedstate.inference.fitting.criteria import Criterion, SiteSet
from mixedstate.inference.fitting.effects import Effects, covariates_of, effects_of
from mixedstate.inference.status import Status
from mixedstate.latent.field import LatentField
from mixedstate.model import AutoModel
from mixedstate.table import Table, Tabular, describe
from mixedstate.target import Target

_NOTES = {
    "constrained": (
        "held by a bound or by integrability, so the usual interval does not apply"
    ),
    "undetermined": "the data cannot pin this down; a weak prior keeps it finite",
}
_TAPERED = (
    "tapered: left alone, this model drifts far from the data, so draw from it with "
    "simulate and not with sample"
)


Model = TypeVar("Model", AutoModel, LatentField, default=AutoModel)


class Fit(Tabular, eqx.Module, Generic[Model]):
    """A fitted model, and how far it can be trusted. Printing it gives a table.

    A fit is a pytree. From `vmap`, each of its arrays has the batch as a leading axis.

    Attributes:
        model: The model with its values set. It obeys its bounds, and unless the fit
            is tapered, its integrability condition.
        steps: How many steps the optimiser took, after any pilot fits to a sample.
        method: The kind of likelihood.
        n_sites: How many sites, over all replicates, it adds up.
        log_likelihood: The maximised log (pseudo-)likelihood in the data's own units,
            or None where it is not computed.
        effective_parameters: tr(H⁻¹J), which replaces the count of parameters in a
            composite likelihood.
        covariance: That of the free values, flattened in the order of the terms. It is
            None if there are very many.
        is_undetermined: For each free term, whether it is among the `undetermined`.
        is_constrained: For each free term, whether it is among the `constrained`.
        target: What `simulate` holds an auto-model to.
        undetermined_entries: For each term with many values, which are undetermined.
    """

    model: Model
    steps: Numeric
    method: str = eqx.field(static=True)
    n_sites: Numeric
    log_likelihood: Numeric | None
    effective_parameters: Numeric
    covariance: Float[AnyArray, "..."] | None
    # JAX sorts the keys of a plain dictionary, and keeps the order of these.
    is_undetermined: Mapping[str, Flag]
    is_constrained: Mapping[str, Flag]
    target: Target | None
    undetermined_entries: Mapping[str, Flag]
    _checksum: Numeric
    _observed: Flag | None
    _status_code: Numeric
    _stderr: PyTree
    _arguments: PyTree | None

    def __init__(
        self,
        model: Model,
        stderr: PyTree,
        status: Status | Numeric,
        steps: Numeric,
        method: str,
        n_sites: Numeric,
        undetermined: Collection[str] | Mapping[str, Flag],
        constrained: Collection[str] | Mapping[str, Flag],
        log_likelihood: Numeric | None,
        effective_parameters: Numeric,
        covariance: AnyArray | None,
        arguments: PyTree | None = None,
        target: Target | None = None,
    ) -> None:
        """Flags are names, or a Boolean for each name.

        `arguments` are the fitted parameters of a function that builds the model.
        """
        self.model = model
        self.steps = steps
        self.method = method
        self.n_sites = n_sites
        self.log_likelihood = log_likelihood
        self.effective_parameters = effective_parameters
        self.covariance = covariance
        self.is_undetermined = _as_flags(undetermined, stderr)
        self.is_constrained = _as_flags(constrained, stderr)
        self.target = target
        self.undetermined_entries = {}
        self._checksum = 0
        self._observed = None
        self._status_code = status.code if isinstance(status, Status) else status
        self._stderr = OrderedDict(stderr) if arguments is None else stderr
        self._arguments = arguments

    def replace(self, **fields: object) -> "Fit[Model]":
        """A copy with other fields."""
        return unchecked_copy(self, **fields)

    def simulate(
        self, key: PRNGKeyArray, shape: Sequence[int] | None = None, **options: Any
    ) -> AnyArray:
        """Fields that have the statistics of the data; see `inference.simulate`."""
        from mixedstate.inference.simulation import simulate

        return simulate(key, self.model, shape, target=self.target, **options)

    @property
    def params(self) -> PyTree:
        """The value of each term or, if a function was fitted, its parameters."""
        if self._arguments is None:
            return self.model.params
        return self._arguments

    @property
    def stderr(self) -> PyTree:
        """The standard error of each free term, or of a function's parameters."""
        if self._arguments is None:
            return dict(self._stderr)
        return self._stderr

    @property
    def status(self) -> Status | Numeric:
        """How the optimiser ended; as an array of codes under `jit` or for a batch."""
        if is_traced(self._status_code) or np.ndim(self._status_code):
            return self._status_code
        return list(Status)[int(self._status_code)]

    @property
    def converged(self) -> Flag:
        """Whether the optimiser converged."""
        return self._status_code == Status.CONVERGED.code

    @property
    def undetermined(self) -> tuple[str, ...]:
        """The terms that the data cannot pin down. A weak prior keeps them finite."""
        return _flagged(self.is_undetermined)

    @property
    def constrained(self) -> tuple[str, ...]:
        """The terms held by a bound or by integrability, where no interval applies."""
        return _flagged(self.is_constrained)

    @property
    def aic(self) -> Numeric | None:
        """The composite information criterion −2ℓ + 2 tr(H⁻¹J). Lower is better.

        Comparing it with that of a fit to other sites raises a `DataError`.
        """
        return self._criterion(2.0)

    @property
    def bic(self) -> Numeric | None:
        """The same with log(sites) in place of 2."""
        return self._criterion(namespace(self.n_sites).log(self.n_sites))

    def _criterion(self, price: Numeric) -> Numeric | None:
        if self.log_likelihood is None:
            return None
        value = -2 * self.log_likelihood + price * self.effective_parameters
        if is_traced(value) or np.ndim(value):
            return value
        sites = SiteSet(round(float(self.n_sites)), int(self._checksum))
        return Criterion(float(value), sites)

    def by_site(self) -> Table:
        """The terms that have a value for each site, with the sites' names."""
        return places.by_site(self._auto_model("by_site"), self.stderr)

    def by_edge(self) -> Table:
        """The terms that have a value for each edge of a graph, with its ends."""
        return places.by_edge(self._auto_model("by_edge"), self.stderr)

    def effects(self) -> Effects:
        """What each covariate does to the atom's probability, and the mean off it."""
        model = self._auto_model("effects")
        site_laws.require_numbers(model.family, "effects")
        assert self.target is not None
        means = self.target.pooled_means
        errors: list[Host] = [np.ravel(error) for error in self.stderr.values()]
        firsts = np.cumsum([0, *map(len, errors)])[:-1]
        if self.covariance is None:
            root = np.diag(np.concatenate(errors)[firsts])
        else:
            covariance = np.asarray(self.covariance)[np.ix_(firsts, firsts)]
            variances, axes = np.linalg.eigh(np.nan_to_num(covariance))
            root = axes * np.sqrt(np.maximum(variances, 0))
        return effects_of(model, means, dict(zip(self.stderr, root)), self._observed)

    def _has_effects(self) -> bool:
        assert isinstance(self.model, AutoModel)
        is_plain = self._arguments is None and self.target is not None
        return is_plain and site_laws.has_numbers(self.model.family)

    def _auto_model(self, method: str) -> AutoModel:
        is_single = not is_traced(self) and not np.ndim(self.steps)
        if (
            not isinstance(self.model, AutoModel)
            or self._arguments is not None
            or not is_single
        ):
            raise ModelError(
                f"{method} needs one fit of an AutoModel, and not that of a latent "
                "field, a function or a batch"
            )
        return self.model

    def to_record(self) -> dict[str, Any]:
        """The estimates and how they were reached, as plain data."""
        params, stderr = self._by_name()
        return {
            "params": params,
            "stderr": stderr,
            "status": str(self.status),
            "steps": self.steps,
            "sites": self.n_sites,
            "undetermined": list(self.undetermined),
            "constrained": list(self.constrained),
        }

    def to_table(self) -> Table:
        """One row for each term, or for each of a function's parameters."""
        if is_traced(self):
            return Table({}, f"{self.model.name}: {self.method}, being traced")
        fit = jax.device_get(self)
        params, stderr = fit._by_name()
        notes = {name: "" if name in stderr else "fixed" for name in params}
        notes |= dict.fromkeys(fit.constrained, "constrained")
        notes |= dict.fromkeys(fit.undetermined, "undetermined")
        columns: dict[str, Any] = {
            "parameter": list(params),
            "estimate": [describe(value) for value in params.values()],
            "std. error": [
                describe(stderr[n]) if n in stderr else None for n in params
            ],
        }
        tests = [
            wald.BLANK if notes[name] else wald.cells(value, stderr[name])
            for name, value in params.items()
        ]
        columns |= dict(zip(wald.HEADINGS, map(list, zip(*tests))))
        columns["note"] = list(notes.values())
        footnotes = [
            f"{n}: {text}" for n, text in _NOTES.items() if n in notes.values()
        ]
        if self.target is not None and self.target.taper is not None:
            footnotes.append(_TAPERED)
        if isinstance(fit.model, AutoModel) and not np.ndim(fit.steps):
            footnotes += places.undetermined_notes(fit.model, fit.undetermined_entries)
            if fit._has_effects() and covariates_of(fit.model, fit._observed):
                footnotes += fit.effects().sentences()
        return Table(columns, fit._title(), footnotes)

    def _by_name(self) -> tuple[dict[str, Any], dict[str, Any]]:
        if self._arguments is None:
            return self.params, self.stderr
        errors = named_leaves(self._stderr)
        params = named_leaves(self._arguments)
        return {name: params[name] for name in errors}, errors

    def _title(self) -> str:
        start = f"{self.model.name}: {self.method}"
        if np.ndim(self.steps):
            converged = int(np.sum(self.converged))
            n_fits = np.size(self.steps)
            return f"{start}, {n_fits:,} fits of which {converged:,} converged"
        sites = round(float(self.n_sites))
        steps = "1 step" if self.steps == 1 else f"{self.steps} steps"
        return f"{start} on {sites:,} sites, {self.status} in {steps}"


def named_leaves(tree: PyTree) -> dict[str, Any]:
    """The leaves of a pytree, by their paths."""
    return {
        jax.tree_util.keystr(path, simple=True, separator=".") or "value": leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def _as_flags(
    flags: Collection[str] | Mapping[str, Flag], stderr: PyTree
) -> Mapping[str, Flag]:
    if isinstance(flags, Mapping):
        return OrderedDict(flags)
    return OrderedDict((name, name in flags) for name in stderr)


def _flagged(flags: Mapping[str, Flag]) -> tuple[str, ...]:
    """The names whose flag is set, in any fit of a batch."""
    return tuple(name for name, flag in flags.items() if np.any(flag))
