"""A fitted model inside a JAX program."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.experimental.sparse import BCOO
from numpy.testing import assert_allclose
from scipy.special import expit, softmax

import jaxreg
from jaxreg.sklearn import GLMRegressor
from tests.reference import problem

pytestmark = pytest.mark.host
MEANS = {
    "gaussian": lambda eta: eta,
    "binomial": expit,
    "poisson": np.exp,
    "multinomial": partial(softmax, axis=-1),
}


def fitted(name, **options):
    X, y = problem(name, 60)
    model = jaxreg.fit(X, y, family=name, **options)
    return model, X, MEANS[name](model.intercept + X @ model.coef)


@pytest.mark.parametrize("name", MEANS)
@pytest.mark.parametrize("rows", [(), (1,), (0,), (60,), (3, 4, 5)], ids=str)
def test_one_row_or_any_leading_axes(name, rows):
    model, X, truth = fitted(name)
    X, truth = (a[: int(np.prod(rows))].reshape((*rows, *a.shape[1:])) for a in (X, truth))
    pure = partial(jaxreg.predict, model.theta, family=name)
    for predict in (model.predict, jax.jit(model.predict), pure):
        assert np.shape(predict(X)) == truth.shape
        assert_allclose(predict(X), truth, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", MEANS)
def test_vmap_and_export(name):
    model, X, truth = fitted(name)
    assert_allclose(jax.vmap(model.predict)(X), truth, rtol=1e-5, atol=1e-6)
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("a, b, 6"), "float32")
    for predict in (model.predict, partial(jaxreg.predict, model.theta, family=name)):
        exported = jax.export.export(jax.jit(predict))(rows)
        assert_allclose(exported.call(np.float32(X[None]))[0], truth, rtol=1e-5, atol=1e-6)


def test_grad_in_the_rows_and_in_the_offset(x64):
    model, X, rate = fitted("poisson", offset=np.zeros(60))
    slope = jax.vmap(jax.grad(lambda row: model.predict(row, offset=0.0)))(X)
    assert_allclose(slope, rate[:, None] * model.coef)
    assert_allclose(jax.grad(lambda o: model.predict(X, offset=o).sum())(np.zeros(60)), rate)
    with pytest.raises(ValueError, match="fitted with an offset"):
        jax.jit(model.predict)(X)


def test_paths_classes_and_constant_rows_under_jit():
    X, y = problem("multinomial", 60)
    path, placed = jaxreg.fit_path(X, y, [9, 1], family="multinomial"), jnp.asarray(X)
    assert_allclose(jax.jit(path.predict)(X), path.predict(X), atol=1e-6)
    assert (jax.jit(path[1].classify)(X) == path[1].predict(X).argmax(1)).all()
    assert_allclose(jax.jit(lambda: path[1].predict(placed))(), path[1].predict(X), atol=1e-6)
    for labels in (("yes", "no"), (2**40, 5)):
        model = jaxreg.fit(X, np.where(y > 0, *labels), family="binomial")
        with pytest.raises(TypeError, match="use predict"):
            jax.jit(model.classify)(X)


def test_the_model_of_a_frame_names_the_cure():
    X, y = problem()
    model = jaxreg.fit(pd.DataFrame(X).add_prefix("x"), y)
    with pytest.raises(TypeError, match=r"jaxreg\.predict\(model\.theta"):
        jax.jit(model.predict)(X)
    with pytest.raises(ValueError, match=r"iloc\[\[i\]\]"):
        model.predict(pd.DataFrame(X).add_prefix("x").iloc[0])
    assert_allclose(
        jaxreg.predict(model.theta, X, family=model.family), model.predict(X), atol=1e-5
    )


def test_a_column_is_not_taken_for_a_row():
    model = jaxreg.fit([[0], [1]], [0, 1])
    for predict in (model.predict, partial(jaxreg.predict, model.theta)):
        with pytest.raises(ValueError, match=r"X\[:, None\]"):
            predict(np.arange(3.0))


@pytest.mark.parametrize(
    "call",
    [
        lambda X: jaxreg.cost(np.zeros(4), X, np.ones(2), 1.0),
        lambda X: jax.jit(jaxreg.solve)(X, np.ones(2), 1.0),
        lambda X: jaxreg.predict(np.zeros(4), X),
        lambda X: jaxreg.fit(X, np.ones(2)),
        lambda X: jaxreg.fit(np.eye(2), X),
        lambda X: jaxreg.fit(np.eye(3), np.ones(3)).predict(X),
        lambda X: GLMRegressor().fit(X, np.ones(2)),
    ],
)
def test_bcoo_is_refused_unread(call, monkeypatch):
    X = BCOO.fromdense(jnp.ones((2, 3)))
    monkeypatch.setattr(BCOO, "__getitem__", lambda *_: pytest.fail("an entry was read"))
    with pytest.raises(TypeError, match=r"BCOO.*todense"):
        call(X)
