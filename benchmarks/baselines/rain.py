"""Kriging for radar, and a hurdle regression for gauges."""

import numpy as np
from scipy import linalg, optimize, spatial, special
from sklearn.linear_model import LogisticRegression, Ridge


class Kriging:
    """Ordinary kriging of √rain. The Matérn covariance and its nugget are fitted by maximum likelihood."""

    def __init__(self, tiles):
        side = tiles.shape[1]
        points = np.indices((side, side)).reshape(2, -1).T
        self.lags, index = np.unique(
            spatial.distance.cdist(points, points), return_inverse=True
        )
        self.index = index.reshape(len(points), -1)
        roots = np.sqrt(tiles.reshape(len(tiles), -1)).T
        roots = roots - roots.mean()

        def profile(logs):
            lower = linalg.cholesky(self.correlation(np.exp(logs)), lower=True)
            variance = np.mean(linalg.solve_triangular(lower, roots, lower=True) ** 2)
            return np.log(variance) + 2 * np.log(lower.diagonal()).mean(), variance

        bounds = np.log([(0.2, 4), (1, 200), (1e-6, 1)])
        best = optimize.minimize(
            lambda p: profile(p)[0],
            np.log([1, 10, 0.01]),
            method="L-BFGS-B",
            bounds=bounds,
        ).x
        self.covariance = profile(best)[1] * self.correlation(np.exp(best))

    def correlation(self, parameters):
        smoothness, length, nugget = parameters
        r = np.maximum(np.sqrt(2 * smoothness) * self.lags / length, 1e-9)
        values = (
            2 ** (1 - smoothness)
            / special.gamma(smoothness)
            * r**smoothness
            * special.kv(smoothness, r)
        )
        return values[self.index] + nugget * np.eye(len(self.index))

    def fill(self, tiles, hidden, draws, rng):
        """Draws with axes (draw, tile, hidden site)."""
        hidden = hidden.ravel()
        c = self.covariance + 100 * self.covariance[0, 0]  # a vague mean for each tile
        weights = linalg.solve(
            c[~hidden][:, ~hidden], c[~hidden][:, hidden], assume_a="pos"
        )
        spread = linalg.cholesky(c[hidden][:, hidden] - c[hidden][:, ~hidden] @ weights)
        mean = np.sqrt(tiles.reshape(len(tiles), -1)[:, ~hidden]) @ weights
        return (
            np.maximum(mean + rng.standard_normal((draws, *mean.shape)) @ spread, 0)
            ** 2
        )


def hurdle(train, test, station, predictors, draws, rng):
    """Draws for one station: a logistic regression for wet, and a linear one for √amount.

    The features are the other stations' wetness and √amount; a gap takes that day's mean over the rest.
    """

    def features(days):
        parts = [
            np.where(np.isnan(days), np.nan, days > 0)[:, predictors],
            np.sqrt(days[:, predictors]),
        ]
        means = [
            np.nansum(p, 1, keepdims=True)
            / np.maximum(np.isfinite(p).sum(1, keepdims=True), 1)
            for p in parts
        ]
        return np.hstack(
            [np.where(np.isnan(p), mean, p) for p, mean in zip(parts, means)]
        )

    train = train[np.isfinite(train[:, station])]
    x, y, new = features(train), np.sqrt(train[:, station]), features(test)
    chance = LogisticRegression(max_iter=2000).fit(x, y > 0).predict_proba(new)[:, 1]
    amount = Ridge().fit(x[y > 0], y[y > 0])
    spread = np.std(y[y > 0] - amount.predict(x[y > 0]))
    roots = amount.predict(new) + spread * rng.standard_normal((draws, len(new)))
    return np.where(rng.random(roots.shape) < chance, np.maximum(roots, 0) ** 2, 0)
