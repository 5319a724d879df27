"""The speed of fitting, and of the other verbs."""

from functools import partial

import jax
import numpy as np
from baselines import scipy_fit
from subjects import KEY, ROWS, STEAM
from threadpoolctl import threadpool_limits
from timing import first_and_warm, seconds, warm

from mixedstate import inference, models
from mixedstate.models import motion_texture

TEMPLATE = models.MotionTexture()
# The terms, in the order of the SciPy baseline's parameters.
BASELINE_ORDER = (
    *("a", "d_H", "d_V", "d_D", "d_AD"),
    *("c", "h_H", "h_V", "h_D", "h_AD"),
    "b",
)


def steam_field(shape):
    return np.array(inference.sample(KEY, STEAM, shape, sweeps=200))


def fit():
    """Milliseconds to fit the Steam texture; only ours includes standard errors.

    SciPy's L-BFGS-B has analytic gradients, and is timed with BLAS on one thread and
    on all.
    """

    def run_ours(x):
        # An eager fit is complete when it returns, so there is nothing to wait for.
        inference.fit(TEMPLATE, x)

    for rows, cols in ((144, 180), (720, 1280)):
        x = steam_field((rows, cols))
        first, ours = first_and_warm(partial(run_ours, x))
        run_scipy = partial(scipy_fit.fit, x)
        with threadpool_limits(1):
            one_thread = warm(run_scipy)
        all_threads = warm(run_scipy)
        yield {
            "size": f"{rows}×{cols}",
            "first": 1e3 * first,
            "ours": 1e3 * ours,
            "SciPy, one thread": 1e3 * one_thread,
            "SciPy, default": 1e3 * all_threads,
            "× the faster": min(one_thread, all_threads) / ours,
        }


def square_crops(field, side):
    """The field cut into squares that do not overlap, along a new first axis."""
    rows, cols = field.shape
    blocks = field.reshape(rows // side, side, cols // side, side)
    return blocks.swapaxes(1, 2).reshape(-1, side, side)


def batch():
    """Milliseconds for 256 fits of 32×32 crops of Steam, under `jit` and `vmap`.

    Only ours includes standard errors. SciPy's L-BFGS-B fits the crops in turn, with
    BLAS on one thread. The gap is the median over the crops of the largest difference
    between the two estimates, in standard errors.
    """
    crops = square_crops(steam_field((512, 512)), side=32)
    # The whole fit is returned, so that XLA cannot drop the standard errors as unused.
    fit_each = jax.jit(jax.vmap(partial(inference.fit, TEMPLATE)))

    def run_scipy():
        return [scipy_fit.fit(crop) for crop in crops]

    first, ours = first_and_warm(partial(fit_each, crops))
    with threadpool_limits(1):
        theirs = warm(run_scipy)
        their_estimates = np.array(run_scipy())

    fits = fit_each(crops)
    estimates = np.column_stack([fits.params[name] for name in BASELINE_ORDER])
    stderr = np.column_stack([fits.stderr[name] for name in BASELINE_ORDER])
    gaps = np.abs(estimates - their_estimates) / stderr
    yield {
        "first": 1e3 * first,
        "ours": 1e3 * ours,
        "SciPy, one thread": 1e3 * theirs,
        "×": theirs / ours,
        "converged": int(fits.converged.sum()),
        "gap": np.median(gaps.max(axis=1)),
    }


def verb_calls(shape, rng):
    """Each verb that is timed, as a call without arguments on a field of this shape."""
    x = steam_field(shape)
    with_gaps = np.where(rng.random(shape) < 0.2, np.nan, x)
    potts = models.Potts(rng.normal(size=(*shape, 4)), 0.5)
    back_tree = models.MotionTexture(*ROWS["Back tree"])

    sample = partial(inference.sample, KEY, STEAM, shape)
    impute = partial(inference.impute, KEY, STEAM, with_gaps)
    refit = partial(inference.fit, STEAM, x)
    log_z = partial(inference.log_partition, STEAM, shape)
    marginals = partial(inference.marginals, STEAM, shape)
    mode = partial(inference.mode, potts)
    tempering = inference.ParallelTempering()
    return {
        "sample until converged": sample,
        "impute a fifth, 10 draws": partial(impute, draws=10),
        "fit with a fifth missing": partial(inference.fit, TEMPLATE, with_gaps),
        "fit, block likelihood": partial(refit, engine=inference.BlockLikelihood()),
        "fit, maximum likelihood": partial(refit, engine=inference.MaximumLikelihood()),
        "log Z": log_z,
        "log Z, clamped site": partial(log_z, engine=inference.ClampedSite()),
        "divergence": partial(inference.divergence, KEY, STEAM, back_tree, shape),
        "tempering, 100 sweeps": partial(sample, sweeps=100, engine=tempering),
        "mean field": partial(marginals, engine=inference.MeanField()),
        "ICM, 4 labels": partial(mode, engine=inference.ICM()),
        "annealing, 4 labels": partial(mode, engine=inference.Annealing()),
    }


def verbs():
    """Seconds for the first and for a later call.

    The baseline is the last column: a later call takes as long as that many Gibbs
    sweeps.
    """
    rng = np.random.default_rng(0)
    n_sweeps = 1000
    for side in (32, 100, 316):
        shape = (side, side)
        calls = verb_calls(shape, rng)
        run_sweeps = partial(inference.sample, KEY, STEAM, shape, sweeps=n_sweeps)
        one_sweep = warm(run_sweeps, budget=0.5) / n_sweeps
        for name, call in calls.items():
            first, later = first_and_warm(call, budget=0.3)
            yield {
                "verb": name,
                "side": side,
                "first": first,
                "warm": later,
                "sweeps": later / one_sweep,
            }


def sizes():
    """200 clips of 20 frames, fitted in one process.

    Each has another size, from 100×140 to 299×339.
    """
    compile_times = []

    def record(event, duration, **_):
        if "backend_compile" in event or "to_mlir" in event:
            compile_times.append(duration)

    jax.monitoring.register_event_duration_secs_listener(record)
    source = motion_texture.render("waves", 20, (300, 340))
    total = 0.0
    for rows in range(100, 300):
        clip = source[:, :rows, : rows + 40]
        total += seconds(partial(motion_texture.fit_clip, clip))
    compiling = sum(compile_times)
    yield {"seconds": total, "compiling": compiling, "share": compiling / total}
