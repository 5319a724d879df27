"""Conditionals and potentials: batches, precision, missing sites and reflection."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from reference import PHI_A, texture, vector
from scipy import ndimage, stats

import mixedstate as ms
from mixedstate import inference, models

SHAPE = (5, 6)
MIXED = ms.MixedState(ms.Gaussian())
FAMILIES = {
    "mixed": MIXED,
    "Gaussian": ms.Gaussian(),
    "gamma": ms.Gamma(),
    "two atoms": ms.MixedState(ms.Beta(), atoms=(0.0, 1.0)),
    "vectors": ms.MixedState(ms.VectorGaussian()),
    "root": ms.MixedState(ms.Transformed(ms.PositiveGaussian(), ms.Sqrt())),
    "truncated": ms.TruncatedExponential(),
    "labels": ms.Categorical(3),
    "binary": ms.Bernoulli(),
}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def draw(family, shape, dtype=np.float32):
    """Independent typical values."""

    @jax.jit
    def sample():
        noise = ms.Noise.from_key(jax.random.key(0), shape, dtype)
        return family.sample(noise, family.typical())

    return np.array(sample())


def weakly_coupled(family, graph, shape, shared=True):
    """The default model with a covariate, at typical α and small negative β."""
    terms = ms.default_terms(family, graph, shared=shared)
    covariate = np.random.default_rng(0).random(shape)
    terms.append(ms.SiteTerm("slope", family.names[-1], weight=covariate))
    model = ms.AutoModel(family, graph, terms)
    params = {"slope": 0.1}
    typical = dict(zip(family.names, family.typical()))
    for term in terms[:-1]:
        value = -0.01
        if isinstance(term, ms.SiteTerm):
            value = typical[term.statistics[0][0]]
        if not shared:
            value = np.full(model.term_shape(term, shape), value)
        params[term.name] = value
    return model.with_params(params)


def assert_trees_close(found, expected, **tolerances):
    leaves = zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True)
    for mine, theirs in leaves:
        assert np.isfinite(mine).all()
        np.testing.assert_allclose(mine, theirs, **tolerances)


@every_family
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_batch_keeps_its_precision_without_implicit_promotion(family, dtype):
    mask = np.random.default_rng(1).random(SHAPE) < 0.8
    lattice = ms.Lattice([(0, 1), (1, 0)], mask=mask)
    ring = ms.Graph.from_edges([[0, 1], [1, 2], [2, 0]])

    def everything(model, x):
        theta = model.conditionals(x)
        noise = ms.Noise.from_key(jax.random.key(0), theta[0].shape, dtype)
        return (
            theta,
            model.conditional_log_prob(x),
            model.energy(x),
            model.statistics(x),
            family.mean(theta),
            family.fisher(theta),
            family.relax(noise, theta, x, 0.5),
        )

    with (
        jax.enable_x64(True),
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
    ):
        for graph in (lattice, ring):
            model = weakly_coupled(family, graph, graph.shape, shared=False)
            x = jax.ShapeDtypeStruct((2, *graph.shape, *family.event_shape), dtype)
            # One value is traced in float32, and the others stay concrete.
            results = jax.eval_shape(
                lambda slope, x, model=model: everything(
                    model.with_params(slope=slope), x
                ),
                np.float32(0.1),
                x,
            )
            assert {leaf.dtype for leaf in jax.tree.leaves(results)} == {
                np.dtype(dtype)
            }


@pytest.mark.parametrize("name", ["mixed", "gamma", "vectors", "labels"])
def test_the_gradient_beside_a_missing_site_is_that_of_the_observed_sites(name):
    family = FAMILIES[name]
    mask = np.ones(SHAPE, bool)
    mask[4, 0] = False
    model = weakly_coupled(family, ms.Lattice([(0, 1), (1, 0)], mask=mask), SHAPE)
    complete = draw(family, SHAPE)
    missing = np.zeros(SHAPE, bool)
    missing[[0, 2], [0, 3]] = True
    gappy = complete.copy()
    gappy[missing | ~mask] = np.nan
    unknown = ndimage.binary_dilation(missing)

    def log_prob(params, x):
        return model.with_params(params).conditional_log_prob(x)

    values = jax.jit(log_prob)(model.params, gappy)
    np.testing.assert_array_equal(np.isnan(values), unknown)
    found = jax.jit(jax.grad(lambda p: jnp.nansum(log_prob(p, gappy))))
    expected = jax.jit(jax.grad(lambda p: log_prob(p, complete)[~unknown].sum()))
    assert_trees_close(found(model.params), expected(model.params), atol=1e-4)


@pytest.mark.parametrize(
    "method", ["conditionals", "site_potentials", "edge_potentials", "energy"]
)
def test_other_gradients_ignore_what_is_missing(method):
    ring = ms.Graph.from_edges([[0, 1], [1, 2], [2, 3], [3, 4], [4, 0]])
    model = weakly_coupled(MIXED, ring, (5,), shared=False)
    complete = draw(MIXED, (2, 5))
    gappy = complete.copy()
    gappy[0, 2] = np.nan

    def evaluate(params, x):
        return jnp.asarray(getattr(model.with_params(params), method)(x))

    known = ~np.isnan(jax.jit(evaluate)(model.params, gappy))
    assert known.any()
    assert not known.all()
    gradient = jax.jit(jax.grad(lambda p, x: evaluate(p, x)[known].sum()))
    assert_trees_close(gradient(model.params, gappy), gradient(model.params, complete))


def test_a_missing_site_has_conditionals_and_its_neighbours_do_not():
    model = ms.AutoModel(ms.Gaussian(), ms.Lattice([1]))
    model = model.with_params(dict(zip(model.params, (1.0, 0.0, 0.5))))
    b, c = model.conditionals([1.0, 2.0, np.nan, 4.0])
    np.testing.assert_array_equal(b, 1.0)
    np.testing.assert_array_equal(c, [1.0, np.nan, 3.0, np.nan])


def test_a_bound_method_is_a_pytree():
    x = draw(MIXED, SHAPE)
    model = jax.tree.map(jnp.asarray, texture(PHI_A))
    traces = []

    @jax.jit
    def call(log_density):
        traces.append(None)
        return log_density(x)

    doubled = jax.tree.map(lambda value: 2 * value, model)
    statistics = vector(model.statistics(x))
    expected = np.dot(PHI_A, statistics)
    np.testing.assert_allclose(call(model.log_density), expected, rtol=1e-5)
    np.testing.assert_allclose(call(doubled.log_density), 2 * expected, rtol=1e-5)
    assert len(traces) == 1
    gradient = eqx.filter_grad(call)(model.log_density)
    np.testing.assert_allclose(jax.tree.leaves(gradient), statistics, rtol=1e-5)


@pytest.mark.parametrize("shape", [(3, 3), (5, 6)])
def test_reflection_is_numpys_mirror_padding(shape):
    offsets = [(0, 1), (1, 1), (1, -1), (2, 0), (2, -1), (-2, -2)]
    rng = np.random.default_rng(0)
    h, e = rng.normal(size=(2, len(offsets)))
    covariate = rng.normal(size=shape)
    terms = [
        ms.SiteTerm("b", "-x^2", 2.0),
        ms.SiteTerm("c", "x", 0.7, weight=covariate),
    ]
    for k, offset in enumerate(offsets):
        terms.append(ms.EdgeTerm(f"h{k}", ("x", "x"), h[k], offsets=[offset]))
        terms.append(ms.EdgeTerm(f"e{k}", ("s", "x"), e[k], offsets=[offset]))
    model = ms.AutoModel(MIXED, ms.Lattice(offsets, reflect=True), terms)
    x = draw(MIXED, (2, *shape))

    padded = np.pad(x, [(0, 0), (2, 2), (2, 2)], "reflect")
    a = np.zeros(x.shape)
    c = np.zeros(x.shape) + 0.7 * covariate
    for k, (i, j) in enumerate(offsets):
        ahead = np.roll(padded, (-i, -j), (1, 2))[:, 2:-2, 2:-2]
        behind = np.roll(padded, (i, j), (1, 2))[:, 2:-2, 2:-2]
        a += e[k] * ahead
        c += h[k] * (ahead + behind) + e[k] * (behind != 0)
    theta = jax.jit(ms.AutoModel.conditionals)(model, x)
    assert_trees_close(theta, (a, 2.0, c), atol=1e-5)

    moving = a + c**2 / 8 + np.log(np.pi / 2) / 2
    density = moving + stats.norm(c / 4, 0.5).logpdf(x)
    expected = np.where(x == 0, 0, density) - np.logaddexp(0, moving)
    found = jax.jit(ms.AutoModel.conditional_log_prob)(model, x)
    np.testing.assert_allclose(found, expected, atol=1e-4)


MIRROR = ms.Lattice.within(2, reflect=True)
ONES = np.ones(SHAPE)
PER_EDGE = np.ones((len(MIRROR.offsets), *SHAPE))
NEED_A_JOINT = {
    "sample": lambda model: inference.sample(jax.random.key(0), model, SHAPE),
    "impute": lambda model: inference.impute(
        jax.random.key(0), model, np.where(np.eye(*SHAPE), np.nan, 1)
    ),
    "marginals": lambda model: inference.marginals(model, SHAPE),
    "mode": lambda model: inference.mode(model, SHAPE),
    "log Z": lambda model: inference.log_partition(model, SHAPE),
    "traced": lambda model: jax.jit(ms.AutoModel.require_integrable)(model),
    "energy": lambda model: model.energy(ONES),
    "edge potentials": lambda model: model.edge_potentials(ONES),
    "statistics": lambda model: model.statistics(ONES),
    "edges": lambda model: model.graph.edges(0, SHAPE),
    "colours": lambda model: model.graph.colouring(SHAPE),
    "mask": lambda _: ms.Lattice([(0, 1)], reflect=True, mask=ONES),
    "edge weights": lambda _: ms.AutoModel(
        MIXED, MIRROR, [ms.EdgeTerm("h", ("x", "x"), weight=PER_EDGE)]
    ),
    "edge values": lambda _: ms.AutoModel(
        MIXED, MIRROR, [ms.EdgeTerm("h", ("x", "x"), shared=False)]
    ),
    "short side": lambda _: ms.AutoModel(MIXED, MIRROR, []).conditionals(ONES[:2]),
}


@pytest.mark.parametrize("use", NEED_A_JOINT.values(), ids=NEED_A_JOINT)
def test_a_reflecting_lattice_refuses_what_needs_a_joint(use):
    model = weakly_coupled(ms.Bernoulli(), MIRROR, SHAPE)
    with pytest.raises(ms.ModelError, match=r"model\.on\(Lattice\(offsets\)\)"):
        use(model)


@pytest.mark.parametrize("weight", [None, ONES])
def test_a_reflecting_lattice_has_the_integrability_of_a_free_one(weight):
    terms = [ms.SiteTerm("b", "-x^2", 1.0, weight=weight), ms.EdgeTerm("h", ("x", "x"))]
    model = ms.AutoModel(MIXED, MIRROR, terms)
    # With 12 neighbours, the precision 2b − hA is positive definite below h = 1/6.
    assert model.with_params(h=0.16).integrability()
    assert not model.with_params(h=0.3).integrability()
    assert not model.with_params(h=0.3).integrability(SHAPE)


def test_constructors_take_traced_values():
    x = draw(FAMILIES["root"], SHAPE)
    mask = np.random.default_rng(0).random(SHAPE) < 0.8

    def rainfall(b, mask):
        model = models.Rainfall(ms.Lattice.within(1, mask=mask))
        params = dict.fromkeys(model.params, 0.0)
        return model.with_params(params, b=b).energy(x)

    def texture_energy(b):
        return models.MotionTexture(0, b, 0, d=[0] * 4, h=[0] * 4).energy(x)

    # With only b set, rain has the energy Σ b·x + log 2√x over its wet sites.
    wet = x[mask & (x > 0)]
    expected = np.sum(2 * wet + np.log(2 * np.sqrt(wet)))
    np.testing.assert_allclose(jax.jit(rainfall)(2, mask), expected, rtol=1e-5)
    np.testing.assert_allclose(jax.jit(texture_energy)(2), 2 * (x**2).sum(), rtol=1e-5)
