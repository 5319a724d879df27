"""Plain Numba raster loops. Lattices have a border of zeros."""

import math

import numba
import numpy as np

compiled = numba.njit(fastmath=True)


@compiled
def moves(logit):
    return np.random.random() * (1 + math.exp(-logit)) < 1


@compiled
def motion_texture(x, a, b, c, d, h, sweeps):
    """The 11-parameter model."""
    sd, offset = math.sqrt(0.5 / b), a + 0.5 * math.log(math.pi / b)
    for _ in range(sweeps):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                ahead = (x[i, j + 1], x[i + 1, j], x[i + 1, j + 1], x[i + 1, j - 1])
                behind = (x[i, j - 1], x[i - 1, j], x[i - 1, j - 1], x[i - 1, j + 1])
                logit, linear = offset, c
                for k in range(4):
                    logit += d[k] * ((ahead[k] != 0) + (behind[k] != 0))
                    linear += h[k] * (ahead[k] + behind[k])
                mean = linear * sd * sd
                x[i, j] = (
                    mean + sd * np.random.standard_normal()
                    if moves(logit + mean * linear / 2)
                    else 0.0
                )
    return x


@compiled
def on_graph(x, starts, others, a, b, d, h, sweeps):
    """A mixed Gaussian model on compressed sparse rows."""
    sd, offset = math.sqrt(0.5 / b), a + 0.5 * math.log(math.pi / b)
    for _ in range(sweeps):
        for i in range(len(x)):
            count, total = 0, 0.0
            for entry in range(starts[i], starts[i + 1]):
                count += x[others[entry]] != 0
                total += x[others[entry]]
            mean = h * total * sd * sd
            x[i] = (
                mean + sd * np.random.standard_normal()
                if moves(offset + d * count + mean * h * total / 2)
                else 0.0
            )
    return x


def four_neighbours(statistic, draw):
    """A loop for α(s) = 0, β(s, s) = 0.2 and one more coupling. `draw` takes the logit and the neighbours' sum."""
    statistic, draw = compiled(statistic), compiled(draw)

    @compiled
    def loop(x, sweeps):
        kept = np.zeros_like(x)
        for _ in range(sweeps):
            for i in range(1, x.shape[0] - 1):
                for j in range(1, x.shape[1] - 1):
                    count = (
                        (x[i, j + 1] != 0)
                        + (x[i, j - 1] != 0)
                        + (x[i + 1, j] != 0)
                        + (x[i - 1, j] != 0)
                    )
                    x[i, j] = draw(
                        0.2 * count,
                        kept[i, j + 1]
                        + kept[i, j - 1]
                        + kept[i + 1, j]
                        + kept[i - 1, j],
                    )
                    kept[i, j] = statistic(x[i, j]) if x[i, j] else 0.0
        return x

    return loop


@compiled
def gaussian(logit, total):
    c = 0.3 * total
    return (
        c / 2 + math.sqrt(0.5) * np.random.standard_normal()
        if moves(logit + c * c / 4 + 0.5 * math.log(math.pi))
        else 0.0
    )


def log_normal(logit, total):
    y = gaussian(logit, total)
    return math.exp(y) if y else 0.0


def positive_gaussian(logit, total):
    c, value = 0.3 * total, 0.0
    if moves(
        logit + c * c / 4 + math.log(0.5 * math.sqrt(math.pi) * math.erfc(-c / 2))
    ):
        while value <= 0:
            value = c / 2 + math.sqrt(0.5) * np.random.standard_normal()
    return value


def exponential(logit, total):
    rate = 1 + 0.3 * total
    return (
        np.random.standard_exponential() / rate
        if moves(logit - math.log(rate))
        else 0.0
    )


def truncated_exponential(logit, total):
    rate = 1 + 0.3 * total
    mass = -math.expm1(-rate)
    return (
        -math.log1p(-np.random.random() * mass) / rate
        if moves(logit + math.log(mass / rate))
        else 0.0
    )


def gamma(logit, total):
    rate = 1 + 0.3 * total
    return (
        np.random.standard_gamma(2.0) / rate
        if moves(logit - 2 * math.log(rate))
        else 0.0
    )


def beta(logit, total):
    p = 1 - 0.3 * total
    return (
        np.random.beta(p, 2.0)
        if moves(logit + math.lgamma(p) - math.lgamma(p + 2))
        else 0.0
    )


@compiled
def vector_gaussian(x, sweeps):
    for _ in range(sweeps):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                count, u, v = 0, 0.0, 0.0
                for p, q in ((i, j + 1), (i, j - 1), (i + 1, j), (i - 1, j)):
                    count, u, v = (
                        count + (x[p, q, 0] != 0),
                        u + 0.3 * x[p, q, 0],
                        v + 0.3 * x[p, q, 1],
                    )
                moving = moves(0.2 * count + (u * u + v * v) / 4 + math.log(math.pi))
                x[i, j, 0] = (
                    u / 2 + math.sqrt(0.5) * np.random.standard_normal()
                    if moving
                    else 0.0
                )
                x[i, j, 1] = (
                    v / 2 + math.sqrt(0.5) * np.random.standard_normal()
                    if moving
                    else 0.0
                )
    return x


@compiled
def potts(x, labels, sweeps):
    """Labels count from 1 here, so that the border is none of them."""
    boost, weights = math.exp(0.5), np.empty(labels + 1)
    for _ in range(sweeps):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                weights[:] = 1
                for neighbour in (x[i, j + 1], x[i, j - 1], x[i + 1, j], x[i - 1, j]):
                    weights[neighbour] *= boost
                level, label = np.random.random() * weights[1:].sum(), 1
                while label < labels and level > weights[label]:
                    level, label = level - weights[label], label + 1
                x[i, j] = label
    return x
