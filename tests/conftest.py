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

from tests import forced_device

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


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        choices=["all", "sample"],
        help="run the tests of answers, or a sample, with every fit forced onto a JAX device",
    )


def pytest_configure(config):
    # In pyproject.toml this would import JAX before the device count above is set.
    config.addinivalue_line("filterwarnings", "error::jaxreg.ConvergenceWarning")
    if config.option.markexpr == "gpu":
        if jax.default_backend() != "gpu":
            raise pytest.UsageError(
                "-m gpu asks for a GPU, but JAX sees none. --device=all runs the same on a CPU."
            )
        config.option.device = config.option.device or "all"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.device:
        items[:] = forced_device.chosen(items, sample=config.option.device == "sample")
        for item in items:
            if not item.get_closest_marker("slow"):
                item.add_marker("gpu")
    else:
        items[:] = [item for item in items if not item.get_closest_marker("gpu")]


@pytest.fixture(autouse=True)
def _force_device(request, monkeypatch):
    if request.config.option.device:
        forced_device.force(monkeypatch)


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
