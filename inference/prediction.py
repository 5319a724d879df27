"""What a model expects at each site, on the scale of the data."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray, Real

from mixedstate.arrays import Host, Observations, Shape, default_key, detached
from mixedstate.errors import ModelError
from mixedstate.fields import (
    check_fields,
    in_site_order,
    labelled_like_data,
)
from mixedstate.inference import site_laws
from mixedstate.inference.budget import Budget
from mixedstate.inference.replicates import standard_error
from mixedstate.inference.restriction import existing
from mixedstate.inference.sampling.impute import impute
from mixedstate.inference.sampling.run import require_at_least
from mixedstate.inference.sampling.sample import sample
from mixedstate.inference.structure import acting_edge_terms, require_auto_model
from mixedstate.inference.support import off_atoms
from mixedstate.inference.tracing import on_host
from mixedstate.model import AutoModel
from mixedstate.names import Names, axis_names
from mixedstate.noise import Noise
from mixedstate.table import Table, Tabular

# Simulated fields come from so many chains, and lie this many sweeps apart in each.
_CHAINS = Budget(sites=2**15, least=4, most=256)
_THIN = 8
# By default there are enough fields to hold about this many values, within these
# limits.
_DRAWS = Budget(sites=2**24, least=32, most=2048)


@dataclasses.dataclass(frozen=True, repr=False)
class Prediction(Tabular):
    """The law of each site in three numbers. Absent sites hold NaN.

    Attributes:
        mean: Its mean.
        atom: The probability that it is on an atom, which is 0 if there are none.
        mean_off_atoms: Its mean given that it is not.
        stderr: The Monte Carlo error of `mean`.
        ids: The names along the last axis, if the graph has any.
    """

    mean: Any
    atom: Any
    mean_off_atoms: Any
    stderr: Any
    ids: Names | None = None

    def to_table(self) -> Table:
        """One row for each site."""
        shape = np.shape(self.mean)
        names = axis_names(self.mean) or (*[None] * (len(shape) - 1), self.ids)
        axes = [own or range(length) for own, length in zip(names, shape)]
        sites = list(itertools.product(*axes) if len(axes) > 1 else axes[0])
        parts = {
            "mean": self.mean,
            "P(atom)": self.atom,
            "mean off it": self.mean_off_atoms,
        }
        columns = {name: np.ravel(part).tolist() for name, part in parts.items()}
        return Table({"site": sites, **columns})


def predict(
    model: AutoModel,
    x: Observations | None = None,
    *,
    shape: Sequence[int] | None = None,
    draws: int | None = None,
    key: PRNGKeyArray | None = None,
) -> Prediction:
    """The mean of each site, the probability of its atom, and its mean off the atom.

    For other covariates, pass `model.with_covariates(table)`. For each field of a
    record from the earlier ones alone, pass `model.given_past(record)` and no `x`.

    Args:
        model: A model with all its values set.
        x: Predict each site from all the other values in this data, and so fill in the
            missing ones. The results take its labels. Without it, nothing is observed.
        shape: The shape of the sites, unless the model or `x` fixes it.
        draws: How many fields are simulated for what is not observed. By default there
            are 2,048, and fewer for large data.
        key: A random key for them.

    Example:
        >>> import mixedstate as ms
        >>> from mixedstate import inference
        >>> terms = [ms.SiteTerm("s", "s", 0.0), ms.SiteTerm("rate", "-x", 1.0)]
        >>> rain = ms.AutoModel(ms.MixedState(ms.Exponential()), ms.Graph([[0]]), terms)
        >>> inference.predict(rain)
        site  mean  P(atom)  mean off it
           0   0.5      0.5            1
    """
    require_auto_model(model, "predict")
    site_laws.require_numbers(model.family, "predictions")
    require_at_least(2, 2 if draws is None else draws, "draws")
    field_key, value_key = jax.random.split(default_key(key))
    with on_host(predict, (model, x, key)):
        if x is None:
            sites = model.resolve_shape(shape)
            fields = _simulated(field_key, model, sites, draws)
        else:
            fields = _completed(field_key, model, x, draws)
            sites = fields.shape[-model.ndim :]
        atom, of_atoms, of_rest = _averages(value_key, model, fields)

    parts = [
        (of_atoms + of_rest).mean(axis=0),
        atom.mean(axis=0),
        of_rest.mean(axis=0) / np.maximum(1 - atom.mean(axis=0), np.finfo(float).tiny),
        standard_error(of_atoms + of_rest),
    ]
    parts = [np.where(existing(model, sites), part, np.nan) for part in parts]
    if x is not None:
        parts = [labelled_like_data(model, x, part) for part in parts]
    mean, on_atom, off, stderr = parts
    return Prediction(mean, on_atom, off, stderr, getattr(model.graph, "ids", None))


def _simulated(
    key: PRNGKeyArray, model: AutoModel, sites: Shape, draws: int | None
) -> Real[Host, "chains draws ..."]:
    if model.lags:
        raise ModelError(
            "a model with lagged terms predicts from a record: pass x, or "
            "model.given_past(x), or use forecast"
        )
    whole = (*model.replicates, *sites)
    if not acting_edge_terms(model):
        model.require_integrable(sites)
        fields = np.asarray(sample(key, model, sites, sweeps=0))
        return fields[None, None]
    total = draws or _DRAWS.count(whole)
    chains = min(_CHAINS.count(whole), total)
    each = math.ceil(total / chains)
    drawn = sample(key, model, sites, chains=chains, draws=each, thin=_THIN)
    return np.asarray(drawn)


def _completed(
    key: PRNGKeyArray, model: AutoModel, x: Observations, draws: int | None
) -> Real[Host, "chains draws ..."]:
    """The data with its gaps drawn."""
    data = in_site_order(model, x)
    if check_fields(model, x).missing is None:
        return data[None, None]
    total = draws or _DRAWS.count(data.shape)
    filled = impute(key, model, data, draws=math.ceil(total / 2) * 2)
    n_groups = math.gcd(len(filled), 8)
    return np.asarray(filled).reshape(n_groups, -1, *data.shape)


def _averages(
    key: PRNGKeyArray, model: AutoModel, fields: Real[Host, "chains draws ..."]
) -> Float[Host, "3 chains ..."]:
    """For each chain: P(atom), and what the atoms and the rest add to the mean."""
    if fields.shape[:2] == (1, 1):
        with jax.enable_x64(True):
            exact = _exact_parts(detached(model), fields[0, 0].astype(float))
            return np.asarray(exact)[:, None]
    keys = jax.random.split(key, len(fields))
    by_chain = [_mean_parts(own, model, chain) for own, chain in zip(keys, fields)]
    return np.stack(by_chain, axis=1).astype(float)


def _valid_conditionals(model: AutoModel, x: Array) -> site_laws.Theta:
    """θ, with a harmless law at the absent sites."""
    theta = model.given_past(x).conditionals(x)
    if model.graph.mask is None:
        return theta
    exists = jnp.broadcast_to(model.graph.mask, theta[0].shape)
    return site_laws.harmless_except(exists, model.family, theta)


@jax.jit
def _exact_parts(model: AutoModel, x: Array) -> Float[Array, "3 ..."]:
    theta = _valid_conditionals(model, x)
    atom, of_atoms = site_laws.atoms_of(model.family, theta)
    of_rest = (1 - atom) * site_laws.mean_off_atoms(model.family, theta)
    return jnp.stack([atom, of_atoms, of_rest])


@jax.jit
def _mean_parts(key: Array, model: AutoModel, fields: Array) -> Float[Array, "3 ..."]:
    """Rao–Blackwell averages, in which one draw stands for the mean off the atoms."""
    family = model.family

    def add(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, None]:
        own_key, x = inputs
        theta = _valid_conditionals(model, x)
        atom, of_atoms = site_laws.atoms_of(family, theta)
        noise = Noise.from_key(own_key, atom.shape, atom.dtype)
        value = off_atoms(family).sample(noise, site_laws.off_atoms_part(family, theta))
        return total + jnp.stack([atom, of_atoms, (1 - atom) * value]), None

    fields = fields.astype(jnp.float32)
    zeros = jnp.zeros((3, *fields.shape[1:]), fields.dtype)
    total, _ = jax.lax.scan(add, zeros, (jax.random.split(key, len(fields)), fields))
    return total / len(fields)
