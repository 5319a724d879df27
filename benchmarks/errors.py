"""Whether standard errors hold on real data, where the model is only roughly true."""

import numpy as np
from realism import central
from scipy import ndimage

import mixedstate as ms
from mixedstate import inference, io, models
from mixedstate.models import motion_texture

CLIPS = (
    "natural/events/steady_*",
    "video/dyntex/seawave.avi",
    "video/dyntex/straw.avi",
    "video/pond/*.avi",
    "video/other/canal_*",
    "video/other/fire.avi",
)
KINDS = ("robust", "model")


def scatter_over_error(pieces, errors):
    """For each parameter that moves, its scatter between pieces over its mean error."""
    fits = [inference.fit(models.MotionTexture(), x, errors=errors) for x in pieces]
    scatter = np.std([list(fit.params.values()) for fit in fits], axis=0, ddof=1)
    stated = np.mean([list(fit.stderr.values()) for fit in fits], axis=0)
    return (scatter / stated)[scatter > 0]


def clips(data):
    """Scatter between the eighths of up to 256 pairs, over the stated error."""
    for path in (path for pattern in CLIPS for path in sorted(data.glob(pattern))):
        maps = motion_texture.normal_flow(io.read_frames(path, stop=257))
        pieces = np.array_split(central(maps[maps.any((1, 2))], 256), 8)
        row = {"clip": path.stem}
        for errors in KINDS:
            ratios = scatter_over_error(pieces, errors)
            row[f"{errors}, median"] = np.median(ratios)
            row[f"{errors}, largest"] = ratios.max()
        yield row


def covariate(data):
    """Of 100 unrelated smooth covariates on radar, how many are significant at 5%."""
    rng = np.random.default_rng(1)
    plain = models.Rainfall(ms.Lattice.within(1.5))
    for name in ("radar_knmi", "radar_bom"):
        rain = central(np.load(data / "fields" / f"{name}.npz")["rain"], 128)
        for n_frames in (1, 4):
            significant = dict.fromkeys(KINDS, 0)
            for _ in range(100):
                x = rain[rng.integers(16) + 2 * np.arange(n_frames)]
                smooth = ndimage.gaussian_filter(rng.normal(size=(128, 128)), 12)
                terms = [*plain.terms, ms.SiteTerm("w", "s", weight=smooth)]
                model = ms.AutoModel(plain.family, plain.graph, terms)
                for errors in KINDS:
                    fitted = inference.fit(model, x, errors=errors)
                    z = fitted.params["w"] / fitted.stderr["w"]
                    significant[errors] += abs(z) > 1.96
            yield {"data": name, "frames": n_frames, **significant}
