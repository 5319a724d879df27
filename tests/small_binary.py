"""Binary fields on a few sites, solved by listing every one of them."""

import itertools

import numpy as np
from scipy import special

import mixedstate as ms

PAIRS = np.array([[0, 1], [1, 2], [2, 3], [0, 2]])
GRAPH = ms.Graph.from_edges(PAIRS)
STATES = np.array(list(itertools.product([0.0, 1.0], repeat=4)))
ADJACENCY = np.zeros((4, 4))
ADJACENCY[tuple(PAIRS.T)] = 1
ADJACENCY += ADJACENCY.T


def log_probabilities(alpha, coupling, centred=False):
    """Of each of `STATES`, for an α with any leading axes."""
    alpha = np.broadcast_to(alpha, (*np.shape(alpha)[:-1], 4))
    if centred:
        alpha = alpha - coupling * special.expit(alpha) @ ADJACENCY
    together = np.sum(STATES @ ADJACENCY * STATES, axis=1) / 2
    return special.log_softmax(alpha @ STATES.T + coupling * together, axis=-1)


def marginals(alpha, coupling, centred=False):
    return np.exp(log_probabilities(alpha, coupling, centred)) @ STATES


def draw(rng, alpha, coupling, centred=False):
    """One exact field for each row of α."""
    logits = log_probabilities(alpha, coupling, centred)
    return STATES[np.argmax(logits + rng.gumbel(size=logits.shape), axis=-1)]


def log_likelihood(x, alpha, coupling, centred=False):
    numbers = (x @ 2 ** np.arange(3, -1, -1)).astype(int)
    logits = np.broadcast_to(log_probabilities(alpha, coupling, centred), (len(x), 16))
    return logits[np.arange(len(x)), numbers].sum()


def assert_shares(fields, expected, errors=4.5):
    """The mean along the first axis, of independent binary draws."""
    stderr = np.sqrt(expected * (1 - expected) / len(fields))
    assert np.all(np.abs(np.mean(fields, axis=0) - expected) < errors * stderr)
