import gc
import os
import pathlib

os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("MPLBACKEND", "Agg")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest

from tests import absent_extras, forced_device, xla_settings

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
        choices=["all", "card", "sample"],
        help="run the tests of answers with every fit forced onto a JAX device: all of them, "
        "as many as a card runs in ten minutes (the default of -m gpu), or a small sample",
    )
    parser.addoption(
        "--xla-defaults",
        action="store_true",
        help="compile as users do; without --device, this runs a sample of the compiled tests",
    )


def pytest_configure(config):
    config.pluginmanager.register(absent_extras)
    if not config.option.xla_defaults:
        xla_settings.compile_quickly()
    # In pyproject.toml this would import JAX before the device count above is set.
    config.addinivalue_line("filterwarnings", "error::jaxreg.ConvergenceWarning")
    if config.option.markexpr == "gpu":
        if jax.default_backend() != "gpu":
            raise pytest.UsageError(
                "-m gpu asks for a GPU, but JAX sees none. --device=card runs the same on a CPU."
            )
        config.option.device = config.option.device or "card"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    if config.option.device:
        items[:] = forced_device.chosen(items, config.option.device)
        for item in items:
            if not item.get_closest_marker("slow"):
                item.add_marker("gpu")
    elif config.option.xla_defaults:
        items[:] = xla_settings.compiled_sample(items)
    else:
        items[:] = [item for item in items if not _needs_an_option(item)]


def _needs_an_option(item):
    return item.get_closest_marker("gpu") or item.get_closest_marker("xla_defaults")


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
