"""THRML and PGMax, set up as their documentation shows."""

import types
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

FOUR_NEIGHBOURS = ((0, 1), (1, 0))
EIGHT_NEIGHBOURS = ((0, 1), (1, 0), (1, 1), (1, -1))


def grid_edges(rows, cols, offsets):
    """Yield the two sites of each edge of a grid with free borders."""
    for i, j in np.ndindex(rows, cols):
        for down, right in offsets:
            if i + down < rows and 0 <= j + right < cols:
                yield (i, j), (i + down, j + right)


def thrml_ising(side):
    """A function that runs some four-colour sweeps of an 8-neighbour Ising model."""
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    nodes = [SpinNode() for _ in range(side * side)]
    grid = np.array(nodes, object).reshape(side, side)
    edges = [(grid[a], grid[b]) for a, b in grid_edges(side, side, EIGHT_NEIGHBOURS)]
    blocks = [Block(list(grid[i::2, j::2].flat)) for i, j in np.ndindex(2, 2)]

    biases = jnp.zeros(len(nodes))
    weights = jnp.full(len(edges), 0.1)
    inverse_temperature = jnp.array(1.0)
    model = IsingEBM(nodes, edges, biases, weights, inverse_temperature)
    program = IsingSamplingProgram(model, blocks, [])
    start = [jnp.zeros(len(block), bool) for block in blocks]

    @jax.jit(static_argnums=1)
    def run(key, sweeps):
        schedule = SamplingSchedule(sweeps, 1, 1)
        return sample_states(key, program, schedule, start, [], blocks)

    return run


def pgmax_potts(log_unary, coupling):
    """A function that gives the marginals after some undamped iterations."""
    import jax.extend.backend

    # PGMax looks for the backend under a name that JAX has removed.
    get_backend = jax.extend.backend.get_backend
    jax.lib.xla_bridge = types.SimpleNamespace(get_backend=get_backend)
    from pgmax import fgraph, fgroup, infer, vgroup

    rows, cols, n_labels = log_unary.shape
    variables = vgroup.NDVarArray(num_states=n_labels, shape=(rows, cols))
    graph = fgraph.FactorGraph(variable_groups=variables)
    edges = grid_edges(rows, cols, FOUR_NEIGHBOURS)
    factors = fgroup.PairwiseFactorGroup(
        variables_for_factors=[[variables[a], variables[b]] for a, b in edges],
        log_potential_matrix=coupling * np.eye(n_labels),
    )
    graph.add_factors(factors)
    bp = infer.build_inferer(graph.bp_state, backend="bp")
    start = bp.init(evidence_updates={variables: log_unary})

    @jax.jit(static_argnums=1)
    def run(arrays, iterations):
        arrays = bp.run(arrays, num_iters=iterations, damping=0.0, temperature=1.0)
        return infer.get_marginals(bp.get_beliefs(arrays))[variables]

    return partial(run, start)
