"""The speed of Gibbs sampling."""

import math
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from baselines import numba_gibbs as loops
from baselines.libraries import thrml_ising
from scipy import sparse
from subjects import KEY, ROWS, STEAM, STEAM_CODE
from timing import bytes_per_item, first_and_warm, seconds, warm

import mixedstate as ms
from mixedstate import inference
from mixedstate.noise import key_words, threefry

# The side of the fields on which families are compared, and the sweeps of each run.
FAMILY_SIDE = 512
FAMILY_SWEEPS = 40
RNG = np.random.default_rng(0)


@jax.jit(static_argnums=(1, 2))
def random_bits(key, side, sweeps):
    """One Threefry block a site and sweep, and nothing else."""
    sites = jnp.arange(side * side, dtype=jnp.uint32)

    def sweep(i, bits):
        counters = (sites, jnp.full_like(sites, i))
        first, second = threefry(key_words(key), counters)
        # Every word enters the result, so that the compiler can drop none.
        return bits ^ (first ^ second)

    return jax.lax.fori_loop(0, sweeps, sweep, sites)


def sample_steam(side, sweeps):
    return inference.sample(KEY, STEAM, (side, side), sweeps=sweeps)


def numba_steam(side, sweeps):
    bordered = np.zeros((side + 2, side + 2))
    return loops.motion_texture(RNG, bordered, *ROWS["Steam"], sweeps)


def gibbs():
    """The Steam texture, in million site updates a second.

    THRML runs its 8-neighbour Ising model. A first result is 100 sweeps, from building
    the model.
    """
    for side in (512, 128, 1024):
        our_first = seconds(partial(sample_steam, side, 100))
        began = time.perf_counter()
        thrml = thrml_ising(side)
        building = time.perf_counter() - began
        their_first = building + seconds(partial(thrml, KEY, 100))

        # Every size makes the same number of site updates.
        updates = 2**26
        sweeps = updates // side**2
        calls = {
            "ours": partial(sample_steam, side, sweeps),
            "Numba": partial(numba_steam, side, sweeps),
            "THRML": partial(thrml, KEY, sweeps),
            "bits alone": partial(random_bits, KEY, side, sweeps),
        }
        rates = {name: updates / warm(call) / 1e6 for name, call in calls.items()}
        yield {
            "side": side,
            **rates,
            "× Numba": rates["ours"] / rates["Numba"],
            "× THRML": rates["ours"] / rates["THRML"],
            "first, s": our_first,
            "THRML first, s": their_first,
        }


class OwnGaussian(ms.AbstractContinuous):
    """The Gaussian family as a user might write it."""

    names = ("-x^2", "x")
    support = (-math.inf, math.inf)
    positive = ("-x^2",)

    def statistics(self, x):
        return -(x**2), x

    def log_normalizer(self, theta):
        b, c = theta
        return c**2 / (4 * b) + jnp.log(jnp.pi / b) / 2

    def sample(self, noise, theta):
        b, c = theta
        return c / (2 * b) + noise.normal() / jnp.sqrt(2 * b)


def mixed_model(law, alpha, coupled, coupling):
    """A model with four neighbours, in which the statistics `coupled` interact."""
    terms = [ms.SiteTerm(name, name, value) for name, value in zip(law.names, alpha)]
    terms.append(ms.EdgeTerm("d", ("s", "s"), 0.2))
    terms.append(ms.EdgeTerm("h", {(name, name): 1 for name in coupled}, coupling))
    return ms.AutoModel(ms.MixedState(law), ms.Lattice.within(1), terms)


def potts_model(n_labels):
    return ms.models.Potts(np.zeros((FAMILY_SIDE, FAMILY_SIDE, n_labels)), 0.5)


def bordered_zeros(*event_shape, dtype=float):
    """The field from which a Numba loop starts, with a border one site wide."""
    return np.zeros((FAMILY_SIDE + 2, FAMILY_SIDE + 2, *event_shape), dtype)


def scalar_loop(draw, statistic=loops.identity):
    """A function that runs the Numba loop of a family of scalars."""
    loop = loops.four_neighbours(statistic, draw)

    def run():
        return loop(RNG, bordered_zeros(), FAMILY_SWEEPS)[1:-1, 1:-1]

    return run


def vector_loop():
    return loops.vector_gaussian(RNG, bordered_zeros(2), FAMILY_SWEEPS)[1:-1, 1:-1]


def potts_loop(n_labels):
    from_one = loops.potts(RNG, bordered_zeros(dtype=int), n_labels, FAMILY_SWEEPS)
    return from_one[1:-1, 1:-1] - 1


def family_cases():
    """For each family, our model and a function that samples it with Numba."""
    return {
        "Gaussian": (
            mixed_model(ms.Gaussian(), (1, 0), ["x"], 0.3),
            scalar_loop(loops.gaussian),
        ),
        "a user's Gaussian": (
            mixed_model(OwnGaussian(), (1, 0), ["x"], 0.3),
            scalar_loop(loops.gaussian),
        ),
        "positive Gaussian": (
            mixed_model(ms.PositiveGaussian(), (1, 0), ["x"], 0.3),
            scalar_loop(loops.positive_gaussian),
        ),
        "log-normal": (
            mixed_model(ms.LogNormal(), (1, 0), ["log x"], 0.3),
            scalar_loop(loops.log_normal, loops.log),
        ),
        "exponential": (
            mixed_model(ms.Exponential(), (1,), ["-x"], -0.3),
            scalar_loop(loops.exponential),
        ),
        "truncated exponential": (
            mixed_model(ms.TruncatedExponential(), (1,), ["-x"], -0.3),
            scalar_loop(loops.truncated_exponential),
        ),
        "gamma": (
            mixed_model(ms.Gamma(), (1, 2), ["-x"], -0.3),
            scalar_loop(loops.gamma),
        ),
        "beta": (
            mixed_model(ms.Beta(), (1, 2), ["log x"], -0.3),
            scalar_loop(loops.beta, loops.log),
        ),
        "Poisson": (
            mixed_model(ms.Poisson(), (1,), ["x"], -0.05),
            scalar_loop(loops.poisson),
        ),
        "binomial": (
            mixed_model(ms.Binomial(10), (-1,), ["x"], 0.03),
            scalar_loop(loops.binomial),
        ),
        "negative binomial": (
            mixed_model(ms.NegativeBinomial(2), (-0.7,), ["x"], -0.02),
            scalar_loop(loops.negative_binomial),
        ),
        "vector Gaussian": (
            mixed_model(ms.VectorGaussian(), (1, 0, 1, 0, 0), ["x0", "x1"], 0.3),
            vector_loop,
        ),
        "2 labels": (potts_model(2), partial(potts_loop, 2)),
        "8 labels": (potts_model(8), partial(potts_loop, 8)),
    }


def families():
    """Each family with an atom, in million site updates a second.

    The field is 512×512, with four neighbours.
    """
    shape = (FAMILY_SIDE, FAMILY_SIDE)
    million_updates = FAMILY_SWEEPS * FAMILY_SIDE**2 / 1e6
    for name, (model, run_numba) in family_cases().items():
        run_ours = partial(inference.sample, KEY, model, shape, sweeps=FAMILY_SWEEPS)
        first, ours = first_and_warm(run_ours, 1)
        theirs = warm(run_numba, 1)

        our_zeros = np.mean(run_ours() == 0)
        their_zeros = np.mean(run_numba() == 0)
        agree = abs(our_zeros - their_zeros) < 0.02
        assert agree, f"the loop for {name} samples another model"
        yield {
            "family": name,
            "ours": million_updates / ours,
            "Numba": million_updates / theirs,
            "×": theirs / ours,
            "first, s": first,
        }


def sparse_graph():
    """A mixed Gaussian on 10⁶ sites, in seconds for 100 sweeps.

    The last columns are for building the `Graph` from a SciPy matrix.
    """
    n = 10**6
    sweeps = 100
    params = {"a": -0.5, "b": 1.0, "d": 0.1, "h": 0.05}
    terms = [
        ms.SiteTerm("a", "s", params["a"]),
        ms.SiteTerm("b", "-x^2", params["b"]),
        ms.EdgeTerm("d", ("s", "s"), params["d"]),
        ms.EdgeTerm("h", ("x", "x"), params["h"]),
    ]

    def run_numba(matrix):
        x = np.zeros(n, np.float32)
        return loops.on_graph(
            RNG, x, matrix.indptr, matrix.indices, *params.values(), sweeps
        )

    rng = np.random.default_rng(0)
    ends = rng.integers(n, size=(3 * n, 2))
    points = rng.random((n, 2))
    cases = {
        "random, mean degree 6": ends[ends[:, 0] != ends[:, 1]],
        "6 nearest in the plane": ms.Graph.from_coordinates(points, 6).pairs,
    }
    for name, pairs in cases.items():
        directed = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(n, n))
        matrix = sparse.csr_array((directed + directed.T) > 0)
        model = ms.AutoModel(ms.MixedState(ms.Gaussian()), ms.Graph(matrix), terms)
        ours = warm(partial(inference.sample, KEY, model, sweeps=sweeps))
        theirs = warm(partial(run_numba, matrix))
        building = warm(partial(ms.Graph, matrix))
        yield {
            "graph": name,
            "ours": ours,
            "Numba": theirs,
            "×": theirs / ours,
            "building": building,
            "share": building / ours,
        }


def growth():
    """Milliseconds as the sites grow tenfold.

    The last column is the peak memory at 4096², beyond the runtime's own.
    """
    fields = [np.asarray(sample_steam(side, 20)) for side in (324, 1024, 3238)]

    def sample(x):
        return sample_steam(len(x), 50)

    def fit(x):
        return inference.fit(ms.models.MotionTexture(), x).steps

    # Memory is measured in fresh processes, which run this code on an n×n field.
    sample_code = "inference.sample(key, steam, (n, n), sweeps=5).block_until_ready()"
    fit_code = (
        "x = np.asarray(inference.sample(key, steam, (256, 256), sweeps=50))\n"
        "inference.fit(models.MotionTexture(), np.tile(x, (n // 256,) * 2))"
    )
    for name, job, code in (
        ("sample, 50 sweeps", sample, sample_code),
        ("fit", fit, fit_code),
    ):
        row = {"job": name}
        for x in fields:
            row[f"{x.size:.0e} sites"] = 1e3 * warm(partial(job, x))
        row["bytes a site"] = bytes_per_item(STEAM_CODE, code, 256, 4096)
        yield row
