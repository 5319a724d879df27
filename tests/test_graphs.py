import itertools

import libpysal
import networkx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mixedstate as ms
from mixedstate.testing import strategies


def pairs(graph):
    return {frozenset(pair) for pair in graph.pairs.tolist()}


def edges_by_looping(lattice, offset, shape):
    edges = []
    for head in np.ndindex(shape):
        tail = np.add(head, offset)
        inside = ((tail >= 0) & (tail < shape)).all()
        if inside or lattice.periodic:
            head_number = np.ravel_multi_index(head, shape)
            tail_number = np.ravel_multi_index(tail, shape, "wrap")
            edges.append((head_number, tail_number))
    return edges


LATTICES = st.integers(1, 3).flatmap(lambda ndim: strategies.lattices(ndim, reach=2))


@settings(max_examples=100)
@given(LATTICES, st.data())
def test_lattice_edges_and_colours(lattice, data):
    sides = []
    for reach in lattice.reach:
        shortest = 2 * reach + 1 if lattice.periodic else 1
        sides.append(data.draw(st.integers(shortest, 8)))
    shape = tuple(sides)
    colours = lattice.colouring(shape).ravel()
    for k, offset in enumerate(lattice.offsets):
        heads, tails, _ = lattice.edges(k, shape)
        assert list(zip(heads, tails)) == edges_by_looping(lattice, offset, shape)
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
    matrix = networkx.to_scipy_sparse_array(source)
    edges = np.array(source.edges).reshape(-1, 2)
    doubled = np.concatenate([edges, edges[:, ::-1]])
    both_ways = ms.Graph.from_edges(doubled, len(source))
    graphs = [ms.Graph(source), ms.Graph(matrix), ms.Graph(matrix.toarray()), both_ways]
    for graph in graphs:
        assert pairs(graph) == set(map(frozenset, source.edges))
        assert np.diff(graph.colouring()[graph.pairs]).all()
    np.testing.assert_array_equal(both_ways.pairs, edges)


@pytest.mark.parametrize("convert", [lambda w: w, libpysal.graph.Graph.from_W])
def test_libpysal_weights_keep_their_values(convert):
    weights = libpysal.weights.lat2W(1, 3)
    weights.transform = "r"
    graph = ms.Graph(convert(weights))
    assert graph.pairs.tolist() == [[0, 1], [1, 2]]
    # An end gives its one neighbour 1, and the middle gives each of its two ½.
    assert graph.edge_values(convert(weights)).tolist() == [0.75, 0.75]


def test_directed_nearest_neighbours_are_symmetrised_on_request():
    points = np.array([[0.0, 0], [1, 0], [3, 0], [7, 0]])
    nearest = libpysal.weights.KNN(points, k=1)
    with pytest.raises(ms.ModelError, match="symmetrise=True"):
        ms.Graph(nearest)
    assert ms.Graph(nearest, symmetrise=True).pairs.tolist() == [[0, 1], [1, 2], [2, 3]]


def test_nearest_neighbours_match_brute_force():
    points = np.random.default_rng(0).random((40, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    expected = set()
    for i, nearest in enumerate(np.argsort(distances)[:, 1:4]):
        expected |= {frozenset((i, j)) for j in nearest}
    assert pairs(ms.Graph.from_coordinates(points, 3)) == expected

    coincident = ms.Graph.from_coordinates(np.zeros((3, 2)), 5)
    every_pair = itertools.combinations(range(3), 2)
    assert pairs(coincident) == set(map(frozenset, every_pair))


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
        (lambda: ms.Lattice([1], periodic=True, reflect=True), "not both"),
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
