"""One of two processes that share a draw and a fit, and compare them with their own.

python distributed_worker.py COORDINATOR_ADDRESS RANK
"""

import functools
import sys

import jax
import numpy as np
from jax._src.lib import _jax
from jax.experimental.multihost_utils import process_allgather

from mixedstate import inference, models


def connect(address, rank):
    jax.config.update("jax_platforms", "cpu")
    # JAX has no setting for the address that its CPU collectives listen on.
    _jax.make_gloo_tcp_collectives = functools.partial(
        _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,
        initialization_timeout=120,
    )


def compare():
    mesh = jax.make_mesh((2,), ("x",))
    model = models.MotionTexture(-0.8, 1.5, 0.3, (0.3,) * 4, (0.2,) * 4)

    def draw(engine):
        key = jax.random.key(0)
        return inference.sample(key, model, (300, 300), sweeps=10, engine=engine)

    x = np.asarray(draw(None))
    sharded = draw(inference.Sharded(mesh))
    assert not sharded.is_fully_addressable
    differs = np.abs(process_allgather(sharded, tiled=True) - x) > 1e-4
    assert differs.mean() < 1e-3

    def estimates(engine):
        fitted = inference.fit(models.MotionTexture(), x, engine=engine)
        return list(fitted.params.values())

    alone = estimates(None)
    together = estimates(inference.PseudoLikelihood(mesh=mesh))
    np.testing.assert_allclose(alone, together, rtol=1e-6)


if __name__ == "__main__":
    connect(address=sys.argv[1], rank=int(sys.argv[2]))
    compare()
    print("agreed")
