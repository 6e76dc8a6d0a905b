"""What a GPU would meet, counted on the CPU with the plan of an accelerator."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from numpy.testing import assert_allclose
from sklearn.datasets import load_breast_cancer

import jaxreg
from jaxreg.design.device_matrix import DeviceMatrix
from jaxreg.linalg import programs
from jaxreg.paths import plan
from tests.reference import error, optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")
CARD = 16 * 2**30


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
    monkeypatch.setattr(plan, "_WORTH_COMPILING", 0)
    model = jaxreg.fit_cv(X, y, [30, 3], family="binomial", **options)
    assert "on the device" in model.summary()
    assert [size for size in traffic[1] if size > len(y)] == [X.size]
    assert_allclose(model.cv.mean, on_host.cv.mean, rtol=1e-5)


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
    X, y = problem("binomial")
    mesh = jax.make_mesh((4,), ("rows",), devices=jax.devices("cpu"))
    with jax.enable_x64(True):
        sharded = jax.device_put(X, NamedSharding(mesh, PartitionSpec("rows")))
    model = jaxreg.fit_cv(sharded, y, [30, 3], family="binomial", weights=np.arange(500) > 0)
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


def test_the_lanes_of_a_lasso_are_factored_in_one_batch():
    text = lowered(
        lambda *a: jaxreg.sweep(*a, penalty=jaxreg.L1(lower=-9)), *problem(), np.ones(100)
    )
    assert set(re.findall(r"(?:potrf|cholesky)[^\n]*-> \(?tensor<(\w+)xf32>", text)) == {"100x7x7"}


def test_float32_programs_hold_no_64_bit_float():
    X, y = (a.astype(np.float32) for a in problem("binomial", 501))
    with jax.enable_x64(True):
        program = jax.jit(lambda X, y: jaxreg.solve(X, y, 1, family="binomial")).lower(X, y)
    assert not re.search(r"f64\[|bitcast-convert", program.compile().as_text())
