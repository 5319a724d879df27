"""Several devices, or several processes, give the results of one."""

import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from reference import PHI_A, published, vector

import mixedstate as ms
from mixedstate import inference, models

WORKER = Path(__file__).with_name("distributed_worker.py")
TEXTURE = published(PHI_A, periodic=False)
TORUS = published(PHI_A, periodic=True)
POTTS = models.Potts(
    np.random.default_rng(0).normal(size=(18, 5, 2)),
    np.random.default_rng(0).random((2, 18, 5)),
)
ON_A_GRAPH = ms.AutoModel(TEXTURE.family, ms.Graph.complete(5), TEXTURE.terms[:3])


@pytest.fixture
def mesh():
    devices = jax.devices("cpu")
    with jax.default_device(devices[0]):
        yield jax.make_mesh((2, 2), ("x", "y"), devices=devices)


@pytest.mark.parametrize(
    ("model", "shape", "chains", "over"),
    [
        (TEXTURE, (6, 6), 10, "chains"),
        (TEXTURE, (27, 9), None, "rows"),
        (TORUS, (16, 6), 2, "rows"),
        (POTTS, None, None, None),
        (ON_A_GRAPH, None, 8, None),
    ],
    ids=["chains", "rows", "torus", "arrays", "graph"],
)
def test_sharded_draws_equal_one_devices(model, shape, chains, over, mesh):
    def draw(engine):
        key = jax.random.key(0)
        return inference.sample(
            key, model, shape, sweeps=6, chains=chains, engine=engine
        )

    one = draw(None)
    many = draw(inference.Sharded(mesh, over))
    np.testing.assert_allclose(many, one, atol=1e-5)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto])
def test_sharding_within_a_mesh_that_is_set(kind):
    devices = jax.devices("cpu")
    mesh = jax.make_mesh((2, 2), ("x", "y"), (kind, kind), devices=devices)

    def draw(engine):
        key = jax.random.key(0)
        return inference.sample(key, TEXTURE, (27, 9), sweeps=6, engine=engine)

    with jax.set_mesh(mesh):
        many = draw(inference.Sharded(mesh))
    np.testing.assert_allclose(many, draw(None), atol=1e-5)


def test_a_sharded_fit_equals_one_devices(mesh, key):
    x = inference.sample(key, TEXTURE, (300, 300), sweeps=10, chains=2)
    template = models.MotionTexture()
    one = inference.fit(template, x)
    engine = inference.PseudoLikelihood(mesh=mesh)
    with jax.set_mesh(mesh):
        many = inference.fit(template, np.asarray(x), engine=engine)
    np.testing.assert_allclose(vector(many.params), vector(one.params), rtol=1e-6)
    np.testing.assert_allclose(vector(many.stderr), vector(one.stderr), rtol=1e-6)


def free_loopback_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        host, port = probe.getsockname()
    return f"{host}:{port}"


@pytest.mark.usefixtures("unoptimised_children")
def test_two_processes_on_loopback():
    address = free_loopback_address()
    workers = []
    try:
        for rank in range(2):
            command = [sys.executable, WORKER, address, str(rank)]
            workers.append(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        for worker in workers:
            output, _ = worker.communicate(timeout=240)
            assert "agreed" in output
    finally:
        for worker in workers:
            worker.kill()
