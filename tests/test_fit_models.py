"""The pseudo-likelihood fit on other graphs, terms and families."""

import numpy as np
import pytest
from scipy import spatial, stats

import mixedstate as ms
from mixedstate import inference, models

GAUSSIAN = ms.MixedState(ms.Gaussian())


def test_a_lattice_and_the_same_graph_give_one_fit(draw_texture):
    x = draw_texture(1)
    lattice = ms.Lattice([(0, 1), (1, 0)])
    pairs = []
    for k in range(len(lattice.classes)):
        edges = lattice.edges(k, x.shape)
        pairs.append(np.column_stack([edges.heads, edges.tails]))
    graph = ms.Graph.from_edges(np.concatenate(pairs))
    terms = [
        *models.MotionTexture().terms[:3],
        ms.EdgeTerm("e", ("s", "x")),
        ms.EdgeTerm("h", ("x", "x")),
    ]

    on_lattice = inference.fit(ms.AutoModel(GAUSSIAN, lattice, terms), x)
    on_graph = inference.fit(ms.AutoModel(GAUSSIAN, graph, terms), x.ravel())
    assert on_lattice.params == pytest.approx(on_graph.params, abs=1e-4)
    assert on_lattice.stderr == pytest.approx(on_graph.stderr, abs=1e-4)


def test_covariates_and_values_by_site_and_edge(key):
    rng = np.random.default_rng(0)
    path = [[i, i + 1] for i in range(9)]
    graph = ms.Graph.from_edges([*path, [0, 5]], 11)  # The last site is isolated.
    terms = [
        ms.SiteTerm("a", "s", rng.normal(size=11), shared=False),
        ms.SiteTerm("b", "-x^2", 1.5),
        ms.SiteTerm("height", "x", 0.7, weight=rng.normal(size=11)),
        ms.EdgeTerm("near", ("s", "s"), 0.8, weight=rng.random(10)),
        ms.EdgeTerm("h", ("x", "x"), rng.uniform(-0.8, 0.8, 10), shared=False),
    ]
    truth = ms.AutoModel(GAUSSIAN, graph, terms)
    x = inference.sample(key, truth, chains=3000, sweeps=50)
    template = truth.with_params(dict.fromkeys(truth.params))
    fitted = inference.fit(template, x)

    z_scores = []
    for name, value in truth.params.items():
        error = fitted.params[name] - value
        z_scores.extend(np.ravel(error / fitted.stderr[name]))
    p_value = stats.chi2.sf(np.sum(np.square(z_scores)), len(z_scores))
    assert 1e-3 < p_value < 1 - 1e-3


@pytest.mark.parametrize(
    ("family", "values"),
    [
        (ms.MixedState(ms.Gamma()), (0.3, 2.0, 1.5, 0.5, -0.4)),
        (ms.MixedState(ms.Exponential()), (0.3, 2.0, 0.5, -0.4)),
        (
            ms.MixedState(ms.VectorGaussian()),
            (-1.0, 1.0, 0.4, 1.5, 0.2, 0.0, 0.5, 0.4, 0.1, -0.3),
        ),
        (ms.Categorical(3), (0.2, -0.3, 0.5, 1.0, 0.2)),
    ],
    ids=["gamma", "exponential", "vectors", "labels"],
)
def test_other_families_are_recovered(family, values, key):
    template = ms.AutoModel(family, ms.Lattice([1]))
    truth = dict(zip(template.params, values, strict=True))
    x = inference.sample(key, template.with_params(truth), (20_000,), sweeps=40)
    fitted = inference.fit(template, x)
    for name, value in truth.items():
        assert abs(fitted.params[name] - value) < 4 * fitted.stderr[name]
        assert fitted.stderr[name] < 0.15


def test_rainfall_on_gauges_fills_a_hidden_station(key):
    rng = np.random.default_rng(0)
    places = rng.random((8, 2))
    covariance = np.exp(-spatial.distance_matrix(places, places) / 2)
    storms = rng.multivariate_normal(np.zeros(8), covariance, 1200)
    rain = np.maximum(storms, 0) ** 2
    training, held_out = np.split(rain, [1000])

    template = models.Rainfall(ms.Graph.from_coordinates(places, 4))
    model = inference.fit(template, training).model
    assert model.integrability()

    hidden = held_out.copy()
    hidden[:, 0] = np.nan
    drawn = np.asarray(inference.impute(key, model, hidden, draws=50))
    chance_of_rain = np.mean(drawn[..., 0] > 0, axis=0)
    rained = held_out[:, 0] > 0
    brier_score = np.mean((chance_of_rain - rained) ** 2)
    # The variance is the score of the best constant forecast.
    assert brier_score < 0.5 * np.var(rained)
