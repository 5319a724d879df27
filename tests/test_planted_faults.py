"""The checks must be able to fail: each fault here is caught by its own law."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import PHI_A, ROWS, published, texture

import mixedstate as ms
from mixedstate import inference, models, testing
from mixedstate.inference.sampling import links
from mixedstate.testing import claims

GAUSSIAN = ms.MixedState(ms.Gaussian())
LOPSIDED = ms.AutoModel(
    GAUSSIAN,
    ms.Lattice([1]),
    [ms.SiteTerm("b", "-x^2", 1.0), ms.EdgeTerm("e", ("s", "x"))],
)


def caught_by(law, check, *arguments, **options):
    with pytest.raises(testing.LawViolation, match="Counterexample") as violation:
        check(*arguments, **options)
    assert law in violation.value.law
    return violation.value


class WideSampler(ms.Gaussian):
    def sample(self, noise, theta):
        b, c = theta
        return c / (2 * b) + noise.normal() * jnp.sqrt(1.05 / (2 * b))


class ClippedTails(ms.Gaussian):
    def sample(self, noise, theta):
        b, c = theta
        return c / (2 * b) + jnp.clip(noise.normal(), -3.5, 3.5) / jnp.sqrt(2 * b)


class NoBaseMeasure(ms.Gamma):
    def log_base_measure(self, x):
        return 0.0


class LeavesSupport(ms.Exponential):
    def sample(self, noise, theta):
        return super().sample(noise, theta) - 1e-4


class WrongDegree(ms.Gaussian):
    degrees = (2, 2)


class LateSelection(ms.MixedState):
    def _off_atoms(self, x, atom):
        return x


class LiveReference(ms.MixedState):
    def statistics(self, x):
        s, *rest = super().statistics(x)
        return s, *(value + 1 - s for value in rest)


@pytest.mark.parametrize(
    ("family", "law"),
    [
        (ms.MixedState(WideSampler()), "sampler's moments"),
        (ClippedTails(), "tails"),
        (ms.MixedState(NoBaseMeasure()), "integrates to 1"),
        (LeavesSupport(), "lie in the support"),
        (WrongDegree(), "change of units"),
        (LateSelection(ms.LogNormal()), "gradients are finite"),
        (LiveReference(ms.Gaussian()), "reference atom"),
    ],
)
def test_faulty_families(family, law):
    caught_by(law, testing.check_family, family, examples=6)


class HalfSquare(ms.Gaussian):
    """A correct family of its own, but for the squares that it inherits."""

    def statistics(self, x):
        return -x * x / 2, x

    def log_normalizer(self, theta):
        return super().log_normalizer((theta[0] / 2, theta[1]))

    def sample(self, noise, theta):
        return super().sample(noise, (theta[0] / 2, theta[1]))


class CutOff(ms.PositiveGaussian):
    def squares(self):
        return {"-x^2": ("x", "x")}


class NoCrossProduct(ms.VectorGaussian):
    def squares(self):
        return {"-x0^2": ("x0", "x0"), "-x1^2": ("x1", "x1")}


@pytest.mark.parametrize(
    ("family", "evidence"),
    [
        (ms.MixedState(HalfSquare()), "minus the product"),
        (CutOff(), "times the covariance"),
        (NoCrossProduct(), "each of the statistics"),
    ],
)
def test_false_squares(family, evidence):
    violation = caught_by("squares", testing.check_family, family, only=["squares"])
    assert evidence in str(violation)


def test_the_counterexample_is_shrunk():
    family = WideSampler()
    violation = caught_by("moments", testing.check_family, family, only=["moments"])
    assert violation.counterexample.theta == (0.5, 0.0)


class Checkerboard(ms.Lattice):
    def colours(self, shape):
        return np.indices(shape).sum(0) % 2, 2


class TwoColourSweep(ms.Lattice):
    def period(self, shape):
        return 1, 2  # alternate columns, so vertical neighbours are redrawn together


def test_a_two_colour_sweep():
    steam = published(ROWS["Steam"].phi, periodic=False)
    miscoloured = steam.on(Checkerboard(steam.graph.offsets))
    caught_by("share a colour", testing.check_model, miscoloured)
    swept_together = steam.on(TwoColourSweep(steam.graph.offsets))
    caught_by("invariant", testing.check_model, swept_together, only=["Gibbs"])


@pytest.fixture
def fresh_code():
    jax.clear_caches()
    yield
    jax.clear_caches()


@pytest.mark.parametrize(
    ("module", "law"),
    [("mixedstate.natural", "transpose"), (links.__name__, "invariant")],
)
def test_a_missing_transpose(module, law, monkeypatch, fresh_code):
    """Section 7.2 of Crivelli et al. says that stationarity forces β_ij = β_ji."""
    monkeypatch.setattr(f"{module}.transposed", lambda matrix: matrix)
    caught_by(law, testing.check_model, LOPSIDED, only=[law])


class CountsPairsTwice(ms.AutoModel):
    def edge_potentials(self, x):
        return 2 * super().edge_potentials(x)


class ThreeWay(ms.AutoModel):
    def energy(self, x):
        return super().energy(x) + 0.1 * x.reshape(len(x), -1).sum(1) ** 3


class ReachesFurther(ms.AutoModel):
    def conditionals(self, x):
        s, b, c = super().conditionals(x)
        return s, b, c + 0.1 * x[..., ::-1, ::-1]


@pytest.mark.parametrize(
    ("kind", "law"),
    [
        (CountsPairsTwice, "ratios of the joint"),
        (CountsPairsTwice, "Brook"),
        (ThreeWay, "Möbius"),
        (ReachesFurther, "Markov"),
    ],
)
def test_faulty_models(kind, law):
    """Equations 7.5 and 7.9 of Crivelli et al. can be read as `CountsPairsTwice`."""
    model = texture(PHI_A)
    faulty = kind(model.family, model.graph, model.terms)
    caught_by(law, testing.check_model, faulty, only=[law])


def test_equation_7_3_as_printed():
    def printed(law):
        a, b, c = law.natural()
        return a + (law.mean**2 - law.mean) * b, b, c / 2

    caught_by("total mass 1", claims.check_parameter_maps, natural=printed)


def test_equation_7_8_as_printed():
    def printed(theta):
        return ms.MixedGaussianLaw.from_natural(theta)._replace(sd=1 / (2 * theta[1]))

    caught_by("recovered", claims.check_parameter_maps, ordinary=printed)


def test_the_threshold_of_section_7_2_as_printed():
    def printed(model, shape):
        couplings = [value for name, value in model.params.items() if name[0] == "h"]
        return model.params["b"] > sum(couplings)

    caught_by("positive definite", claims.check_threshold, printed)


def test_equation_8_4_as_printed():
    def printed(first, second, shape):
        of_first = inference.Exact().moments(first, shape)
        of_second = inference.Exact().moments(second, shape)
        total = 0.0
        for name in of_first:
            step = second.params[name] - first.params[name]
            total += step * (of_first[name] - of_second[name])
        return total / 2

    caught_by("non-negative", claims.check_divergence, printed)


def test_the_partition_term_of_section_9_3_as_printed():
    def printed(model, removed):
        marginals = inference.marginals(model, removed.shape, engine=inference.Exact())
        return np.log(marginals.probabilities[removed, 0]).sum()

    caught_by("Z′/Z", claims.check_site_removal, printed)


def test_equations_4_1_to_4_3_as_printed():
    def printed(frames):
        down, right = np.gradient(frames[0].astype(float))
        return -(frames[1] - frames[0].astype(float)) / np.hypot(down, right)

    caught_by("finite", claims.check_normal_flow, printed)


@dataclasses.dataclass(frozen=True)
class Boastful(inference.MeanField):
    guarantee = inference.Guarantee.EXACT


class Contrary:
    guarantee = inference.Guarantee.MONOTONE

    def mode(self, model, shape, key, init):
        state = np.indices(shape).sum(0) % 2
        return inference.Mode(state, float(model.energy(state)))


@pytest.mark.parametrize(
    ("engine", "law"), [(Boastful(), "marginals"), (Contrary(), "labelling")]
)
def test_engines_that_break_their_guarantee(engine, law):
    potts = models.Potts(np.random.default_rng(0).normal(size=(3, 3, 2)), 1.0)
    caught_by(law, testing.check_engine, engine, potts)
