import jax
import numpy as np
import pytest
from maxflow import fastmin
from reference import PHI_A, texture

import mixedstate as ms
from mixedstate import inference, models, testing

BP = inference.BeliefPropagation
EXACT = inference.Exact()
RNG = np.random.default_rng(0)
UNARY = RNG.normal(size=(3, 4, 3))
LOOPS = ms.Graph.from_edges([[0, 1], [2, 1], [2, 3], [3, 0], [4, 2], [0, 2]], 6)
FIELDS = {
    "Potts": models.Potts(UNARY, None),
    "table": models.Potts(
        UNARY,
        RNG.normal(size=(3, 3, 4)),
        graph=ms.Lattice([(0, 2), (1, -1), (-1, 0)]),
        compatibility=RNG.normal(size=(3, 3)),
    ),
    "graph": ms.AutoModel(ms.Categorical(3), LOOPS),
    "Ising": ms.AutoModel(ms.Bernoulli(), ms.Lattice([(0, 1), (1, 0)], periodic=True)),
}
ENGINES = [
    BP(),
    BP(schedule="sequential", damping=0.3),
    inference.GraphCut(),
    inference.MeanField(),
    inference.ICM(),
    inference.Annealing(30),
]


def engines_and_fields():
    """Propagation and cuts have code for each kind of field. The others do not."""
    for engine in ENGINES:
        names = FIELDS if isinstance(engine, BP | inference.GraphCut) else ["table"]
        for name in names:
            yield engine, name


@pytest.mark.parametrize(("engine", "name"), list(engines_and_fields()), ids=str)
def test_engines_keep_their_guarantee(engine, name, depth):
    report = testing.check_engine(engine, FIELDS[name], examples=2 * depth)
    assert all(row["result"].startswith("held") for row in report.rows())


def test_mean_field_and_gibbs_serve_mixed_states():
    model = texture(PHI_A)
    assert testing.check_engine(inference.MeanField(), model, examples=1).rows()
    truth = inference.marginals(model, (3, 3), engine=EXACT)
    simulated = inference.marginals(model, (3, 3), engine=inference.Gibbs())
    errors = np.abs(np.asarray(simulated.probabilities) - truth.probabilities)
    assert (errors < 4.5 * np.asarray(simulated.stderr)).all()
    approximate = inference.marginals(model, (3, 3), engine=inference.MeanField())
    assert np.abs(np.asarray(approximate.means) - truth.means).max() < 0.05


def test_loopy_beliefs_match_a_plain_implementation():
    lattice = ms.Lattice([(0, 1), (1, 0)])
    table = np.exp(0.5 * np.eye(3))
    unary = np.exp(UNARY.reshape(12, 3))
    edges = []
    for k in (0, 1):
        heads, tails, _ = lattice.edges(k, (3, 4))
        edges += [*zip(heads, tails), *zip(tails, heads)]
    messages = dict.fromkeys(edges, np.ones(3))

    def belief(i):
        arriving = [message for (_, to), message in messages.items() if to == i]
        product = unary[i] * np.prod(arriving, axis=0)
        return product / product.sum()

    for _ in range(4):
        messages = {(i, j): belief(i) / messages[j, i] @ table for i, j in edges}
    expected = [belief(i) for i in range(12)]
    engine = BP(iterations=4, tolerance=0)
    found = inference.marginals(models.Potts(UNARY, 0.5), engine=engine).probabilities
    np.testing.assert_allclose(found.reshape(12, 3), expected, atol=1e-6)


@pytest.mark.parametrize("coupling", [1000.0, -1000.0, 14.0, -3.9])
def test_forbidden_labels_and_strong_couplings_are_exact_on_a_chain(coupling):
    unary = RNG.normal(size=(1, 7, 3)) * np.array([1, 200, 1, 30, 1, 1, 1])[:, None]
    unary[0, 0, 1:] = -np.inf
    unary[0, 4, 0] = -np.inf
    field = models.Potts(unary, coupling)
    truth = inference.marginals(field, engine=EXACT)
    found = inference.marginals(field, engine=BP())
    np.testing.assert_allclose(found.probabilities, truth.probabilities, atol=1e-3)
    bethe = inference.log_partition(field, engine=BP())
    assert bethe.value == pytest.approx(truth.log_partition, rel=1e-5)
    for engine in ENGINES[:3]:
        assert np.isfinite(inference.mode(field, engine=engine).energy)


def test_one_sequential_sweep_solves_a_chain_and_a_warm_start_resumes():
    field = models.Potts(RNG.normal(size=(1, 12, 2)), 2.0)
    once = inference.marginals(field, engine=BP(iterations=1, schedule="sequential"))
    truth = inference.marginals(field, engine=EXACT)
    np.testing.assert_allclose(once.probabilities, truth.probabilities, atol=1e-5)
    cold = inference.marginals(field, engine=BP())
    warm = inference.marginals(field, init=once.state)
    assert cold.converged
    assert warm.steps <= 2 < 6 < cold.steps


def test_beliefs_can_be_differentiated():
    unary = np.where(RNG.random((1, 4, 3)) < 0.15, -np.inf, RNG.normal(size=(1, 4, 3)))

    def first(coupling, engine):
        field = models.Potts(unary, coupling)
        return inference.marginals(field, engine=engine).probabilities[0, 1, 0]

    slope = jax.grad(first)(0.7, BP(iterations=5, tolerance=0))
    difference = first(0.7 + 1e-5, EXACT) - first(0.7 - 1e-5, EXACT)
    assert slope == pytest.approx(difference / 2e-5, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_a_cut_is_optimal_for_two_labels(seed):
    rng = np.random.default_rng(seed)
    unary = rng.normal(size=(4, 4, 2))
    coupling = rng.random((4, 4, 4, 2))
    field = models.Potts(unary, coupling, graph=ms.Lattice.within(1.5))
    best = inference.mode(field, engine=EXACT)
    assert inference.mode(field).energy == pytest.approx(best.energy, abs=1e-4)


def test_expansion_is_as_good_as_pymaxflows_own():
    unary = RNG.normal(size=(30, 40, 4))
    field = models.Potts(unary, 0.8)
    theirs = field.energy(fastmin.aexpansion_grid(-unary, 0.8 * (1 - np.eye(4))))
    ours = inference.mode(field).energy
    greedy = inference.mode(field, engine=inference.ICM()).energy
    assert ours <= theirs + 1e-2 < greedy


def test_a_potts_coupling_can_be_fitted(key):
    unary = RNG.normal(size=(50, 50, 3))
    labels = inference.sample(key, models.Potts(unary, 0.6), sweeps=50)
    fitted = inference.fit(models.Potts(unary, None), labels)
    assert abs(fitted.params["coupling"] - 0.6) < 4 * fitted.stderr["coupling"] < 0.2


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: inference.mode(texture(PHI_A), (3, 3)), "only a finite family"),
        (
            lambda: inference.marginals(texture(PHI_A), (3, 3), engine=BP()),
            "needs a finite family",
        ),
        (
            lambda: inference.marginals(models.Potts([[[0, 0], [-np.inf, -np.inf]]])),
            r"every label is forbidden at site \(0, 1\)",
        ),
        (lambda: models.Potts([[[0, np.nan]]]), "must be finite"),
        (lambda: models.Potts(UNARY, np.ones(5)), "coupling has shape"),
        (
            lambda: inference.mode(models.Potts(UNARY), init=np.full((3, 4), 7)),
            "labels from 0 to 2",
        ),
        (
            lambda: inference.marginals(
                models.Potts(UNARY), engine=inference.GraphCut()
            ),
            "does not compute marginals",
        ),
    ],
)
def test_bad_requests_name_the_cause(call, message):
    with pytest.raises(ms.MixedStateError, match=message):
        call()
