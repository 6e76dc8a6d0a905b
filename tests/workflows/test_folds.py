"""A fold is a fit to its training rows, in any form of data, and its score can be trusted."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxreg import ConvergenceWarning, Stream, fit, fit_cv
from tests.reference import problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")

ROWS = np.arange(120)
FOLDS = [(ROWS[fold != ROWS % 3], ROWS[fold == ROWS % 3]) for fold in range(3)]
FORWARD = [(ROWS[:end], ROWS[end : end + 30]) for end in (60, 90)]


def series():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": 1.0 * ROWS, "g": rng.choice(list("abc"), 120)})
    table["y"] = 0.05 * table.t + rng.normal(size=120)
    table["gappy"] = table.t.where(ROWS % 7 > 0)
    table["stage"] = ROWS // 20
    table["w"] = rng.uniform(0.5, 2, 120) * (ROWS % 11 > 0)
    return table


@pytest.mark.parametrize(
    ("right", "pairs"),
    [
        ("bs(t, df=6) + g", FORWARD),
        ("poly(t, 3)", FOLDS),
        ("scale(t):g", FORWARD),
        ("log1p(gappy)", FORWARD),
        ("increasing(stage)", FORWARD),  # The early rows have fewer stages, and so fewer features.
    ],
)
def test_a_fold_learns_its_formula_from_its_training_rows(right, pairs):
    pytest.importorskip("formulaic")
    table = series()
    options = {"formula": f"y ~ {right}", "weights": "w", "standardize": False}
    cv = fit_cv(table, lams=[2.0], cv=pairs, predictions=True, **options).cv
    for fold, (train, test) in enumerate(pairs):
        held = table.iloc[test].query("w > 0")
        predicted = fit(table.iloc[train], lam=2.0, **options).predict(held)
        assert_allclose(cv.predictions[held.index], predicted, rtol=1e-3, atol=1e-3)
        error = np.average((predicted - held.y) ** 2, weights=held.w)
        assert_allclose(cv.scores[fold], error, rtol=1e-3)


def test_a_fold_that_cannot_learn_the_formula_is_named():
    pytest.importorskip("formulaic")
    table = series().assign(late=(ROWS - 70).clip(0))
    with pytest.raises(ValueError, match="fold 0 cannot"):
        fit_cv(table, formula="y ~ scale(late)", lams=[1], cv=FORWARD)


def with_a_quiet_target(name):
    X, y = problem(name, m=120)
    return X, np.c_[y, ROWS == 4, y[::-1]]


@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize(
    ("name", "cv"), [("poisson", FOLDS), ("binomial", FOLDS), ("poisson", "loo")]
)
def test_a_quiet_target_leaves_the_others_as_they_are(name, cv, per_target):
    X, Y = with_a_quiet_target(name)
    options = {"lams": [100, 10, 0.1], "cv": cv, "family": name, "per_target": per_target}
    with pytest.warns(ConvergenceWarning, match="Column 1 of y .* (of fold 1|left out)"):
        model = fit_cv(X, Y, predictions=True, **options)
    others = fit_cv(X, Y[:, ::2], **options)
    assert_allclose(model.theta[:, ::2], others.theta, atol=1e-6)
    assert_allclose(model.cv.mean[:, ::2] if per_target else model.cv.mean, others.cv.mean, 1e-4)
    lam = 100 if per_target else model.lam
    assert_allclose(model.theta[:, 1], fit(X, Y[:, 1], lam, family=name).theta, atol=1e-6)
    if cv != "loo":
        assert model.cv.predictions[4, 1] < 1e-6
    if per_target:
        assert np.isnan(model.cv.mean[:, 1]).all()


def test_a_target_with_no_fit_is_named():
    X, Y = with_a_quiet_target("binomial")
    with pytest.raises(ValueError, match="training rows of fold 1: y is all zero"):
        fit_cv(X, Y[:, 1], family="poisson", cv=FOLDS)
    with pytest.raises(ValueError, match=r"Column 1 of y .* held-out rows of fold 0"):
        fit_cv(X, Y, family="binomial", cv=FOLDS, metric="auc")
    Y[:, 1] = 0
    with pytest.raises(ValueError, match="Column 1 of y has no rows of the class 1"):
        fit(X, Y, family="binomial")
    table = pd.DataFrame({"x": X[:, 0], "loud": Y[:, 0], "mute": Y[:, 1]})
    with pytest.raises(ValueError, match="The target 'mute' is all zero, so"):
        fit_cv(table, ["loud", "mute"], family="poisson")


@pytest.mark.parametrize("more", [{"cv": FOLDS}, {"cv": "loo"}, {"cv": FOLDS, "relax": True}])
def test_a_fit_that_stops_far_from_its_optimum_has_no_score(more):
    X, y = problem("poisson", m=120)
    options = {"lams": [1e4, 1.0], "family": "poisson", "penalty": "l1", **more}
    settled = fit_cv(X, y, **options)
    with pytest.warns(ConvergenceWarning, match="did not converge"):
        stopped = fit_cv(X, y, max_steps=2, **options)
    assert settled.lam == 1
    assert stopped.lam == 1e4
    assert_allclose(stopped.cv.mean, [settled.cv.mean[0], np.nan], rtol=1e-6)


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_one_row_that_decides_lam_is_named(name, recwarn):
    X, y = problem(name, m=300)
    table = pd.DataFrame(X, columns=list("abcdef"))
    table["f"] = np.exp(table.f)  # This column has a heavy tail, and does no harm.
    fit_cv(table, y, family=name)
    assert not recwarn
    table.loc[7, "b"] = 2000 if y[7] > 0 else -2000
    with pytest.warns(ConvergenceWarning, match="row 7, which lies far from the others in 'b'"):
        fit_cv(table, y, family=name)


def as_stream(X, y, weights):
    return Stream(
        lambda: [(X[at : at + 50], y[at : at + 50], weights[at : at + 50]) for at in (0, 50, 100)]
    )


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_streams_and_memmaps_have_the_folds_of_their_array(name, tmp_path):
    X, y = problem(name, m=120)
    weights = 1.0 * (ROWS % 9 > 0) * (ROWS < 100)
    groups = np.random.default_rng(0).integers(12, size=120) + 12 * (weights == 0)
    mapped = np.memmap(tmp_path / "X", float, "w+", shape=X.shape)
    mapped[:] = X
    options = {"lams": [1, 30], "cv": 3, "family": name, "groups": groups, "predictions": True}
    dense = fit_cv(X, y, weights=weights, **options).cv
    assert_array_equal(np.isnan(dense.predictions), weights == 0)
    for model in (
        fit_cv(mapped, y, weights=weights, **options),
        fit_cv(as_stream(X, y, weights), **options),
    ):
        assert_allclose(model.cv.scores, dense.scores, rtol=1e-4)
        assert_allclose(model.cv.predictions, dense.predictions, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 101}, "101 folds need 101 rows; there are 100"),
        ({"family": "binomial"}, "only 1 row"),
        ({"groups": np.arange(130) % 9}, "one label for each row"),
        ({"cv": [(ROWS[100:], ROWS[:100])]}, "Fold 0 has no training rows"),
        ({"cv": [(ROWS[:50], ROWS[50:] + 1)]}, "outside X"),
    ],
)
def test_a_stream_is_refused_as_its_array_is(options, message):
    X, _ = problem(m=120)
    y = 1.0 * (ROWS == 3)
    weights = 1.0 * (ROWS < 100)
    with pytest.raises(ValueError, match=message):
        fit_cv(X, y, weights=weights, **options)
    with pytest.raises(ValueError, match=message):
        fit_cv(as_stream(X, y, weights), **options)
