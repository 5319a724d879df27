"""How often the simulating engines' 95% intervals hold the exact answer."""

import collections
import itertools

import jax
import numpy as np

import mixedstate as ms
from mixedstate import inference
from mixedstate.testing.strong import with_phases

N_MODELS = 200
SQUARE = ms.Lattice([(0, 1), (1, 0)])
TORUS = ms.Lattice([(0, 1), (1, 0)], periodic=True)
GAUSSIAN = ms.MixedState(ms.Gaussian())
# The sum of the couplings around a site. From about 8 up there are several phases.
PULLS = (1, 3, 6, 8, 12, 20, 32, -6, -14)


def binary(rng):
    terms = [
        ms.SiteTerm("a", "x", 0.0),
        ms.SiteTerm("field", "x", rng.normal(size=(10, 10)) / 4, shared=False),
        ms.EdgeTerm("d", ("x", "x"), 0.0),
    ]
    return ms.AutoModel(ms.Bernoulli(), SQUARE, terms), (10, 10)


def three_labels(rng):
    family = ms.Categorical(3)
    terms = [ms.SiteTerm(name, name, rng.normal()) for name in family.names]
    terms.append(ms.EdgeTerm("d", {(name, name): 0.5 for name in family.names}, 0.0))
    return ms.AutoModel(family, SQUARE, terms), (6, 8)


def mixed_gaussian(rng, shape, graph, share):
    b = rng.uniform(0.5, 3)
    terms = [
        ms.SiteTerm("a", "s", 0.0),
        ms.SiteTerm("b", "-x^2", b),
        ms.SiteTerm("c", "x", rng.normal() / 4),
        ms.EdgeTerm("d", ("s", "s"), 0.0),
    ]
    if share:
        terms.append(ms.EdgeTerm("h", ("x", "x"), rng.uniform(0, share) * b / 2))
    return ms.AutoModel(GAUSSIAN, graph, terms), shape


KINDS = {
    "2 labels, 10×10": binary,
    "3 labels, 6×8": three_labels,
    "mixed Gaussian, 8×8 torus": lambda rng: mixed_gaussian(rng, (8, 8), TORUS, 0),
    "with coupled values, 3×4": lambda rng: mixed_gaussian(rng, (3, 4), SQUARE, 0.95),
}


def generated(kind, rng):
    """A model whose phases, if it has several, are of about equal weight."""
    model, shape = KINDS[kind](rng)
    names = [term.name for term in model.terms if term.shared]
    pull = float(rng.choice(PULLS))
    return with_phases(model, shape, names, pull, rng.normal() * 2), shape


def errors_off(key, kind, rng):
    """For each verb, a function that gives its errors in units of the stated ones."""
    model, shape = generated(kind, rng)
    other = model.with_params(d=0.8 * model.params["d"])
    exact = inference.Exact()

    def log_z():
        engine = inference.ThermodynamicIntegration()
        found = inference.log_partition(model, shape, engine=engine, key=key)
        return (found.value - exact.log_partition(model, shape).value) / found.stderr

    def marginals():
        engine = inference.RaoBlackwell()
        found = inference.marginals(model, shape, engine=engine, key=key)
        truth = exact.marginals(model, shape)
        return (found.probabilities - truth.probabilities) / found.stderr

    def divergence():
        engine = inference.Simulation()
        found = inference.divergence(key, model, other, shape, engine=engine)
        truth = inference.divergence(key, model, other, shape, engine=exact)
        return (found.value - truth.value) / found.stderr

    return {"log Z": log_z, "marginals": marginals, "divergence": divergence}


def coverage():
    """Percent covered, over 200 generated models of which most have several phases.

    They are small enough for `Exact`, so the engines for large models are named. A
    refusal is a `ConvergenceError`.
    """
    rng = np.random.default_rng(0)
    covered = collections.defaultdict(list)
    worst = collections.defaultdict(float)
    refused = collections.Counter()
    for seed, kind in zip(range(N_MODELS), itertools.cycle(KINDS)):
        for verb, measure in errors_off(jax.random.key(seed), kind, rng).items():
            try:
                distances = np.abs(measure())
            except ms.ConvergenceError:
                refused[verb] += 1
                continue
            covered[verb].append(np.mean(distances <= 1.96))
            worst[verb] = max(worst[verb], distances.max())
    for verb, shares in covered.items():
        yield {
            "verb": verb,
            "covered, %": 100 * np.mean(shares),
            "most errors off": worst[verb],
            "refused": refused[verb],
        }
