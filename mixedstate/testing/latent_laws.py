"""The laws that every latent field obeys."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from hypothesis import strategies as st
from jaxtyping import Float
from scipy import special, stats

from mixedstate import inference, io, limits
from mixedstate.arrays import Host, Shape
from mixedstate.inference.latent.covariances import covariance_of
from mixedstate.latent.field import LatentField
from mixedstate.latent.kernel import Kernel
from mixedstate.latent.marginal import Marginal
from mixedstate.testing import strategies
from mixedstate.testing.laws import NotApplicable, require_close, require_mean

_MAX_SITES = 256
_SIDES = {1: (12,), 2: (4, 5), 3: (3, 3, 2)}
_N_FIELDS = 1000
_LEVELS = (-1.0, 0.0, 0.5, 1.5)
"""The normal scores at which the laws of values are compared."""


class LatentCase(NamedTuple):
    """A model with all its parts, and a seed for its fields."""

    model: LatentField
    shape: Shape
    seed: int

    def fields(self, count: int = _N_FIELDS) -> Float[Host, "fields sites"]:
        """Independent draws."""
        key = jax.random.key(self.seed)
        drawn = inference.sample(key, self.model, self.shape, chains=count)
        return np.asarray(drawn).reshape(count, -1)

    def covariance(self) -> Float[Host, "sites sites"]:
        """That of the normal scores."""
        sites = jax.numpy.arange(math.prod(self.shape))
        shape = jax.numpy.array(self.shape)
        return np.asarray(covariance_of(self.model).among(sites, shape))

    def thresholds(self, level: float) -> tuple[Host, Host]:
        """A value at each site, and the z-score of t up to which x is no greater."""
        marginal, kernel = self.model.parts()
        values = np.asarray(marginal.quantile(np.full(math.prod(self.shape), level)))
        mean = np.broadcast_to(self.model.mean(), self.shape).ravel()
        scores = (marginal.intervals(values).upper - mean) / np.sqrt(kernel.variance)
        return values + 1e-6 * np.abs(values), scores

    def __repr__(self) -> str:
        return f"{self.model!r}\nshape {self.shape}, seed {self.seed}"


def cases(
    model: LatentField, shape: Sequence[int] | None
) -> st.SearchStrategy[LatentCase]:
    """The model on a small shape, with any parts that it lacks drawn at random."""
    sites = model.resolve_shape(shape or model.shape or _SIDES[model.ndim])
    what = "sites for a check (build the same model on fewer)"
    limits.require(math.prod(sites), _MAX_SITES, what)
    # Covariates that vary by replicate are taken from the first.
    first = {
        name: values.reshape(-1, *values.shape[-model.ndim :])[0]
        for name, values in model.covariates.items()
    }
    model = model.with_covariates(first)
    return strategies.seeds.map(
        lambda seed: LatentCase(_completed(model, seed), sites, seed)
    )


def _completed(model: LatentField, seed: int) -> LatentField:
    rng = np.random.default_rng(seed)
    if model.marginal is None:
        values = rng.standard_t(5, 2000).round(rng.choice([1, 8]))
        for atom in model.atoms:
            values[np.argsort(np.abs(values - atom))[: rng.integers(100, 800)]] = atom
        model = model.replace(marginal=Marginal.of(values, model.atoms))
    if model.kernel is None:
        ndim = model.ndim
        spacing = 1.0
        if model.coordinates is not None:
            ndim = model.coordinates.shape[1]
            spacing = np.ptp(model.coordinates) / len(model.coordinates) ** (1 / ndim)
        *weights, nugget = rng.dirichlet([2, 2, 0.5])
        kernel = Kernel(
            weights,
            lengths=spacing * rng.uniform(0.5, 8, (2, ndim)),
            exponents=rng.uniform(0.5, 2, 2),
            shears=rng.normal(size=(2, math.comb(ndim, 2))),
            nugget=nugget,
            reach=16 * spacing if model.coordinates is None else math.inf,
        )
        model = model.replace(kernel=kernel)
    unset = {
        name: rng.normal() / (np.abs(values).max() or 1)
        for name, values in model.covariates.items()
    }
    return model.replace(coefficients=unset | model.coefficients)


def _marginal(case: LatentCase) -> None:
    fields = case.fields()
    for level in _LEVELS:
        values, scores = case.thresholds(level)
        what = f"The chance of not exceeding the value at the normal score {level}"
        require_mean(what, 1.0 * (fields <= values), special.ndtr(scores))


def _require_joint_law(case: LatentCase, fields: Float[Host, "fields sites"]) -> None:
    """Compare the chance that two sites are both low with SciPy's normal integral."""
    if case.model.amplitude is not None:
        raise NotApplicable
    covariance = case.covariance()
    spreads = np.sqrt(covariance.diagonal())
    correlation = covariance / np.outer(spreads, spreads)
    values, scores = case.thresholds(0.0)
    is_low = fields <= values
    for other in range(1, min(len(values), 8)):
        pair = np.ix_([0, other], [0, other])
        law = stats.multivariate_normal(cov=correlation[pair], allow_singular=True)
        both = 1.0 * (is_low[:, 0] & is_low[:, other])
        what = f"The chance that sites 0 and {other} are both low"
        require_mean(what, both, law.cdf(scores[[0, other]]))


def _dependence(case: LatentCase) -> None:
    _require_joint_law(case, case.fields())


def _filling(case: LatentCase) -> None:
    fields = case.fields()
    hidden = np.arange(fields.shape[1]) % 3 != 1
    with_gaps = np.where(hidden, np.nan, fields).reshape(-1, *case.shape)
    key = jax.random.key(case.seed + 1)
    filled = inference.impute(key, case.model, with_gaps).reshape(fields.shape)
    require_close("An observed value", filled[:, ~hidden], fields[:, ~hidden], 0.0)
    if case.model.amplitude is None:
        _require_joint_law(case, filled)


def _round_trip(case: LatentCase) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.json"
        io.save(path, case.model)
        model = io.load(path)
    assert isinstance(model, LatentField)
    loaded = case._replace(model=model)
    require_close("A draw of the loaded model", loaded.fields(2), case.fields(2), 0.0)


LAWS = {
    "draws follow the marginal": _marginal,
    "two sites depend on each other as their covariance says": _dependence,
    "filling the gaps in a draw keeps the joint law": _filling,
    "saving and loading change nothing": _round_trip,
}
