"""The speed of fitting, and of the other verbs."""

import jax
import numpy as np
from baselines import scipy_fit
from subjects import KEY, ROWS, STEAM
from threadpoolctl import threadpool_limits
from timing import first_and_warm, seconds, warm

from mixedstate import inference, models
from mixedstate.models import motion_texture


def fit():
    """Milliseconds to fit the Steam texture; only ours includes standard errors.

    SciPy's L-BFGS-B has analytic gradients, and is timed with BLAS on one thread and on all.
    """
    template = models.MotionTexture()
    for shape in ((144, 180), (720, 1280)):
        x = np.asarray(inference.sample(KEY, STEAM, shape, sweeps=200))
        first, ours = first_and_warm(lambda x=x: inference.fit(template, x).steps)
        with threadpool_limits(1):
            single = warm(lambda x=x: scipy_fit.fit(x))
        threaded = warm(lambda x=x: scipy_fit.fit(x))
        times = {
            "first": first,
            "ours": ours,
            "SciPy, one thread": single,
            "SciPy, default": threaded,
        }
        yield {
            "size": "{}×{}".format(*shape),
            **{name: 1e3 * t for name, t in times.items()},
            "× the faster": min(single, threaded) / ours,
        }


def verbs():
    """Seconds for the first and for a later call. The baseline is the last column: that many Gibbs sweeps."""
    other, rng = models.MotionTexture(*ROWS["Back tree"]), np.random.default_rng(0)
    for side in (32, 100, 316):
        shape = (side, side)
        x = np.array(inference.sample(KEY, STEAM, shape, sweeps=200))
        gaps, potts = (
            np.where(rng.random(shape) < 0.2, np.nan, x),
            models.Potts(rng.normal(size=(*shape, 4)), 0.5),
        )
        sweep = (
            warm(
                lambda shape=shape: inference.sample(KEY, STEAM, shape, sweeps=1000),
                0.5,
            )
            / 1000
        )
        calls = {
            "sample until converged": (inference.sample, KEY, STEAM, shape),
            "impute a fifth, 10 draws": (
                lambda *a: inference.impute(*a, draws=10),
                KEY,
                STEAM,
                gaps,
            ),
            "fit with a fifth missing": (inference.fit, models.MotionTexture(), gaps),
            "fit, block likelihood": (
                lambda *a: inference.fit(*a, engine=inference.BlockLikelihood()),
                STEAM,
                x,
            ),
            "fit, maximum likelihood": (
                lambda *a: inference.fit(*a, engine=inference.MaximumLikelihood()),
                STEAM,
                x,
            ),
            "log Z, clamped site": (inference.log_partition, STEAM, shape),
            "log Z, integration": (
                lambda *a: inference.log_partition(
                    *a, engine=inference.ThermodynamicIntegration()
                ),
                STEAM,
                shape,
            ),
            "divergence": (inference.divergence, KEY, STEAM, other, shape),
            "tempering, 100 sweeps": (
                lambda *a: inference.sample(
                    *a, sweeps=100, engine=inference.ParallelTempering()
                ),
                KEY,
                STEAM,
                shape,
            ),
            "mean field": (
                lambda *a: inference.marginals(*a, engine=inference.MeanField()),
                STEAM,
                shape,
            ),
            "ICM, 4 labels": (
                lambda m: inference.mode(m, engine=inference.ICM()),
                potts,
            ),
            "annealing, 4 labels": (
                lambda m: inference.mode(m, engine=inference.Annealing()),
                potts,
            ),
        }
        for name, (call, *arguments) in calls.items():
            first, later = first_and_warm(
                lambda call=call, arguments=arguments: call(*arguments), 0.3
            )
            yield {
                "verb": name,
                "side": side,
                "first": first,
                "warm": later,
                "sweeps": later / sweep,
            }


def sizes():
    """200 clips of 20 frames, each of another size from 100×140 to 299×339, fitted in one process."""
    spent = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration, **_: spent.append(
            duration * ("backend_compile" in event or "to_mlir" in event)
        )
    )
    source = motion_texture.render("waves", 20, (300, 340))
    total = sum(
        seconds(lambda n=n: motion_texture.fit_clip(source[:, :n, : n + 40]).steps)
        for n in range(100, 300)
    )
    yield {"seconds": total, "compiling": sum(spent), "share": sum(spent) / total}
