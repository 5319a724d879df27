"""The speed of Gibbs sampling."""

import math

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


@jax.jit(static_argnums=(1, 2))
def random_bits(key, side, sweeps):
    """One Threefry block a site and sweep, and nothing else."""
    sites = jnp.arange(side * side, dtype=jnp.uint32)
    return jax.lax.fori_loop(
        0,
        sweeps,
        lambda i, bits: (
            bits
            ^ jnp.bitwise_xor(
                *threefry(key_words(key), (sites, jnp.full_like(sites, i)))
            )
        ),
        sites,
    )


def gibbs():
    """The Steam texture, in million site updates a second. THRML runs its 8-neighbour Ising model.

    A first result is 100 sweeps, from building the model.
    """
    a, b, c, d, h = ROWS["Steam"]
    for side in (512, 128, 1024):
        first = seconds(
            lambda side=side: inference.sample(KEY, STEAM, (side, side), sweeps=100)
        )
        sweeps, built = 2**26 // side**2, []
        their_first = seconds(
            lambda side=side, built=built: (
                built.append(thrml_ising(side)) or built[0](KEY, 100)
            )
        )
        calls = {
            "ours": lambda: inference.sample(KEY, STEAM, (side, side), sweeps=sweeps),  # noqa: B023
            "Numba": lambda: loops.motion_texture(
                np.zeros((side + 2, side + 2)), a, b, c, d, h, sweeps
            ),  # noqa: B023
            "THRML": lambda: built[0](KEY, sweeps),  # noqa: B023
            "bits alone": lambda: random_bits(KEY, side, sweeps),  # noqa: B023
        }
        rates = {
            name: sweeps * side**2 / warm(call) / 1e6 for name, call in calls.items()
        }
        ratios = {
            f"× {name}": rates["ours"] / rates[name] for name in ("Numba", "THRML")
        }
        yield {
            "side": side,
            **rates,
            **ratios,
            "first, s": first,
            "THRML first, s": their_first,
        }


class OwnGaussian(ms.AbstractContinuous):
    """The Gaussian family as a user might write it."""

    names, support, positive = ("-x^2", "x"), (-math.inf, math.inf), ("-x^2",)

    def statistics(self, x):
        return -(x**2), x

    def log_normalizer(self, theta):
        b, c = theta
        return c**2 / (4 * b) + jnp.log(jnp.pi / b) / 2

    def sample(self, noise, theta):
        b, c = theta
        return c / (2 * b) + noise.normal() / jnp.sqrt(2 * b)


def families():
    """Each family with an atom, on 512×512 with four neighbours, in million site updates a second."""
    side, sweeps, lattice = 512, 40, ms.Lattice.within(1)

    def mixed(law, alpha, coupled, value):
        terms = [ms.SiteTerm(name, name, a) for name, a in zip(law.names, alpha)]
        terms += [
            ms.EdgeTerm("d", ("s", "s"), 0.2),
            ms.EdgeTerm("h", {(u, u): 1 for u in coupled}, value),
        ]
        return ms.AutoModel(ms.MixedState(law), lattice, terms)

    def loop(draw, statistic=lambda x: x):
        run = loops.four_neighbours(statistic, getattr(draw, "py_func", draw))
        return lambda: run(np.zeros((side + 2, side + 2)), sweeps)[1:-1, 1:-1]

    def potts(labels):
        return (
            ms.models.Potts(np.zeros((side, side, labels)), 0.5),
            lambda: (
                loops.potts(np.zeros((side + 2, side + 2), int), labels, sweeps)[
                    1:-1, 1:-1
                ]
                - 1
            ),
        )

    cases = {
        "Gaussian": (mixed(ms.Gaussian(), (1, 0), ["x"], 0.3), loop(loops.gaussian)),
        "a user's Gaussian": (
            mixed(OwnGaussian(), (1, 0), ["x"], 0.3),
            loop(loops.gaussian),
        ),
        "positive Gaussian": (
            mixed(ms.PositiveGaussian(), (1, 0), ["x"], 0.3),
            loop(loops.positive_gaussian),
        ),
        "log-normal": (
            mixed(ms.LogNormal(), (1, 0), ["log x"], 0.3),
            loop(loops.log_normal, lambda x: math.log(x)),
        ),
        "exponential": (
            mixed(ms.Exponential(), (1,), ["-x"], -0.3),
            loop(loops.exponential),
        ),
        "truncated exponential": (
            mixed(ms.TruncatedExponential(), (1,), ["-x"], -0.3),
            loop(loops.truncated_exponential),
        ),
        "gamma": (mixed(ms.Gamma(), (1, 2), ["-x"], -0.3), loop(loops.gamma)),
        "beta": (
            mixed(ms.Beta(), (1, 2), ["log x"], -0.3),
            loop(loops.beta, lambda x: math.log(x)),
        ),
        "vector Gaussian": (
            mixed(ms.VectorGaussian(), (1, 0, 1, 0, 0), ["x0", "x1"], 0.3),
            lambda: loops.vector_gaussian(np.zeros((side + 2, side + 2, 2)), sweeps)[
                1:-1, 1:-1
            ],
        ),
        "2 labels": potts(2),
        "8 labels": potts(8),
    }
    for name, (model, baseline) in cases.items():

        def ours(model=model):
            return inference.sample(KEY, model, (side, side), sweeps=sweeps)

        (first, mine), theirs = first_and_warm(ours, 1), warm(baseline, 1)
        assert abs(np.mean(ours() == 0) - np.mean(baseline() == 0)) < 0.02, (
            f"the loop for {name} samples another model"
        )
        rate = sweeps * side**2 / 1e6
        yield {
            "family": name,
            "ours": rate / mine,
            "Numba": rate / theirs,
            "×": theirs / mine,
            "first, s": first,
        }


def sparse_graph():
    """A mixed Gaussian on 10⁶ sites: seconds for 100 sweeps, and to build the `Graph` from a SciPy matrix."""
    n, rng = 10**6, np.random.default_rng(0)
    ends = rng.integers(n, size=(3 * n, 2))
    cases = {
        "random, mean degree 6": ends[ends[:, 0] != ends[:, 1]],
        "6 nearest in the plane": ms.Graph.from_coordinates(
            rng.random((n, 2)), 6
        ).pairs,
    }
    terms = [
        ms.SiteTerm("a", "s", -0.5),
        ms.SiteTerm("b", "-x^2", 1.0),
        ms.EdgeTerm("d", ("s", "s"), 0.1),
        ms.EdgeTerm("h", ("x", "x"), 0.05),
    ]
    for name, pairs in cases.items():
        matrix = sparse.coo_array((np.ones(len(pairs)), pairs.T), shape=(n, n))
        matrix = sparse.csr_array((matrix + matrix.T) > 0)
        model = ms.AutoModel(ms.MixedState(ms.Gaussian()), ms.Graph(matrix), terms)
        ours = warm(lambda model=model: inference.sample(KEY, model, sweeps=100))
        theirs = warm(
            lambda m=matrix: loops.on_graph(
                np.zeros(n, np.float32), m.indptr, m.indices, -0.5, 1.0, 0.1, 0.05, 100
            )
        )
        building = warm(lambda matrix=matrix: ms.Graph(matrix))
        yield {
            "graph": name,
            "ours": ours,
            "Numba": theirs,
            "×": theirs / ours,
            "building": building,
            "share": building / ours,
        }


def growth():
    """Milliseconds as the sites grow tenfold, and peak bytes a site at 4096², beyond the runtime's own."""
    fields = [
        np.asarray(inference.sample(KEY, STEAM, (side, side), sweeps=20))
        for side in (324, 1024, 3238)
    ]
    jobs = {
        "sample, 50 sweeps": (
            lambda x: inference.sample(KEY, STEAM, x.shape, sweeps=50),
            "inference.sample(key, steam, (n, n), sweeps=5).block_until_ready()",
        ),
        "fit": (
            lambda x: inference.fit(ms.models.MotionTexture(), x).steps,
            "x = np.asarray(inference.sample(key, steam, (256, 256), sweeps=50))\n"
            "inference.fit(models.MotionTexture(), np.tile(x, (n // 256,) * 2))",
        ),
    }
    for name, (call, code) in jobs.items():
        times = {
            f"{x.size:.0e} sites": 1e3 * warm(lambda x=x, call=call: call(x))
            for x in fields
        }
        yield {
            "job": name,
            **times,
            "bytes a site": bytes_per_item(STEAM_CODE, code, 256, 4096),
        }
