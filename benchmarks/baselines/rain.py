"""Kriging for radar, and a hurdle regression for gauges."""

import numpy as np
from scipy import linalg, optimize, spatial, special
from sklearn.linear_model import LogisticRegression, Ridge


class Kriging:
    """Ordinary kriging of √rain.

    The Matérn covariance and its nugget are fitted by maximum likelihood.
    """

    def __init__(self, tiles):
        side = tiles.shape[1]
        points = np.indices((side, side)).reshape(2, -1).T
        distances = spatial.distance.cdist(points, points)
        # The Bessel function is slow, so it is evaluated once for each distance.
        self.lags, lag_index = np.unique(distances, return_inverse=True)
        self.lag_index = lag_index.reshape(distances.shape)
        roots = np.sqrt(tiles.reshape(len(tiles), -1)).T
        centred = roots - roots.mean()

        def profile(log_parameters):
            """The deviance per site at the best variance, and that variance."""
            correlation = self.correlation(np.exp(log_parameters))
            lower = linalg.cholesky(correlation, lower=True)
            whitened = linalg.solve_triangular(lower, centred, lower=True)
            variance = np.mean(whitened**2)
            return np.log(variance) + 2 * np.log(lower.diagonal()).mean(), variance

        def deviance(log_parameters):
            value, _ = profile(log_parameters)
            return value

        # The parameters are the smoothness, the length and the nugget.
        start = np.log([1, 10, 0.01])
        bounds = np.log([(0.2, 4), (1, 200), (1e-6, 1)])
        best = optimize.minimize(deviance, start, method="L-BFGS-B", bounds=bounds).x
        _, variance = profile(best)
        self.covariance = variance * self.correlation(np.exp(best))

    def correlation(self, parameters):
        """The Matérn correlation of a tile's pixels, plus the nugget."""
        smoothness, length, nugget = parameters
        r = np.maximum(np.sqrt(2 * smoothness) * self.lags / length, 1e-9)
        constant = 2 ** (1 - smoothness) / special.gamma(smoothness)
        by_lag = constant * r**smoothness * special.kv(smoothness, r)
        return by_lag[self.lag_index] + nugget * np.eye(len(self.lag_index))

    def fill(self, tiles, hidden, draws, rng):
        """Draws with axes (draw, tile, hidden site)."""
        hidden = hidden.ravel()
        seen = ~hidden
        # A large constant gives each tile a mean of its own, with a vague prior.
        covariance = self.covariance + 100 * self.covariance[0, 0]
        among_seen = covariance[seen][:, seen]
        between = covariance[seen][:, hidden]
        among_hidden = covariance[hidden][:, hidden]

        weights = linalg.solve(among_seen, between, assume_a="pos")
        factor = linalg.cholesky(among_hidden - between.T @ weights)
        mean = np.sqrt(tiles.reshape(len(tiles), -1)[:, seen]) @ weights
        roots = mean + rng.standard_normal((draws, *mean.shape)) @ factor
        return np.maximum(roots, 0) ** 2


def fill_with_daily_mean(values):
    """Replace each NaN in an array of (days, stations) by that day's mean, or by 0."""
    totals = np.nansum(values, axis=1, keepdims=True)
    counts = np.isfinite(values).sum(axis=1, keepdims=True)
    return np.where(np.isnan(values), totals / np.maximum(counts, 1), values)


def features(rain):
    """Each station's wetness and √amount."""
    wetness = np.where(np.isnan(rain), np.nan, rain > 0)
    roots = np.sqrt(rain)
    return np.hstack([fill_with_daily_mean(wetness), fill_with_daily_mean(roots)])


def hurdle(train, test, station, predictors, draws, rng):
    """Draws for one station, from the features of the stations `predictors`.

    A logistic regression gives the chance of rain, and a linear one its √amount.
    """
    x = features(train[:, predictors])
    y = np.sqrt(train[:, station])
    wet = y > 0
    occurrence = LogisticRegression(max_iter=2000).fit(x, wet)
    amount = Ridge().fit(x[wet], y[wet])
    residual_sd = np.std(y[wet] - amount.predict(x[wet]))

    x_test = features(test[:, predictors])
    chance = occurrence.predict_proba(x_test)[:, 1]
    noise = rng.standard_normal((draws, len(x_test)))
    roots = amount.predict(x_test) + residual_sd * noise
    is_wet = rng.random(roots.shape) < chance
    return np.where(is_wet, np.maximum(roots, 0) ** 2, 0)
