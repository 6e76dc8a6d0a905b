"""Batched LAPACK calls can wait for each other for ever on a CPU, so no program may hold one."""

import os
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from tests.reference import problem

SOFT = jaxreg.Penalty(lambda b: abs(b).sum(), lambda b, step: b - b.clip(-step, step))
LOGISTIC = {"family": "binomial"}
FITS = {
    "normal equation": lambda X, y: jaxreg.normal_equation(X, y, 1.0),
    "a lam for each target": lambda X, y: jaxreg.normal_equation(X, jnp.c_[y, y], jnp.ones(2)),
    "wide": lambda X, y: jaxreg.solve(jnp.tile(X, 20), y, 1.0, **LOGISTIC).theta,
    "sweep": lambda X, y: jaxreg.sweep(X, y, jnp.arange(1.0, 4)).theta,
    "lasso": lambda X, y: jaxreg.sweep(X, y, np.arange(1.0, 4), penalty="l1").theta,
    "own prox": lambda X, y: jaxreg.solve(X, y, 1.0, penalty=SOFT).theta,
    "descent": lambda X, y: jaxreg.gradient_descent(X, y, 1.0, **LOGISTIC).theta,
    "fixed rate": lambda X, y: jaxreg.gradient_descent(X, y, 1.0, learning_rate=0.1).theta,
}


def _transformed(fit, order):
    """`order` lists the transformations from the inside out. X gains an axis for each vmap."""
    (X, y), shape = problem("binomial", 20, 4), ()

    def function(X):
        return fit(X, y)

    for name in order.split():
        if name == "grad":
            function = jax.grad(lambda X, inner=function: (inner(X) ** 2).sum())
        else:
            function = getattr(jax, name)(function)
            shape = (2, *shape) if name == "vmap" else shape
    return jax.jit(function).trace(np.broadcast_to(X, (*shape, *X.shape)))


def _matrix_ranks(traced, platform):
    """The number of axes of the matrix in each factorization and triangular solve."""
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    calls = re.findall(r"(?:@lapack_|@cusolver_|triangular_solve|cholesky )[^\n]*", text)
    shapes = (re.search(r": \(?tensor<((?:\d+x)*)f", call) for call in calls)
    return {shape[1].count("x") for shape in shapes if shape}


CASES = [(name, "grad vmap") for name in FITS] + [
    ("normal equation", "vmap grad"),
    ("normal equation", "vmap jit vmap"),
    ("normal equation", "vmap grad jit vmap"),
    ("normal equation", "grad vmap grad"),
]


@pytest.mark.parametrize(("name", "order"), CASES)
def test_a_cpu_factors_one_matrix_at_a_time(name, order):
    assert _matrix_ranks(_transformed(FITS[name], order), "cpu") == {2}


def test_a_card_factors_the_whole_batch_at_once():
    assert min(_matrix_ranks(_transformed(FITS["normal equation"], "grad vmap"), "cuda")) >= 3


PRELUDE = """
import os
if hasattr(os, "sched_setaffinity"):  # the fewer threads, the fewer calls it takes to block them
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jax.numpy as jnp, numpy as np, jaxreg
rng = np.random.default_rng(0)
"""
OWN_FACTORS = """
X, Y = rng.normal(size=(1200, 300)), rng.normal(size=(100, 1200))
factors = np.exp(5 + 2 * rng.normal(size=(100, 300)))
def fit(X, y, factor):
    return jaxreg.solve(X, y, 1.0, penalty=jaxreg.L2(factor=factor)).converged
run = jax.jit(jax.vmap(fit, (None, 0, 0)))
assert all(run(X, Y, factors).all() for _ in range(2))
"""
FEW_SHOT = """
tasks, y = rng.normal(0.5, 1, (16, 25, 512)).clip(0), np.arange(25) % 5 < 2
def fit(X):
    return jaxreg.solve(X, y, 1.0, family="binomial").theta
step = jax.jit(jax.grad(lambda tasks: (jax.vmap(fit)(tasks) ** 2).sum()))
assert all(jnp.isfinite(step(tasks)).all() for _ in range(60))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "code",
    [OWN_FACTORS, FEW_SHOT],
    ids=["own factors", "few-shot gradient"],
)
def test_large_batches_finish(code):
    """The limit only ends a hang. Each takes about a tenth of it."""
    plain = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    environment = plain | {"JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", PRELUDE + code], env=environment, timeout=180, check=True)
