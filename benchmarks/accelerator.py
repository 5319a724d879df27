"""The engines on a GPU.

The share of bandwidth is the least traffic that a step needs, against a measured copy.
"""

from functools import partial

import jax
import jax.numpy as jnp
import labels
import numpy as np
from baselines.libraries import thrml_ising
from subjects import KEY, STEAM
from timing import first_and_warm, warm

from mixedstate import inference, models


def copy_rate():
    """Bytes read and written a second."""
    x = jnp.ones(2**28)
    double = jax.jit(lambda x: 2 * x)
    return 2 * x.nbytes / warm(partial(double, x), 0.2)


def gibbs():
    """The Steam texture, in billion site updates a second.

    A sweep reads each site three times and writes it once.
    """
    bytes_per_update = (3 + 1) * 4
    for side, sweeps in ((128, 5000), (512, 5000), (4096, 500), (8192, 200)):
        updates = side**2 * sweeps
        sample = partial(inference.sample, KEY, STEAM, (side, side), sweeps=sweeps)
        rate = updates / warm(sample, 0.3)
        thrml_billions = None
        # THRML builds a Python object for each site, so it runs only the small sizes.
        if side <= 512:
            run = thrml_ising(side)
            thrml_billions = updates / warm(partial(run, KEY, sweeps), 0.3) / 1e9
        yield {
            "side": side,
            "ours": rate / 1e9,
            "THRML": thrml_billions,
            "% of bandwidth": 100 * bytes_per_update * rate / copy_rate(),
        }


def fit():
    """Milliseconds for a fit from a NumPy array.

    The gap is its largest distance from a float64 fit, in standard errors.
    """
    template = models.MotionTexture()

    def fit_steps(x):
        return inference.fit(template, x).steps

    for rows, cols in ((720, 1280), (4096, 4096)):
        x = np.asarray(inference.sample(KEY, STEAM, (rows, cols), sweeps=200))
        with jax.default_matmul_precision("bfloat16"):
            coarse = inference.fit(template, x)
        float64 = inference.PseudoLikelihood(dtype="float64")
        exact = inference.fit(template, x, engine=float64)
        gaps = [
            abs(coarse.params[name] - exact.params[name]) / exact.stderr[name]
            for name in exact.params
        ]
        yield {
            "size": f"{rows}×{cols}",
            "ours": 1e3 * warm(partial(fit_steps, x), 0.5),
            "gap with bfloat16 as JAX's default": max(gaps),
        }


def propagation():
    """A Potts field, per iteration of 300.

    An iteration reads four messages and a unary, and writes four messages.
    """
    for n_labels in (3, 16):
        small = labels.compare((240, 320), n_labels, 300)

        unary = labels.random_unary((2048, 2048), n_labels)
        # The difference between two runs leaves out the cost of building the model.
        short_run = warm(partial(labels.beliefs, unary, 20), 0.1)
        long_run = warm(partial(labels.beliefs, unary, 520), 0.1)
        iteration = (long_run - short_run) / 500
        traffic = (4 + 1 + 4) * unary.nbytes
        yield {
            "labels": n_labels,
            "ours, ms": small["ours, ms"],
            "PGMax, ms": small["PGMax, ms"],
            "×": small["×"],
            "2048², ms": 1e3 * iteration,
            "% of bandwidth": 100 * traffic / iteration / copy_rate(),
        }


def batched_fits():
    """Milliseconds for `jit(vmap(fit))` of the 11 parameters, on the GPU's own data."""
    template = models.MotionTexture()
    fit_all = jax.jit(jax.vmap(lambda x: inference.fit(template, x).params))
    for count, side in ((256, 32), (4096, 32), (256, 128)):
        x = inference.sample(KEY, STEAM, (side, side), chains=count, sweeps=200)
        first, later = first_and_warm(partial(fit_all, x), 0.3)
        yield {"fields": f"{count} of {side}²", "ours": 1e3 * later, "first, s": first}


def latent():
    """Milliseconds for a draw of a latent field."""
    x = np.asarray(inference.sample(KEY, STEAM, (128, 128), chains=4, sweeps=200))
    model = inference.fit(models.LatentField(), x).model
    for side in (256, 1024, 4096):
        draw = partial(inference.sample, KEY, model, (side, side))
        yield {"side": side, "ours": 1e3 * warm(draw, 0.3)}
