"""Label problems as plain arrays, solved by listing every labelling."""

import itertools
from typing import NamedTuple

import numpy as np
from scipy import special

import mixedstate as ms
from mixedstate import models


class Problem(NamedTuple):
    unary: np.ndarray  # (sites, labels)
    pairs: np.ndarray  # (edges, 2)
    tables: np.ndarray  # (edges, head's label, tail's label)

    @classmethod
    def random(cls, seed, n_sites=7, n_labels=3, n_edges=11, forbidden=0.1):
        """Edges in either direction, with strong tables that forbid some pairs."""
        rng = np.random.default_rng(seed)
        every_pair = np.array(list(itertools.combinations(range(n_sites), 2)))
        pairs = rng.permuted(rng.permutation(every_pair)[:n_edges], axis=1)
        tables = 2 * rng.normal(size=(n_edges, n_labels, n_labels))
        tables[rng.random(tables.shape) < forbidden] = -np.inf
        tables[:, 0, 0] = 0.0  # so that some labelling is allowed
        graph = ms.Graph.from_edges(pairs, n_sites)
        unary = rng.normal(size=(n_sites, n_labels))
        return cls(unary, np.asarray(graph.pairs), tables)

    def model(self):
        graph = ms.Graph.from_edges(self.pairs, len(self.unary))
        return models.Potts(self.unary, graph=graph, compatibility=self.tables)

    def log_weights(self, labellings):
        labellings = np.asarray(labellings, int)
        n_sites = len(self.unary)
        heads, tails = self.pairs.T
        edges = np.arange(len(heads))
        on_sites = self.unary[np.arange(n_sites), labellings]
        on_edges = self.tables[edges, labellings[..., heads], labellings[..., tails]]
        return on_sites.sum(-1) + on_edges.sum(-1)

    def solve(self):
        n_sites, n_labels = self.unary.shape
        labellings = np.array(list(itertools.product(range(n_labels), repeat=n_sites)))
        log_weights = self.log_weights(labellings)
        one_hot = np.eye(n_labels)[labellings]
        marginals = np.tensordot(special.softmax(log_weights), one_hot, 1)
        return Truth(special.logsumexp(log_weights), marginals, -log_weights.max())


class Truth(NamedTuple):
    log_z: float
    marginals: np.ndarray
    least_energy: float
