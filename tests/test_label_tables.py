"""Tables of couplings, and the engines that take any of them."""

from pathlib import Path

import ising
import numpy as np
import pytest
from brute_force import Problem
from reference import within
from scipy import special

import mixedstate as ms
from mixedstate import inference, io, models

DATA = Path(__file__).parent / "data"


@pytest.mark.parametrize("seed", range(4))
def test_the_defaults_are_exact_on_a_narrow_graph(seed):
    problem = Problem.random(seed)
    truth = problem.solve()
    model = problem.model()
    log_z = inference.log_partition(model)
    assert (log_z.value, log_z.stderr) == (pytest.approx(truth.log_z, abs=1e-10), 0)
    found = inference.marginals(model).probabilities
    np.testing.assert_allclose(found, truth.marginals, atol=1e-10)
    best = inference.mode(model)
    assert -problem.log_weights(best.state) == pytest.approx(truth.least_energy)
    assert best.status == "converged"


@pytest.mark.parametrize("engine", [None, inference.Gibbs()], ids=str)
def test_draws_follow_the_table_and_avoid_forbidden_pairs(engine, key):
    problem = Problem.random(1)
    problem = problem._replace(tables=problem.tables / 3)
    x = inference.sample(key, problem.model(), chains=2000, engine=engine)
    assert np.isfinite(problem.log_weights(x)).all()
    assert within(np.eye(3)[np.asarray(x, int)], problem.solve().marginals)


def test_elimination_follows_the_width_and_not_the_size():
    """A transfer matrix gives log Z of a long strip."""
    width = 6
    length = 300
    rows = (np.arange(2**width)[:, None] >> np.arange(width)) & 1
    within_row = 0.7 * (rows[:, 1:] == rows[:, :-1]).sum(1) + 0.1 * rows.sum(1)
    between_rows = 0.7 * (rows[:, None] == rows[None]).sum(2)
    log_weights = within_row
    for _ in range(length - 1):
        log_weights = within_row + special.logsumexp(between_rows + log_weights, 1)

    strip = models.Potts(np.tile([0, 0.1], (width, length, 1)), 0.7)
    found = inference.log_partition(strip)
    assert found.value == pytest.approx(special.logsumexp(log_weights), rel=1e-12)


def test_elimination_matches_kaufman_on_a_torus():
    found = inference.log_partition(ising.as_mixed_gaussian(ising.CRITICAL), (8, 8))
    assert found.value == pytest.approx(ising.kaufman(ising.CRITICAL, 8), abs=1e-9)


def test_a_graph_that_is_too_wide_is_refused():
    field = models.Potts(np.zeros((60, 60, 2)))
    with pytest.raises(ms.LimitError, match="too wide"):
        inference.log_partition(field, engine=inference.Exact())


@pytest.mark.parametrize("seed", range(4))
def test_the_lower_bound_and_the_energy_bracket_the_optimum(seed):
    problem = Problem.random(seed)
    least = problem.solve().least_energy
    found = inference.mode(problem.model(), engine=inference.TreeReweighted())
    assert found.energy == pytest.approx(-problem.log_weights(found.state))
    assert found.lower_bound - 1e-4 <= least <= found.energy + 1e-9
    if found.status == "converged":
        assert found.energy == pytest.approx(least, abs=1e-4)


def test_many_labels_with_truncated_distances_are_solved_on_a_chain():
    """The Viterbi recursion gives the optimum."""
    rng = np.random.default_rng(0)
    unary = 3 * rng.normal(size=(1, 40, 64))
    steps = np.subtract.outer(np.arange(64), np.arange(64))
    table = -np.minimum(steps**2, 16) / 4
    scores = unary[0, 0]
    for own in unary[0, 1:]:
        scores = own + (scores[:, None] + table).max(0)

    chain = models.Potts(unary, compatibility=table)
    assert len(chain.terms) == 64 + 1
    found = inference.mode(chain, engine=inference.TreeReweighted())
    assert found.energy == pytest.approx(-scores.max(), rel=1e-6)
    assert found.lower_bound == pytest.approx(-scores.max(), rel=1e-5)


def test_approximations_say_that_they_are():
    # On a frustrated triangle, no labelling reaches the bound.
    triangle = ms.Graph.from_edges([[0, 1], [1, 2], [0, 2]])
    field = models.Potts(np.zeros((3, 2)), -2.0, graph=triangle)
    best = inference.mode(field, engine=inference.TreeReweighted())
    assert (best.status, best.energy) == ("approximate", 2.0)
    assert "at most 2 lower" in str(best)
    assert inference.mode(field, engine=inference.ICM()).status == "approximate"

    for engine in (inference.BeliefPropagation(), inference.MeanField()):
        log_z = inference.log_partition(field, engine=engine)
        assert log_z.status != "converged"
        assert "unknown" in str(log_z)
        assert inference.marginals(field, engine=engine).status != "converged"


def test_the_strength_of_a_table_can_be_fitted(key):
    rng = np.random.default_rng(0)
    unary = rng.normal(size=(40, 40, 3))
    table = rng.normal(size=(3, 3))
    truth = models.Potts(unary, 0.5, compatibility=table)
    labels = inference.sample(key, truth, sweeps=50)
    fitted = inference.fit(models.Potts(unary, None, compatibility=table), labels)
    assert abs(fitted.params["coupling"] - 0.5) < 4 * fitted.stderr["coupling"] < 0.2


def test_a_table_is_saved_whole(tmp_path):
    model = Problem.random(0).model()
    io.save(tmp_path / "table.json", model)
    loaded = io.load(tmp_path / "table.json")
    np.testing.assert_array_equal(loaded.terms[-1].table, model.terms[-1].table)


def test_version_2_files_keep_opening():
    """The file holds a chain of three sites, in which label 0 may not precede 1."""
    model = io.load(DATA / "model-v2.json")
    # The allowed labellings are 000, 100, 110 and 111, and each 1 → 1 gains 0.5.
    expected = np.log(2 + np.exp(0.5) + np.exp(1))
    assert inference.log_partition(model).value == pytest.approx(expected)
