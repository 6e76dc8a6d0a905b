"""The pure functions inside `shard_map`, on sharded lams and rows, and in JAX's strict modes."""

import contextlib
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_allclose

import jaxreg
from tests.reference import optimum, problem

ROWS = 64
X, Y = (np.float32(a) for a in problem("binomial", m=ROWS, n=4))
LAMS = np.float32([1, 2, 4, 8])
THETA = np.full(5, 0.1, np.float32)
LOGISTIC = {"family": "binomial"}
ADAM = optax.adam(0.1)


def descent(X, y, lam, **options):
    return jaxreg.gradient_descent(X, y, lam, steps=3, **options).theta


def own_loss(X, y, lam):
    return jaxreg.cost(THETA, X, y, 1.0, family=jaxreg.Family(lambda eta, y: lam * (eta - y) ** 2))


PURE = {
    "cost": partial(jaxreg.cost, THETA, **LOGISTIC),
    "gradient": partial(jaxreg.gradient, THETA),
    "hand_gradient": partial(jaxreg.hand_gradient, THETA),
    "predict": lambda X, y, lam: jaxreg.predict(lam * THETA, X, offset=y, **LOGISTIC),
    "gradient_step": partial(jaxreg.gradient_step, THETA, learning_rate=0.1, penalty="l1"),
    "own loss": own_loss,
    "rate": partial(descent, learning_rate=0.1),
    "optimizer": partial(descent, optimizer=ADAM, **LOGISTIC),
    "minibatches": lambda *data: descent(*data, batch_size=8, key=jax.random.key(0)),
    "newton": partial(descent, **LOGISTIC),
    "normal_equation": jaxreg.normal_equation,
    "wide ridge": lambda X, y, lam: jaxreg.solve(jnp.pad(X, ((0, 0), (0, 150))), y, lam).theta,
    "lasso sweep": lambda X, y, lam: (
        jaxreg.sweep(X, y, lam * jnp.arange(1.0, 20), penalty="l1").theta
    ),
    "folds": lambda X, y, lam: jaxreg.cross_validate(X, y, lam[None], cv=2, **LOGISTIC).mean,
    "wide loo": lambda X, y, lam: PURE["loo"](jnp.pad(X, ((0, 0), (0, 150))), y, lam),
    "loo": lambda X, y, lam: jaxreg.cross_validate(X, y, lam[None], cv="loo").mean,
    "refit": lambda X, y, lam: (
        jaxreg.cross_validate(X, y, lam[None], cv=2, refit=True, standardize=True).best.coef
    ),
    "scaled rate": partial(descent, learning_rate=0.1, standardize=True),
    "moments": lambda X, y, lam: jaxreg.Moments.empty(4).add(X, y).solve(lam, "l1", True).theta,
}


def cases(*quick):
    """Tracing a solver's derivative takes seconds, so each test leaves some to `-m slow`."""
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in PURE]


def mesh_of(kind, shape=(4,)):
    names = ("a", "b")[: len(shape)]
    return jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices("cpu"))


def slopes(function):
    return jax.grad(lambda *data: function(*data).sum(), (0, 1, 2))


def exact_ridge(lam):
    """theta, and the derivative of its sum in lam."""
    X1 = np.c_[np.ones(ROWS), X]
    mask = np.diag([0.0, 1, 1, 1, 1])
    system = X1.T @ X1 + lam * mask
    theta = np.linalg.solve(system, X1.T @ Y)
    return theta, -np.linalg.solve(system, mask @ theta).sum()


def ridge_and_slope(X, y, lam):
    def total(lam):
        theta = jaxreg.solve(X, y, lam).theta
        return theta.sum(), theta

    return jax.grad(total, has_aux=True)(lam)[::-1]


@contextlib.contextmanager
def strict_modes():
    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.transfer_guard("disallow"),
    ):
        yield


@pytest.mark.parametrize("name", cases(*PURE.keys() - {"lasso sweep", "wide ridge", "wide loo"}))
def test_rules_that_are_traced_late_hold_in_strict_modes(name):
    # The inner jit returns before JAX asks for the rules of its derivative and its vmap.
    mapped = jax.vmap(slopes(jax.jit(PURE[name])), (None, None, 0))
    with strict_modes():
        found = jax.eval_shape(mapped, X, Y, LAMS)
    assert [each.shape for each in found] == [(4, *X.shape), (4, ROWS), (4,)]


def test_eager_calls_hold_in_strict_modes():
    data = jax.device_put((X, Y, LAMS[1]))
    theta = jnp.zeros(5)
    with strict_modes():
        cost = jaxreg.cost(theta, *data, **LOGISTIC)
        fit = jaxreg.solve(*data)
        with pytest.raises(ValueError, match="rank_promotion"):  # the caller's modes are back
            data[0] + data[0].sum(0)
    assert_allclose(cost, np.log(2), rtol=1e-6)
    assert_allclose(fit.theta, exact_ridge(2)[0], atol=1e-5)


@pytest.mark.parametrize("name", cases(*PURE.keys() - {"folds", "newton", "optimizer"}))
def test_derivatives_trace_inside_shard_map(name):
    mapped = jax.shard_map(
        lambda X, y, lams: PURE[name](X, y, lams[0])[None],
        mesh=mesh_of(AxisType.Auto),
        in_specs=(P(), P(), P("a")),
        out_specs=P("a"),
    )
    found = jax.eval_shape(slopes(mapped), X, Y, LAMS)
    assert [each.shape for each in found] == [X.shape, Y.shape, LAMS.shape]


def test_each_device_fits_its_own_rows_inside_shard_map():
    def fit(X, y):
        return jaxreg.solve(X, y, 1.0, **LOGISTIC).theta[None]

    mapped = jax.shard_map(fit, mesh=mesh_of(AxisType.Auto), in_specs=P("a"), out_specs=P("a"))
    thetas = jax.jit(mapped)(X, Y)
    parts = zip(np.split(np.float64(X), 4), np.split(np.float64(Y), 4), strict=True)
    assert len(thetas.devices()) == 4
    assert_allclose(thetas, [optimum(*part, 1.0, "binomial") for part in parts], atol=1e-3)


@pytest.mark.parametrize("name", cases("cost", "predict", "gradient_step"))
def test_derivatives_trace_under_vmap_over_sharded_lams(name):
    mesh = mesh_of(AxisType.Explicit)
    data = jax.device_put((X, Y), NamedSharding(mesh, P()))
    lams = jax.device_put(LAMS, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        found = jax.eval_shape(jax.vmap(slopes(PURE[name]), (None, None, 0)), *data, lams)
    assert found[2].sharding.spec == P("a")


@pytest.mark.parametrize(
    "kind", [AxisType.Explicit, pytest.param(AxisType.Auto, marks=pytest.mark.slow)]
)
def test_vmap_over_sharded_lams(kind):
    mesh = mesh_of(kind)
    lams = jax.device_put(LAMS, NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        found = jax.jit(jax.vmap(partial(ridge_and_slope, X, Y)))(lams)
    assert len(found[0].devices()) == 4
    for part, truth in zip(found, zip(*map(exact_ridge, LAMS), strict=True), strict=True):
        assert_allclose(part, truth, atol=1e-5)


def test_each_device_sweeps_its_own_lams():
    lams = jax.device_put(LAMS, NamedSharding(mesh_of(AxisType.Explicit), P("a")))
    program = jax.jit(partial(jaxreg.sweep, X, Y)).lower(lams).compile()
    thetas = program(lams).theta
    assert not re.search("all-gather|all-reduce|collective-permute", program.as_text())
    assert [shard.data.shape for shard in thetas.addressable_shards] == [(1, 5)] * 4
    assert_allclose(thetas, [exact_ridge(lam)[0] for lam in LAMS], atol=1e-5)


@pytest.mark.parametrize("name", cases("cost", "predict", "rate", "folds"))
def test_derivatives_trace_with_rows_on_one_of_two_explicit_axes(name):
    data = jax.device_put((X, Y), NamedSharding(mesh_of(AxisType.Explicit, (2, 2)), P("b")))
    found = jax.eval_shape(slopes(PURE[name]), *data, LAMS[0])
    assert found[0].sharding.spec == P("b", None)


@pytest.mark.parametrize(("kind", "axes"), [(AxisType.Explicit, "b"), (AxisType.Auto, "a")])
def test_rows_on_a_mesh_of_two_axes_are_never_gathered(kind, axes):
    data = jax.device_put((X, Y), NamedSharding(mesh_of(kind, (2, 2)), P(axes)))
    program = jax.jit(ridge_and_slope).lower(*data, 2.0).compile()
    assert f"f32[{ROWS // 2},4]" in program.as_text()
    assert not re.search(rf"all-gather|f32\[{ROWS},[45]\]", program.as_text())
    for part, truth in zip(program(*data, 2.0), exact_ridge(2), strict=True):
        assert_allclose(part, truth, atol=1e-5)


def test_shard_map_over_lams_leaves_rows_on_an_auto_axis():
    mesh = mesh_of(AxisType.Auto, (2, 2))
    data = jax.device_put((X, Y), NamedSharding(mesh, P("b")))
    mapped = jax.shard_map(
        lambda X, y, lams: jaxreg.cost(THETA, X, y, lams[0])[None],
        mesh=mesh,
        axis_names={"a"},
        in_specs=(P(), P(), P("a")),
        out_specs=P("a"),
    )
    program = jax.jit(slopes(mapped)).lower(*data, LAMS[:2]).compile()
    _, in_y, in_lams = program(*data, LAMS[:2])
    assert len(in_y.devices()) == 4 and f"f32[{ROWS},4]" not in program.as_text()
    assert_allclose(in_y, 2 * (Y - THETA[0] - X @ THETA[1:]) / ROWS, atol=1e-6)
    assert_allclose(in_lams, (THETA[1:] ** 2).sum() / (2 * ROWS), rtol=1e-5)


def test_a_bare_grad_in_a_numpy_theta_on_an_explicit_mesh():
    mesh = mesh_of(AxisType.Explicit)
    data = jax.device_put((X, Y), NamedSharding(mesh, P("a")))
    with jax.set_mesh(mesh):
        slope = jax.grad(jaxreg.cost)(THETA, *data, 0.0)
    X1 = np.c_[np.ones(ROWS), X]
    assert len(slope.devices()) == 4
    assert_allclose(slope, X1.T @ (X1 @ THETA - Y) / ROWS, atol=1e-6)
