import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"

from pathlib import Path

import hypothesis
import jax
import jaxtyping
import pytest

ROOT = Path(__file__).parents[1]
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
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")
jax.config.update("jax_debug_key_reuse", True)
# Many test modules need the same compiled code, which the workers share on disk.
jax.config.update("jax_compilation_cache_dir", str(ROOT / ".pytest_cache" / "jax"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)
if not DEEP:
    # Most of the suite's time would go on optimising code that runs once.
    jax.config.update("jax_disable_most_optimizations", True)
    if jax.__version_info__ < (0, 11):
        flags = os.environ.get("XLA_FLAGS", "")
        os.environ["XLA_FLAGS"] = f"{flags} --xla_cpu_use_fusion_emitters=false"


def enforce_annotations():
    """Check types and array shapes at every call within the library.

    The command line is left out, because Typer gives its annotations another meaning.
    """
    parts = {path.stem for path in (ROOT / "mixedstate").glob("[a-z]*")}
    parts = (parts - {"cli"}) | {"inference", "models"}
    modules = [f"mixedstate.{part}" for part in parts]
    jaxtyping.install_import_hook(modules, "beartype.beartype")


enforce_annotations()


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def depth():
    """How many times more examples than CI's quick profile uses."""
    return 10 if DEEP else 1


@pytest.fixture(scope="module")
def optimised():
    """For a module that spends longer running compiled code than compiling it."""
    jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", not DEEP)


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live executables would exhaust Linux's 65,530 memory maps."""
    yield
    maps = Path("/proc/self/maps")
    if DEEP or not maps.exists() or maps.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
