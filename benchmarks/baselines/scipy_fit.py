"""The 11-parameter pseudo-likelihood fit, as a NumPy and SciPy user would write it.

As a script, it fits the first pairs of frames of a video:

    python scipy_fit.py FILE N_PAIRS
"""

import itertools
import sys

import av
import cv2
import numpy as np
from scipy import optimize

STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))
# The parameters are a and the four d, then c and the four h, then b.
FREE = (None, None)
BOUNDS = [FREE] * 6 + [(0, None)] * 4 + [(1e-6, None)]


def regressors(field):
    """A row of ones, and each site's sum over its two neighbours along each step."""
    rows, cols = field.shape
    padded = np.pad(field, 1)
    design = [np.ones(field.size, field.dtype)]
    for i, j in STEPS:
        ahead = padded[1 + i : 1 + i + rows, 1 + j : 1 + j + cols]
        behind = padded[1 - i : 1 - i + rows, 1 - j : 1 - j + cols]
        design.append((ahead + behind).ravel())
    return np.stack(design)


def fit(field, start=None):
    """The estimate by L-BFGS-B with analytic gradients, without standard errors.

    Sites are evaluated in float32.
    """
    field = np.asarray(field, np.float32)
    moving = (field != 0).astype(np.float32)
    counts = regressors(moving)
    sums = regressors(field)
    x = field.ravel()
    sum_of_squares = x @ x
    observed = np.concatenate([counts @ moving.ravel(), sums @ x, [-sum_of_squares]])

    def loss_and_gradient(params):
        single = params.astype(np.float32)
        b = single[10]
        linear = single[5:10] @ sums
        mean = linear / (2 * b)
        logit = single[:5] @ counts + 0.5 * linear * mean + 0.5 * np.log(np.pi / b)
        # NumPy vectorises exp and log, but neither logaddexp nor SciPy's expit.
        softplus = np.maximum(logit, 0) + np.log(1 + np.exp(-np.abs(logit)))
        loss = softplus.sum(dtype=float) - params @ observed

        # The gradient is the expected statistics less the observed ones.
        p_moving = np.exp(logit - softplus)
        expected_squares = p_moving @ (mean * mean + 0.5 / b)
        expected = np.concatenate(
            [counts @ p_moving, sums @ (p_moving * mean), [-expected_squares]]
        )
        return loss / x.size, (expected - observed).astype(float) / x.size

    if start is None:
        start = np.zeros(11)
        start[10] = moving.sum() / (2 * sum_of_squares)
    result = optimize.minimize(
        loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=BOUNDS
    )
    return result.x


def window_sums(image):
    return cv2.boxFilter(image, -1, (3, 3), normalize=False)


def normal_flow(first, second):
    """The motion along the gradient, pooled over 3×3 windows, and zero if slight."""
    first = first.astype(np.float32)
    second = second.astype(np.float32)
    change = second - first
    down, right = np.gradient((first + second) / 2)
    squared_gradient = down**2 + right**2

    projected = window_sums(change * down) * down + window_sums(change * right) * right
    contrast = np.maximum(window_sums(squared_gradient), 9)
    flow = -projected / contrast / np.sqrt(squared_gradient + 1e-12)
    return np.where(np.abs(flow) < 0.05, 0, flow)


def fit_pairs(path, n_pairs):
    decoded = av.open(path).decode(video=0)
    frames = (frame.to_ndarray(format="gray") for frame in decoded)
    estimate = None
    for first, second in itertools.islice(itertools.pairwise(frames), n_pairs):
        estimate = fit(normal_flow(first, second), start=estimate)
        print(estimate.tolist())


if __name__ == "__main__":
    fit_pairs(sys.argv[1], int(sys.argv[2]))
