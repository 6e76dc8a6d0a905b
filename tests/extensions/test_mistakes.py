"""What goes wrong with the further models, and what is said of it."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxreg import (
    MCP,
    GroupLasso,
    Penalty,
    Quadratic,
    fit,
    fit_cv,
    solve,
)
from tests.reference import problem


def survival():
    X, rng = problem(m=200)[0], np.random.default_rng(0)
    return X, np.c_[np.ceil(4 * rng.exponential(np.exp(-X[:, 0]))), rng.random(200) < 0.7]


@pytest.mark.parametrize(
    ("penalty", "text"),
    [
        (Penalty(lambda b: abs(b).sum()), "proximal map"),
        (Penalty(lambda b: abs(jnp.diff(b)).sum()), "proximal map"),
        (Penalty(lambda b: (abs(b) ** 1.5).sum()), "proximal map"),
        (Penalty(lambda b: -(b**2).sum()), "not convex"),
        (Penalty(lambda b: abs(b).sum(), lambda b, t: b - b.clip(-2 * t, 2 * t)), "does not match"),
        (MCP(None), "gamma must be a number"),
        (GroupLasso(l1_ratio=2), "l1_ratio must be from 0 to 1"),
    ],
)
def test_a_faulty_penalty_is_named(penalty, text):
    with pytest.raises(ValueError, match=text):
        fit(*problem(), penalty=penalty)


def test_a_labelled_matrix_is_aligned():
    (X, y), names = problem(), list("bfcade")
    P = pd.DataFrame(np.diag(10.0 ** np.arange(6)), names, names)
    mixed = fit(pd.DataFrame(X, columns=names), y, penalty=Quadratic(P.iloc[::-1][sorted(names)]))
    assert_allclose(mixed.theta, fit(X, y, penalty=Quadratic(P.to_numpy())).theta)


def test_unix_times_are_not_tied_by_float32():
    X, y = survival()
    found = solve(X.astype("float32"), y + np.array([1.7e9, 0]), 0.0, family="cox")
    assert_allclose(found.theta, fit(X, y, 0, family="cox").theta, atol=1e-3)


def test_cox_warns_of_overflow_and_of_thin_folds():
    X, y = survival()
    with pytest.warns(UserWarning, match="Subtract their means"):
        fit(X + 2000, y, family="cox").predict(X + 2000)
    with pytest.warns(UserWarning, match="events for 20 folds"):
        fit_cv(X[:40], y[:40], [1], family="cox", cv=20)
