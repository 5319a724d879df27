import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.random import threefry_2x32
from reference import unchecked_annotations
from scipy import stats

import mixedstate as ms
from mixedstate import testing
from mixedstate.noise import threefry

ROOT = ms.Transformed(ms.PositiveGaussian(), ms.Sqrt())
# Each family at one θ, with its SciPy twin.
TWINS = {
    "Gaussian": (ms.Gaussian(), (2.0, 1.0), stats.norm(0.25, 0.5)),
    "positive Gaussian": (
        ms.PositiveGaussian(),
        (0.5, -1.0),
        stats.truncnorm(1, np.inf, loc=-1),
    ),
    "far tail": (
        ms.PositiveGaussian(),
        (0.5, -40.0),
        stats.truncnorm(40, np.inf, loc=-40),
    ),
    "exponential": (ms.Exponential(), (3.0,), stats.expon(scale=1 / 3)),
    "truncated": (
        ms.TruncatedExponential(2.0),
        (1.5,),
        stats.truncexpon(3, scale=1 / 1.5),
    ),
    "flat": (ms.TruncatedExponential(2.0), (0.0,), stats.uniform(0, 2)),
    "gamma": (ms.Gamma(), (2.0, 0.7), stats.gamma(0.7, scale=0.5)),
    "narrow gamma": (ms.Gamma(), (1e4, 1e4), stats.gamma(1e4, scale=1e-4)),
    "log-normal": (
        ms.LogNormal(),
        (2.0, 1.0),
        stats.lognorm(0.5, scale=math.exp(0.25)),
    ),
    "beta": (ms.Beta(), (0.8, 3.0), stats.beta(0.8, 3)),
    "root": (ROOT, (0.5, 0.0), stats.chi2(1)),
    "power": (
        ms.Transformed(ms.Exponential(), ms.Power(1.5)),
        (1.0,),
        stats.weibull_min(1.5),
    ),
    "inverse": (
        ms.Transformed(ms.Gamma(), ms.Power(-1)),
        (2.0, 3.0),
        stats.invgamma(3, scale=2),
    ),
    "log": (ms.Transformed(ms.Gaussian(), ms.Log()), (0.5, 0.0), stats.lognorm(1)),
    "asinh": (
        ms.Transformed(ms.Gaussian(), ms.Asinh(2.0)),
        (0.5, 0.0),
        stats.johnsonsu(0, 1, scale=2),
    ),
    "own": (
        ms.Transformed(ms.Exponential(), ms.Transform(jnp.log1p, jnp.expm1)),
        (3.0,),
        stats.lomax(3),
    ),
}
ASINH = ms.Transformed(ms.Gaussian(), ms.Asinh(0.1))
CHECKED = [
    ms.MixedState(ms.Gaussian()),
    ms.MixedState(ms.PositiveGaussian()),
    ms.MixedState(ms.Exponential()),
    ms.MixedState(ms.Gamma()),
    ms.MixedState(ms.TruncatedExponential(2.0)),
    ms.MixedState(ms.LogNormal()),
    ms.MixedState(ms.VectorGaussian()),
    ms.MixedState(ROOT),
    ms.MixedState(ms.Beta(), atoms=(0.0, 1.0)),
    ms.MixedState(ASINH, atoms=(0.0, "hidden", 0.1)),
    ms.Gaussian(),
    ms.Categorical(4),
    ms.Bernoulli(),
]


@pytest.mark.parametrize(("family", "theta", "twin"), TWINS.values(), ids=TWINS)
def test_density_and_draws_match_scipy(family, theta, twin, key):
    x = twin.ppf([0.001, 0.2, 0.5, 0.9, 0.999])
    with jax.enable_x64(True):
        log_prob = jax.jit(family.log_prob)(x, theta)
        np.testing.assert_allclose(log_prob, twin.logpdf(x), rtol=1e-7, atol=1e-7)

    @jax.jit
    def draw(theta):
        return family.sample(ms.Noise.from_key(key, (40_000,)), theta)

    draws = np.asarray(draw(theta), float)
    assert stats.kstest(draws, twin.cdf).pvalue > 1e-4


def test_vector_gaussian_matches_scipy():
    precision = np.array([[2.0, 0.6, 0.1], [0.6, 1.0, -0.3], [0.1, -0.3, 3.0]])
    linear = np.array([1.0, -2, 0.5])
    quadratic = precision - np.diag(precision.diagonal() / 2)
    theta = (*quadratic[np.triu_indices(3)], *linear)
    covariance = np.linalg.inv(precision)
    twin = stats.multivariate_normal(covariance @ linear, covariance)
    x = twin.rvs(5, random_state=0)
    log_prob = ms.VectorGaussian(3).log_prob(x, theta)
    np.testing.assert_allclose(log_prob, twin.logpdf(x), rtol=1e-5)


@pytest.mark.parametrize("z", [-300.0, -20.0, -5.1, -4.9, 0.0, 8.0])
def test_positive_gaussian_moments_hold_in_float32(z):
    family = ms.PositiveGaussian()
    end = 14 + z if z > -10 else -40 / z
    grid = np.linspace(0, end, 400_001)
    weights = np.exp(z * grid - grid**2 / 2)
    weights[0] /= 2  # the trapezoidal rule
    mean = np.average(grid, weights=weights)
    variance = np.average((grid - mean) ** 2, weights=weights)

    @jax.jit
    def moments_of_x(theta):
        return family.mean(theta)[1], family.fisher(theta)[1][1]

    found = moments_of_x((jnp.float32(0.5), jnp.float32(z)))
    np.testing.assert_allclose(found, [mean, variance], rtol=3e-3)


@pytest.mark.parametrize("family", CHECKED, ids=lambda family: ",".join(family.names))
def test_every_family_obeys_the_laws(family, depth):
    n_seeds = 20 if depth > 1 else 1
    examples = 15 if depth > 1 else 4
    for seed in range(n_seeds):
        report = testing.check_family(family, examples=examples, seed=seed)
        held = [row["law"] for row in report.rows() if row["result"].startswith("held")]
        assert len(held) >= 5
        assert any("squares" in law for law in held) == bool(family.squares())


@pytest.mark.parametrize("seed", range(20))
def test_a_correct_family_passes_on_every_seed(seed):
    laws = ["moments", "tails"]
    assert testing.check_family(CHECKED[0], examples=2, seed=seed, only=laws).rows()


def test_a_family_declares_itself_by_constants_properties_or_fields():
    class Shifted(ms.AbstractContinuous):
        names = ("-x",)
        support: tuple = eqx.field(static=True, default=(0.0, math.inf))

        @property
        def positive(self):
            return self.names

        def statistics(self, x):
            return (-x,)

        def log_normalizer(self, theta):
            return -theta[0] * self.support[0] - jnp.log(theta[0])

        def sample(self, noise, theta):
            return self.support[0] - jnp.log(noise.uniform()) / theta[0]

    x = np.array([1.0, 2.5])
    log_prob = Shifted((2.0, math.inf)).log_prob(x, (3.0,))
    np.testing.assert_allclose(log_prob, stats.expon(2, 1 / 3).logpdf(x), rtol=1e-5)

    class Nameless(ms.AbstractContinuous):
        support = (0.0, 1.0)
        statistics = log_normalizer = sample = None

    with pytest.raises(TypeError, match="names"):
        Nameless()


def test_threefry_equals_jax_bit_for_bit():
    words = np.uint32([0x13198A2E, 0x03707344])
    counters = np.random.default_rng(0).integers(2**32, size=64, dtype=np.uint32)
    halves = jnp.asarray(counters).reshape(2, -1)
    ours = threefry(tuple(jnp.asarray(words)), tuple(halves))
    np.testing.assert_array_equal(np.concatenate(ours), threefry_2x32(words, counters))


def test_noise_streams_are_uncorrelated(key):
    noise = ms.Noise.from_key(key, (50_000,))
    streams = [
        noise.uniform(),
        noise.uniform(),
        noise.normal(),
        noise.attempt(0).uniform(),
        noise.split().uniform(),
        noise.split().uniform(),
        jax.random.uniform(noise.key(), noise.shape),
    ]
    assert np.abs(np.corrcoef(streams) - np.eye(7)).max() < 4.5 / math.sqrt(50_000)


def test_symbolic_atoms_round_trip():
    family = ms.MixedState(ms.Gaussian(), atoms=(0.0, "occluded"))
    x = family.encode([1.5, "occluded", 0])
    assert family.decode(np.float32(x)).tolist() == [1.5, "occluded", 0.0]
    indicators = family.statistics(jnp.asarray(x))[:2]
    np.testing.assert_array_equal(indicators, [[0, 1, 0], [1, 0, 0]])


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: ms.MixedState(ms.Gaussian(), atoms=(0, 0.0)), "distinct"),
        (lambda: ms.MixedState(ms.Gaussian(), atoms=()), "needs an atom"),
        (lambda: ms.MixedState(ms.Gaussian), "continuous family"),
        (lambda: ms.Transformed(ms.Gaussian(), ms.Sqrt()), "one-to-one"),
        (lambda: ms.Transformed(ms.Gamma(), ms.Power(0)), "one-to-one"),
        (lambda: ms.Categorical(10**6), "past the limit of 256"),
    ],
)
def test_ill_formed_families_are_refused(build, message):
    with unchecked_annotations(), pytest.raises(ms.MixedStateError, match=message):
        build()
