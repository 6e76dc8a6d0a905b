"""`python -m bench.programs cpu|h100`: what XLA makes of the pure functions, in float32.

Nothing is run, and only the compile time depends on how busy the machine is. `h100` compiles for
a description of that card, so it needs none. A kernel is one of XLA's fusions; calls to libraries
such as LAPACK and cuBLAS cost little to compile, and are not counted.
"""

import argparse
import os
import pathlib
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib.metadata import distributions
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies

import jaxreg
from bench import by_hand, report
from bench.brief import usually
from jaxreg.linalg import programs

HEAD = ("Call", "X", "Kernels", "At most", "Reserved", "At most", "Places that wait", "Compile")
MB = 10**6
GB = 10**9

# An H100 SXM with 80 GB, in the fields of XLA's GpuTargetConfigProto.
_H100_MEMORY = 84_929_347_584
_H100_FIELDS = {
    "cuda_compute_capability": "{ major: 9 }",
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": _H100_MEMORY,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 * 2**20,
    "shared_memory_per_core": 228 * 2**10,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "registers_per_core_limit": 2**16,
    "registers_per_block_limit": 2**16,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
_PREALLOCATED = 0.75  # JAX takes this share of a card, and jaxreg plans within it.


class Case(NamedTuple):
    name: str
    function: Callable[..., object]
    arguments: tuple[jax.ShapeDtypeStruct, ...]  # X comes first.
    most_kernels: int | None = None
    most_bytes: int | None = None


class Figures(NamedTuple):
    kernels: int
    reserved: int  # in bytes, beside the arguments and the results
    waits: int
    seconds: float


def _floats(*shape: int) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, "float32")


def _table(rows: int, columns: int, lams: int | None = None) -> tuple[jax.ShapeDtypeStruct, ...]:
    """X, y, and one lam or several."""
    return _floats(rows, columns), _floats(rows), _floats() if lams is None else _floats(lams)


def _for_each_lam(function: Callable[..., object]) -> Callable[..., object]:
    return jax.vmap(function, in_axes=(None, None, 0))


_newton_descent = partial(jaxreg.gradient_descent, family="binomial")
_rate_descent = partial(_newton_descent, learning_rate=0.1)
_readme_descent = partial(_newton_descent, learning_rate=0.5, steps=2000)
_logistic = partial(jaxreg.solve, family="binomial")
_lasso = partial(jaxreg.solve, penalty="l1")
_logistic_sweep = partial(jaxreg.sweep, family="binomial")
_refitted = partial(jaxreg.cross_validate, refit=True)
_plain_newton = partial(by_hand.newton, family="binomial", penalty="l2")


def _theta_alone(X, y, lam):
    return _rate_descent(X, y, lam).theta


def _weighted_descent(X, y, lam, weights):
    return _rate_descent(X, y, lam, weights=weights)


def _banded_gradient(X, Y, lams):
    bands = jaxreg.Banded(np.repeat(np.arange(3), [64, 128, 192]))
    return jax.grad(lambda at: jaxreg.cross_validate(X, Y, at[None], penalty=bands).mean[0])(lams)


_SMALL = _table(500, 20)
_SMALL_PATH = _table(500, 20, lams=20)
_TALL = _table(10**6, 200)
_TALL_PATH = _table(10**6, 200, lams=100)
_EMBEDDINGS = _floats(4096, 384), jax.ShapeDtypeStruct((4096,), "int32")
_PROBE = Case(
    "`solve`, 10 classes",
    partial(jaxreg.solve, lam=10.0, family=jaxreg.Multinomial(10)),
    _EMBEDDINGS,
    most_bytes=100 * MB,
)
_TRACED_PROBE = Case(
    "The same with a traced lam, which may be 0",
    partial(jaxreg.solve, family=jaxreg.Multinomial(10)),
    (*_EMBEDDINGS, _floats()),
)
_BANDED = Case(
    "`grad` of `cross_validate`, 3 bands and 500 targets",
    _banded_gradient,
    (_floats(1000, 384), _floats(1000, 500), _floats(3, 500)),
    most_bytes=500 * MB,
)
CASES = {
    "cpu": [
        Case("Newton's method by hand, logistic", _plain_newton, _SMALL),
        Case("Descent at a rate, theta alone", _theta_alone, _SMALL, most_kernels=25),
        Case("Descent at a rate", _rate_descent, _SMALL, most_kernels=60),
        Case("Descent with no rate", _newton_descent, _SMALL, most_kernels=100),
        Case("`normal_equation`", jaxreg.normal_equation, _SMALL, most_kernels=55),
        Case("`solve`, ridge", jaxreg.solve, _SMALL, most_kernels=55),
        Case("`solve`, logistic", _logistic, _SMALL, most_kernels=90),
        Case("`solve`, lasso", _lasso, _SMALL, most_kernels=140),
        Case("`sweep` of 20 lams, ridge", jaxreg.sweep, _SMALL_PATH, most_kernels=75),
        Case("`sweep` of 20 lams, logistic", _logistic_sweep, _SMALL_PATH, most_kernels=140),
        Case("`cross_validate` of 20 lams, ridge", jaxreg.cross_validate, _SMALL_PATH),
        Case("The same with `refit=True`", _refitted, _SMALL_PATH),
        _PROBE,
        _TRACED_PROBE,
        _BANDED,
    ],
    "h100": [
        Case("Descent at a rate", _readme_descent, _TALL),
        Case("`vmap` of that over 100 lams", _for_each_lam(_readme_descent), _TALL_PATH),
        Case(
            "`vmap` of that over 1,000 lams",
            _for_each_lam(_readme_descent),
            _table(10**7, 100, lams=1000),
            most_bytes=16 * GB,
        ),
        Case(
            "Descent at a rate, with weights",
            _weighted_descent,
            (*_table(16 * 10**6, 500), _floats(16 * 10**6)),
            most_bytes=8 * GB,
        ),
        Case(
            "`vmap` of descent with no rate over 100 lams",
            _for_each_lam(_newton_descent),
            _table(569, 30, lams=100),
        ),
        Case("`sweep` of 100 lams, logistic", _logistic_sweep, _TALL_PATH, most_bytes=8 * GB),
        Case("`normal_equation`", jaxreg.normal_equation, _table(10**7, 500), most_bytes=8 * GB),
    ],
}


def places_that_wait(program: str) -> int:
    """In a compiled program's text, the branches and the loops of unknown length.

    Each time that it comes to one, a card hands the condition to the host, and waits.
    """
    places = [line for line in program.splitlines() if re.search(r" (while|conditional)\(", line)]
    return sum("known_trip_count" not in place for place in places)


def measure(case: Case, device: jax.Device) -> Figures:
    sharding = jax.sharding.SingleDeviceSharding(device)
    arguments = [argument.update(sharding=sharding) for argument in case.arguments]
    jax.clear_caches()  # No row may profit from what an earlier one has traced.
    started = time.perf_counter()
    compiled = jax.jit(case.function).lower(*arguments).compile()
    seconds = time.perf_counter() - started
    text = compiled.as_text()
    return Figures(
        kernels=text.count(" fusion("),
        reserved=compiled.memory_analysis().temp_size_in_bytes,
        waits=places_that_wait(text),
        seconds=seconds,
    )


def _memory(size: int) -> str:
    return f"{size / GB:.3g} GB" if size >= GB else f"{size / MB:.3g} MB"


def _beside_goal(value: int, most: int | None, text: Callable[[int], str]) -> list[str]:
    if most is None:
        return [text(value), ""]
    return [text(value), text(most) + " (missed)" * (value > most)]


def _passes(case: Case, device: jax.Device) -> bool:
    """Print a case's row, or why it could not be compiled."""
    cells = [case.name, " x ".join(f"{side:,}" for side in case.arguments[0].shape)]
    try:
        found = measure(case, device)
    except Exception as error:
        print(report.line([*cells, report.failure(error), "", "", "", "", ""]), flush=True)
        return False
    cells += _beside_goal(found.kernels, case.most_kernels, str)
    cells += _beside_goal(found.reserved, case.most_bytes, _memory)
    cells += [str(found.waits), report.duration(found.seconds)]
    print(report.line(cells), flush=True)
    return not any(cell.endswith("(missed)") for cell in cells)


def _absent_for_a_card() -> list[str]:
    """What is yet to be installed, each as a sentence."""
    installed = {package.name.replace("_", "-") for package in distributions()}
    absent = []
    if not installed & {"jax-cuda12-pjrt", "jax-cuda13-pjrt"}:
        version = jax.lib.__version__
        absent.append(
            "JAX's CUDA plugin is absent. In an environment of its own, run: pip install . "
            f"jaxlib=={version} jax-cuda13-plugin=={version} jax-cuda13-pjrt=={version}"
        )
    if shutil.which("ptxas") is None:
        folder = pathlib.Path(jax.__file__).parents[1] / "nvidia" / "cu13" / "bin"
        absent.append(
            "ptxas is not on the PATH. Run: pip install nvidia-cuda-nvcc, and then: "
            f"export PATH={folder}{os.pathsep}$PATH"
        )
    return absent


@contextmanager
def _described_h100() -> Iterator[jax.Device]:
    """A device to compile for. Meanwhile jaxreg plans for it, and not for the default device."""
    if absent := _absent_for_a_card():
        raise SystemExit("\n".join(absent))
    fields = " ".join(f"{name}: {value}" for name, value in _H100_FIELDS.items())
    description = f"""
        device_description_str: "NVIDIA H100 80GB HBM3"
        platform_name: "CUDA"
        runtime_version {{ major: 13 minor: 0 }}
        dnn_version_info {{ major: 9 minor: 12 }}
        gpu_device_info {{ {fields} }}
    """
    cards = topologies.get_topology_desc(
        platform="cuda", topology="1x1x1", target_config=description
    )
    with (
        mock.patch.object(programs, "_platform", lambda: "gpu"),
        mock.patch.object(programs, "_ASSUMED_CARD", int(_PREALLOCATED * _H100_MEMORY)),
    ):
        yield cards.devices[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.programs", description=__doc__)
    parser.add_argument("target", choices=CASES, help="what to compile for")
    target = parser.parse_args().target
    jax.config.update("jax_platforms", "cpu")  # The plugin must not look for a real card.
    jax.config.update("jax_enable_compilation_cache", False)
    cases = usually(CASES[target], brief=CASES[target][:1])
    with _described_h100() if target == "h100" else nullcontext(jax.devices()[0]) as device:
        # JAX's first program takes longer, whoever asks.
        measure(Case("", jax.numpy.sin, (_floats(),)), device)
        print(f"{report.machine()}\nCompiled for {device.device_kind}, and not run.\n")
        print(report.markdown([HEAD]), flush=True)
        failed = [case.name for case in cases if not _passes(case, device)]
    if failed:
        raise SystemExit(f"These rows failed or missed a goal: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
