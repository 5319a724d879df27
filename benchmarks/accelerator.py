"""The engines on a GPU. Bandwidth is the least traffic that a step needs, against a measured copy."""

import jax
import jax.numpy as jnp
import labels
import numpy as np
from baselines.libraries import thrml_ising
from subjects import KEY, STEAM
from timing import warm

from mixedstate import inference, models


def copy_rate():
    """Bytes read and written a second."""
    x, double = jnp.ones(2**28), jax.jit(lambda x: 2 * x)
    return 2 * x.nbytes / warm(lambda: double(x), 0.2)


def gibbs():
    """The Steam texture, in billion site updates a second. A sweep reads each site three times and writes it once."""
    for side, sweeps in ((128, 5000), (512, 5000), (4096, 500), (8192, 200)):
        rate = (
            side**2
            * sweeps
            / warm(
                lambda side=side, sweeps=sweeps: inference.sample(
                    KEY, STEAM, (side, side), sweeps=sweeps
                ),
                0.3,
            )
        )
        theirs = None
        if side <= 512:  # THRML builds a Python object for each site
            run = thrml_ising(side)
            theirs = (
                side**2
                * sweeps
                / warm(lambda run=run, sweeps=sweeps: run(KEY, sweeps), 0.3)
                / 1e9
            )
        yield {
            "side": side,
            "ours": rate / 1e9,
            "THRML": theirs,
            "% of bandwidth": 100 * 16 * rate / copy_rate(),
        }


def fit():
    """Milliseconds for a fit from a NumPy array, and its largest distance from a float64 fit, in standard errors."""
    for shape in ((720, 1280), (4096, 4096)):
        x, template = (
            np.asarray(inference.sample(KEY, STEAM, shape, sweeps=200)),
            models.MotionTexture(),
        )
        with jax.default_matmul_precision("bfloat16"):
            coarse = inference.fit(template, x)
        exact = inference.fit(
            template, x, engine=inference.PseudoLikelihood(dtype="float64")
        )
        gap = max(
            abs(coarse.params[name] - value) / exact.stderr[name]
            for name, value in exact.params.items()
        )
        yield {
            "size": "{}×{}".format(*shape),
            "ours": 1e3 * warm(lambda x=x, t=template: inference.fit(t, x).steps, 0.5),
            "gap with bfloat16 as JAX's default": gap,
        }


def propagation():
    """A Potts field, per iteration of 300. An iteration reads four messages and a unary, and writes four messages."""
    for count in (3, 16):
        row = labels.compare((240, 320), count, 300)
        unary = (
            np.random.default_rng(0).normal(size=(2048, 2048, count)).astype(np.float32)
        )
        few, many = (
            warm(lambda n=n, unary=unary: labels.beliefs(unary, n), 0.1)
            for n in (20, 520)
        )
        large = (many - few) / 500
        yield {
            **{k: row[k] for k in ("labels", "ours, ms", "PGMax, ms", "×")},
            "2048², ms": 1e3 * large,
            "% of bandwidth": 100 * 9 * unary.nbytes / large / copy_rate(),
        }
