"""How the tests compile: quickly as a rule, and as users do under `pytest --xla-defaults`."""

import os
from importlib.metadata import version

import jax

from tests.sampling import sample

# These halve the time of compiling. jaxlib 0.12 rejects the first.
_QUICK_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
_COMPILED = (
    "tests/objective/", "tests/solvers/", "tests/sizes/test_pure_answers.py",
    "tests/test_device_route.py", "tests/test_gpu.py", "tests/workflows/test_traced_predict.py",
)  # fmt: skip
_SHARE = 1 / 25  # This takes about a minute.


def compile_quickly():
    """The problems are tiny, so compiling is nearly all of the time.

    XLA reads its flags when JAX first looks for a device, so this must come before that.
    """
    if version("jaxlib").startswith("0.10."):
        os.environ.setdefault("XLA_FLAGS", _QUICK_FLAGS)
    jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")


def compiled_sample(items):
    """Some of the tests that compile, and those that check that the defaults are in force."""
    checks = [item for item in items if item.get_closest_marker("xla_defaults")]
    return checks + sample([item for item in items if item.nodeid.startswith(_COMPILED)], _SHARE)
