"""The 11-parameter pseudo-likelihood fit, as a NumPy and SciPy user would write it."""

import numpy as np
from scipy import ndimage, optimize, special

STEPS = ((0, 1), (1, 0), (1, 1), (1, -1))


def neighbour_sums(field):
    rows, cols = field.shape
    padded = np.pad(field, 1)
    sums = [
        padded[1 + i : 1 + i + rows, 1 + j : 1 + j + cols]
        + padded[1 - i : 1 - i + rows, 1 - j : 1 - j + cols]
        for i, j in STEPS
    ]
    return np.stack([np.ones(field.size), *(s.ravel() for s in sums)])


def fit(x):
    """(a, d × 4, c, h × 4, b) by L-BFGS-B with analytic gradients. It gives no standard errors."""
    x = np.asarray(x, float)
    counts, sums = neighbour_sums((x != 0).astype(float)), neighbour_sums(x)
    x = x.ravel()
    moving, squares = (x != 0).astype(float), x @ x
    observed = np.concatenate([counts @ moving, sums @ x, [-squares]])

    def loss(p):
        b, linear = p[10], p[5:10] @ sums
        mean = linear / (2 * b)
        logit = p[:5] @ counts + 0.5 * linear * mean + 0.5 * np.log(np.pi / b)
        share = special.expit(logit)
        expected = np.concatenate(
            [counts @ share, sums @ (share * mean), [-share @ (mean * mean + 0.5 / b)]]
        )
        return (np.logaddexp(0, logit).sum() - p @ observed) / x.size, (
            expected - observed
        ) / x.size

    start = np.zeros(11)
    start[10] = moving.sum() / (2 * squares)
    bounds = [(None, None)] * 6 + [(0, None)] * 4 + [(1e-6, None)]
    return optimize.minimize(loss, start, jac=True, method="L-BFGS-B", bounds=bounds).x


def normal_flow(first, second):
    first, second = first.astype(float), second.astype(float)
    down, right = np.gradient((first + second) / 2)
    squared = down**2 + right**2
    push = sum(
        ndimage.convolve((second - first) * g, np.ones((3, 3))) * g
        for g in (down, right)
    )
    flow = (
        -push
        / np.maximum(ndimage.convolve(squared, np.ones((3, 3))), 9)
        / np.sqrt(squared + 1e-12)
    )
    return np.where(np.abs(flow) < 0.05, 0, flow)


if __name__ == "__main__":  # a file, and how many of its pairs to fit
    import itertools
    import sys

    import av

    frames = (
        frame.to_ndarray(format="gray")
        for frame in av.open(sys.argv[1]).decode(video=0)
    )
    for pair in itertools.islice(itertools.pairwise(frames), int(sys.argv[2])):
        print(fit(normal_flow(*pair)).tolist())
