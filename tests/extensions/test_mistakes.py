"""What goes wrong with the further models, and what is said of it."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxreg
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


def test_cox_with_years_and_with_one_row_in_each_fold():
    X, y = survival()
    late, plain = (fit(each, y, family="cox").predict(each) for each in (X + 2000, X))
    assert np.allclose(late, plain, rtol=1e-6)
    folds = [(np.delete(np.arange(40), i), [i]) for i in range(40)]
    model = fit_cv(X[:40], y[:40], [100, 3, 0.01], family="cox", penalty="l1", cv=folds)
    assert model.lam == 3


def test_cox_ties_times_that_differ_by_rounding():
    X, y = survival()
    entry, time = np.linspace(40, 80, len(y)).round(1), y[:, 0].round(1)
    rough, exact = (np.c_[t, y[:, 1]] for t in ((entry + time) - entry, time))
    assert len(set(rough[:, 0])) > len(set(time))
    assert np.allclose(fit(X, rough, family="cox").coef, fit(X, exact, family="cox").coef)


def test_events_as_people_code_them():
    X, y = survival()
    frame = pd.DataFrame({"x": X[:, 0], "time": pd.to_timedelta(y[:, 0], unit="D"), "e": y[:, 1]})
    truth = fit(X[:, :1], y, 0, family="cox").coef
    for events in (
        frame.e == 1,
        np.where(frame.e, "Dead", "alive"),
        np.where(frame.e, "yes", "no"),
    ):
        assert np.allclose(fit(frame.assign(e=events), ["time", "e"], 0, family="cox").coef, truth)
    for name, events in (("status", frame.e + 1), ("right_censored", 1 - frame.e)):
        with pytest.raises(ValueError, match=r"not clear .* means that the event happened"):
            fit(frame.drop(columns="e").assign(**{name: events}), ["time", name], family="cox")


def test_a_missing_group_label_from_pandas_is_named():
    with pytest.raises(ValueError, match="no gaps"):
        fit(np.eye(3), np.arange(3.0), penalty=GroupLasso([0, pd.NA, 1]))


def test_a_warning_points_at_a_script_in_a_folder_that_is_named_like_the_package():
    script = f"{jaxreg.__path__[0]}_demo/script.py"
    call = compile("jaxreg.fit([[0, 0], [1, 1], [2, 2]], [0, 1, 3], lam=0)", script, "exec")
    with pytest.warns(jaxreg.ConvergenceWarning) as seen:
        exec(call, {"jaxreg": jaxreg})
    assert seen[0].filename == script
