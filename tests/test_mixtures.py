"""The alternation, on classes of a user's own and on auto-models."""

import dataclasses
import inspect
import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import mixedstate as ms
from mixedstate import inference, models


@dataclasses.dataclass(frozen=True)
class Means:
    """Gaussian classes of unit variance, which record the steps that they are given."""

    means: np.ndarray
    steps: tuple = ()

    def log_scores(self, x):
        return -0.5 * np.subtract.outer(self.means, x) ** 2

    def refitted(self, x, weights):
        flat = weights.reshape(len(weights), -1).astype(float)
        means = flat @ x.ravel() / flat.sum(1)
        return Means(means, (*self.steps, weights))


START = Means(np.array([-0.5, 0.5]))
RING = np.array([[i, (i + 1) % 7] for i in range(7)] + [[0, 3]])
ON_RING = np.array([-1.9, -0.4, -1.1, 0.2, 1.6, -0.1, 1.2])
LABELLINGS = np.array(list(itertools.product([0, 1], repeat=7)))


def disc():
    """A noisy picture with means of −1 outside a disc and 1 inside, and its labels."""
    rows, cols = np.indices((40, 48))
    truth = (np.hypot(rows - 20, cols - 22) < 13).astype(int)
    noise = np.random.default_rng(0).normal(size=truth.shape)
    return 2.0 * truth - 1 + noise, truth


def ring_energies(means, coupling):
    """The energy of every labelling of the ring, by enumeration."""
    misfit = 0.5 * ((means[LABELLINGS] - ON_RING) ** 2).sum(1)
    agreements = (LABELLINGS[:, RING[:, 0]] == LABELLINGS[:, RING[:, 1]]).sum(1)
    return misfit - coupling * agreements


def ring_marginals(means, coupling):
    """The probability of class 1 at each site of the ring."""
    return special.softmax(-ring_energies(means, coupling)) @ LABELLINGS


def on_ring(classes=START, coupling=0.4, **options):
    graph = ms.Graph.from_edges(RING)
    return inference.alternate(
        classes, ON_RING, coupling=coupling, graph=graph, **options
    )


@pytest.mark.parametrize(
    "engine", [None, inference.BeliefPropagation(20)], ids=["cut", "beliefs"]
)
def test_a_noisy_picture_gives_its_labels_and_means(engine):
    x, truth = disc()
    mixture = inference.alternate(START, x, engine=engine)
    # A threshold on each pixel alone is wrong for 16% of them.
    assert np.mean(mixture.labels != truth) < 0.03
    stderr = 1 / np.sqrt(np.bincount(truth.ravel()))
    assert (np.abs(mixture.classes.means - [-1, 1]) < 4 * stderr).all()
    assert mixture.probabilities.shape == (40, 48, 2)
    assert mixture.status == inference.Status.CONVERGED
    assert mixture.to_table().columns["sites"][1] == mixture.labels.sum()


def test_exact_marginals_give_the_iterates_of_em():
    means = START.means
    for _ in range(3):
        second = ring_marginals(means, 0.4)
        energies = ring_energies(means, 0.4)
        weights = np.array([1 - second, second])
        means = weights @ ON_RING / weights.sum(1)

    mixture = on_ring(engine=inference.Exact(), rounds=3)
    np.testing.assert_allclose(mixture.classes.means, means, atol=1e-5)
    np.testing.assert_allclose(mixture.probabilities, weights.T, atol=1e-5)
    chosen = ((second > 0.5) == LABELLINGS).all(1)
    assert mixture.energy == pytest.approx(energies[chosen][0], abs=1e-4)
    assert mixture.rounds == 3
    assert mixture.status == inference.Status.STOPPED


def test_hard_labels_stop_at_a_fixed_point():
    mixture = on_ring(rounds=50)
    energies = ring_energies(mixture.classes.means, 0.4)
    np.testing.assert_array_equal(mixture.labels, LABELLINGS[energies.argmin()])
    assert mixture.energy == pytest.approx(energies.min(), abs=1e-4)
    for label, mean in enumerate(mixture.classes.means):
        assert mean == pytest.approx(ON_RING[mixture.labels == label].mean())
    assert mixture.converged
    assert mixture.rounds < 5


def test_a_sampler_gives_soft_weights(key):
    mixture = on_ring(engine=inference.Gibbs(), rounds=2, key=key)
    first = ring_marginals(START.means, 0.4)
    means = START.refitted(ON_RING, np.array([1 - first, first])).means
    # There are 256 chains of 400 draws; allow ten draws for each independent one.
    stderr = 0.5 / np.sqrt(256 * 40)
    expected = ring_marginals(means, 0.4)
    np.testing.assert_allclose(mixture.weights[1], expected, atol=4 * stderr)


@pytest.mark.parametrize("form", ["labels", "weights"])
def test_a_given_start_is_refitted_first(form):
    labels = np.array([0, -1, 0, -1, 1, -1, 1])
    weights = np.array([labels == 0, labels == 1], float)
    init = {"labels": labels, "weights": weights}[form]
    mixture = on_ring(Means(None), init=init, engine=inference.Exact(), rounds=1)
    means = np.array([-1.5, 1.4])
    np.testing.assert_allclose(mixture.classes.means, means)
    np.testing.assert_allclose(
        mixture.weights[1], ring_marginals(means, 0.4), atol=1e-5
    )


@pytest.mark.parametrize("init", [None, ON_RING > 0], ids=["scoring", "refitting"])
def test_an_earlier_mixture_goes_on_where_it_ended(init):
    # One sweep in each round leaves the result to depend on the engine's state.
    engine = inference.BeliefPropagation(iterations=1, tolerance=0)
    whole = on_ring(engine=engine, init=init, rounds=3)
    part = on_ring(engine=engine, init=init, rounds=2)
    rest = on_ring(part.classes, engine=engine, init=part, rounds=1)
    np.testing.assert_array_equal(rest.weights, whole.weights)
    np.testing.assert_array_equal(rest.classes.steps, whole.classes.steps)


def test_messages_are_kept_from_round_to_round():
    class Known(Means):
        def refitted(self, x, weights):
            return self

    field = models.Potts(START.log_scores(ON_RING).T, 0.4)
    exact = inference.marginals(field, engine=inference.Exact()).probabilities
    engine = inference.BeliefPropagation(iterations=1, tolerance=0)
    mixture = inference.alternate(
        Known(START.means), ON_RING, coupling=0.4, engine=engine, rounds=7
    )
    np.testing.assert_allclose(mixture.probabilities, exact, atol=1e-5)


def test_the_coupling_may_depend_on_the_classes():
    def coupling(classes, x):
        return np.ptp(classes.means) / 4

    mixture = on_ring(
        coupling=coupling, init=ON_RING > 0, engine=inference.Exact(), rounds=1
    )
    means = np.array([ON_RING[ON_RING <= 0].mean(), ON_RING[ON_RING > 0].mean()])
    expected = ring_marginals(means, np.ptp(means) / 4)
    np.testing.assert_allclose(mixture.weights[1], expected, atol=1e-5)


@pytest.mark.parametrize("engine", [None, inference.MeanField(5)], ids=["cut", "soft"])
def test_absent_sites_have_no_label_and_no_weight(engine):
    x, _ = disc()
    present = np.ones(x.shape, bool)
    present[:5] = False
    graph = ms.Lattice([(0, 1), (1, 0)], mask=present)
    mixture = inference.alternate(START, x, graph=graph, engine=engine, rounds=2)
    np.testing.assert_array_equal(mixture.labels >= 0, present)
    np.testing.assert_allclose(mixture.weights.sum(0), present, atol=1e-5)
    assert np.isfinite(mixture.energy)


@dataclasses.dataclass
class Scores:
    """Classes whose scores are given."""

    scores: np.ndarray

    def log_scores(self, data):
        return self.scores

    def refitted(self, data, weights):
        return self


class Forgetful(Scores):
    def refitted(self, data, weights):
        pass


FLAT = Scores(np.zeros((2, 3)))


@pytest.mark.parametrize(
    ("classes", "options", "message"),
    [
        ([models.MotionTexture()], {}, "pass ModelClasses"),
        (FLAT, {"rounds": 0}, "rounds must be"),
        (FLAT, {"engine": inference.PseudoLikelihood()}, "does not compute"),
        (FLAT, {"coupling": np.ones(9)}, "coupling has shape"),
        (FLAT, {"init": "random"}, "init must be"),
        (FLAT, {"init": [0, 1, -2]}, "from 0 to 1"),
        (FLAT, {"init": [-1, -1, -1]}, "undecided"),
        (FLAT, {"init": [0, 1]}, r"weights of shape \(2, 2\)"),
        (FLAT, {"init": [0.0, 1.0, 1.0]}, "labels must be integers"),
        (FLAT, {"init": np.full((2, 3), np.nan)}, "finite and not negative"),
        (Scores(np.zeros(3)), {}, "must return axes"),
        (Scores(np.array([[0, 0], [np.nan, 0]])), {}, r"class 1 at site \(0,\)"),
        (Scores(np.full((2, 3), -np.inf)), {}, "every label is forbidden"),
        (Forgetful(np.zeros((2, 3))), {}, "must return the new classes"),
    ],
)
def test_bad_requests_name_the_cause(classes, options, message):
    # Without the checks of annotations that tests add, as a user calls it.
    alternate = inspect.unwrap(inference.alternate)
    with pytest.raises(ms.MixedStateError, match=message):
        alternate(classes, None, **options)


CALM = models.MotionTexture(a=0, b=4, c=0, d=(0.1,) * 4, h=(0.3,) * 4)
ROUGH = models.MotionTexture(a=0, b=0.7, c=0, d=(0.1,) * 4, h=(0.0,) * 4)
HALVES = np.repeat([[0, 1]], 64, axis=0).repeat(48, axis=1)


@pytest.fixture(scope="module")
def textures():
    """A calm texture on the left and a rough one on the right."""
    keys = jax.random.split(jax.random.key(0))
    calm = inference.sample(keys[0], CALM, (64, 48), sweeps=100)
    rough = inference.sample(keys[1], ROUGH, (64, 48), sweeps=100)
    return np.hstack([calm, rough])


def scribbles():
    labels = np.full(HALVES.shape, -1)
    labels[:, :16] = 0
    labels[:, -16:] = 1
    return labels


@pytest.mark.parametrize("engine", [None, inference.MeanField(30)], ids=["cut", "soft"])
def test_two_textures_are_learnt_from_scribbles(textures, engine):
    classes = inference.ModelClasses([models.MotionTexture()] * 2)
    mixture = inference.alternate(
        classes, textures, coupling=0.5, engine=engine, init=scribbles(), rounds=4
    )
    assert np.mean(mixture.labels != HALVES) < 0.05
    for label, truth in enumerate([CALM, ROUGH]):
        alone = inference.fit(models.MotionTexture(), textures, mask=label == HALVES)
        error = mixture.classes.models[label].params["b"] - truth.params["b"]
        assert abs(error) < 4 * alone.stderr["b"]


def test_known_and_light_classes_keep_their_models(textures):
    unfitted = models.MotionTexture()
    classes = inference.ModelClasses(
        [CALM, unfitted, unfitted], fixed=[True, False, False], ridge=5.0
    )
    mixture = inference.alternate(classes, textures, init=scribbles(), rounds=1)
    known, learnt, empty = mixture.classes.models
    assert known is CALM
    assert empty is unfitted
    assert not mixture.weights[2].any()
    weights = (scribbles() == 1).astype(float)
    direct = inference.fit(unfitted, textures, weights=weights, ridge=5.0)
    assert learnt.params["b"] == pytest.approx(direct.params["b"], rel=1e-3)


def gaussian(mean, graph):
    """Independent sites of unit variance."""
    terms = [ms.SiteTerm("mean", "x", mean), ms.SiteTerm("b", "-x^2", 0.5, fixed=True)]
    return ms.AutoModel(ms.Gaussian(), graph, terms)


def test_replicates_on_a_graph_share_their_labels():
    graph = ms.Graph.from_edges(RING)
    classes = inference.ModelClasses(
        [gaussian(-0.5, graph), gaussian(0.5, graph)], fixed=True
    )
    x = np.array([ON_RING, ON_RING[::-1]])
    expected = [stats.norm.logpdf(x, mean).sum(0) for mean in (-0.5, 0.5)]
    np.testing.assert_allclose(classes.log_scores(x), expected, atol=1e-5)

    # The labels lie on the models' graph, not on a line.
    mixture = inference.alternate(
        classes, ON_RING, coupling=0.4, engine=inference.Exact(), rounds=1
    )
    expected = ring_marginals(START.means, 0.4)
    np.testing.assert_allclose(mixture.weights[1], expected, atol=1e-5)


def test_soft_weights_give_weighted_means():
    model = gaussian(None, ms.Graph.from_edges(RING))
    classes = inference.ModelClasses([model, model], min_weight=1.0)
    x = np.array([ON_RING, 2 * ON_RING])
    second = np.linspace(0.1, 0.9, 7)
    weights = np.array([1 - second, second])
    means = [m.params["mean"] for m in classes.refitted(x, weights).models]
    np.testing.assert_allclose(means, weights @ x.mean(0) / weights.sum(1), atol=1e-3)


def test_a_missing_site_and_its_neighbours_favour_no_class(textures):
    x = textures.copy()
    x[10, 10] = np.nan
    scores = inference.ModelClasses([CALM, ROUGH]).log_scores(x)
    np.testing.assert_array_equal(scores[:, 9:12, 9:12], 0)
    assert np.count_nonzero(scores[0] == 0) == 9


def test_bad_model_classes_name_the_cause(textures):
    unfitted = models.MotionTexture()
    with pytest.raises(ms.ModelError, match="one for each class"):
        inference.ModelClasses([])
    with pytest.raises(ms.ModelError, match="has no value"):
        inference.ModelClasses([unfitted], fixed=True)
    with pytest.raises(ms.DataError, match="each of the 2 models"):
        inference.ModelClasses([CALM, ROUGH], fixed=[True])
    classes = inference.ModelClasses([unfitted] * 2)
    with pytest.raises(ms.ModelError, match="give alternate an init"):
        inference.alternate(classes, textures)
    with pytest.raises(ms.DataError, match="weights have shape"):
        inference.alternate(classes, textures, init=scribbles()[1:])
    with pytest.raises(ms.DataError, match="class 0 cannot be refitted"):
        inference.alternate(classes, 0 * textures, init=scribbles())
