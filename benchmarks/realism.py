"""How much simulations from a fit look like its data."""

import itertools

import numpy as np
from subjects import KEY
from timing import first_and_warm, warm

from mixedstate import inference, io, models
from mixedstate.models import motion_texture

LAGS = (1, 2, 4, 8)


def statistics(fields):
    """The share of zeros, quantiles of the rest, and the correlations of 3 features."""
    fields = np.asarray(fields, float)
    sizes = np.abs(fields)
    seen = np.isfinite(fields)
    is_zero = np.where(seen, fields == 0, np.nan)
    quantiles = np.quantile(sizes[sizes > 0], [0.5, 0.9, 0.99])
    by_feature = [correlations(feature) for feature in (fields, sizes, is_zero)]
    return np.nanmean(is_zero), np.log(quantiles), *by_feature


def correlations(fields):
    found = []
    for along_rows, lag in itertools.product((fields, fields.swapaxes(1, 2)), LAGS):
        pairs = np.array(
            [along_rows[..., lag:].ravel(), along_rows[..., :-lag].ravel()]
        )
        found.append(np.corrcoef(pairs[:, np.isfinite(pairs).all(0)])[0, 1])
    return np.array(found)


def score(simulated, real):
    """S: 100 times the mean of five errors, each of whose entries is capped at 1."""
    pairs = zip(statistics(simulated), statistics(real))
    return 100 * np.mean([np.minimum(np.abs(a - b), 1).mean() for a, b in pairs])


def central(fields, side):
    top, left = (np.array(fields.shape[1:]) - side) // 2
    return fields[:, max(top, 0) : top + side, max(left, 0) : left + side]


def clips(data):
    """For each DynTex clip, two alternating stacks of 16 motion maps of 128²."""
    for path in sorted((data / "video" / "dyntex").iterdir()):
        maps = central(motion_texture.normal_flow(io.read_frames(path, stop=33)), 128)
        yield path.stem, maps[::2], maps[1::2]


def radars(data):
    """For each radar, two alternating stacks of 6 crops of 256²."""
    for name in ("radar_knmi", "radar_bom"):
        rain = central(np.load(data / "fields" / f"{name}.npz")["rain"][:12], 256)
        yield name, rain[::2], rain[1::2]


def simulated_like(fitted, fields):
    return fitted.simulate(KEY, fields.shape[1:], chains=len(fields))


def latent(data):
    """S for the latent field, fitted to alternate frames and scored on the others."""
    for name, train, test in itertools.chain(clips(data), radars(data)):
        fitted = inference.fit(models.LatentField(), train)
        yield {
            "data": name,
            "real against real": score(train, test),
            "latent field": score(simulated_like(fitted, test), test),
        }


def textures(data):
    """The same for the two auto-models of motion."""
    likelihood = inference.MaximumLikelihood()
    for name, train, test in clips(data):
        fits = {
            "11 parameters": inference.fit(models.MotionTexture(), train),
            "wide texture": inference.fit(
                models.WideTexture(), train, engine=likelihood
            ),
        }
        scores = {k: score(simulated_like(fit, test), test) for k, fit in fits.items()}
        yield {"data": name, **scores}


def speed(data):
    """Seconds to fit a latent field to such a stack, and to draw one field of 256²."""
    for name, train, _ in (next(clips(data)), next(radars(data))):

        def fit(train=train):
            return inference.fit(models.LatentField(), train)

        first, later = first_and_warm(fit)
        fitted = fit()
        draw = warm(lambda fitted=fitted: fitted.simulate(KEY, (256, 256)))
        yield {"data": name, "first fit": first, "fit": later, "draw, ms": 1e3 * draw}
