"""Strongly coupled models, against the exact solutions of the Ising model."""

import logging

import ising
import jax
import numpy as np
import pytest
from brute_force import Problem
from reference import within

import mixedstate as ms
from mixedstate import inference, models, testing
from mixedstate.inference import progress

pytestmark = pytest.mark.usefixtures("optimised")

SIDE = 24
SHAPE = (SIDE, SIDE)
INTEGRATION = inference.ThermodynamicIntegration()
# Nearly all of its weight is on the empty field, or on fields with no zeros at all.
BISTABLE = models.MotionTexture(-14, 2, 0, (5.2,) * 4, (0.3,) * 4)


@pytest.mark.parametrize("coupling", [0.3, ising.CRITICAL, 0.6])
def test_log_z_is_kaufmans(coupling):
    found = inference.log_partition(ising.as_mixed_gaussian(coupling), SHAPE)
    assert abs(found.value - ising.kaufman(coupling, SIDE)) < 4 * found.stderr < 4


def test_draws_have_yangs_magnetisation_in_either_phase(key):
    x = inference.sample(key, ising.as_mixed_gaussian(0.55), SHAPE, chains=64)
    magnetisations = (2 * (np.asarray(x) != 0) - 1).mean((1, 2))
    assert within(np.abs(magnetisations), ising.yang(0.55))
    assert within(magnetisations > 0, 0.5)


@pytest.mark.parametrize("field", [0.02, -0.02])
def test_a_weak_field_decides_the_phase(field, key):
    x = inference.sample(key, ising.as_mixed_gaussian(0.6, field), SHAPE, chains=64)
    magnetisations = (2 * (np.asarray(x) != 0) - 1).mean((1, 2))
    assert (np.sign(field) * magnetisations > 0.9).all()


def test_phases_that_no_chain_crosses_between_are_weighed(key):
    truth = inference.marginals(BISTABLE, (4, 4), engine=inference.Exact())
    log_z = inference.log_partition(BISTABLE, (4, 4), engine=INTEGRATION)
    assert abs(log_z.value - truth.log_partition) < 4 * log_z.stderr < 0.1

    found = inference.marginals(BISTABLE, (4, 4), engine=inference.RaoBlackwell())
    errors = np.abs(found.probabilities - truth.probabilities)
    assert (errors < 4 * found.stderr).all()
    assert found.stderr.max() < 0.05


def test_log_z_is_at_least_that_of_the_field_without_zeros():
    """On a torus the precision's eigenvalues are 2b − 2 Σ h cos(ω·offset)."""
    a, b, h = 12.0, 2.0, 0.4995
    model = models.MotionTexture(a, b, 0, (0,) * 4, (h,) * 4, periodic=True)
    u, v = 2 * np.pi * np.indices(SHAPE) / SIDE
    waves = np.cos(u) + np.cos(v) + np.cos(u + v) + np.cos(u - v)
    bound = np.sum(a + np.log(2 * np.pi / (2 * b - 2 * h * waves)) / 2)
    found = inference.log_partition(model, SHAPE)
    # Each site is zero with a chance of about e⁻¹², so the bound is nearly tight.
    assert abs(found.value - bound) < 4 * found.stderr + 0.01 < 0.5


def test_each_gap_takes_its_own_phase(key):
    """The hole is cut off from the data, so that it follows the model's own law."""
    mask = np.ones((4, 7), bool)
    mask[:, 4] = False
    model = BISTABLE.on(ms.Lattice(BISTABLE.graph.offsets, mask=mask))
    x = np.zeros((4, 7))
    x[:, :4] = np.nan
    filled = inference.impute(key, model, x, draws=400, engine=inference.Gibbs())
    truth = inference.marginals(BISTABLE, (4, 4), engine=inference.Exact())
    assert within(np.asarray(filled)[:, 1, 1] == 0, truth.probabilities[1, 1, 0])


def test_cluster_moves_keep_the_law_of_any_table(key):
    problem = Problem.random(2, forbidden=0)
    engine = inference.SwendsenWang(sweeps=1)
    x = inference.sample(key, problem.model(), chains=4000, sweeps=300, engine=engine)
    assert within(np.eye(3)[np.asarray(x, int)], problem.solve().marginals)


def test_cluster_moves_mix_where_gibbs_is_frozen(key):
    """By symmetry each label leads in a third of the draws of a single chain."""
    field = models.Potts(np.zeros((12, 12, 3)), 1.6, graph=ising.TORUS)
    options = {"sweeps": 20, "draws": 300, "thin": 10, "init": np.zeros((12, 12))}
    x = inference.sample(key, field, engine=inference.SwendsenWang(), **options)
    assert within(np.median(x, axis=(1, 2)) == 0, 1 / 3)


def test_the_defaults_keep_their_guarantee_with_several_phases(depth):
    model = ms.AutoModel(ms.Bernoulli(), ms.Lattice([(0, 1), (1, 0)]))
    report = testing.check_engine(None, model, examples=2 * depth)
    assert all(row["result"].startswith("held") for row in report.rows())


def test_what_cannot_settle_ends_with_a_message():
    glass = 6 * np.random.default_rng(0).normal(size=(2, 16, 16))
    field = models.Potts(np.zeros((16, 16, 2)), glass)
    engine = inference.ThermodynamicIntegration(sampler=inference.Gibbs())
    with pytest.raises(ms.ConvergenceError, match="freeze in many different states"):
        inference.log_partition(field, engine=engine, key=jax.random.key(0))


def test_long_runs_show_progress_unless_silenced(monkeypatch, capsys, caplog):
    model = ising.as_mixed_gaussian(0.3)
    monkeypatch.setattr(progress, "_INTERVAL", 0.0)
    inference.log_partition(model, SHAPE)
    assert "Weighing the phases: path 1" in capsys.readouterr().err
    with caplog.at_level(logging.WARNING, "mixedstate.progress"):
        inference.log_partition(model, SHAPE)
    assert not capsys.readouterr().err


def test_both_chequerboards_are_weighed():
    """Their totals are equal, so only their patterns tell them apart."""
    unary = np.zeros((10, 10, 2))
    unary[0, 0, 1] = 1.0
    field = models.Potts(unary, -2.0)
    truth = inference.marginals(field, engine=inference.Exact())
    found = inference.marginals(field, engine=inference.RaoBlackwell())
    assert (np.abs(found.probabilities - truth.probabilities) < 4 * found.stderr).all()

    # From any uniform start, a sweep of this model leads to the same chequerboard.
    repulsive = ising.as_bernoulli(-1.5)
    log_z = inference.log_partition(repulsive, (8, 8), engine=INTEGRATION)
    exact = inference.log_partition(repulsive, (8, 8), engine=inference.Exact())
    assert abs(log_z.value - exact.value) < 4 * log_z.stderr < 0.3
