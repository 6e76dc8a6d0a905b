"""Under `pytest --xla-defaults`, the tests compile the programs that a user would get."""

import ast
import os
import subprocess
import sys

import jax
import pytest

pytestmark = pytest.mark.xla_defaults
# These leave a program's arithmetic as it is.
HARMLESS = {
    "jax_compilation_cache_dir",
    "jax_num_cpu_devices",
    "jax_persistent_cache_min_compile_time_secs",
    "jax_traceback_in_locations_limit",
}
_PRINT_SETTINGS = "import jax; print({k: str(v) for k, v in jax.config.values.items()})"


def test_xla_has_no_flags():
    assert "XLA_FLAGS" not in os.environ


def test_jax_is_set_as_in_a_fresh_process():
    plain = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
    printed = subprocess.check_output([sys.executable, "-c", _PRINT_SETTINGS], env=plain, text=True)
    defaults = ast.literal_eval(printed)
    changed = {name for name, value in defaults.items() if str(jax.config.values[name]) != value}
    assert changed <= HARMLESS
