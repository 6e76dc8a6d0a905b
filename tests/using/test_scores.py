"""`score`, and `exposure=`."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxreg
from tests.reference import problem
from tests.using.tables import policies

TRAIN, TEST = policies(), policies(300, seed=1)
TARIFF = {"formula": "claims ~ age + area", "family": "poisson", "exposure": "years"}


@pytest.mark.parametrize(
    ("family", "metric", "peer"),
    [
        ("gaussian", "deviance", metrics.mean_squared_error),
        ("gaussian", "r2", metrics.r2_score),
        ("gaussian", "explained_variance", metrics.explained_variance_score),
        ("gaussian", lambda y, p: abs(y - p), metrics.mean_absolute_error),
        ("poisson", "deviance", metrics.mean_poisson_deviance),
        ("gamma", "deviance", metrics.mean_gamma_deviance),
        ("binomial", "auc", metrics.roc_auc_score),
        ("multinomial", "deviance", lambda *a, **k: 2 * metrics.log_loss(*a, **k)),
    ],
)
def test_scores_equal_scikit_learns(family, metric, peer):
    (X, y), weights = problem(family), np.arange(200) % 3 / 2
    y = np.array(list("cab"))[y.astype(int)] if "nomial" in family else y
    model = jaxreg.fit(X[:300], y[:300], family=family)
    expected = peer(y[300:], model.predict(X[300:]), sample_weight=weights)
    assert_allclose(model.score(X[300:], y[300:], metric, weights), expected)


def test_the_target_is_found_and_transformed_as_in_the_fit(tmp_path):
    jaxreg.fit(TRAIN, formula="log(cost) ~ age").save(tmp_path / "m")
    model = jaxreg.load(tmp_path / "m")
    expected = np.mean((np.log(TEST.cost) - model.predict(TEST)) ** 2)
    for y in (None, "cost", TEST.cost, np.log(TEST.cost)):
        assert_allclose(model.score(TEST, y), expected)
    both = jaxreg.fit(TRAIN[["age", "cost", "claims"]], ["cost", "claims"], weights=TRAIN.young + 1)
    assert_allclose(
        both.score(TEST), ((TEST[["cost", "claims"]] - both.predict(TEST)) ** 2).mean(axis=None)
    )
    with pytest.raises(ValueError, match="learns from its rows"):
        jaxreg.fit(TRAIN, formula="scale(cost) ~ age").score(TEST)


def test_outcomes_that_do_not_fit_are_refused():
    model = jaxreg.fit(TRAIN[["age"]], np.where(TRAIN["any"], "yes", "no"), family="binomial")
    assert model.score(TEST[:2], ["Yes", "no"]) == model.score(TEST[:2], ["yes", "no"])
    for y, message in (
        (["yes", "maybe"], "'maybe' at row 1, which is none of the model's classes"),
        ([1, 0], "none of the model's classes"),
        (["yes", None], "at row 1"),
        (None, "y is missing"),
    ):
        with pytest.raises(ValueError, match=message):
            model.score(TEST[:2], y)


def test_an_exposure_is_that_of_statsmodels(tmp_path):
    jaxreg.fit(TRAIN, lam=0, offset="shift", **TARIFF).save(tmp_path / "m")
    model, given = jaxreg.load(tmp_path / "m"), {"exposure": TRAIN.years, "offset": TRAIN["shift"]}
    theirs = smf.glm(TARIFF["formula"], TRAIN, family=sm.families.Poisson(), **given).fit()
    assert_allclose(model.predict(TRAIN), theirs.fittedvalues, rtol=1e-6)
    assert_allclose(model.predict(TRAIN, exposure=1), theirs.fittedvalues / TRAIN.years, rtol=1e-6)
    assert_allclose(600 * model.score(TRAIN), theirs.deviance)


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_every_call_takes_an_exposure():
    frame, X = TRAIN[["age", "claims", "years"]], TRAIN[["age"]].to_numpy()
    model = jaxreg.fit(frame, "claims", 5, family="poisson", exposure="years", standardize=False)
    expected, given = model.predict(frame), {"family": "poisson", "exposure": frame.years}
    assert model.feature_names == ["age"]
    assert_allclose(model.predict(frame[["age"]], offset=np.log(frame.years)), expected)
    for fitted in (
        jaxreg.fit_path(X, frame.claims, [5], **given),
        jaxreg.fit_cv(X, frame.claims, [5], **given),
        jaxreg.resample(X, frame.claims, 5, draws=1, **given).model,
    ):
        assert_allclose(fitted.predict(X, exposure=frame.years).ravel(), expected, rtol=1e-5)
    traced = jax.jit(lambda years: fitted.predict(X, exposure=years))(frame.years.to_numpy())
    assert_allclose(traced, expected, rtol=1e-5)
    estimator = jaxreg.sklearn.GLMRegressor(5, family="poisson", exposure="years")
    features = frame[["age", "years"]]
    assert_allclose(estimator.fit(features, frame.claims).predict(features), expected, rtol=1e-5)
    with pytest.raises(ValueError, match="Pass exposure= for these rows"):
        fitted.predict(X)


def test_a_bad_exposure_is_refused():
    frame = pd.concat([TRAIN[:7], TRAIN[7:8].assign(years=0), TRAIN[8:]])
    with pytest.raises(ValueError, match=r"exposure holds 0\.0 at row 7"):
        jaxreg.fit(frame, **TARIFF)
    model = jaxreg.fit(frame, weights=frame.years > 0, **TARIFF)
    assert_allclose(model.theta, jaxreg.fit(frame.drop(7), **TARIFF).theta)
    with pytest.raises(ValueError, match="needs a log link"):
        jaxreg.fit(TRAIN, "claims", exposure="years")
    with pytest.raises(ValueError, match="Leave out exposure="):
        jaxreg.fit(TRAIN, formula="claims ~ age").predict(TEST, exposure="years")
