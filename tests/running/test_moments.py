"""`Moments` against `fit` on the same rows, in float64 and in float32."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxreg
from jaxreg import Moments, Status
from tests.reference import problem

slow = pytest.mark.slow
X, Y = problem(m=60, n=4)
X = X * [1, 10, 0.1, 3] + [0, 50, 0, -7]
WEIGHTS = np.random.default_rng(1).uniform(0, 2, 60)
TARGETS = np.c_[Y, X[:, 2] - Y**2]


def in_batches(X, y, weights=None, decay=1.0, size=20):
    sums = Moments.empty(X.shape[1], *y.shape[1:])
    for start in range(0, len(X), size):
        rows = slice(start, start + size)
        sums = sums.add(X[rows], y[rows], None if weights is None else weights[rows], decay)
    return sums


def relative_error(theta, exact, sd):
    return abs((theta[1:] - exact[1:]).T * sd).max() / abs(exact[1:].T * sd).max()


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("y", "lam", "penalty", "standardize"),
    [
        (Y, 3.0, "l2", False),
        (TARGETS, 8.0, "l1", True),
        pytest.param(TARGETS, 0.0, "l2", True, marks=slow),
        pytest.param(Y, 0.0, "l1", False, marks=slow),
        pytest.param(Y, 5.0, jaxreg.L2(factor=[0, 1, 2, 3], lower=0), True, marks=slow),
        pytest.param(Y, 5.0, jaxreg.ElasticNet(0.3, factor=[0, 0, 2, 3]), False, marks=slow),
    ],
)
def test_decayed_batches_equal_a_fit_to_all_the_rows(y, lam, penalty, standardize):
    options = {"penalty": penalty, "standardize": standardize}
    found = in_batches(X, y, WEIGHTS, decay=0.7).solve(lam, **options)
    weights = WEIGHTS * np.repeat([0.49, 0.7, 1], 20)
    exact = jaxreg.fit(X, y, lam, weights=weights, **options)
    assert found.converged
    assert_allclose(found.theta, exact.theta, rtol=1e-6, atol=1e-9)
    assert_allclose(found.predict(X), exact.predict(X), atol=1e-6)
    if not standardize:
        assert_allclose(
            found.cost, jaxreg.cost(exact.theta, X, y, lam, penalty=penalty, weights=weights)
        )


@pytest.mark.usefixtures("x64")
def test_merged_and_padded_rows_along_leading_axes_give_the_cost_of_the_rows():
    junk = np.where(WEIGHTS[:, None] < 0.5, np.nan, X)
    weights = WEIGHTS * (WEIGHTS >= 0.5)
    empty = Moments.empty(4, 2)
    first = empty.add(
        junk[:40].reshape(5, 8, 4), TARGETS[:40].reshape(5, 8, 2), weights[:40].reshape(5, 8)
    )
    sums = empty.add(junk[40:], TARGETS[40:], weights[40:]).merge(empty).merge(first)
    sums = pickle.loads(pickle.dumps(sums.add(X[:0], TARGETS[:0])))
    thetas = np.random.default_rng(0).normal(size=(3, 5, 2))
    lams = np.array([0.0, 1, 2])
    expected = [
        jaxreg.cost(theta, X, TARGETS, lam, penalty="l1", weights=weights)
        for theta, lam in zip(thetas, lams, strict=True)
    ]
    assert_allclose(sums.cost(thetas, lams, "l1"), expected, rtol=1e-12)
    assert_allclose(sums.weight, weights.sum())


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("penalty", ["l2", pytest.param("elasticnet", marks=slow)])
def test_many_lams_equal_a_path_and_a_bad_one_spoils_no_other(penalty):
    lams = np.array([1e4, 0.0, -1, 3, np.nan])
    found = in_batches(X, Y).solve(lams, penalty)
    good = lams >= 0
    assert_array_equal(found.status, ~good * Status.INVALID_INPUT)
    exact = jaxreg.fit_path(X, Y, lams[good], penalty=penalty)
    assert_allclose(found.theta[good], exact.theta, rtol=1e-5, atol=1e-9)
    assert np.isnan(found.theta[~good]).all() and found.predict(X).shape == (5, 60)


@slow
@pytest.mark.usefixtures("x64")
def test_each_target_may_have_its_own_lam():
    found = in_batches(X, TARGETS).solve(np.array([[1.0, 50]]))
    assert_allclose(found.theta[0], jaxreg.fit(X, TARGETS, [1, 50]).theta)


def test_empty_and_invalid_sums_have_a_status_and_can_be_forgotten():
    sums = in_batches(X, Y)
    spoiled = (
        Moments.empty(4),
        Moments.empty(4).add(X[:20], Y[:20], np.zeros(20)),
        sums.add(X[:20] * np.nan, Y[:20]),
        sums.add(X[:20], Y[:20] * np.inf),
        sums.add(X[:20], Y[:20], WEIGHTS[:20] - 0.5),
        sums.add(X[:20], Y[:20], decay=-1.0),
    )
    for each in spoiled:
        found = each.solve(1.0)
        assert found.status == Status.INVALID_INPUT and np.isnan(found.theta).all()
        assert np.isnan(each.cost(np.zeros(5), 0))
        again = each.add(X[:20], Y[:20], decay=0.0).solve(1.0)
        assert_allclose(again.theta, jaxreg.fit(X[:20], Y[:20], 1).theta, rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: s.add(X[:, :3], Y), "4 features on its last axis"),
        (lambda s: s.add(X, Y[:, None]), r"y must have shape \(60,\)"),
        (lambda s: s.add(X, Y, WEIGHTS[:5]), "weights must have shape"),
        (lambda s: s.add(X, Y, decay=WEIGHTS), "decay must have shape"),
        (lambda s: s.merge(Moments.empty(4, 1)), "the same"),
        (lambda s: s.solve(np.ones((2, 3))), "lam must be"),
        (lambda s: s.solve(1.0, "mcp"), "L2, L1 and elastic net"),
        (lambda s: s.cost(np.zeros(4), 0), r"theta must have shape \(5,\)"),
        (lambda s: s.cost(np.zeros(5), np.ones(2)), "one for each theta"),
        (lambda s: jax.tree.map(lambda a: a[None], s).solve(1.0), "a stack of shape"),
        (lambda s: s.empty(10**6), "4,095 features"),
        (lambda s: s.empty(3, dtype="bfloat16"), "float32 or float64"),
    ],
)
def test_bad_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(Moments.empty(4))


def test_float32_does_not_drift_far_from_the_origin():
    """100,000 batches, whose weight passes the whole numbers that float32 can count."""
    rng = np.random.default_rng(0)
    X = np.float32(rng.normal(size=(500, 8, 4)) + 1000 * np.array([1, -1, 1, 0]))
    X[..., 3] = 0.1
    y = np.float32((X - X.mean((0, 1))) @ [1, 2, -1, 0] + rng.normal(size=(500, 8)))
    weights = np.float32(rng.integers(20, 40, (500, 8)))

    def step(sums, i):
        return sums.add(*(jnp.asarray(a)[i % 500] for a in (X, y, weights))), None

    sums, _ = jax.lax.scan(step, Moments.empty(4), np.arange(100_000))
    rows = np.float64(X).reshape(-1, 4), np.float64(y).ravel()
    total = 200 * np.float64(weights).ravel()
    exact = jaxreg.fit(*rows, 1.0, weights=total)
    found = sums.solve(1.0)
    assert found.converged and found.coef[3] == 0
    assert_allclose(sums.weight, total.sum(), rtol=1e-7)
    assert_allclose(found.coef, exact.coef, rtol=2e-6)
    assert_allclose(found.predict(X[0]), exact.predict(X[0]), atol=2e-3)


@pytest.mark.parametrize("penalty", ["l2", pytest.param("l1", marks=slow)])
def test_the_status_tells_when_the_sums_have_lost_the_digits(penalty):
    rng = np.random.default_rng(0)
    statuses = []
    for gap in np.geomspace(1, 1e-4, 9):
        Z = np.float32(rng.normal(size=(60, 1)) + gap * rng.normal(size=(60, 4)))
        y = np.float32(Z @ [1, -1, 2, 0] + gap * rng.normal(size=60))
        found = in_batches(Z, y).solve(1e-3 * gap**2, penalty)
        exact = jaxreg.fit(np.float64(Z), np.float64(y), 1e-3 * gap**2, penalty=penalty)
        assert not found.converged or relative_error(found.theta, exact.theta, Z.std(0)) < 1e-3
        statuses.append(int(found.status))
    assert statuses[:3] == [Status.CONVERGED] * 3 and statuses[-1] == Status.MAX_STEPS


@pytest.mark.filterwarnings("ignore:.*not unique")
@pytest.mark.parametrize("rows", [60, 3])
def test_collinear_columns_at_lam_0_give_the_theta_of_least_norm(rows):
    Z = np.float32(np.c_[X[:, [0, 2]], 2 * X[:, 0], X[:, 3]])
    weights = np.arange(60) < rows
    found = in_batches(Z, Y, weights).solve(0.0)
    assert found.status == Status.ILL_POSED
    assert_allclose(found.theta, jaxreg.fit(Z[:rows], Y[:rows], 0).theta, rtol=1e-3)


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize(
    ("penalty", "lam"),
    [
        ("l2", 4.0),
        pytest.param("l2", np.array([4.0, 0]), marks=slow),
        pytest.param("l1", np.array([9.0, 4]), marks=slow),
        pytest.param("bounded", 4.0, marks=slow),
    ],
)
def test_derivatives_equal_finite_differences_of_fit(penalty, lam):
    def options(factor):
        if penalty == "bounded":
            return {"penalty": jaxreg.L2(upper=0.1 * factor), "standardize": True}
        kind = jaxreg.L2 if penalty == "l2" else jaxreg.L1
        return {"penalty": kind(factor=factor), "standardize": True}

    def running(X, y, weights, decay, scale, factor):
        sums = in_batches(X, y, weights, decay, size=30)
        return jnp.sin(sums.solve(scale * lam, **options(factor)).theta).sum()

    def exact(X, y, weights, decay, scale, factor):
        given = {"weights": weights * np.repeat([decay, 1], 30), **options(factor)}
        return sum(np.sin(jaxreg.fit(X, y, a, **given).theta).sum() for a in np.ravel(scale * lam))

    point = X, TARGETS, WEIGHTS, 0.8, 1.0, np.array([1.0, 2, 3, 4])
    slopes = jax.jit(jax.grad(running, range(6)))(*point)
    for at, slope in enumerate(slopes):
        way = 1e-6 * np.random.default_rng(at).normal(size=np.shape(slope))
        ends = (exact(*point[:at], point[at] + s * way, *point[at + 1 :]) for s in (1, -1))
        assert_allclose((slope * way).sum(), np.subtract(*ends) / 2, rtol=1e-4)


def test_many_lams_tell_of_a_direction_that_the_sums_have_lost():
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(200, 4))
    Z[:, 0] = Z[:, 1] + 3e-4 * rng.normal(size=200)
    Z = np.float32(Z)
    y = np.float32(Z[:, 2] + rng.normal(size=200))
    lams = np.geomspace(1, 1e-5, 6)
    found = in_batches(Z, y).solve(lams)
    errors = abs(found.coef - jaxreg.fit_path(Z, y, lams).coef).max(1)
    assert found.converged[0] and errors[-1] > 0.1 and errors[found.converged].max() < 1e-3


def test_an_outlier_among_masked_tokens_costs_no_digits():
    rng = np.random.default_rng(0)
    Z = np.float32(rng.normal(size=(128, 32, 4)))
    Z[0, 1] += 100
    y = np.float32(Z @ [1, 2, 3, 4] + rng.normal(size=(128, 32)))
    weights = np.tile(np.arange(32) > 0, (128, 1))
    found = Moments.empty(4).add(Z, y, weights).solve(1.0)
    assert_allclose(found.coef, jaxreg.fit(Z[weights], y[weights], 1).coef, rtol=1e-4)


def test_a_batch_of_weight_0_and_a_decay_of_0_have_derivatives():
    """Each is that of the weighted mean of the rows' squared errors."""
    theta = np.array([1.0, 1, 0, 2, 0])
    halves = (theta[0] + X @ theta[1:] - Y) ** 2 / 2

    def cost(weights, decay):
        sums = Moments.empty(4).add(X[:20], Y[:20]).add(X[20:40], Y[20:40], decay=decay)
        return sums.add(X[40:], Y[40:], weights).cost(theta, 0)

    in_weights, in_decay = jax.jit(jax.grad(cost, (0, 1)))(np.zeros(20), 0.0)
    slopes = (halves - halves[20:40].mean()) / 20
    assert_allclose(in_weights, slopes[40:], atol=1e-4)
    assert_allclose(in_decay, slopes[:20].sum(), atol=1e-4)


def test_a_loop_is_traced_once():
    traces = []

    @jax.jit
    def step(sums, X, y):
        traces.append(1)
        return sums.add(X, y, decay=0.9)

    step(step(step(Moments.empty(4), X, Y), X, Y), X, Y)
    assert len(traces) == 1


def assert_has_the_rows(sums, weights):
    """By its cost at some thetas, which needs no solver to be compiled."""
    thetas = np.random.default_rng(0).normal(size=(4, 5))
    expected = [np.average((t[0] + X @ t[1:] - Y) ** 2, weights=weights) / 2 for t in thetas]
    assert_allclose(sums.weight, weights.sum(), rtol=1e-6)
    assert_allclose(sums.cost(thetas, 0), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "kind",
    [
        "shard_map",
        "pmap",
        pytest.param("two axes", marks=slow),
        pytest.param("unchecked", marks=slow),
    ],
)
def test_devices_count_their_common_history_once(kind):
    """The first 20 rows are added outside, and the others in two steps on four devices."""
    devices = jax.devices("cpu")
    shape, names = ((2, 2), ("a", "b")) if kind == "two axes" else ((4,), ("a",))
    weights = WEIGHTS * (np.arange(60) % 20 >= 5)  # The first device gets no weight.

    def step(sums, X, y, weights):
        sums = sums.add(X, y, weights, decay=0.5)
        for name in names:
            sums = sums.across(name)
        return sums

    mesh = jax.sharding.Mesh(np.reshape(devices, shape), names)
    specs = {"in_specs": (jax.P(), *[jax.P(names)] * 3), "out_specs": jax.P()}
    mapped = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=kind != "unchecked", **specs))
    if kind == "pmap":
        mapped = jax.pmap(step, "a", in_axes=(None, 0, 0, 0), out_axes=None, devices=devices)
    sums = Moments.empty(4).add(X[:20], Y[:20], weights[:20])
    for start in (20, 40):
        rows = (a[start : start + 20].reshape(4, 5, *a.shape[1:]) for a in (X, Y, weights))
        sums = mapped(jax.device_get(sums), *rows)
    assert_has_the_rows(jax.device_get(sums), weights * np.repeat([0.25, 0.5, 1], 20))


def test_rows_that_each_device_added_alike_count_once():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P())
    def pooled(common, own):
        return Moments.empty(4).add(*common).add(*own).across("data")

    sums = pooled((X[:20], Y[:20]), (X[20:], Y[20:]))
    assert_has_the_rows(jax.device_get(sums), np.ones(60))


def test_devices_may_scan_their_own_rows_and_pool_them_at_the_end():
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("data",))

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=jax.P("data"), out_specs=jax.P())
    def pooled(X, y):
        start = jax.lax.pcast(Moments.empty(4), "data", to="varying")
        sums, _ = jax.lax.scan(lambda sums, row: (sums.add(*row), None), start, (X, y))
        return sums.across("data").across("data")

    assert_has_the_rows(jax.device_get(pooled(X, Y)), np.ones(60))
