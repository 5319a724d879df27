"""Covariates that vary by replicate, and covariates from tables."""

import jax
import numpy as np
import pandas as pd
import pytest
import small_binary
import statsmodels.formula.api as smf
from scipy import optimize, special, stats
from small_binary import GRAPH

import mixedstate as ms
from mixedstate import inference, io


def seasonal(season):
    terms = [
        ms.SiteTerm("a", "x", -1.0),
        ms.SiteTerm("season", "x", 1.2, weight=np.reshape(season, (-1, 1))),
        ms.EdgeTerm("d", ("x", "x"), 0.9),
    ]
    return ms.AutoModel(ms.Bernoulli(), GRAPH, terms)


@pytest.fixture(scope="module")
def record():
    rng = np.random.default_rng(0)
    season = rng.normal(size=(600, 1))
    return season, small_binary.draw(rng, -1 + 1.2 * season, 0.9)


@pytest.fixture(scope="module")
def clinics():
    rng = np.random.default_rng(1)
    table = pd.DataFrame(
        {
            "dose": rng.normal(50, 3, 80),
            "ward": rng.choice(["b", "a", "c"], 80),
            "patients": rng.uniform(5, 20, 80),
        }
    )
    rate = np.exp(0.1 * (table.dose - 50) + 0.5 * (table.ward == "c") - 2)
    counts = rng.poisson((rate * table.patients).to_numpy()[:, None], (80, 4))
    exposure = np.log(table.patients.to_numpy())[:, None]
    terms = [
        ms.SiteTerm("rate", "x"),
        ms.SiteTerm("exposure", "x", 1.0, fixed=True, weight=exposure),
        *ms.covariate_terms(table[["dose", "ward"]], "x", GRAPH, per="replicate"),
    ]
    fitted = inference.fit(
        ms.AutoModel(ms.Poisson(), GRAPH, terms), counts, errors="model"
    )
    long = table.loc[table.index.repeat(4)].assign(count=counts.ravel())
    twin = smf.poisson("count ~ dose + ward", long, exposure=long.patients).fit(disp=0)
    return fitted, twin, long


def test_a_table_of_replicates_with_an_exposure_fits_as_statsmodels_does(clinics):
    fitted, twin, _ = clinics
    names = {
        "rate": "Intercept",
        "x:dose": "dose",
        "x:ward[b]": "ward[T.b]",
        "x:ward[c]": "ward[T.c]",
    }
    frame = fitted.to_dataframe().loc[list(names)]
    theirs = list(names.values())
    np.testing.assert_allclose(frame["estimate"], twin.params[theirs], rtol=1e-3)
    np.testing.assert_allclose(frame["std. error"], twin.bse[theirs], rtol=5e-3)


def test_a_new_table_keeps_the_categories_of_the_fit(clinics, tmp_path):
    fitted, twin, _ = clinics
    io.save(tmp_path / "m.json", fitted)
    new = pd.DataFrame({"ward": ["c", "b"], "dose": [48.0, 53.0], "notes": ["", ""]})
    patients = np.array([10.0, 3.0])
    model = io.load(tmp_path / "m.json")
    model = model.with_covariates(new, exposure=np.log(patients)[:, None])
    expected = twin.predict(new, exposure=patients)
    np.testing.assert_allclose(inference.predict(model).mean[:, 0], expected, rtol=1e-3)
    with pytest.raises(ms.DataError, match="holds 'z', but the model knows only 'a'"):
        model.with_covariates(new.assign(ward=["z", "a"]))
    with pytest.raises(ms.ModelError, match="differ in their replicates"):
        fitted.model.with_covariates(new)
    with pytest.raises(ms.ModelError, match="no covariate 'doze'"):
        model.with_covariates(doze=[1.0])


def test_effects_are_the_average_changes_in_the_mean(clinics):
    fitted, twin, long = clinics
    effects = fitted.effects().to_dataframe()

    def mean_with(**columns):
        return twin.predict(long.assign(**columns), exposure=long.patients).mean()

    half = long.dose.std(ddof=0) / 2
    of_dose = mean_with(dose=long.dose + half) - mean_with(dose=long.dose - half)
    of_ward = mean_with(ward="c") - mean_with(ward="a")
    assert effects.loc["dose", "mean"] == pytest.approx(of_dose, rel=2e-3)
    assert effects.loc["ward[c]", "mean"] == pytest.approx(of_ward, rel=2e-3)
    relative = twin.bse["dose"] / twin.params["dose"]
    assert effects.loc["dose", "± mean"] == pytest.approx(relative * of_dose, rel=0.05)
    assert "ward[c], 0 to 1: mean +" in repr(fitted)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        ([1.0, np.nan, 2.0, 3.0], "no value in the rows 1"),
        (["a", None, "b", "b"], "no value in the rows 1"),
        (["a"] * 4, "one category"),
        (pd.date_range("2000", periods=4), "holds times"),
    ],
)
def test_a_column_that_cannot_be_a_covariate_is_named(column, message):
    with pytest.raises(ms.DataError, match=f"'z'.*{message}"):
        ms.covariate_terms(pd.DataFrame({"z": column}), "x", GRAPH)


def test_maximum_likelihood_matches_enumeration(record):
    season, x = record

    def loss(p):
        return -small_binary.log_likelihood(x, p[0] + p[1] * season, p[2])

    exact = optimize.minimize(loss, np.zeros(3)).x
    engine = inference.MaximumLikelihood()
    fitted = inference.fit(seasonal(season), x, engine=engine, max_steps=90)
    for name, value in zip(fitted.params, exact):
        assert abs(fitted.params[name] - value) < 0.4 * fitted.stderr[name]


def test_every_route_gives_one_pseudo_likelihood_estimate(record):
    season, x = record
    model = seasonal(season)
    long = pd.DataFrame(
        {
            "x": x.ravel(),
            "season": season.repeat(4),
            "near": (x @ small_binary.ADJACENCY).ravel(),
            "site": np.tile(list("abcd"), len(x)),
        }
    )
    expected = smf.logit("x ~ season + near", long).fit(disp=0).params
    function = inference.fit(model.with_params, x, init=model.params)
    for fitted in (inference.fit(model, x), function):
        found = [fitted.params[name] for name in ("a", "season", "d")]
        np.testing.assert_allclose(found, expected, rtol=2e-3)

    terms = [ms.SiteTerm("a", "x", shared=False), *model.terms[1:]]
    by_site = inference.fit(model.replace(terms=terms), x)
    expected = smf.logit("x ~ 0 + site + season + near", long).fit(disp=0).params
    np.testing.assert_allclose(by_site.params["a"], expected[:4], rtol=2e-3)
    assert by_site.params["season"] == pytest.approx(expected["season"], rel=2e-3)


@pytest.mark.parametrize("count", [2, 20], ids=["one by one", "as a batch"])
def test_each_replicate_is_drawn_with_its_own_covariates(key, count):
    season = np.linspace(-1, 1, count)[:, None]
    fields = inference.sample(key, seasonal(season), chains=1500)
    assert fields.shape == (1500, count, 4)
    small_binary.assert_shares(fields, small_binary.marginals(-1 + 1.2 * season, 0.9))


def test_covariates_broadcast_over_a_lattice_and_under_jit(key):
    by_row = np.array([-1.0, 0.0, 1.0])[:, None]
    by_day = np.array([0.0, 2.0])[:, None, None]
    terms = [
        ms.SiteTerm("row", "x", 1.0, weight=by_row),
        ms.SiteTerm("day", "x", -1.0, weight=by_day),
    ]
    model = ms.AutoModel(ms.Bernoulli(), ms.Lattice.within(1), terms)
    draw = jax.jit(
        lambda key: inference.sample(key, model, (3, 5), sweeps=1, chains=900)
    )
    small_binary.assert_shares(draw(key), special.expit(by_row - by_day))


def test_gaps_are_filled_and_predicted_with_their_own_covariates(key):
    season = np.array([[-1.0], [1.0]])
    x = np.array([[np.nan, np.nan, 1, 0]] * 2)
    allowed = (small_binary.STATES[:, 2:] == [1, 0]).all(1)
    logits = small_binary.log_probabilities(-1 + 1.2 * season, 0.9)[:, allowed]
    expected = special.softmax(logits, axis=1) @ small_binary.STATES[allowed, :2]
    filled = inference.impute(key, seasonal(season), x, draws=2000)
    small_binary.assert_shares(filled[..., :2], expected)
    predicted = inference.predict(seasonal(season), x)
    assert np.all(abs(predicted.mean[:, :2] - expected) < 4 * predicted.stderr[:, :2])


def test_a_fit_simulates_other_covariates_without_being_held_to_its_own(key, record):
    fitted = inference.fit(seasonal(record[0]), record[1])
    p = fitted.params
    fields = fitted.simulate(key, covariates={"season": np.full((2000, 1), -1.5)})
    expected = small_binary.marginals(np.array([p["a"] - 1.5 * p["season"]]), p["d"])
    assert stats.ttest_1samp(fields.mean(1), expected.mean()).pvalue > 1e-4


def test_a_fit_that_would_drift_is_shifted_to_its_data(key, record):
    season, x = record
    too_dry = seasonal(season).with_params(a=-2.0)
    target = ms.Target(np.array([x.mean()]))
    fields = inference.simulate(key, too_dry, target=target, chains=8)
    assert small_binary.marginals(-2 + 1.2 * season, 0.9).mean() < x.mean() - 0.2
    assert fields.mean() == pytest.approx(x.mean(), abs=0.02)


def test_the_worst_replicate_decides_integrability():
    terms = [
        ms.SiteTerm("b", "-x^2", 1.0),
        ms.SiteTerm("slope", "-x^2", 0.5, weight=[[0.0], [-1.0], [3.0]]),
        ms.EdgeTerm("h", ("x", "x")),
    ]
    model = ms.AutoModel(ms.Gaussian(), GRAPH, terms)
    edge = 2 * 0.5 / np.linalg.eigvalsh(small_binary.ADJACENCY).max()
    assert model.with_params(h=0.99 * edge).integrability()
    assert not model.with_params(h=1.01 * edge).integrability()


def test_replicates_that_do_not_match_are_refused(record):
    season, x = record
    with pytest.raises(ms.DataError, match=r"replicates of shape \(600,\)"):
        inference.fit(seasonal(season), x[:-1])
    with pytest.raises(ms.ModelError, match=r"one per replicate \(replicates, 1\)"):
        ms.AutoModel(
            ms.Bernoulli(), GRAPH, [ms.SiteTerm("t", "x", weight=season[:, 0])]
        )
    with pytest.raises(ms.ModelError, match="marginals needs the law of one field"):
        inference.marginals(seasonal(season))


@pytest.mark.parametrize("where", ["lattice", "fit"])
def test_effects_leave_out_masked_sites(where):
    rng = np.random.default_rng(0)
    land = np.arange(900).reshape(30, 30) >= 300
    z = np.where(land, rng.normal(size=land.shape), -9999)
    x = np.where(land, 2 * z + rng.normal(size=land.shape), 0)
    terms = [ms.SiteTerm("b", "-x^2"), ms.SiteTerm("z", "x", weight=z)]
    lattice = ms.Lattice([(0, 1)], mask=land if where == "lattice" else None)
    model = ms.AutoModel(ms.Gaussian(), lattice, terms)
    effects = inference.fit(model, x, mask=land if where == "fit" else None).effects()
    slope = z[land] @ x[land] / (z[land] @ z[land])
    assert effects.changes[0, 1] == pytest.approx(slope * z[land].std(), rel=1e-3)


def test_a_misspelt_column_is_refused():
    graph = ms.Graph.complete(2)
    terms = ms.covariate_terms({"age": [1, 2], "size": [3, 5]}, "x", graph)
    model = ms.AutoModel(ms.Bernoulli(), graph, terms)
    assert model.with_covariates({"age": [7, 8]}).terms[0].weight.tolist() == [7, 8]
    with pytest.raises(ms.DataError, match="lacks 'size'"):
        model.with_covariates({"age": [7, 8], "Size": [1, 2]})


def test_the_bootstrap_of_a_few_sites_resamples_replicates(key):
    rng = np.random.default_rng(0)
    warmth = rng.normal(size=(180, 1))
    x = rng.random((180, 2)) < 1 / (1 + np.exp(-warmth))
    terms = [ms.SiteTerm("warmth", "x", weight=warmth)]
    model = ms.AutoModel(ms.Bernoulli(), ms.Graph.complete(2), terms)
    estimates = inference.bootstrap(key, model, x, samples=10).samples["warmth"]
    assert len(np.unique(estimates.round(5))) == 10
