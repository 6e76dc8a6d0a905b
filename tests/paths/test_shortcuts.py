"""Each shortcut is taken, and saves the work that it is there to save.

The general route gives the same answers, so only tests such as these fail if one is switched off.
Those of the host's plan, such as the lasso's exact path, are in test_routes.py.
"""

import jax
import jax.extend
import numpy as np
import pytest

import jaxreg
from jaxreg.linalg.cholesky import SharedFactors
from jaxreg.newton import derivatives, ridge
from jaxreg.newton.hessians.whitened import Whitened
from jaxreg.newton.row_span import RowSpan
from jaxreg.newton.sharing import Shared
from jaxreg.paths import homotopy
from jaxreg.paths.driver import _Path
from jaxreg.paths.reweighted import Reweighted
from jaxreg.workflows.banded.least_squares import BandedSquares
from jaxreg.workflows.selection import out_of_fold
from jaxreg.workflows.spec import Spec
from tests.conditions import newton_error
from tests.reference import problem

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:.*edge of the grid")]
LAMS = np.array([30.0, 10.0, 3.0])


@pytest.fixture
def spy(monkeypatch):
    """A function that watches a method. It returns a list, which gains each call's arguments."""

    def spy(owner, name):
        original = getattr(owner, name)
        calls = []

        def noted(*args, **options):
            calls.append(args)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, noted)
        return calls

    return spy


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_the_folds_of_a_small_table_are_one_batch(penalty, spy):
    batches = spy(Reweighted, "fits")
    single_fits = spy(Spec, "optima")
    jaxreg.fit_cv(*problem("binomial"), LAMS, cv=5, family="binomial", penalty=penalty)
    assert [len(factors) for _, factors, *_ in batches] == [1 + 5]  # All the rows are one more.
    assert len(single_fits) <= 1


@pytest.mark.parametrize(
    ("family", "penalty", "rows", "columns"),
    [
        ("binomial", "l2", 500, 6),
        ("binomial", "l2", 3000, 70),
        ("binomial", "l1", 3000, 70),
        ("gaussian", "l2", 3000, 70),
    ],
)
def test_the_draws_of_a_tall_table_are_batches(family, penalty, rows, columns, spy):
    batches = spy(Reweighted, "fits")
    single_fits = spy(Spec, "optima")
    X, y = problem(family, rows, columns)
    jaxreg.resample(X, y, 10.0, draws=20, family=family, penalty=penalty)
    assert sum(len(factors) for _, factors, *_ in batches) == 20
    assert len(single_fits) <= 2  # Those are to all the rows, with and without the penalty.


def test_the_residuals_of_a_ridge_need_no_second_fit_of_its_folds(spy):
    single_fits = spy(Spec, "optima")
    X, y = problem(n=40)
    jaxreg.fit_cv(X, np.c_[y, y**2], LAMS, per_target=True)
    assert all(data.whole is None for _, data, *_ in single_fits)


@pytest.mark.parametrize("cv", [5, "loo"])
def test_predictions_and_intervals_share_one_pass_over_the_held_out_rows(cv, spy):
    X, y = problem()
    without = jaxreg.fit_cv(X, y, LAMS, cv=cv)
    passes = spy(out_of_fold, "predict")
    model = jaxreg.fit_cv(X, y, LAMS, cv=cv, predictions=True)
    assert len(passes) == 1
    np.testing.assert_allclose(model.interval(X), without.interval(X))


def test_the_draws_of_a_wide_ridge_share_one_span(spy):
    spans = spy(RowSpan, "of")
    jaxreg.resample(*problem(m=30, n=200), 10.0, draws=20)
    assert 1 <= len(spans) <= 2


def test_one_factorization_serves_all_lams_and_targets_of_a_ridge(spy):
    factorizations = spy(Whitened, "of")
    X, y = problem(n=40)
    jaxreg.fit_path(X, np.c_[y, y**2, X[:, 0]], np.geomspace(1000, 1, 50))
    assert len(factorizations) == 1


def test_targets_with_their_own_lams_for_each_group_are_solved_at_once(spy):
    together = spy(BandedSquares, "fits")
    single_fits = spy(jaxreg.workflows.spec, "optimum")
    X, y = problem(n=20)
    lams = np.array([[1.0, 2.0, 3.0], [30.0, 20.0, 10.0]])
    jaxreg.fit(X, np.c_[y, y**2, X[:, 0]], lams, penalty=jaxreg.Banded(np.arange(20) // 10))
    assert len(together) == 1
    assert not single_fits


def test_the_hessian_products_of_a_large_ridge_are_in_float32(spy):
    products = spy(derivatives, "hessian_product")
    model = jaxreg.fit(*problem("binomial", 1000, 600), 10.0, family="binomial")
    assert {block.y.dtype for block, *_ in products} == {np.dtype(np.float32)}
    assert model.theta.dtype == np.float64


def _operations(program):
    """Those of a traced program, and of all the loops and calls in it."""
    for operation in program.eqns:
        yield operation
        for inner in jax.extend.core.jaxprs_in_params(operation.params):
            yield from _operations(inner)


def _shapes(program):
    results = (result for operation in _operations(program) for result in operation.outvars)
    return {getattr(result.aval, "shape", ()) for result in results}


def _traced(function, rows, columns):
    X = jax.ShapeDtypeStruct((rows, columns), np.float32)
    y = jax.ShapeDtypeStruct((rows,), np.float32)
    return jax.make_jaxpr(function)(X, y).jaxpr


def _largest_square(program):
    """The side of the largest square matrix that the program makes."""
    matrices = (shape[-2:] for shape in _shapes(program) if len(shape) >= 2)
    return max((rows for rows, columns in matrices if rows == columns), default=0)


@pytest.mark.parametrize(("family", "reads_rows"), [("gaussian", False), ("binomial", True)])
def test_the_steps_of_least_squares_descent_read_no_rows(family, reads_rows):
    """They work from X'X. The logistic case shows that a pass over the rows would be seen."""
    rows = 211
    steps = 97

    def descend(X, y):
        return jaxreg.gradient_descent(X, y, 1.0, learning_rate=0.1, steps=steps, family=family)

    operations = _operations(_traced(descend, rows, 10))
    [loop] = (each for each in operations if each.params.get("length") == steps)
    inputs = [value.aval.shape for value in loop.invars]
    assert any(rows in shape for shape in inputs) == reads_rows


@pytest.mark.parametrize("differentiated", [False, True])
def test_a_compiled_wide_ridge_makes_no_matrix_of_its_columns(differentiated):
    """It is solved in the span of the rows, and differentiated through their multipliers."""

    def total(X, y):
        return jaxreg.solve(X, y, 1.0, family="binomial").theta.sum()

    function = jax.grad(total) if differentiated else total
    assert _largest_square(_traced(function, 20, 300)) < 300


def test_a_compiled_wide_lasso_factors_only_a_working_set():
    """With no working set it would have no matrix at all, and only products with the rows."""

    def solve(X, y):
        return jaxreg.solve(X, y, 1.0, family="binomial", penalty="l1").theta

    assert 40 <= _largest_square(_traced(solve, 40, 5000)) < 5000


def test_a_compiled_sweep_of_a_ridge_is_the_closed_form(spy):
    closed_forms = spy(ridge, "solve")
    jax.clear_caches()  # A program that was traced before would not call it again.
    _traced(lambda X, y: jaxreg.sweep(X, y, LAMS).theta, 200, 10)
    assert [len(lams) for _, lams, *_ in closed_forms] == [len(LAMS)]


def test_neighbouring_lams_of_a_lasso_share_one_factor(spy):
    shared = spy(SharedFactors, "of")
    X, y = problem(m=150, n=600)
    path = jaxreg.fit_path(X, y, penalty="l1")
    assert max(len(free) for _, _, free, _ in shared) > 4
    assert newton_error(X, y, path.theta[-1], path.lams[-1], ratio=1) < 1e-6


def test_a_constant_hessian_is_built_once_for_each_working_set(spy):
    built = spy(Shared, "of")
    working_sets = spy(_Path, "work_on")
    jaxreg.fit_path(*problem(m=150, n=600), penalty="l1")
    assert 0 < len(built) <= len(working_sets)


def test_a_long_lasso_path_is_exact_past_the_width_at_which_one_fit_is(spy):
    exact_paths = spy(homotopy, "lasso_path")
    X, y = problem(m=1200, n=1100)
    jaxreg.fit(X, y, 100.0, penalty="l1")
    assert not exact_paths
    jaxreg.fit_path(X, y, np.geomspace(500, 100, 10), penalty="l1")
    assert len(exact_paths) == 1


def test_a_frame_with_a_hundred_levels_is_sparse():
    pandas = pytest.importorskip("pandas")
    X, y = problem(m=2000)
    frame = pandas.DataFrame({"x": X[:, 0], "level": pandas.Categorical(np.arange(2000) % 100)})
    assert "sparse data" in jaxreg.fit(frame, y).summary()
