"""Plain Numba raster loops. Lattices have a border of zeros.

They draw from a NumPy `Generator`, which Numba runs twice as fast as `np.random`.
"""

import math

import numba
import numpy as np

compiled = numba.njit(fastmath=True, error_model="numpy", inline="always")


@compiled
def is_continuous(rng, logit):
    """Draw whether a site leaves the atom, which has the probability expit(logit)."""
    return rng.random() * (1 + math.exp(-logit)) < 1


@compiled
def motion_texture(rng, x, a, b, c, d, h, sweeps):
    """The 11-parameter model."""
    sd = math.sqrt(0.5 / b)
    base_logit = a + 0.5 * math.log(math.pi / b)
    for _ in range(sweeps):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                ahead = (x[i, j + 1], x[i + 1, j], x[i + 1, j + 1], x[i + 1, j - 1])
                behind = (x[i, j - 1], x[i - 1, j], x[i - 1, j - 1], x[i - 1, j + 1])
                logit = base_logit
                linear = c
                for k in range(4):
                    logit += d[k] * ((ahead[k] != 0) + (behind[k] != 0))
                    linear += h[k] * (ahead[k] + behind[k])
                mean = linear * sd * sd
                value = 0.0
                if is_continuous(rng, logit + mean * linear / 2):
                    value = mean + sd * rng.standard_normal()
                x[i, j] = value
    return x


@compiled
def on_graph(rng, x, starts, others, a, b, d, h, sweeps):
    """A mixed Gaussian model on compressed sparse rows."""
    sd = math.sqrt(0.5 / b)
    base_logit = a + 0.5 * math.log(math.pi / b)
    for _ in range(sweeps):
        for i in range(len(x)):
            count = 0
            total = 0.0
            for entry in range(starts[i], starts[i + 1]):
                count += x[others[entry]] != 0
                total += x[others[entry]]
            mean = h * total * sd * sd
            value = 0.0
            if is_continuous(rng, base_logit + d * count + mean * h * total / 2):
                value = mean + sd * rng.standard_normal()
            x[i] = value
    return x


def four_neighbours(statistic, draw):
    """A loop for α(s) = 0, β(s, s) = 0.2 and one more coupling.

    Args:
        statistic: The function of a value through which that coupling acts.
        draw: A function that draws a site's value, from the neighbours' part of the
            logit and the sum of their statistics.
    """

    @compiled
    def loop(rng, x, sweeps):
        # Each site's statistic is stored, so that it is computed once an update.
        t = np.zeros_like(x)
        for _ in range(sweeps):
            for i in range(1, x.shape[0] - 1):
                for j in range(1, x.shape[1] - 1):
                    count = (
                        (x[i, j + 1] != 0)
                        + (x[i, j - 1] != 0)
                        + (x[i + 1, j] != 0)
                        + (x[i - 1, j] != 0)
                    )
                    total = t[i, j + 1] + t[i, j - 1] + t[i + 1, j] + t[i - 1, j]
                    x[i, j] = draw(rng, 0.2 * count, total)
                    t[i, j] = statistic(x[i, j]) if x[i, j] else 0.0
        return x

    return loop


@compiled
def identity(x):
    return x


@compiled
def log(x):
    return math.log(x)


# Each of these draws adds its family's log-normaliser to the logit.


@compiled
def gaussian(rng, logit, total):
    c = 0.3 * total
    if not is_continuous(rng, logit + c * c / 4 + 0.5 * math.log(math.pi)):
        return 0.0
    return c / 2 + math.sqrt(0.5) * rng.standard_normal()


@compiled
def log_normal(rng, logit, total):
    y = gaussian(rng, logit, total)
    if y == 0:
        return 0.0
    return math.exp(y)


@compiled
def positive_gaussian(rng, logit, total):
    c = 0.3 * total
    mass = 0.5 * math.sqrt(math.pi) * math.erfc(-c / 2)
    value = 0.0
    if is_continuous(rng, logit + c * c / 4 + math.log(mass)):
        while value <= 0:
            value = c / 2 + math.sqrt(0.5) * rng.standard_normal()
    return value


@compiled
def exponential(rng, logit, total):
    rate = 1 + 0.3 * total
    if not is_continuous(rng, logit - math.log(rate)):
        return 0.0
    return rng.standard_exponential() / rate


@compiled
def truncated_exponential(rng, logit, total):
    rate = 1 + 0.3 * total
    mass = -math.expm1(-rate)
    if not is_continuous(rng, logit + math.log(mass / rate)):
        return 0.0
    return -math.log1p(-rng.random() * mass) / rate


@compiled
def gamma(rng, logit, total):
    rate = 1 + 0.3 * total
    if not is_continuous(rng, logit - 2 * math.log(rate)):
        return 0.0
    return rng.standard_gamma(2.0) / rate


@compiled
def beta(rng, logit, total):
    p = 1 - 0.3 * total
    if not is_continuous(rng, logit + math.lgamma(p) - math.lgamma(p + 2)):
        return 0.0
    return rng.beta(p, 2.0)


@compiled
def poisson(rng, logit, total):
    # One uniform draw passes the hurdle, and then inverts the distribution.
    mean = math.exp(1 - 0.05 * total)
    weight = math.exp(logit)
    level = rng.random() * (1 + weight * math.expm1(mean)) - 1
    count = 0.0
    while level > 0 and count < 100:
        count += 1
        weight *= mean / count
        level -= weight
    return count


@compiled
def binomial(rng, logit, total):
    """The same for 10 trials."""
    odds = math.exp(-1 + 0.03 * total)
    weight = math.exp(logit)
    level = rng.random() * (1 + weight * ((1 + odds) ** 10 - 1)) - 1
    count = 0.0
    while level > 0 and count < 10:
        weight *= odds * (10 - count) / (count + 1)
        count += 1
        level -= weight
    return count


@compiled
def negative_binomial(rng, logit, total):
    """The same for a size of 2."""
    ratio = math.exp(-0.7 - 0.02 * total)
    weight = math.exp(logit)
    level = rng.random() * (1 + weight * ((1 - ratio) ** -2 - 1)) - 1
    count = 0.0
    while level > 0 and count < 200:
        weight *= ratio * (2 + count) / (count + 1)
        count += 1
        level -= weight
    return count


@compiled
def vector_gaussian(rng, x, sweeps):
    """The same model for two independent components, whose linear terms are u and v."""
    sd = math.sqrt(0.5)
    for _ in range(sweeps):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                count = 0
                u = 0.0
                v = 0.0
                for p, q in ((i, j + 1), (i, j - 1), (i + 1, j), (i - 1, j)):
                    count += x[p, q, 0] != 0
                    u += 0.3 * x[p, q, 0]
                    v += 0.3 * x[p, q, 1]
                if is_continuous(
                    rng, 0.2 * count + (u * u + v * v) / 4 + math.log(math.pi)
                ):
                    x[i, j, 0] = u / 2 + sd * rng.standard_normal()
                    x[i, j, 1] = v / 2 + sd * rng.standard_normal()
                else:
                    x[i, j, 0] = 0.0
                    x[i, j, 1] = 0.0
    return x


@compiled
def potts(rng, x, n_labels, sweeps):
    """Labels count from 1 here, so that the border is none of them."""
    boost = math.exp(0.5)
    weights = np.empty(n_labels + 1)
    for _ in range(sweeps):
        for i in range(1, x.shape[0] - 1):
            for j in range(1, x.shape[1] - 1):
                weights[:] = 1
                for neighbour in (x[i, j + 1], x[i, j - 1], x[i + 1, j], x[i - 1, j]):
                    weights[neighbour] *= boost
                # Invert the cumulative distribution.
                level = rng.random() * weights[1:].sum()
                label = 1
                while label < n_labels and level > weights[label]:
                    level -= weights[label]
                    label += 1
                x[i, j] = label
    return x
