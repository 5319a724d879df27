import itertools

import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

import mixedstate as ms
from mixedstate.testing import strategies


def pairs(graph):
    return {frozenset(pair) for pair in graph.pairs.tolist()}


@settings(max_examples=100)
@given(
    st.integers(1, 3).flatmap(lambda ndim: strategies.lattices(ndim, reach=2)),
    st.data(),
)
def test_lattice_edges_and_colours(lattice, data):
    shape = tuple(
        data.draw(st.integers(2 * r + 1 if lattice.periodic else 1, 8))
        for r in lattice.reach
    )
    colours = lattice.colouring(shape).ravel()
    for k, offset in enumerate(lattice.offsets):
        ends = [(i, np.add(i, offset)) for i in np.ndindex(shape)]
        ends = [
            e for e in ends if lattice.periodic or ((e[1] >= 0) & (e[1] < shape)).all()
        ]
        expected = [
            tuple(np.ravel_multi_index(end, shape, "wrap") for end in edge)
            for edge in ends
        ]
        heads, tails, _ = lattice.edges(k, shape)
        assert list(zip(heads, tails)) == expected
        assert (colours[heads] != colours[tails]).all()


@pytest.mark.parametrize(
    "source",
    [
        networkx.gnm_random_graph(500, 3000, seed=0),
        networkx.complete_graph(80),
        networkx.star_graph(200),
        networkx.empty_graph(3),
    ],
    ids=["random", "complete", "star", "empty"],
)
def test_every_way_in_gives_the_same_properly_coloured_graph(source):
    matrix, edges = (
        networkx.to_scipy_sparse_array(source),
        np.array(source.edges).reshape(-1, 2),
    )
    both_ways = ms.Graph.from_edges(
        np.concatenate([edges, edges[:, ::-1]]), len(source)
    )
    for graph in (
        ms.Graph(source),
        ms.Graph(matrix),
        ms.Graph(matrix.toarray()),
        both_ways,
    ):
        assert pairs(graph) == set(map(frozenset, source.edges))
        assert np.diff(graph.colouring()[graph.pairs]).all()
    np.testing.assert_array_equal(both_ways.pairs, edges)


def test_libpysal_weights_are_read_by_their_pattern():
    weights = type(
        "W",
        (),
        {
            "__module__": "libpysal.weights",
            "sparse": sparse.csr_matrix([[0, 1, 0], [0.5, 0, 0.5], [0, 1, 0]]),
        },
    )
    assert ms.Graph(weights()).pairs.tolist() == [[0, 1], [1, 2]]


def test_nearest_neighbours_match_brute_force():
    points = np.random.default_rng(0).random((40, 2))
    nearest = np.argsort(np.linalg.norm(points[:, None] - points, axis=-1))[:, 1:4]
    assert pairs(ms.Graph.from_coordinates(points, 3)) == {
        frozenset((i, j)) for i in range(40) for j in nearest[i]
    }
    assert pairs(ms.Graph.from_coordinates(np.zeros((3, 2)), 5)) == set(
        map(frozenset, itertools.combinations(range(3), 2))
    )


def test_edge_values_follow_the_pairs():
    matrix = np.array([[0, 2.0, 3], [2, 0, 0], [3, 0, 0]])
    assert ms.Graph(matrix).edge_values(matrix).tolist() == [2, 3]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: ms.Graph([[0, 1, 0], [1, 0, 1], [0, 0, 0]]),
            "not symmetric: site 1 has 1 for site 2",
        ),
        (lambda: ms.Graph([[0, 1], [2, 0]]), "not symmetric: site 0"),
        (lambda: ms.Graph([[0, 0], [0, 1]]), "site 1 is its own neighbour"),
        (lambda: ms.Graph(np.zeros((3, 2))), "square"),
        (lambda: ms.Graph.from_edges([[0, 5]], 3), "edge 0 joins"),
        (lambda: ms.Graph.complete(10**6), "past the limit"),
        (lambda: ms.Lattice([(0, 1), (0, -1)]), "opposite"),
        (lambda: ms.Lattice([(0, 0)]), "own neighbour"),
        (
            lambda: ms.Lattice([(0, 1)], periodic=True).colouring((4, 2)),
            "sides of at least",
        ),
    ],
)
def test_ill_formed_graphs_are_refused(build, message):
    with pytest.raises(ms.MixedStateError, match=message):
        build()
