"""The pure functions give the right answer past each threshold that is cheap to reach."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.sizes import thresholds
from tests.sizes.judged import Judged, cheap_shapes

pytestmark = pytest.mark.usefixtures("x64")
SHAPES = cheap_shapes(thresholds.COMPILED)
STEPS = 40  # These repay X'X on up to 160 columns, so both forms of descent are run.


def _safe_rate(shape):
    """Below 1 over the largest curvature, for columns of independent normal numbers."""
    return 0.2 / (1 + shape.columns / shape.rows)


def _formulas(shape):
    case = Judged.of(shape, "formulas", penalty="l2")
    theta = np.random.default_rng(0).normal(size=shape.columns + 1) / shape.columns**0.5
    given = theta, case.X, case.y, case.lam
    gradient = case.ridge_gradient(theta)
    assert_allclose(jaxreg.predict(theta, case.X, family=case.family), case.mean(theta), atol=1e-10)
    assert_allclose(jaxreg.cost(*given, **case.model), case.ridge_cost(theta))
    assert_allclose(jaxreg.gradient(*given, **case.model), gradient, atol=1e-10)
    assert_allclose(jaxreg.hand_gradient(*given, **case.model), gradient, atol=1e-10)
    stepped = jaxreg.gradient_step(*given, 0.1, **case.model)
    assert_allclose(stepped, theta - 0.1 * gradient, atol=1e-10)


def _assert_takes_plain_steps(shape, **options):
    case = Judged.of(shape, *options, penalty="l2")
    run = jaxreg.gradient_descent(case.X, case.y, case.lam, steps=STEPS, **options, **case.model)
    theta = np.zeros(shape.columns + 1)
    for _ in range(STEPS):
        theta -= _safe_rate(shape) * case.ridge_gradient(theta)
    assert_allclose(run.theta, theta, atol=1e-10)
    assert_allclose(run.history[-1], case.ridge_cost(theta))


def _descent_at_a_rate(shape):
    _assert_takes_plain_steps(shape, learning_rate=_safe_rate(shape))


def _descent_by_an_optimizer(shape):
    _assert_takes_plain_steps(shape, optimizer=optax.sgd(_safe_rate(shape)))


def _descent_by_minibatches(shape):
    """The batches are random, so only the cost can be checked, and that it has fallen."""
    case = Judged.of(shape, "minibatches", penalty="l2")
    options = {"steps": STEPS, "batch_size": shape.rows // 2, "key": jax.random.key(0)}
    run = jaxreg.gradient_descent(case.X, case.y, case.lam, **options, **case.model)
    theta = np.asarray(run.theta)
    assert_allclose(run.history[-1], case.ridge_cost(theta))
    assert case.ridge_cost(theta) < case.ridge_cost(0 * theta)


def _default_descent(shape):
    case = Judged.of(shape, "descent")
    run = jaxreg.gradient_descent(case.X, case.y, case.lam, **case.model)
    assert run.status == jaxreg.Status.CONVERGED
    case.assert_optimal(run.theta)


def _normal_equation(shape):
    case = Judged.of(shape, family="gaussian", penalty="l2")
    case.assert_optimal(jaxreg.normal_equation(case.X, case.y, case.lam))


def _solve(shape):
    case = Judged.of(shape, "solve")
    found = jaxreg.solve(case.X, case.y, case.lam, **case.model)
    assert found.converged
    case.assert_optimal(found.theta)


def _sweep(shape):
    case = Judged.of(shape, "sweep")
    lams = case.lam * np.array([2, 1.5, 1])
    found = jaxreg.sweep(case.X, case.y, lams, **case.model)
    for lam, theta in zip(lams, found.theta, strict=True):
        case._replace(lam=lam).assert_optimal(theta)


def _folds(shape):
    case = Judged.of(shape, "folds")
    folds = case.even_and_odd_rows()
    scores = jaxreg.cross_validate(case.X, case.y, np.array([case.lam]), cv=folds, **case.model)
    assert_allclose(scores.mean, case.held_out_deviance(folds), rtol=1e-4)


def _loo(shape):
    """A ridge's left-out error is its residual over 1 - leverage."""
    case = Judged.of(shape, family="gaussian", penalty="l2")
    axes, lengths, _ = np.linalg.svd(case.X - case.X.mean(0), full_matrices=False)
    kept = lengths**2 / (lengths**2 + case.lam)
    centred = case.y - case.y.mean()
    residuals = centred - axes @ (kept * (centred @ axes))
    leverages = 1 / shape.rows + axes**2 @ kept
    scores = jaxreg.cross_validate(case.X, case.y, np.array([case.lam]), cv="loo")
    assert_allclose(scores.mean, np.mean((residuals / (1 - leverages)) ** 2), rtol=1e-6)


CHECKS = {
    "formulas": _formulas,
    "default descent": _default_descent,
    "descent at a rate": _descent_at_a_rate,
    "descent by an optimizer": _descent_by_an_optimizer,
    "descent by minibatches": _descent_by_minibatches,
    "normal_equation": _normal_equation,
    "solve": _solve,
    "sweep": _sweep,
    "folds": _folds,
    "loo": _loo,
}


def _cases():
    """Compiling takes seconds, so each shape is quick for one check and slow for two more."""
    for turn in range(3):
        marks = pytest.mark.slow if turn else ()
        for name, shape in thresholds.dealt(SHAPES, list(CHECKS), turn):
            yield pytest.param(name, shape, id=f"{name}-{shape}", marks=marks)


@pytest.mark.parametrize(("name", "shape"), list(_cases()))
def test_the_answer(name, shape):
    CHECKS[name](shape)
