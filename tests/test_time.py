"""Lagged terms, and forecasts."""

import numpy as np
import pandas as pd
import pytest
import small_binary
import statsmodels.formula.api as smf
from small_binary import ADJACENCY, GRAPH, STATES

import mixedstate as ms
from mixedstate import inference, io

MEANS = ADJACENCY / ADJACENCY.sum(0)
MODEL = ms.AutoModel(
    ms.Bernoulli(),
    GRAPH,
    [
        ms.SiteTerm("a", "x", -2.0),
        ms.SiteTerm("own", "x", 1.5, lag=ms.Lag("x")),
        ms.SiteTerm("near", "x", -0.8, lag=ms.Lag("x", neighbours=True)),
        ms.EdgeTerm("d", ("x", "x"), 1.2),
    ],
)


def alpha_after(x):
    return -2 + 1.5 * x - 0.8 * x @ MEANS


TRANSITIONS = np.exp(small_binary.log_probabilities(alpha_after(STATES), 1.2))


@pytest.fixture(scope="module")
def record():
    rng = np.random.default_rng(0)
    fields = [STATES[0]]
    for _ in range(999):
        fields.append(small_binary.draw(rng, alpha_after(fields[-1]), 1.2))
    return np.array(fields)


def test_a_fit_is_a_regression_on_the_past_that_skips_what_is_unknown(record):
    x = record.copy()
    x[[50, 400], [1, 3]] = np.nan
    terms = [*MODEL.terms[:2], ms.SiteTerm("older", "x", lag=ms.Lag("x", 2))]
    model = MODEL.replace(terms=terms)
    wide = pd.DataFrame(x)
    columns = {"x": wide, "own": wide.shift(1), "older": wide.shift(2)}
    long = pd.DataFrame({name: np.ravel(c) for name, c in columns.items()})
    # The neighbours of a gap are left out too.
    long = long[(np.isnan(x) @ ADJACENCY == 0).ravel()].dropna()
    twin = smf.logit("x ~ own + older", long).fit(disp=0)
    fitted = inference.fit(model, x, errors="model")
    np.testing.assert_allclose(list(fitted.params.values()), twin.params, rtol=1e-3)
    assert fitted.n_sites == len(long)
    score = inference.log_score(fitted.model, x)
    assert fitted.model.lags == model.lags
    assert score.value == pytest.approx(twin.llf / len(long), abs=2e-3)


def test_conditionals_read_the_neighbours_past(record):
    (theta,) = MODEL.conditionals(record[:5])
    expected = alpha_after(record[:4]) + 1.2 * record[1:5] @ ADJACENCY
    np.testing.assert_allclose(theta[1:], expected, atol=1e-6)
    assert np.isnan(theta[0]).all()


def test_forecasts_follow_the_powers_of_the_transition_matrix(key, tmp_path):
    io.save(tmp_path / "m.json", MODEL)
    model = io.load(tmp_path / "m.json")
    futures = inference.forecast(key, model, STATES[[3, 13]], steps=3, draws=4000)
    powers = [np.linalg.matrix_power(TRANSITIONS, n)[13] for n in (1, 2, 3)]
    small_binary.assert_shares(futures, np.array(powers) @ STATES)


def test_a_gap_in_the_last_field_is_drawn_first(key):
    past = np.array([STATES[15], [1, np.nan, 0, 1]])
    odds = TRANSITIONS[15, [9, 13]]
    expected = odds / odds.sum() @ TRANSITIONS[[9, 13]] @ STATES
    futures = inference.forecast(key, MODEL, past, draws=4000, sweeps=30)
    small_binary.assert_shares(futures[:, 0], expected)


def test_a_long_record_is_stationary_across_its_stretches(key):
    records = np.asarray(inference.sample(key, MODEL, chains=2000, draws=40, sweeps=30))
    stationary = np.linalg.matrix_power(TRANSITIONS, 500)[0]
    small_binary.assert_shares(records[:, 0], stationary @ STATES)
    # The second stretch begins at step 28, after the warm-up.
    twice = stationary @ (STATES * (TRANSITIONS @ STATES))
    small_binary.assert_shares(records[:, 27] * records[:, 28], twice)


def test_forecasts_take_the_covariates_of_the_steps_to_come(key):
    push = np.array([[2.0], [-1.0]])
    model = MODEL.replace(
        terms=[*MODEL.terms, ms.SiteTerm("push", "x", 1.0, weight=push)]
    )
    first, second = (
        np.exp(small_binary.log_probabilities(alpha_after(STATES) + p, 1.2))
        for p in push
    )
    futures = inference.forecast(key, model, STATES[:5], draws=4000, sweeps=30)
    small_binary.assert_shares(
        futures, np.array([first[4], first[4] @ second]) @ STATES
    )
    with pytest.raises(ms.ModelError, match="for 2 steps, and not 5"):
        inference.forecast(key, model, STATES[0], steps=5)


def test_each_field_is_predicted_from_the_one_before(record):
    predicted = inference.predict(MODEL.given_past(record[:40]))
    errors = predicted.mean[1:] - small_binary.marginals(alpha_after(record[:39]), 1.2)
    assert np.sqrt(np.mean((errors / predicted.stderr[1:]) ** 2)) < 1.3
    assert abs(errors).max() < 0.06


def test_what_needs_a_past_says_so(key):
    with pytest.raises(ms.DataError, match="needs a record"):
        inference.fit(MODEL, STATES[3])
    with pytest.raises(ms.ModelError, match="given_past"):
        inference.log_partition(MODEL)
    with pytest.raises(ms.ModelError, match="no statistic 's'"):
        MODEL.replace(terms=[ms.SiteTerm("p", "x", lag=ms.Lag("s"))])
    terms = [ms.SiteTerm("b", "-x^2", 0.5), ms.SiteTerm("p", "x", 3.0, lag=ms.Lag("x"))]
    explosive = ms.AutoModel(ms.Gaussian(), GRAPH, terms)
    with pytest.raises(ms.ConvergenceError, match="ran off to infinity"):
        inference.sample(key, explosive, draws=50, sweeps=1)


@pytest.mark.parametrize("share", [0.999, 1.001])
def test_a_long_thin_graph_is_judged_by_its_largest_eigenvalue(share):
    # The eigenvalues of a product of graphs are the sums of theirs.
    days = np.arange(500)[:, None, None] * 4
    in_time = np.column_stack([np.arange(1996), np.arange(4, 2000)])
    pairs = np.concatenate([(small_binary.PAIRS + days).reshape(-1, 2), in_time])
    shuffled = np.random.default_rng(0).permutation(2000)[pairs]
    largest = np.linalg.eigvalsh(ADJACENCY).max() + 2 * np.cos(np.pi / 501)
    terms = [
        ms.SiteTerm("b", "-x^2", 0.5),
        ms.EdgeTerm("h", ("x", "x"), share / largest),
    ]
    model = ms.AutoModel(ms.Gaussian(), ms.Graph.from_edges(shuffled), terms)
    assert bool(model.integrability()) == (share < 1)


def test_a_fit_does_not_let_a_gaussian_record_grow_without_end():
    terms = [ms.SiteTerm("b", "-x^2"), ms.SiteTerm("p", "x", lag=ms.Lag("x"))]
    growing = 1.02 ** np.arange(100)[:, None] * np.random.default_rng(0).normal(
        5, 0.1, (100, 4)
    )
    fitted = inference.fit(ms.AutoModel(ms.Gaussian(), GRAPH, terms), growing)
    assert 0.99 < fitted.params["p"] / (2 * fitted.params["b"]) < 1
    assert "p" in fitted.constrained


def test_gaps_are_drawn_forward_through_a_record(key):
    record = np.array([STATES[15], [np.nan] * 4, [np.nan] * 4])
    filled = inference.impute(key, MODEL, record, draws=4000, sweeps=30)
    expected = [TRANSITIONS[15], TRANSITIONS[15] @ TRANSITIONS] @ STATES
    small_binary.assert_shares(filled[:, 1:], expected)


def test_a_gauge_that_is_long_out_of_order_leaves_the_fit_unbiased(record):
    x = record.copy()
    x[200:800, 2] = np.nan
    fitted = inference.fit(MODEL, x, engine=inference.MaximumLikelihood(), max_steps=90)
    for name, value in MODEL.params.items():
        assert abs(fitted.params[name] - value) < 3 * fitted.stderr[name]


def test_a_prediction_remembers_the_past_throughout_a_gap():
    terms = [ms.SiteTerm("b", "-x^2", 0.5), ms.SiteTerm("r", "x", 0.9, lag=ms.Lag("x"))]
    model = ms.AutoModel(ms.Gaussian(), GRAPH, terms)
    x = np.zeros((20, 4))
    x[10] = 10
    x[11:14] = np.nan
    means = inference.predict(model, x, draws=400).mean[11:14].mean(axis=1)
    standard_error = np.sqrt(2 / (400 * 4))
    assert means == pytest.approx([9, 8.1, 7.29], abs=4 * standard_error)


@pytest.mark.parametrize("rows", [[0, 1, 3, 4], [0, 2, 1, 3], [3, 2, 1, 0]])
def test_dates_must_follow_one_another(record, rows):
    dated = pd.DataFrame(record[:5], pd.date_range("2000", periods=5, freq="MS"))
    assert MODEL.given_past(dated).replicates == (5,)
    with pytest.raises(ms.DataError, match="evenly spaced"):
        inference.fit(MODEL, dated.iloc[rows])


def test_a_forecast_refuses_the_covariates_of_the_past(key, record):
    dates = pd.date_range("2000", periods=5)
    table = pd.DataFrame({"warmth": np.arange(5.0)}, dates)
    terms = ms.covariate_terms(table, "x", GRAPH, per="replicate")
    model = MODEL.replace(terms=[*MODEL.terms, *terms]).with_params({"x:warmth": 1})
    with pytest.raises(ms.DataError, match="in the past"):
        inference.forecast(key, model, pd.DataFrame(record[:5], dates))
