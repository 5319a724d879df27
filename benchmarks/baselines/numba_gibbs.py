"""Plain Numba raster loops. Lattices have a border of zeros."""

import math

import numba
import numpy as np

compiled = numba.njit(fastmath=True)


@compiled
def is_continuous(logit):
    """Draw whether a site leaves the atom, which has the probability expit(logit)."""
    return np.random.random() * (1 + math.exp(-logit)) < 1


@compiled
def motion_texture(x, a, b, c, d, h, sweeps):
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
                if is_continuous(logit + mean * linear / 2):
                    value = mean + sd * np.random.standard_normal()
                x[i, j] = value
    return x


@compiled
def on_graph(x, starts, others, a, b, d, h, sweeps):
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
            if is_continuous(base_logit + d * count + mean * h * total / 2):
                value = mean + sd * np.random.standard_normal()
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
    def loop(x, sweeps):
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
                    x[i, j] = draw(0.2 * count, total)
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
def gaussian(logit, total):
    c = 0.3 * total
    if not is_continuous(logit + c * c / 4 + 0.5 * math.log(math.pi)):
        return 0.0
    return c / 2 + math.sqrt(0.5) * np.random.standard_normal()


@compiled
def log_normal(logit, total):
    y = gaussian(logit, total)
    if y == 0:
        return 0.0
    return math.exp(y)


@compiled
def positive_gaussian(logit, total):
    c = 0.3 * total
    mass = 0.5 * math.sqrt(math.pi) * math.erfc(-c / 2)
    value = 0.0
    if is_continuous(logit + c * c / 4 + math.log(mass)):
        while value <= 0:
            value = c / 2 + math.sqrt(0.5) * np.random.standard_normal()
    return value


@compiled
def exponential(logit, total):
    rate = 1 + 0.3 * total
    if not is_continuous(logit - math.log(rate)):
        return 0.0
    return np.random.standard_exponential() / rate


@compiled
def truncated_exponential(logit, total):
    rate = 1 + 0.3 * total
    mass = -math.expm1(-rate)
    if not is_continuous(logit + math.log(mass / rate)):
        return 0.0
    return -math.log1p(-np.random.random() * mass) / rate


@compiled
def gamma(logit, total):
    rate = 1 + 0.3 * total
    if not is_continuous(logit - 2 * math.log(rate)):
        return 0.0
    return np.random.standard_gamma(2.0) / rate


@compiled
def beta(logit, total):
    p = 1 - 0.3 * total
    if not is_continuous(logit + math.lgamma(p) - math.lgamma(p + 2)):
        return 0.0
    return np.random.beta(p, 2.0)


@compiled
def poisson(logit, total):
    # One uniform draw passes the hurdle, and then inverts the distribution.
    mean = math.exp(1 - 0.05 * total)
    weight = math.exp(logit)
    level = np.random.random() * (1 + weight * math.expm1(mean)) - 1
    count = 0.0
    while level > 0 and count < 100:
        count += 1
        weight *= mean / count
        level -= weight
    return count


@compiled
def vector_gaussian(x, sweeps):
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
                if is_continuous(0.2 * count + (u * u + v * v) / 4 + math.log(math.pi)):
                    x[i, j, 0] = u / 2 + sd * np.random.standard_normal()
                    x[i, j, 1] = v / 2 + sd * np.random.standard_normal()
                else:
                    x[i, j, 0] = 0.0
                    x[i, j, 1] = 0.0
    return x


@compiled
def potts(x, n_labels, sweeps):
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
                level = np.random.random() * weights[1:].sum()
                label = 1
                while label < n_labels and level > weights[label]:
                    level -= weights[label]
                    label += 1
                x[i, j] = label
    return x
