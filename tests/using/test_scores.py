"""`score`, and `exposure=`."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import stats
from sklearn import metrics

import jaxreg
from tests.reference import overdispersed, problem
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


@pytest.mark.parametrize("dispersion", [1e-4, 0.08, 5.0])
def test_a_negative_binomials_score_is_measured_from_poissons_saturated_model(dispersion):
    X, y = overdispersed()
    model = jaxreg.fit(X[:300], y[:300], family=jaxreg.NegativeBinomial(dispersion))
    X, y = X[300:], y[300:]
    own = stats.nbinom.logpmf(y, 1 / dispersion, 1 / (1 + dispersion * model.predict(X)))
    assert_allclose(model.score(X, y), 2 * np.mean(stats.poisson.logpmf(y, y) - own), rtol=1e-9)


def test_held_out_scores_rank_counts_models_of_any_dispersion():
    X, y = overdispersed()
    true, noise, poisson = (
        jaxreg.fit_cv(columns, y, [1], family=family).cv.mean[0]
        for columns, family in (
            (X[:, :2], "negative_binomial"),
            (X[:, 2:], "negative_binomial"),
            (X[:, :2], "poisson"),
        )
    )
    assert true < 0.9 * min(noise, poisson)


@pytest.mark.slow
def test_a_traced_dispersion_scores_as_in_fit_cv_and_keeps_its_digits_in_float32():
    X, y = overdispersed(m=100)
    single = X.astype(np.float32), y.astype(np.float32), np.ones(1, np.float32)
    for dispersion, family in ((0.5, jaxreg.NegativeBinomial(0.5)), (1e-7, "poisson")):
        scores = jaxreg.cross_validate(*single, family=jaxreg.NegativeBinomial(dispersion))
        assert_allclose(scores.mean, jaxreg.fit_cv(X, y, [1], family=family).cv.mean, rtol=1e-3)


def overfitted_huber():
    """Columns of noise shrink the training errors, and so delta. Some of y is far off."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2060, 19))
    return X, X[:, 0] + rng.normal(size=2060) + 100 * (np.arange(2060) % 30 == 0)


def test_an_estimated_delta_does_not_enter_the_held_out_score():
    X, y = (part[:60] for part in overfitted_huber())
    cv = jaxreg.fit_cv(X, y, [1], family=jaxreg.Huber(), predictions=True).cv
    assert cv.metric == "mae"
    assert_allclose(cv.mean, metrics.mean_absolute_error(y, cv.predictions), rtol=1e-5)
    assert jaxreg.fit_cv(X, y, [1], family=jaxreg.Huber(1.0)).cv.metric == "deviance"


def test_an_estimated_delta_does_not_reward_columns_of_noise():
    X, y = overfitted_huber()
    true, padded = (
        jaxreg.fit(X[:60, :n], y[:60], family=jaxreg.Huber()).score(X[60:, :n], y[60:])
        for n in (1, 19)
    )
    assert true < padded
