"""Families as users write them: discrete ones, and ones that claim too much."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import mixedstate as ms
from mixedstate import inference, testing

CHAIN = ms.Lattice([1])


class FourCoins(ms.AbstractFamily):
    """The binomial law of four trials."""

    names = ("x",)

    def contains(self, x):
        return (x >= 0) & (x <= 4) & (x == jnp.round(x))

    def statistics(self, x):
        return (x,)

    def log_base_measure(self, x):
        log_factorial = jax.scipy.special.gammaln
        return math.log(24) - log_factorial(x + 1) - log_factorial(5 - x)

    def log_normalizer(self, theta):
        return 4 * jax.nn.softplus(theta[0])

    def sample(self, noise, theta):
        heads = [noise.uniform() < jax.nn.sigmoid(theta[0]) for _ in range(4)]
        return sum(head.astype(noise.dtype) for head in heads)


class Rayleigh(ms.AbstractContinuous):
    """It states no conditions."""

    names = ("-x^2",)
    support = (0.0, math.inf)
    positive = ("-x^2",)

    def statistics(self, x):
        return (-x * x,)

    def log_base_measure(self, x):
        return jnp.log(x)

    def log_normalizer(self, theta):
        return -jnp.log(2 * theta[0])

    def sample(self, noise, theta):
        return jnp.sqrt(-jnp.log(noise.uniform()) / theta[0])


class Careless(Rayleigh):
    """It forgets that attraction between the squares makes Z infinite."""

    def conditions(self, joint):
        return joint.positive("-x^2")


class Short(ms.Exponential):
    """At ordinary rates, next to no mass lies beyond the end."""

    support = (0.0, 1000.0)


def test_a_discrete_family_passes_the_checks():
    assert testing.check_family(FourCoins(), examples=3).rows()
    terms = [ms.SiteTerm("a", "x"), ms.EdgeTerm("h", ("x", "x"))]
    model = ms.AutoModel(FourCoins(), CHAIN, terms)
    assert testing.check_model(model, examples=2).rows()


def test_a_discrete_family_has_exact_answers():
    terms = [ms.SiteTerm("a", "x", -0.4), ms.EdgeTerm("h", ("x", "x"), 0.2)]
    model = ms.AutoModel(FourCoins(), CHAIN, terms)
    counts = np.arange(5)
    own = special.comb(4, counts) * np.exp(-0.4 * counts)
    step = np.exp(0.2 * np.outer(counts, counts)) * own
    expected = np.log((own @ np.linalg.matrix_power(step, 49)).sum())
    assert inference.log_partition(model, (50,)).value == pytest.approx(expected)

    alone = model.with_params(h=0.0)
    means = inference.marginals(alone, (3,)).means
    np.testing.assert_allclose(means, stats.binom.mean(4, special.expit(-0.4)))


def test_an_infinite_z_is_found_without_conditions(key):
    def model(coupling):
        terms = [
            ms.SiteTerm("b", "-x^2", 1.0),
            ms.EdgeTerm("h", ("-x^2", "-x^2"), coupling),
        ]
        return ms.AutoModel(Rayleigh(), CHAIN, terms)

    # A chain would take ages to find the way out: it needs x² > 100.
    with pytest.raises(ms.NotIntegrableError):
        inference.log_partition(model(0.01), (20,))
    with pytest.raises(ms.NotIntegrableError):
        inference.sample(key, model(0.01), (20,))
    assert np.isfinite(inference.sample(key, model(-0.01), (20,))).all()


@pytest.mark.parametrize(
    ("family", "law"), [(Careless(), "conditions"), (Short(), "long enough")]
)
def test_false_claims_are_caught(family, law):
    with pytest.raises(testing.LawViolation, match=law):
        testing.check_family(family, only=[law])


def test_an_ordinary_exception_comes_out_as_itself():
    class Unfinished(Rayleigh):
        def sample(self, noise, theta):
            raise KeyError("not written yet")

    with pytest.raises(KeyError, match="not written yet"):
        testing.check_family(Unfinished(), only=["moments"])


def test_a_check_in_which_no_law_applied_does_not_pass():
    with pytest.raises(testing.LawViolation, match="Nothing was checked"):
        testing.check_family(Rayleigh(), only=["squares"])
