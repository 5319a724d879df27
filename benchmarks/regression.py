"""Centred models, and a daily rain generator, on real data."""

import jax
import numpy as np
import pandas as pd
from timing import first_and_warm, seconds

import mixedstate as ms
from mixedstate import inference

# By exact likelihood: the mean, the couplings along rows and columns, and the variance.
WHEAT = (3.935, 0.1139, 0.3641, 0.1208)
# The first year of each decade that is fitted, and which ten of its most complete
# gauges.
RECORDS = ((1978, 0), (1958, 1), (1968, 2), (1988, 3), (1988, 0))


def wheat(data):
    """The conditional autoregression of Mercer and Hall's wheat yields."""
    grain = np.load(data / "reference" / "wheat.npz")["grain"]
    terms = [
        ms.SiteTerm("b", "-x^2"),
        ms.SiteTerm("c", "x"),
        ms.EdgeTerm("rows", ("x", "x"), offsets=[(0, 1)]),
        ms.EdgeTerm("columns", ("x", "x"), offsets=[(1, 0)]),
    ]
    model = ms.AutoModel(ms.Gaussian(), ms.Lattice.within(1), terms, centred=True)
    estimates = {"exact likelihood": WHEAT}
    for engine in (inference.MaximumLikelihood(), inference.PseudoLikelihood()):
        p = inference.fit(model, grain, engine=engine).params
        natural = np.array([p["c"], p["rows"], p["columns"], 1])
        estimates[type(engine).__name__] = natural / (2 * p["b"])
    for name, values in estimates.items():
        headings = ("mean", "rows", "columns", "variance")
        yield {"fit": name} | {h: f"{v:.4f}" for h, v in zip(headings, values)}


def decades(data, year, rank):
    """Ten gauges over ten years, and over the next ten."""
    archive = np.load(data / "fields" / "gauges_trentino.npz")
    rain = pd.DataFrame(archive["rain"], archive["date"], archive["station"])
    both = rain.loc[str(year) : str(year + 19)]
    by_gaps = both.isna().mean().sort_values(kind="stable").index
    both = both[by_gaps[10 * rank : 10 * rank + 10]]
    return both.loc[: str(year + 9)], both.loc[str(year + 10) :]


def seasons(days):
    angle = 2 * np.pi * days.day_of_year / 365.25
    return pd.DataFrame({"cos": np.cos(angle), "sin": np.sin(angle)}, days)


def generator_of(rain):
    """The model of the tutorial."""
    graph = ms.Graph.complete(rain.columns)
    family = ms.MixedState(ms.Transformed(ms.PositiveGaussian(), ms.Sqrt()))
    terms = [ms.SiteTerm(u, u, shared=False) for u in family.names]
    terms += ms.covariate_terms(seasons(rain.index), ["s", "x"], graph, per="replicate")
    terms += [
        ms.EdgeTerm("wet together", ("s", "s")),
        ms.EdgeTerm("heavy together", ("x", "x"), shared=False),
        ms.EdgeTerm("wet beside heavy", {("s", "x"): 1, ("x", "s"): 1}),
        ms.SiteTerm("wet after wet", "s", lag=ms.Lag("s")),
        ms.SiteTerm("wet after wet nearby", "s", lag=ms.Lag("s", neighbours=True)),
        ms.SiteTerm("wet after heavy nearby", "s", lag=ms.Lag("x", neighbours=True)),
        ms.SiteTerm("heavy after heavy", "x", lag=ms.Lag("x")),
        ms.SiteTerm("heavy after wet nearby", "x", lag=ms.Lag("s", neighbours=True)),
    ]
    return ms.AutoModel(family, graph, terms)


def successive_days(rain):
    """Whether each gauge was wet on one day and on the next, and if both were read."""
    seen = ~np.isnan(rain)
    return rain[:-1] > 0, rain[1:] > 0, seen[:-1] & seen[1:]


def climate(rain):
    today, tomorrow, seen = successive_days(rain)
    correlations = pd.DataFrame(rain).corr().to_numpy()
    return {
        "wet share": np.mean(rain[~np.isnan(rain)] > 0),
        "mean": np.nanmean(rain),
        "correlation": correlations[np.triu_indices_from(correlations, 1)].mean(),
        "wet spell": 1 / np.mean(~tomorrow[seen & today]),
        "dry spell": 1 / np.mean(tomorrow[seen & ~today]),
        "99%": np.nanquantile(rain, 0.99),
    }


def markov_chain(train, test):
    """Each gauge's chance of rain, from its own state the day before."""
    today, tomorrow, seen = successive_days(train)
    after_wet = np.mean(tomorrow, axis=0, where=seen & today)
    after_dry = np.mean(tomorrow, axis=0, where=seen & ~today)
    return np.where(test[:-1] > 0, after_wet, after_dry)


def generator(data):
    """Ten simulated years against the ten fitted, and forecasts of the next ten.

    The wet share is a difference, and the other errors are percentages.
    """
    for number, (year, rank) in enumerate(RECORDS):
        train, test = decades(data, year, rank)
        model = generator_of(train)
        fitted = inference.fit(model, train, engine=inference.MaximumLikelihood())
        drawn = np.asarray(fitted.simulate(jax.random.key(number)), float)
        real = climate(train.to_numpy())
        simulated = climate(np.where(train.isna(), np.nan, drawn))
        errors = {name: 100 * (simulated[name] / real[name] - 1) for name in real}
        errors["wet share"] = simulated["wet share"] - real["wet share"]

        later = fitted.model.with_covariates(seasons(test.index)).given_past(test)
        forecasts = {
            "Brier": 1 - inference.predict(later).atom[1:],
            "Markov chain": markov_chain(train.to_numpy(), test.to_numpy()),
        }
        _, wet, seen = successive_days(test.to_numpy())
        scores = {
            n: f"{np.mean((p - wet)[seen] ** 2):.4f}" for n, p in forecasts.items()
        }
        missing = f"{train.isna().to_numpy().mean():.0%}"
        yield {"from": year, "gauges": rank, "missing": missing} | errors | scores


def speed(data):
    """Seconds for the 86 parameters of the generator, on 10 gauges over 10 years."""
    train, _ = decades(data, *RECORDS[0])
    model = generator_of(train)
    first, warm = first_and_warm(lambda: inference.fit(model, train))
    yield {"call": "fit", "first": first, "warm": warm}
    engine = inference.MaximumLikelihood()
    fits = []
    first = seconds(lambda: fits.append(inference.fit(model, train, engine=engine)))
    yield {"call": "fit by MaximumLikelihood", "first": first, "warm": None}
    key = jax.random.key(0)
    calls = {
        "simulate": lambda: fits[0].simulate(key),
        "predict": lambda: inference.predict(fits[0].model.given_past(train)).mean,
        "residuals": lambda: inference.residuals(key, fits[0].model, train),
    }
    for name, call in calls.items():
        first, warm = first_and_warm(call)
        yield {"call": name, "first": first, "warm": warm}
