"""The models that several benchmarks use."""

import jax

from mixedstate import models

KEY = jax.random.key(0)
# The fitted rows of Crivelli et al. (2013): a, b, c, then d and h for H, V, D and AD.
ROWS = {
    "Leaves": (-5.06, 1.98, -0.004, (0.27, 2.20, 1.03, 1.12), (0.79, 0.59, 0.16, 0.41)),
    "Grass": (1.34, 60.15, -0.03, (1.92, 1.39, 0.17, -0.04), (32.6, 11.2, 0.0, 1.12)),
    "Ocean": (-0.10, 10.53, 0.02, (1.03, 0.43, 0.11, 0.06), (10.43, 0.0, 0.0, 0.0)),
    "Steam": (-0.15, 2.38, 0.03, (0.21, 0.13, 0.23, 0.11), (1.07, 0.46, 0.35, 0.47)),
    "Front tree": (
        -2.29,
        15.9,
        -0.06,
        (1.09, 1.12, 0.28, 0.21),
        (7.92, 7.89, 0.0, 0.0),
    ),
    "Back tree": (-1.23, 5.24, 0.01, (0.64, 0.69, 0.22, 0.18), (2.42, 2.76, 0.0, 0.0)),
}
STEAM = models.MotionTexture(*ROWS["Steam"])
# The same model, for the benchmarks that run in a fresh process.
STEAM_CODE = f"""
import jax, numpy as np
from mixedstate import inference, models
key = jax.random.key(0)
steam = models.MotionTexture(*{ROWS["Steam"]})
"""
