import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"

import hypothesis
import jax
import pytest

DEEP = os.environ.get("MIXEDSTATE_VERIFY") == "deep"
hypothesis.settings.register_profile(
    "project",
    max_examples=60 if DEEP else 6,
    deadline=None,
    derandomize=not DEEP,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("project")
jax.config.update("jax_num_cpu_devices", 4)


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def depth():
    """How many times more examples than CI's quick profile uses."""
    return 10 if DEEP else 1


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live executables would exhaust the process's memory maps."""
    yield
    jax.clear_caches()
