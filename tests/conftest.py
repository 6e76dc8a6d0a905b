import gc
import os
import pathlib
from importlib.metadata import version

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if version("jaxlib").startswith("0.10."):  # halves compile time; jaxlib 0.12 rejects the flag
    os.environ.setdefault(
        "XLA_FLAGS", "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
    )

import jax
import pytest

# The problems are tiny, so compiling is nearly all of the time.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(100_000)  # tracing makes many small objects


@pytest.fixture(autouse=True, scope="session")
def _share_programs(tmp_path_factory):
    """Modules and workers of one run reuse what another has compiled."""
    folder = tmp_path_factory.getbasetemp()
    folder = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    jax.config.update("jax_compilation_cache_dir", str(folder / "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def pytest_configure(config):
    if config.option.markexpr == "gpu" and jax.default_backend() != "gpu":
        raise pytest.UsageError("-m gpu asks for the GPU tests, but JAX sees no GPU.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True, scope="module")
def _drop_programs():
    yield
    jax.clear_caches()


@pytest.fixture
def x64():
    with jax.enable_x64(True):
        yield


@pytest.fixture
def public():
    """Public data sets, which their licences keep out of the repository."""
    default = pathlib.Path(__file__).parents[2] / "shared" / "data"
    folder = pathlib.Path(os.environ.get("JAXREG_DATA", default))
    if not folder.is_dir():
        pytest.skip("set JAXREG_DATA to the folder of public data sets")
    return folder
