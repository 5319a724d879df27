"""The vectorised elementary functions, against NumPy and SciPy in float64."""

import jax
import numpy as np
import pytest
from scipy import special

from mixedstate import elementary

SIZES = np.geomspace(1e-30, 0.999_999, 4000)
WITHIN_ONE = np.concatenate([-SIZES, np.linspace(-0.999, 0.999, 4000), SIZES])


@pytest.mark.parametrize(
    ("ours", "exact", "points"),
    [
        (elementary.log1p, np.log1p, np.append(WITHIN_ONE, [3, 1e30])),
        (elementary.expm1, np.expm1, np.append(WITHIN_ONE, [-1e30, -20, 80])),
        (elementary.erf_inv, special.erfinv, WITHIN_ONE),
    ],
    ids=["log1p", "expm1", "erf_inv"],
)
def test_each_is_right_to_a_few_roundings(ours, exact, points):
    x = points.astype(np.float32)
    np.testing.assert_allclose(jax.jit(ours)(x), exact(x.astype(float)), rtol=6e-7)


def test_gradients_hold_on_both_sides_of_the_series():
    x = np.float32([0, 1e-9, -0.24, 0.26, 1e12])
    slopes = jax.jit(jax.vmap(jax.grad(elementary.log1p)))(x)
    np.testing.assert_allclose(slopes, 1 / (1 + x), rtol=1e-5)
    slopes = jax.jit(jax.vmap(jax.grad(elementary.expm1)))(-x)
    np.testing.assert_allclose(slopes, np.exp(-x), rtol=1e-5)
