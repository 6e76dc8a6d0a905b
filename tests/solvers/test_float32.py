"""A ridge in float32, where the rows leave some directions to the penalty alone."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import Status
from jaxreg.linalg import null_space


def relative_error(found, truth):
    return np.linalg.norm(np.asarray(found, float) - truth) / np.linalg.norm(truth)


def by_the_kernel(X, y, lam, weights):
    """The slopes from a system with one unknown for each row, all of which have weight."""
    shares = weights / weights.sum()
    Z = X - shares @ X
    return Z.T @ jnp.linalg.solve(Z @ Z.T + jnp.diag(lam / weights) + 1, y - shares @ y)


def correlated_rows(m, n):
    """Like embeddings, they share a strong common direction."""
    rng = np.random.default_rng(m)
    X = rng.normal(size=(m, n)) + 2 * rng.normal(size=(m, 1))
    drawn = X, rng.normal(size=m), rng.uniform(0.5, 2, m), rng.normal(size=n)
    return [np.float32(a) for a in drawn]


def assert_derivatives_are_right(slopes, m, n, counts):
    """In X, y, lam and the weights, with only so many of the m rows given weight."""
    X, y, weights, query = correlated_rows(m, n)
    ours = jax.jit(jax.grad(lambda *given: query @ slopes(*given), (0, 1, 2, 3)))
    exact = jax.jit(jax.grad(lambda *given: query @ by_the_kernel(*given), (0, 1, 2, 3)))
    for count in counts:
        for lam in np.float32([1e-4, 1e-3, 1e-2, 0.1, 10]):
            found = ours(X, y, lam, weights * (np.arange(m) < count))
            assert found[0].dtype == np.float32
            with jax.enable_x64(True):
                given = [np.float64(a) for a in (X[:count], y[:count], lam, weights[:count])]
                truth = [np.asarray(a) for a in exact(*given)]
            for name, own, right in zip(("X", "y", "lam", "weights"), found, truth, strict=True):
                own = np.asarray(own)[:count] if own.ndim else own
                assert relative_error(own, right) < 1e-3, (name, count, lam)


def by_solve(X, y, lam, weights):
    return jaxreg.solve(X, y, lam, weights=weights).theta[1:]


@pytest.mark.parametrize(("m", "counts"), [(90, [90, 62, 61, 60, 59, 45, 30, 8]), (29, [29, 8])])
def test_derivatives_across_the_square(m, counts):
    assert_derivatives_are_right(by_solve, m, 60, counts)


@pytest.mark.slow
@pytest.mark.parametrize("m", [191, 192, 200, 383, 384, 385, 386, 420])
def test_derivatives_across_the_square_of_an_embedding(m):
    assert_derivatives_are_right(by_solve, m, 384, [m, 25])


def test_derivatives_of_the_normal_equation():
    def slopes(X, y, lam, weights):
        return jaxreg.normal_equation(X, y, lam, weights=weights)[1:]

    assert_derivatives_are_right(slopes, 40, 60, [40])


def test_forward_mode_with_more_columns_than_rows():
    X, y, weights, _ = correlated_rows(40, 60)
    given = X, y, np.float32(1e-3), weights
    change = np.cos(X), np.cos(y), np.float32(1e-3), np.cos(weights)
    _, found = jax.jvp(by_solve, given, change)
    with jax.enable_x64(True):
        _, truth = jax.jvp(by_the_kernel, *jax.tree.map(np.float64, (given, change)))
        assert relative_error(found, np.asarray(truth)) < 1e-3


def test_derivatives_through_folds_that_have_too_few_rows():
    X, y, *_ = correlated_rows(66, 60)
    held_out = np.arange(66) % 3 == np.arange(3)[:, None]

    def ours(X, lam):
        return jaxreg.cross_validate(X, y, lam[None], cv=held_out).mean[0]

    def exact(X, lam):
        squares = 0
        for held in held_out:
            slopes = by_the_kernel(X[~held], np.float64(y[~held]), lam, np.ones(44))
            predictions = y[~held].mean(dtype=float) + (X[held] - X[~held].mean(0)) @ slopes
            squares += ((predictions - y[held]) ** 2).sum()
        return squares / 66

    found = jax.grad(ours, (0, 1))(X, jnp.float32(1e-3))
    with jax.enable_x64(True):
        truth = jax.tree.map(np.asarray, jax.grad(exact, (0, 1))(np.float64(X), jnp.float64(1e-3)))
    assert max(map(relative_error, found, truth)) < 1e-3


def with_a_total():
    """Two areas and their sum, beside a full set of indicators whose scale is a thousandth."""
    rng = np.random.default_rng(0)
    parts = rng.integers(0, [2000, 500], (1000, 2))
    X = np.c_[parts, parts.sum(1), np.eye(4)[rng.integers(4, size=1000)]]
    return X, X @ [60, 40, 0, 0, 1e4, 2e4, 3e4] + 2e4 * rng.normal(size=1000)


def by_singular_values(X, y, lam):
    left, values, right = np.linalg.svd(X - X.mean(0), full_matrices=False)
    kept = values > 1e-10 * values[0]
    return (y @ left[:, kept] * values[kept] / (values[kept] ** 2 + lam)) @ right[kept]


def test_a_column_that_is_the_sum_of_two_others():
    X, y = with_a_total()
    lams = np.array([0, 1e-6, 1e-3, 1, 100])
    path = jaxreg.sweep(X, y, lams)
    for at, lam in enumerate(lams):
        alone = jaxreg.solve(X, y, lam)
        on_the_host = jaxreg.fit(X, y, lam or 1e-9)
        for theta in alone.theta, path.theta[at], jaxreg.normal_equation(X, y, lam):
            assert_allclose(theta[1:], by_singular_values(X, y, lam), rtol=1e-3)
        assert_allclose(on_the_host.coef, by_singular_values(X, y, lam), rtol=1e-6)
        assert alone.status == path.status[at] == (Status.CONVERGED if lam else Status.ILL_POSED)


def test_an_unpenalized_total_takes_all_that_it_can():
    X, y = with_a_total()
    factor = np.array([1, 1, 0, 1, 1, 1, 1])
    found = jaxreg.solve(X, y, 1.0, penalty=jaxreg.L2(factor=factor))
    Z = np.vstack([X - X.mean(0), np.diag(factor)])
    truth = np.linalg.lstsq(Z, np.append(y - y.mean(), np.zeros(7)))[0]
    assert found.status == Status.CONVERGED
    assert_allclose(found.theta[1:], truth, rtol=1e-3)
    free = jaxreg.L2(factor=np.array([0, 0, 0, 1, 1, 1, 1]))
    assert jaxreg.solve(X, y, 1.0, penalty=free).status == Status.ILL_POSED


def test_a_total_in_a_logistic_ridge():
    X, y = with_a_total()
    y = y > np.median(y)
    # Of the areas' three slopes, least norm leaves two free, in this orthonormal basis.
    plane = np.linalg.svd([[1, 1, -1]])[2][1:]
    reduced = jaxreg.fit(np.c_[X[:, :3] @ plane.T, X[:, 3:]], y, 0.1, family="binomial").coef
    found = jaxreg.solve(X, y, 0.1, family="binomial")
    assert found.status == Status.CONVERGED
    assert_allclose(found.theta[1:], np.append(reduced[:2] @ plane, reduced[2:]), rtol=2e-3)


def test_the_derivative_in_lam_beside_a_total():
    X, y = with_a_total()
    found = jax.jacfwd(lambda lam: jaxreg.solve(X, y, lam).theta[1:])(1.0)
    truth = (by_singular_values(X, y, 1.01) - by_singular_values(X, y, 0.99)) / 0.02
    assert relative_error(found * X.std(0), truth * X.std(0)) < 1e-3


def test_the_gradient_of_many_banded_targets_is_bounded_in_memory():
    bands = jaxreg.Banded(np.repeat([0, 1], 100))

    def score(lam, X, Y):
        return jaxreg.cross_validate(X, Y, lam[None], penalty=bands).mean[0]

    shapes = [jax.ShapeDtypeStruct(s, np.float32) for s in ((2, 600), (300, 200), (300, 600))]
    reserved = jax.jit(jax.grad(score)).lower(*shapes).compile().memory_analysis()
    one_hessian_each = 5 * 600 * 201**2 * 4
    assert reserved.temp_size_in_bytes < one_hessian_each


def test_a_total_of_a_price_and_a_small_count():
    rng = np.random.default_rng(0)
    price, count = rng.integers(200_000, size=60), rng.integers(4, size=60)
    X, y = np.c_[price, count, price + count], count + rng.normal(size=60)
    assert_allclose(jaxreg.solve(X, y, 1.0).theta[1:], by_singular_values(X, y, 1.0), rtol=0.02)


def test_a_sweep_far_below_its_typical_lam():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(60, 8))
    X, y = Z * 2.0 ** np.array([10, 10, 10, 0, 0, -8, -8, -8]), Z.sum(1) + rng.normal(size=60)
    lams = np.array([1e-4, 1e4])
    for theta, lam in zip(jaxreg.sweep(X, y, lams).theta, lams, strict=True):
        assert_allclose(theta[1:], by_singular_values(X, y, lam), rtol=1e-3)


def test_the_derivative_in_lam_where_rows_repeat():
    rng = np.random.default_rng(0)
    X, y = np.tile(rng.normal(size=(24, 40)), (2, 1)), rng.normal(size=48)
    slope = jax.jit(jax.jacfwd(lambda lam: jaxreg.solve(X, y, lam).theta[1:]))
    for lam in np.geomspace(1e-3, 10, 9):
        above, below = (by_singular_values(X, y, lam * step) for step in (1.001, 0.999))
        assert relative_error(slope(np.float32(lam)), (above - below) / (0.002 * lam)) < 1e-3


def test_a_total_under_an_idle_bound_is_right_or_says_so():
    rng = np.random.default_rng(0)
    parts = rng.integers(256, size=(30, 2)) // [1, 4]
    X, y = np.c_[parts, parts.sum(1)], parts @ [0.01, 0.05] + rng.normal(size=30)
    lams = np.geomspace(1e-3, 1e3, 7)
    fits = [jaxreg.solve(X, y, lam, penalty=jaxreg.L2(lower=-1e3)) for lam in lams]
    assert fits[-1].converged
    for fit, lam in zip(fits, lams, strict=True):
        error = relative_error(fit.theta[1:], by_singular_values(X, y, lam))
        assert error < 3e-3 or fit.status == Status.MAX_STEPS


def test_rounding_that_ties_the_intercept_to_a_null_direction_does_no_harm():
    """The intercept has next to no weight in the norm."""
    span = np.linalg.qr(np.random.default_rng(0).normal(size=(20, 8)))[0]
    null = np.float32(np.pad(span @ span.T, (1, 0)))
    tied = null.copy()
    tied[0, 3] = tied[3, 0] = 2e-6
    norm = np.float32(np.append(1e-18, np.ones(20)))
    assert_allclose(null_space.excess(tied, norm), null, atol=1e-4)
