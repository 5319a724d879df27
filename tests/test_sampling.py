import jax
import numpy as np
import pytest
import xarray
from reference import (
    EXACT,
    PHI_A,
    ROWS,
    compilations,
    published,
    texture,
    vector,
    within,
)
from scipy import ndimage, signal

import mixedstate as ms
from mixedstate import inference, models, testing
from mixedstate.testing.strong import state_couplings

pytestmark = pytest.mark.usefixtures("optimised")

GAUSSIAN = ms.MixedState(ms.Gaussian())
STEAM = published(ROWS["Steam"].phi)
LEAVES = published(ROWS["Leaves"].phi)


@pytest.mark.parametrize("case", EXACT.values(), ids=EXACT)
def test_gibbs_reproduces_the_exact_moments(case, key):
    means = inference.trace(
        key, case.model, case.shape, chains=512, sweeps=30, draws=200, average=True
    ).values
    assert within(vector(means), case.moments)


@pytest.mark.parametrize("row", ROWS.values(), ids=ROWS)
def test_the_default_run_reproduces_the_six_textures(row, key):
    x = np.asarray(inference.sample(key, published(row.phi), (64, 64), chains=16))
    zeros = (x == 0).mean((1, 2))
    mean = x[x != 0].mean()
    variances = np.array([np.mean((field[field != 0] - mean) ** 2) for field in x])
    for found, expected in ((zeros, row.zeros), (variances, row.variance)):
        rounding = 5e-5 if expected < 0.02 else 5e-4
        stderr = found.std(ddof=1) / np.sqrt(len(found))
        assert abs(found.mean() - expected) < 4.5 * stderr + rounding


def test_the_stable_phase_wins_on_a_large_lattice(key):
    assert (inference.sample(key, LEAVES, (128, 150)) == 0).mean() > 0.985


def test_opposite_starts_find_two_phases(key):
    first_key, second_key = jax.random.split(key)
    assert inference.phase_test(first_key, LEAVES, (32, 32), sweeps=500).two_phases
    assert not inference.phase_test(second_key, STEAM, (32, 32), sweeps=500).two_phases


def test_sweeps_are_counted_exactly_from_a_half_start(key):
    assert (inference.sample(key, STEAM, (64, 64), sweeps=0) == 0).mean() == 0.5
    # Each site copies its left neighbour's 1. That carries it one site for each colour,
    # and so two sites a sweep.
    terms = [ms.SiteTerm("a", "x", -30.0), ms.EdgeTerm("b", ("x", "x"), 60.0)]
    carry = ms.AutoModel(ms.Bernoulli(), ms.Lattice([1]), terms)
    start = np.arange(40) == 1
    drawn = inference.sample(
        key, carry, init=start, clamp=start, sweeps=3, draws=3, thin=2
    )
    assert [np.flatnonzero(field).max() for field in drawn] == [7, 11, 15]


def test_clamped_and_absent_sites_stay(key):
    rng = np.random.default_rng(0)
    mask = rng.random((7, 9)) < 0.8
    clamp = rng.random((7, 9)) < 0.3
    start = np.float32(rng.normal(size=(7, 9)))
    model = texture(PHI_A).on(ms.Lattice(texture(PHI_A).graph.offsets, mask=mask))
    drawn = inference.sample(key, model, init=start, clamp=clamp, sweeps=5, chains=2)
    x = np.asarray(drawn)
    assert (x[:, ~mask] == 0).all()
    assert (x[:, mask & clamp] == start[mask & clamp]).all()
    assert (x[:, mask & ~clamp] != start[mask & ~clamp]).all()


def test_new_values_never_recompile_and_jit_goes_through(key):
    eager = inference.sample(key, STEAM, (6, 6), sweeps=3)
    with compilations() as seen:
        inference.sample(key, LEAVES, (6, 6), sweeps=7)
    assert not seen
    compiled = jax.jit(lambda model: inference.sample(key, model, (6, 6), sweeps=3))
    np.testing.assert_allclose(compiled(STEAM), eager, atol=1e-5)


def hub():
    """A star with two more edges, and one isolated site."""
    spokes = [[0, j] for j in range(1, 14)]
    return ms.Graph.from_edges([*spokes, [2, 1], [3, 4]], 15)


def varying(graph):
    terms = [
        ms.SiteTerm("a", "s", shared=False),
        ms.SiteTerm("b", "-x^2"),
        ms.EdgeTerm("e", ("s", "x"), shared=False),
        ms.EdgeTerm("h", ("x", "x")),
    ]
    return ms.AutoModel(GAUSSIAN, graph, terms)


CUBE = ms.AutoModel(ms.Gaussian(), ms.Lattice.within(1, ndim=3))
INFLATED_BETA = ms.AutoModel(ms.MixedState(ms.Beta(), (0, 1)), ms.Lattice([1]))
RAIN = models.Rainfall(ms.Lattice([1]))


@pytest.mark.parametrize(
    ("engine", "model", "shape"),
    [
        (inference.Gibbs(), varying(hub()), None),
        (inference.Gibbs(), varying(ms.Lattice([1, -2], periodic=True)), (8,)),
        (inference.Gibbs(), CUBE, (2, 2, 3)),
        (inference.Gibbs(), INFLATED_BETA, None),
        (inference.Gibbs(relaxation=0.9), RAIN, None),
        (inference.ParallelTempering(3), varying(ms.Lattice([1])), None),
        (inference.Exact(), varying(ms.Lattice([1])), None),
    ],
    ids=["hub", "odd ring", "3-D", "beta", "over-relaxed", "tempering", "exact"],
)
def test_samplers_keep_their_guarantee(engine, model, shape, depth):
    if depth == 1 and any(model is dear for dear in (INFLATED_BETA, RAIN)):
        # Left unset, these are also tried with several phases, which takes minutes.
        couplings = state_couplings(model, [term.name for term in model.terms])
        model = model.with_params({term.name: 0.5 for term in couplings})
    report = testing.check_engine(engine, model, shape, examples=2 * depth)
    assert report.rows()[0]["result"].startswith("held")


def test_tempering_crosses_between_phases_where_gibbs_cannot(key):
    field = models.Potts(np.zeros((4, 4, 2)), 3.0)
    options = {"init": "atoms", "sweeps": 400, "chains": 64}
    stuck = inference.sample(key, field, **options)
    assert np.asarray(stuck).mean() < 0.1
    tempering = inference.ParallelTempering(8)
    mixed = inference.sample(key, field, **options, engine=tempering)
    assert within(np.asarray(mixed).mean((1, 2)), 0.5)


def test_diagnostics_match_an_autoregression():
    noise = np.random.default_rng(0).normal(size=(4, 4000))
    series = signal.lfilter([1], [1, -0.8], noise)
    apart = series + 3 * np.arange(4)[:, None]
    report = inference.diagnose({"a": series, "b": apart, "c": 0 * noise})
    mixed, stuck, constant = report.rows()
    assert mixed["ess"] == pytest.approx(16_000 / 9, rel=0.25)
    assert mixed["r_hat"] < 1.01 < 1.5 < stuck["r_hat"]
    assert constant["r_hat"] is None


def test_a_held_share_of_atoms_gives_patches(key):
    drawn = inference.sample(key, LEAVES, (96, 96), atom_share=0.6, sweeps=200)
    still = np.asarray(drawn) == 0
    assert still.mean() == pytest.approx(0.6, abs=0.01)
    assert (ndimage.uniform_filter(still * 1.0, 5) > 0.99).mean() > 0.3


@pytest.mark.parametrize("engine", [None, inference.Exact()])
def test_imputation_follows_the_gaussian_conditional(engine, key):
    terms = [ms.SiteTerm("b", "-x^2", 1.0), ms.EdgeTerm("h", ("x", "x"), 0.98)]
    x = np.array([[3.0, *[np.nan] * 8, -1], [1, 2, np.nan, *range(7)]])
    model = ms.AutoModel(ms.Gaussian(), ms.Lattice([1]), terms)
    drawn = inference.impute(key, model, x, draws=3000, engine=engine)
    precision = 2 * np.eye(8) - 0.98 * (np.eye(8, k=1) + np.eye(8, k=-1))
    covariance = np.linalg.inv(precision)
    mean = covariance @ (0.98 * np.array([3, 0, 0, 0, 0, 0, 0, -1]))
    assert within(drawn[:, 0, 1:-1], mean)
    assert within((drawn[:, 0, 1:-1] - mean) ** 2, covariance.diagonal())
    assert within(drawn[:, 1, 2], 0.98)
    assert (drawn[:, np.isfinite(x)] == x[np.isfinite(x)]).all()


def test_imputation_keeps_coordinates_and_reads_masked_arrays(key):
    x = np.ma.masked_equal([[0.5, -9, 0], [0, 1, 2]], -9)
    labelled = xarray.DataArray(
        x.filled(np.nan), {"y": [5, 6], "x": [1, 2, 3]}, attrs={"units": "mm"}
    )
    filled = inference.impute(key, texture(PHI_A), labelled, draws=2, sweeps=5)
    assert filled.dims == ("draw", "y", "x")
    assert filled.attrs == {"units": "mm"}
    assert filled.y.values.tolist() == [5, 6]
    from_masked = inference.impute(key, texture(PHI_A), x, draws=2, sweeps=5)
    np.testing.assert_array_equal(filled, from_masked)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (STEAM.with_params(b=2.0), {"shape": (8, 8)}, "not integrable"),
        (models.MotionTexture(), {"shape": (8, 8)}, "no value for a"),
        (STEAM, {}, "needs a shape"),
        (STEAM, {"shape": (8,)}, "2 non-empty axes"),
        (STEAM, {"shape": (10**6, 10**6)}, "past the limit"),
        (STEAM, {"shape": (8, 8), "sweeps": -1}, "at least 0"),
        (STEAM, {"init": np.full((4, 4), np.nan)}, "use impute"),
        (STEAM, {"init": np.ones((4, 4)), "clamp": np.ones((3, 3))}, "clamp has shape"),
    ],
)
def test_bad_requests_name_the_cause(model, options, message, key):
    with pytest.raises(ms.MixedStateError, match=message):
        inference.sample(key, model, **options)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_imputed_atom_is_exact_in_the_precision_of_the_data(dtype, key):
    model = ms.AutoModel(ms.MixedState(ms.Gaussian(), (0.1,)), ms.Lattice([1]))
    model = model.with_params(dict.fromkeys(model.params, 0.0) | {"alpha[-x^2]": 1.0})
    x = np.full(200, np.nan, dtype)
    x[0] = 0.1
    filled = inference.impute(key, model, x, sweeps=2)
    assert filled.dtype == dtype
    assert (filled == x[0]).sum() == np.isclose(filled, 0.1, rtol=1e-6).sum() > 20
