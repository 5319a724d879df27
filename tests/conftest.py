import gc
import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ["MPLBACKEND"] = "Agg"

from pathlib import Path

import annotation_checks
import hypothesis
import jax
import numpy as np
import pytest

ROOT = Path(__file__).parents[1]
DEEP = os.environ.get("MIXEDSTATE_VERIFY") == "deep"
ALL_CODE_IS_OPTIMISED = pytest.StashKey[bool]()
hypothesis.settings.register_profile(
    "project",
    max_examples=60 if DEEP else 6,
    deadline=None,
    derandomize=not DEEP,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("project")

# Tracing makes many small objects, which the collector would scan far too often.
gc.set_threshold(50_000, 20)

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
    # Only a profiler would read the Python tracebacks within compiled code.
    jax.config.update("jax_traceback_in_locations_limit", 0)
    if jax.__version_info__ < (0, 11):
        flags = [
            os.environ.get("XLA_FLAGS", ""),
            "--xla_cpu_use_fusion_emitters=false",
            # The other cores are busy with other tests.
            "--xla_cpu_parallel_codegen_split_count=1",
        ]
        os.environ["XLA_FLAGS"] = " ".join(flags)

annotation_checks.enforce(every_call=DEEP)

# The modules of a group trace much the same code, so one worker runs them in this
# order. Those that are `optimised` come first, and the rest inherit their faster code.
GROUPS = {
    "video": [
        "test_texture_segmentation",
        "test_texture_recognition",
        "test_cli",
        "test_batch",
        "test_motion_clusters",
        "test_release_references",
        "test_files",
        "test_docs",
    ],
    "fits": [
        "test_fitting",
        "test_fit_invariance",
        "test_fit_optimisers",
        "test_fit_transforms",
        "test_fit_functions",
        "test_fit_models",
        "test_fit_assessment",
        "test_estimators",
        "test_honest_errors",
        "test_least_squares",
        "test_devices",
    ],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark the groups for `--dist loadgroup`. Any other module is a group by itself."""
    group_of = {module: group for group in GROUPS for module in GROUPS[group]}
    position = {module: number for number, module in enumerate(group_of)}
    items.sort(key=lambda item: position.get(item.path.stem, len(position)))
    for item in items:
        module = item.path.stem
        item.add_marker(pytest.mark.xdist_group(group_of.get(module, module)))
        if "depth" in item.fixturenames:
            item.extra_keyword_matches.add("depth")  # for `make verify` to select


def pytest_runtest_setup():
    annotation_checks.start_a_new_sample()


@pytest.fixture
def key():
    return jax.random.key(0)


@pytest.fixture
def depth():
    """How many times more examples than CI's quick profile uses."""
    return 10 if DEEP else 1


@pytest.fixture
def unoptimised_children(monkeypatch):
    """For a test whose subprocesses spend longer compiling code than running it."""
    if not DEEP:
        monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")


@pytest.fixture(scope="session")
def draw_texture():
    """Draws the reference texture from a seed, at one size that is compiled once."""
    from reference import PHI_A, texture

    from mixedstate import inference

    def draw(seed):
        key = jax.random.key(seed)
        return np.array(inference.sample(key, texture(PHI_A), (60, 70), sweeps=60))

    return draw


@pytest.fixture(scope="module")
def optimised(request):
    """For a module that spends longer running compiled code than compiling it."""
    if not request.config.stash.get(ALL_CODE_IS_OPTIMISED, False):
        jax.clear_caches()
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", not DEEP)


@pytest.fixture(autouse=True, scope="module")
def _note_whether_code_is_optimised(request):
    """JAX would reuse a module's slow code even once optimisations are turned on."""
    yield
    request.config.stash[ALL_CODE_IS_OPTIMISED] = "optimised" in request.fixturenames


@pytest.fixture(autouse=True, scope="module")
def _free_compiled_code():
    """Thousands of live executables would exhaust Linux's 65,530 memory maps."""
    yield
    maps = Path("/proc/self/maps")
    if DEEP or not maps.exists() or maps.read_bytes().count(b"\n") > 15_000:
        jax.clear_caches()
