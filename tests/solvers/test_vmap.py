"""A `vmap` shares one X, and gives each fit its own answer."""

from functools import partial

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg.linalg.batching import chunked_under_vmap
from jaxreg.linalg.loops import when
from tests.reference import optimum, problem

pytestmark = pytest.mark.usefixtures("x64")
FITS, M, N = 200, 4000, 50  # X takes 1.6 MB
LOGISTIC = {"family": "binomial"}


@pytest.mark.parametrize(
    ("function", "mapped"),
    [
        (jaxreg.solve, "weights"),
        (partial(jaxreg.solve, **LOGISTIC), "y"),
        (partial(jaxreg.solve, **LOGISTIC), "factor"),
        (jaxreg.normal_equation, "weights"),
        (jaxreg.normal_equation, "y"),
        (partial(jaxreg.gradient_descent, steps=100), "weights"),
        (partial(jaxreg.gradient_descent, steps=100, **LOGISTIC), "weights"),
        (partial(jaxreg.gradient, np.zeros(N + 1), **LOGISTIC), "weights"),
    ],
)
def test_many_fits_need_no_copy_of_x_each(function, mapped):
    (X, y), rng = problem("binomial", M, N), np.random.default_rng(0)
    fixed = {"y": y, "weights": None, "factor": None}
    batch = rng.random((FITS, N if mapped == "factor" else M))

    def one(X, each):
        given = fixed | {mapped: each}
        penalty = jaxreg.L2(factor=given["factor"])
        return function(X, given["y"], 2.0, weights=given["weights"], penalty=penalty)

    program = jax.jit(jax.vmap(one, (None, 0))).lower(X, batch).compile()
    assert program.memory_analysis().temp_size_in_bytes < 150e6


def test_bootstrapped_lassos_are_the_fits_to_their_rows():
    (X, y), rng = problem("gaussian", M, N), np.random.default_rng(0)
    counts = rng.multinomial(M, np.full(M, 1 / M), 23).astype(float)
    fits = jax.vmap(lambda w: jaxreg.solve(X, y, 200.0, penalty="l1", weights=w))(counts)
    assert fits.converged.all()
    for each in (0, 11, 22):
        assert_allclose(
            fits.theta[each], optimum(X, y, 200, ratio=1, weights=counts[each]), atol=1e-7
        )


@pytest.mark.parametrize("width", [1, 2, 3, 100])
def test_taking_turns_changes_no_value_or_derivative(width):
    rng = np.random.default_rng(width)
    shared, inner, outer = rng.normal(size=(4, 4)), rng.normal(size=(7, 4)), rng.normal(size=(5, 4))

    def plain(parts):
        return jax.numpy.sin(parts[0] @ parts[1]) @ parts[2]

    def table(function, shared):
        by_inner = jax.vmap(lambda a, b: function((shared, a, b)), (0, None))
        return jax.vmap(by_inner, (None, 0))(inner, outer)

    turns = partial(chunked_under_vmap, plain, width=lambda _: width)
    assert_allclose(table(turns, shared), table(plain, shared))
    assert_allclose(*(jax.grad(lambda s, f=f: table(f, s).sum())(shared) for f in (turns, plain)))


def test_a_branch_that_no_fit_needs_is_not_run():
    ran = []

    def one(x):
        def costly():
            jax.debug.callback(lambda: ran.append(1))
            return 2 * x

        return when(x > 5, costly, x)

    program = jax.jit(jax.vmap(jax.vmap(one)))
    assert program(np.ones((2, 2))).tolist() == [[1, 1], [1, 1]] and not ran
    assert program(np.array([[1.0, 6], [2, 3]])).tolist() == [[1, 12], [2, 3]] and ran
    # A loop of at most one turn would also pass that, yet XLA may lift pure work out of a loop.
    assert " conditional(" in program.lower(np.ones((2, 2))).compile().as_text()
