"""Every pure function traces on both sides of each threshold.

A threshold chooses between two programs, and the other tests are too small to reach most of them.
Tracing finds a program that cannot be built, and needs no data.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxreg
from jaxreg.linalg.arrays import SQUARE_LIMIT
from tests.sizes import thresholds
from tests.sizes.thresholds import drawn

SHAPES = thresholds.below(thresholds.COMPILED) | thresholds.above(thresholds.COMPILED)
CLASSES = 3
LAMS = 20  # These are more than a sweep solves in one batch on a CPU.
LANES = 2  # of a vmap


def _predict(X, y, lam, theta, family, **_):
    return jaxreg.predict(lam * theta, X, family=family)


def _normal_equation(X, y, lam, theta, weights, **_):
    return jaxreg.normal_equation(X, y, lam, weights=weights)


def _at_theta(function, *rest):
    return lambda X, y, lam, theta, **model: function(theta, X, y, lam, *rest, **model)


def _fit(function, **options):
    return lambda X, y, lam, theta, **model: function(X, y, lam, **options, **model).theta


def _minibatches(X, y, lam, theta, **model):
    return jaxreg.gradient_descent(X, y, lam, batch_size=8, key=jax.random.key(0), **model).theta


def _sweep(X, y, lam, theta, **model):
    return jaxreg.sweep(X, y, lam * jnp.arange(1, 1 + LAMS), **model).theta[-1]


def _score(cv):
    def score(X, y, lam, theta, **model):
        return jaxreg.cross_validate(X, y, lam * jnp.arange(1, 3), cv=cv, **model).mean[0]

    return score


# These trace in milliseconds.
FORMULAS = {
    "cost": _at_theta(jaxreg.cost),
    "gradient": _at_theta(jaxreg.gradient),
    "hand_gradient": _at_theta(jaxreg.hand_gradient),
    "gradient_step": _at_theta(jaxreg.gradient_step, 0.1),
    "predict": _predict,
}
# These take about a second.
SOLVERS = {
    "default descent": _fit(jaxreg.gradient_descent),
    "descent at a rate": _fit(jaxreg.gradient_descent, learning_rate=0.1),
    "descent by an optimizer": _fit(jaxreg.gradient_descent, optimizer=optax.adam(0.1)),
    "descent by minibatches": _minibatches,
    "normal_equation": _normal_equation,
    "solve": _fit(jaxreg.solve),
    "sweep": _sweep,
    "folds": _score(3),
    "loo": _score("loo"),
}
FUNCTIONS = FORMULAS | SOLVERS
FAMILIES = {
    "gaussian": "gaussian",
    "binomial": "binomial",
    "poisson": "poisson",
    "multinomial": jaxreg.Multinomial(CLASSES),
}
PENALTIES = {
    "l2": lambda n: "l2",
    "l1": lambda n: "l1",
    "free columns": lambda n: jaxreg.L2(factor=np.arange(n) > 1),
    "bounds": lambda n: jaxreg.ElasticNet(0.5, lower=0),
    "groups": lambda n: jaxreg.GroupLasso(np.arange(n) // 4),
}
TRANSFORMS = ("plain", "vmap", "grad in lam", "grad in X")


def _case(name, shape, marks=()):
    """With a family, a penalty, a transformation and weights that are drawn for it."""
    family = "gaussian" if name == "normal_equation" else drawn(FAMILIES, name, shape, "family")
    penalty = drawn(PENALTIES, name, shape, "penalty")
    transform = drawn(TRANSFORMS, name, shape, "transform")
    weighting = drawn(("weighted", "unweighted"), name, shape, "weights")
    values = name, shape, family, penalty, transform, weighting
    return pytest.param(*values, id="-".join(map(str, values)), marks=marks)


def _cases():
    """Each shape is quick for one formula and one solver, and slow for two more of each."""
    for turn in range(3):
        for names in (FORMULAS, SOLVERS):
            for pair in thresholds.dealt(SHAPES, list(names), turn):
                yield _case(*pair, marks=pytest.mark.slow if turn else ())


def _answer_shape(name, shape, outputs):
    if name in ("cost", "folds", "loo"):
        return ()
    return (shape.rows if name == "predict" else shape.columns + 1, *outputs)


def _transformed(function, transform, X, answer):
    """The function of X, lam and other arrays under the transformation, and its result's shape."""

    def for_each_lam(X, lam, *rest):
        return jax.vmap(lambda own: function(X, own, *rest))(jnp.full(LANES, lam))

    def total(*arrays):
        return function(*arrays).sum()

    return {
        "plain": (function, answer),
        "vmap": (for_each_lam, (LANES, *answer)),
        "grad in X": (jax.grad(total, 0), X.shape),
        "grad in lam": (jax.grad(total, 1), ()),
    }[transform]


def _is_a_documented_refusal(error, name, shape, outputs):
    """Leverages need a matrix of all the coefficients, so 'loo' has a largest size."""
    coefficients = (shape.columns + 1) * np.prod(outputs)
    return name == "loo" and coefficients > SQUARE_LIMIT and "Use a number of folds" in str(error)


def _array(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


@pytest.mark.parametrize("name, shape, family, penalty, transform, weighting", list(_cases()))
def test_it_traces(name, shape, family, penalty, transform, weighting):
    outputs = (CLASSES,) if family == "multinomial" else ()
    model = {"family": FAMILIES[family], "penalty": PENALTIES[penalty](shape.columns)}

    def call(X, lam, y, theta, weights):
        return FUNCTIONS[name](X, y, lam, theta, weights=weights, **model)

    X = _array(*shape)
    y = _array(shape.rows)
    theta = _array(shape.columns + 1, *outputs)
    weights = _array(shape.rows) if weighting == "weighted" else None
    function, expected = _transformed(call, transform, X, _answer_shape(name, shape, outputs))
    try:
        found = jax.eval_shape(function, X, _array(), y, theta, weights)
    except ValueError as error:
        if not _is_a_documented_refusal(error, name, shape, outputs):
            raise
    else:
        assert found.shape == expected
        assert found.dtype == jnp.float32


def test_the_shapes_straddle_the_largest_matrix():
    """If the search for constants found none, the tests above would have nothing to trace."""
    columns = {shape.columns for shape in SHAPES}
    assert {SQUARE_LIMIT - 2, SQUARE_LIMIT + 1} <= columns
