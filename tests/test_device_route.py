"""What a GPU would meet, counted on the CPU with the plan of an accelerator."""

import pickle
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer

import jaxreg
from jaxreg.design.device import DeviceMatrix
from jaxreg.linalg import programs
from jaxreg.paths import plan
from jaxreg.sklearn import GLMClassifierCV, GLMRegressor
from tests.reference import error, optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
CARD = 16 * 2**30
_PADDED_LAMS = 16  # A few lams become so many columns. A dense block of X would have more.


@pytest.fixture(autouse=True)
def _accelerator(monkeypatch):
    monkeypatch.setattr(programs, "_platform", lambda: "gpu")
    monkeypatch.setattr(programs, "_ASSUMED_CARD", CARD)


@pytest.fixture
def traffic(monkeypatch):
    """The size of each array that goes to the host, and of each that is sent from it."""
    fetched, sent = [], []

    def spy(owner, name, sizes, kind):
        original = getattr(owner, name)

        def counted(value, *args, **options):
            sizes.extend(a.size for a in jax.tree.leaves([value]) if isinstance(a, kind))
            return original(value, *args, **options)

        monkeypatch.setattr(owner, name, counted)

    for name in ("asarray", "array", "concatenate", "ascontiguousarray"):
        spy(np, name, fetched, jax.Array)
    spy(type(jnp.zeros(1)), "__array__", fetched, jax.Array)
    spy(jax, "device_put", sent, np.ndarray)
    return fetched, sent


def test_the_readmes_example_seldom_waits(traffic):
    X, y = load_breast_cancer(return_X_y=True)
    options = {"family": "binomial", "penalty": "l1", "standardize": True}
    with jax.enable_x64(True):
        model = jaxreg.fit_cv(jnp.asarray(X), y, **options)
    # Each array is counted, though several arrive in one wait, and the programs hold no loop.
    assert 0 < len(traffic[0]) <= 2000
    on_host = jaxreg.fit_cv(X, y, **options)
    assert "on the device" in model.summary() and model.lam == pytest.approx(on_host.lam)
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=2e-5)


@pytest.mark.parametrize(
    ("name", "m", "n", "options"),
    [
        ("gaussian", 3000, 20, {}),
        ("gaussian", 3000, 20, {"cv": "loo"}),
        ("binomial", 3000, 20, {"cv": "loo", "penalty": "l1"}),
        ("binomial", 3000, 20, {"metric": "auc", "weights": np.arange(3000) % 9}),
        ("gaussian", 40, 1500, {}),
    ],
)
def test_a_device_array_never_visits_the_host(name, m, n, options, traffic):
    X, y = (a.astype(np.float32) for a in problem(name, m, n))
    model = jaxreg.fit_cv(jnp.asarray(X), y, [30, 3], family=name, **options)
    predictions = model.predict(jnp.asarray(X))
    assert 0 < max(traffic[0]) <= X.size / 5
    assert "dtype='float32' is quicker" in model.summary()
    on_host = jaxreg.fit_cv(X, y, [30, 3], family=name, **options)
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=1e-5)
    assert_allclose(predictions, on_host.predict(X), atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"cv": "loo"}, {"gaps": True}], ids=str)
def test_large_work_sends_x_once(options, traffic, monkeypatch):
    X, y = problem("binomial", 3000, 20)
    if options.get("gaps"):
        X, options = pd.DataFrame(X).add_prefix("x").mask(X > 2), {}
    on_host = jaxreg.fit_cv(X, y, [30, 3], family="binomial", **options)
    monkeypatch.setattr(plan, "_SECONDS_PER_KERNEL", 0)
    model = jaxreg.fit_cv(X, y, [30, 3], family="binomial", **options)
    assert "on the device" in model.summary()
    weightings = 6  # The five folds and the whole fit each send a weight for every row.
    assert [size for size in traffic[1] if size > weightings * len(y)] == [X.size]
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=1e-5)


def _sparse_problem(name, m, n, density):
    """The second column is full, and far from 0."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, n)) * (rng.random((m, n)) < density)
    X[:, 1] = 5 + rng.normal(size=m)
    y = X[:, 2:20].sum(1) + rng.normal(size=m)
    return sparse.csr_array(X), 1.0 * (y > 0) if name == "binomial" else y


def _widest_argument(programs_seen):
    """The most columns in a matrix that any program is given."""
    signatures = (re.search(r"@main\((.*?)\) ->", text)[1] for text, _ in programs_seen)
    return max(int(n) for each in signatures for n in re.findall(r"tensor<\d+x(\d+)x", each))


@pytest.mark.parametrize(
    ("name", "columns", "penalty", "route"),
    [
        ("binomial", 520, "l2", "Newton's method"),
        ("binomial", 200, "l1", "working sets"),
        ("gaussian", 100, "l2", "from X'X"),
    ],
)
def test_a_sparse_x_is_sent_once(name, columns, penalty, route, traffic, programs_seen):
    X, y = _sparse_problem(name, 1000, columns, 0.05)
    options = {"family": name, "penalty": penalty, "cv": 2}
    model = jaxreg.fit_cv(X, y, [10, 5], device=jax.devices()[0], **options)
    assert "on the device" in model.summary() and route in model.summary()
    # The entries' values, rows and columns are sent. All else has at most a number for each row.
    large = [size for size in traffic[1] if size > 1024]
    assert len(large) == 3 and X.nnz <= min(large) <= max(large) < 2 * X.nnz
    assert _widest_argument(programs_seen) <= _PADDED_LAMS
    truth = optimum(X.toarray(), y, model.lam, name, ratio=penalty == "l1")
    assert_allclose(model.theta, truth, atol=1e-5)
    on_host = jaxreg.fit_cv(X, y, [10, 5], device="host", **options)
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=1e-5)


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_a_sparse_x_too_large_for_the_card_goes_in_sparse_blocks(name, programs_seen, monkeypatch):
    X, y = _sparse_problem(name, 300, 40, 0.05)
    monkeypatch.setattr(programs, "_ASSUMED_CARD", 100 * X.nnz)
    model = jaxreg.fit(X, y, 5, family=name, device=jax.devices()[0])
    assert "sent in blocks" in model.summary()
    assert _widest_argument(programs_seen) <= _PADDED_LAMS
    assert_allclose(model.theta, optimum(X.toarray(), y, 5, name), atol=1e-5)


def test_the_folds_of_least_squares_share_one_gram_pass(monkeypatch):
    rows, gram = [], DeviceMatrix.gram

    def counted(self, h):
        jax.debug.callback(lambda: rows.append(len(h)))
        return gram(self, h)

    monkeypatch.setattr(DeviceMatrix, "gram", counted)
    X, y = problem(m=3001)
    jaxreg.fit_cv(jnp.asarray(X), y, penalty="l1", cv=10)
    assert 3001 <= sum(rows) < 2 * 3001


def test_an_array_that_is_already_sharded_stays_so(traffic):
    X, y = problem("binomial", 2000)
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    with jax.enable_x64(True):
        sharded = jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows")))
    model = jaxreg.fit_cv(sharded, y, [30, 3], family="binomial", weights=np.arange(2000) > 0)
    assert "on the mesh" in model.summary() and max(traffic[0]) < X.size / 2
    assert error(model.theta, optimum(X[1:], y[1:], model.lam, "binomial"), X) < 1e-6


def lowered(function, X, y, lams):
    return jax.jit(function).trace(X, y, lams).lower(lowering_platforms=("cuda",)).as_text()


def test_blocks_follow_the_lams_the_classes_and_the_card():
    X, y = jax.ShapeDtypeStruct((250_000, 50), "float32"), jax.ShapeDtypeStruct((250_000,), "int32")
    sweep = jax.jit(
        lambda X, y: jaxreg.sweep(X, y, jnp.arange(1.0, 101), family=jaxreg.Multinomial(50))
    )
    assert sweep.lower(X, y).compile().memory_analysis().temp_size_in_bytes < CARD / 4


def test_the_lams_of_a_lasso_are_factored_in_one_batch():
    text = lowered(
        lambda *a: jaxreg.sweep(*a, penalty=jaxreg.L1(lower=-9)), *problem(), np.ones(100)
    )
    shapes = set(re.findall(r"(?:potrf|cholesky)[^\n]*-> \(?tensor<(\w+)xf32>", text))
    assert shapes == {"100x7x7", "7x7"}  # The single one looks for collinear columns at a lam of 0.


def test_float32_programs_hold_no_64_bit_float():
    X, y = (a.astype(np.float32) for a in problem("binomial", 501))
    with jax.enable_x64(True):
        program = jax.jit(lambda X, y: jaxreg.solve(X, y, 1, family="binomial")).lower(X, y)
    assert not re.search(r"f64\[|64\[\S* bitcast-convert", program.compile().as_text())


@pytest.fixture
def programs_seen(monkeypatch):
    """The text of each program that is compiled, and the devices that it is for."""
    from jax._src import compiler

    seen, original = [], compiler.compile_or_get_cached

    def spy(backend, module, devices, *args, **options):
        seen.append((str(module), set(devices.flat)))
        return original(backend, module, devices, *args, **options)

    jax.clear_caches()
    monkeypatch.setattr(compiler, "compile_or_get_cached", spy)
    return seen


def test_the_readmes_example_compiles_few_programs(programs_seen):
    X, y = load_breast_cancer(return_X_y=True)
    X = (X - X.mean(0)) / X.std(0)
    options = {"family": "binomial", "penalty": "l1", "standardize": True}
    model = jaxreg.fit_cv(X, y, device=jax.devices()[0], **options)
    assert "on the device" in model.summary()
    assert 0 < len(programs_seen) <= 12


def test_padded_folds_score_as_their_own_rows_do():
    """The folds differ in size, and neither fills its block."""
    X, y = problem("binomial", 101)
    rows = np.arange(101)
    weights = 1.0 + rows % 3
    offset = np.sin(rows)
    pairs = [(rows[30:], rows[:30]), (rows[:30], rows[30:])]
    options = {"family": "binomial", "weights": weights, "offset": offset, "cv": pairs}
    model = jaxreg.fit_cv(X, y, [30, 3], device=jax.devices()[0], **options)
    assert "on the device" in model.summary()
    total = 0
    for train, test in pairs:
        own = {"weights": weights[train], "offset": offset[train]}
        theta = optimum(X[train], y[train], 3, "binomial", **own)
        eta = theta[0] + X[test] @ theta[1:] + offset[test]
        total += 2 * weights[test] @ (np.logaddexp(0, eta) - y[test] * eta)
    assert model.cv.mean[1] == pytest.approx(total / weights.sum(), rel=1e-5)


def test_a_route_that_compiles_more_needs_more_work_to_leave_the_host():
    """The host would take about half a minute, and working sets over 20 seconds to compile."""

    def place(rows, ridge):
        shape = plan.ProblemShape(rows=rows, columns=300, fits=100, ridge=ridge, accelerator=True)
        return plan.make_plan(shape).place

    assert place(10**6, ridge=True) == "device"
    assert place(10**6, ridge=False) == "host"
    assert place(10**7, ridge=False) == "device"
    assert place(10**5, ridge=True) == "host"


def test_rejected_steps_and_collinear_columns():
    X, y = load_breast_cancer(return_X_y=True)
    models = [jaxreg.fit_cv(X, y, family="binomial", device=d) for d in (jax.devices()[0], "host")]
    assert_allclose(*(model.cv.mean for model in models), rtol=1e-4)
    X, y = problem()
    with pytest.warns(jaxreg.ConvergenceWarning, match="collinear"):
        model = jaxreg.fit(jnp.asarray(X[:, [0, 0]]), y, 0)
    assert_allclose(model.coef, optimum(X[:, :1], y, 0)[1] / 2, rtol=1e-5)
    model.predict(jnp.asarray(X[:, :2]))[0] = model.theta[0] = 0  # results can be written to


def _as_stream(X, y):
    return jaxreg.Stream(lambda: [(X[:200], y[:200]), (X[200:], y[200:])]), None


KINDS = {
    "NumPy": lambda X, y: (X, y),
    "sparse": lambda X, y: (sparse.csr_array(X), y),
    "on another device": lambda X, y: (jnp.asarray(X), y),
    "stream": _as_stream,
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_named_device_does_the_work(kind, programs_seen):
    (X, y), device = problem(), jax.devices("cpu")[2]
    X = X.astype(np.float32).astype(float)
    given = KINDS[kind](X, y)
    programs_seen.clear()
    model = jaxreg.fit_cv(*given, lams=[30, 3], penalty="l1", device=device)
    assert "on the device" in model.summary()
    assert programs_seen and all(devices == {device} for _, devices in programs_seen)
    assert error(model.theta, optimum(X, y, model.lam, ratio=1), X) < 1e-6


def test_the_host_compiles_nothing_whatever_the_size(programs_seen, monkeypatch):
    monkeypatch.setattr(plan, "_SECONDS_PER_KERNEL", 0)
    X, y = problem("binomial")
    for given in (X, jax.device_put(X)):
        draws = jaxreg.resample(given, y, family="binomial", draws=3, device="host")
        assert "on the host" in draws.model.summary() and not programs_seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, r"jax\.devices\('gpu'\)"),
        ({"device": 0}, r"jax\.Device"),
        ({"mesh": jax.make_mesh((1,), ("rows",))}, "Leave one out"),
        ({"family": "cox"}, "cox family on the host"),
    ],
)
def test_what_cannot_run_on_a_device_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(*problem(), **{"device": jax.devices()[0]} | options)


def test_estimators_keep_their_device_when_cloned_and_pickled():
    (X, y), device = problem("binomial"), jax.devices("cpu")[1]
    fitted = clone(GLMClassifierCV([30, 3], device=device)).fit(X, y)
    assert "on the device" in fitted.model_.summary()
    again = pickle.loads(pickle.dumps(fitted))
    assert again.device == device and (again.predict(X) == fitted.predict(X)).all()
    assert "on the device" in GLMRegressor().fit(jnp.asarray(X), y).model_.summary()
    elsewhere = GLMRegressor()
    elsewhere.__setstate__(GLMRegressor().__getstate__() | {"device": ("tpu", 0)})
    assert elsewhere.device is None


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_data_too_large_for_the_card(name, monkeypatch):
    X, y = problem(name, 3000, 20)
    monkeypatch.setattr(programs, "_ASSUMED_CARD", X.nbytes)
    monkeypatch.setattr(plan, "_SECONDS_PER_KERNEL", 0)
    fit = partial(jaxreg.fit_cv, X, y, [30, 3], family=name)
    chosen, named = fit(), fit(device=jax.devices()[0])
    assert "on the host" in chosen.summary() and "sent in blocks" in named.summary()
    assert_allclose(named.cv.mean, chosen.cv.mean, rtol=1e-5)
    assert error(named.theta, optimum(X, y, named.lam, name), X) < 1e-6
    draws = [
        jaxreg.resample(X, y, family=name, draws=2, device=d) for d in (None, jax.devices()[0])
    ]
    assert_allclose(draws[0].theta, draws[1].theta, atol=1e-6)
    X, y = problem(name, 20, 5000)
    wide = jaxreg.fit(X, y, 50, family=name, device=jax.devices()[0])
    assert "sent in blocks" in wide.summary()
    assert_allclose(50 * wide.coef, X.T @ (y - wide.predict(X)), atol=1e-6)


def _largest_array(programs_seen):
    """In bytes, of those that the programs make. Their arguments were there already."""
    results = (re.findall(r"(?:->|= stablehlo.*:) tensor<([\dx]+)x[fi](\d+)>\n", text)
               for text, _ in programs_seen)  # fmt: skip
    sizes = [
        np.prod(list(map(int, s.split("x")))) * int(bits) / 8 for r in results for s, bits in r
    ]
    return max(sizes)


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("gaussian", (6000, 40), {"covariance": "sandwich"}),
        ("binomial", (2000, 300), {"penalty": "l1", "lam": 30}),
        ("binomial", (6000, 40), {"weights": np.arange(6000) % 9 > 0}),
        ("gaussian", (400, 3000), {}),
    ],
    ids=["tall", "working sets", "rows of weight 0", "wide"],
)
def test_no_copy_of_x_is_made_on_a_full_card(name, shape, options, programs_seen, monkeypatch):
    X, y = (a.astype(np.float32) for a in problem(name, *shape))
    monkeypatch.setattr(programs, "_ASSUMED_CARD", int(X.nbytes / 0.7))
    placed, on_host = jnp.asarray(X), jaxreg.fit(X, y, family=name, **options)
    programs_seen.clear()
    model = jaxreg.fit(placed, y, family=name, **options)
    assert_allclose(model.predict(placed), on_host.predict(X), atol=1e-6)
    assert _largest_array(programs_seen) < 0.3 * X.nbytes


@pytest.mark.parametrize("platform", ["tpu", "METAL"])
def test_nothing_moves_by_itself_to_a_device_without_float64(platform, monkeypatch):
    monkeypatch.setattr(programs, "_platform", lambda: platform)
    monkeypatch.setattr(plan, "_SECONDS_PER_KERNEL", 0)
    X, y = problem()
    for given, dtype in ((X, None), (X, "float32"), (jnp.asarray(X), None)):
        assert "on the host" in jaxreg.fit(given, y, dtype=dtype).summary()
    assert "on the device" in jaxreg.fit(jnp.asarray(X), y, dtype="float32").summary()
    with pytest.raises(ValueError, match="dtype='float32'"):
        jaxreg.fit(X, y, device=jax.devices()[0])


def test_ones_own_functions_stay_on_the_cpu_of_a_host_fit(programs_seen):
    """The second CPU device stands in for a card that is the default."""
    own = {
        "family": jaxreg.Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta),
        "penalty": jaxreg.Penalty(lambda b: (b**2).sum() / 2),
    }
    X, y = problem("binomial")
    with jax.default_device(jax.devices("cpu")[1]):
        model = jaxreg.fit(X, y, **own)
    assert error(model.theta, optimum(X, y, 1, "binomial"), X) < 1e-6
    assert programs_seen and all(on == {jax.devices("cpu")[0]} for _, on in programs_seen)


def test_every_product_of_a_fit_asks_for_full_precision(programs_seen):
    X, y = problem("multinomial")
    options = {"family": "multinomial", "dtype": "float32", "cv": "loo", "covariance": "model"}
    jaxreg.fit_cv(jnp.asarray(X), y, [30, 3], **options).predict(jnp.asarray(X))
    products = [line for text, _ in programs_seen for line in re.findall(r"dot_general.*", text)]
    assert products and all("HIGHEST, HIGHEST" in line for line in products)
