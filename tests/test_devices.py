import socket
import subprocess
import sys

import jax
import numpy as np
import pytest
from reference import PHI_A, published, vector

import mixedstate as ms
from mixedstate import inference, models

MODEL = published(PHI_A, periodic=False)


@pytest.fixture
def mesh():
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax.make_mesh((2, 2), ("x", "y"), devices=jax.devices("cpu"))


@pytest.mark.parametrize(
    ("model", "shape", "chains", "over"),
    [
        (MODEL, (6, 6), 10, "chains"),
        (MODEL, (27, 9), None, "rows"),
        (published(PHI_A), (16, 6), 2, "rows"),
        (
            models.Potts(
                np.random.default_rng(0).normal(size=(18, 5, 2)),
                np.random.default_rng(0).random((2, 18, 5)),
            ),
            None,
            None,
            None,
        ),
        (
            ms.AutoModel(MODEL.family, ms.Graph.complete(5), MODEL.terms[:3]),
            None,
            8,
            None,
        ),
    ],
    ids=["chains", "rows", "torus", "arrays", "graph"],
)
def test_sharded_draws_equal_one_devices(model, shape, chains, over, mesh):
    one, many = (
        inference.sample(
            jax.random.key(0), model, shape, sweeps=6, chains=chains, engine=e
        )
        for e in (None, inference.Sharded(mesh, over))
    )
    np.testing.assert_allclose(many, one, atol=1e-5)


def test_a_sharded_fit_equals_one_devices(mesh):
    x = inference.sample(jax.random.key(0), MODEL, (300, 300), sweeps=10, chains=2)
    one, many = (
        inference.fit(
            models.MotionTexture(), x, engine=inference.PseudoLikelihood(mesh=m)
        )
        for m in (None, mesh)
    )
    np.testing.assert_allclose(
        [vector(many.params), vector(many.stderr)],
        [vector(one.params), vector(one.stderr)],
        rtol=1e-6,
    )


WORKER = """
import sys
import jax
import numpy as np
jax.config.update("jax_platforms", "cpu")
# JAX has no setting for the address that its CPU collectives listen on.
from jax._src.lib import _jax
gloo = _jax.make_gloo_tcp_collectives
_jax.make_gloo_tcp_collectives = lambda **options: gloo(**options, hostname="127.0.0.1")
address = sys.argv[1]
jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address, initialization_timeout=120)
from jax.experimental.multihost_utils import process_allgather
from mixedstate import inference, models

mesh = jax.make_mesh((2,), ("x",))
model = models.MotionTexture(-0.8, 1.5, 0.3, (0.3,) * 4, (0.2,) * 4)
engines = None, inference.Sharded(mesh)
one, two = (inference.sample(jax.random.key(0), model, (300, 300), sweeps=10, engine=e) for e in engines)
assert not two.is_fully_addressable
assert np.mean(np.abs(process_allgather(two, tiled=True) - np.asarray(one)) > 1e-4) < 1e-3
fits = [inference.fit(models.MotionTexture(), one, engine=inference.PseudoLikelihood(mesh=m)) for m in (None, mesh)]
np.testing.assert_allclose(*(list(fit.params.values()) for fit in fits), rtol=1e-6)
print("agreed")
"""


def test_two_processes_on_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, address, rank],
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]
    try:
        assert all("agreed" in worker.communicate(timeout=240)[0] for worker in workers)
    finally:
        for worker in workers:
            worker.kill()
