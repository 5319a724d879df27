"""THRML and PGMax, set up as their documentation shows."""

import types

import jax
import jax.numpy as jnp
import numpy as np


def thrml_ising(side):
    """A function that runs some four-colour sweeps of an 8-neighbour Ising model."""
    from thrml import Block, SamplingSchedule, SpinNode, sample_states
    from thrml.models import IsingEBM, IsingSamplingProgram

    grid = [[SpinNode() for _ in range(side)] for _ in range(side)]
    steps = ((0, 1), (1, 0), (1, 1), (1, -1))
    edges = [
        (grid[i][j], grid[i + p][j + q])
        for i, j in np.ndindex(side, side)
        for p, q in steps
        if i + p < side and 0 <= j + q < side
    ]
    nodes = [node for row in grid for node in row]
    blocks = [
        Block([node for row in grid[i::2] for node in row[j::2]])
        for i, j in np.ndindex(2, 2)
    ]
    model = IsingEBM(
        nodes, edges, jnp.zeros(len(nodes)), jnp.full(len(edges), 0.1), jnp.array(1.0)
    )
    program, start = (
        IsingSamplingProgram(model, blocks, []),
        [jnp.zeros(len(block), bool) for block in blocks],
    )

    @jax.jit(static_argnums=1)
    def run(key, sweeps):
        return sample_states(
            key, program, SamplingSchedule(sweeps, 1, 1), start, [], blocks
        )

    return run


def pgmax_potts(log_unary, coupling):
    """A function that gives the marginals after some undamped iterations."""
    import jax.extend.backend

    jax.lib.xla_bridge = types.SimpleNamespace(
        get_backend=jax.extend.backend.get_backend
    )  # PGMax needs this old name
    from pgmax import fgraph, fgroup, infer, vgroup

    *shape, labels = log_unary.shape
    variables = vgroup.NDVarArray(num_states=labels, shape=tuple(shape))
    graph = fgraph.FactorGraph(variable_groups=variables)
    pairs = [
        [variables[i, j], variables[i + p, j + q]]
        for i, j in np.ndindex(*shape)
        for p, q in ((0, 1), (1, 0))
        if i + p < shape[0] and j + q < shape[1]
    ]
    graph.add_factors(
        fgroup.PairwiseFactorGroup(
            variables_for_factors=pairs, log_potential_matrix=coupling * np.eye(labels)
        )
    )
    bp = infer.build_inferer(graph.bp_state, backend="bp")
    start = bp.init(evidence_updates={variables: log_unary})

    @jax.jit(static_argnums=1)
    def run(arrays, iterations):
        return infer.get_marginals(
            bp.get_beliefs(
                bp.run(arrays, num_iters=iterations, damping=0.0, temperature=1.0)
            )
        )[variables]

    return lambda iterations: run(start, iterations)
