"""Weights, offsets, exposures and strata mean the same in fitting, predicting and scoring."""

import datetime
import pickle

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn import metrics

import jaxreg
from tests.using.tables import policies

FRAME = policies()
TARIFF = {"formula": "claims ~ age", "family": "poisson", "exposure": "years"}


def test_an_offset_never_replaces_the_exposure():
    with pytest.raises(ValueError, match="an exposure and no offset"):
        jaxreg.fit(FRAME, **TARIFF).predict(FRAME, offset=np.zeros(len(FRAME)))


def test_an_exposure_of_0_predicts_0():
    model = jaxreg.fit_cv(FRAME, lams=[1], covariance="model", **TARIFF)
    new = FRAME[:2].assign(years=[0, FRAME.years[1]])
    assert_allclose(model.predict(new), [0, model.predict(FRAME)[1]])
    for of in ("mean", "observation"):
        limits = np.array(model.interval(new, of=of))
        assert_allclose(limits, np.c_[[0, 0], np.array(model.interval(FRAME[1:2], of=of))])
    with pytest.raises(ValueError, match=r"exposure holds 0\.0 at row 0"):
        model.score(new)
    assert model.score(new.assign(years=[-1, 1]), weights=[0, 1]) == model.score(
        new[1:], exposure=1
    )

    X = FRAME[["age"]].to_numpy()
    model = jaxreg.fit(X, FRAME.claims, family="poisson", exposure=FRAME.years)
    traced = jax.jit(lambda years: model.predict(X[:2], exposure=years))(np.array([0.0, 2.0]))
    assert_allclose(traced, [0, 2 * model.predict(X[1], exposure=1)], rtol=1e-5)


def test_a_number_is_no_name_of_a_feature():
    frame = pd.DataFrame(FRAME[["age", "young", "years", "claims"]].to_numpy(float))
    model = jaxreg.fit(frame, 3, family="poisson", exposure=2)
    assert_allclose(model.predict(frame, exposure=1), model.predict(frame) / frame[2])
    with pytest.raises(ValueError, match="or the column named 2"):
        model.predict(frame, exposure=2)


@pytest.mark.parametrize("weights", ["years", FRAME.years])
def test_a_score_has_the_weights_of_the_fit(weights):
    model = pickle.loads(pickle.dumps(jaxreg.fit(FRAME, formula="cost ~ age", weights=weights)))
    squares = (FRAME.cost - model.predict(FRAME)) ** 2
    assert_allclose(model.score(FRAME), np.average(squares, weights=FRAME.years))
    assert_allclose(model.score(FRAME[["age", "cost"]]), squares.mean())
    assert_allclose(model.score(FRAME, weights=1), squares.mean())


def test_a_y_that_could_be_on_either_scale_is_refused():
    model = jaxreg.fit(FRAME, formula="log(cost) ~ age")
    for X, y in ((FRAME[["age"]], FRAME.cost), (FRAME, 2 * FRAME.cost)):
        with pytest.raises(ValueError, match="put the raw values in X as 'cost'"):
            model.score(X, y)


def test_a_function_may_be_a_score():
    model = jaxreg.fit(FRAME, formula="cost ~ age")
    expected = metrics.r2_score(FRAME.cost, model.predict(FRAME))
    assert_allclose(model.score(FRAME, metric=metrics.r2_score), expected)


def test_only_precisions_change_an_interval():
    options = {"formula": "cost ~ age", "lams": [1], "weights": "years"}
    model = jaxreg.fit_cv(FRAME, weight_kind="precision", **options)
    assert_allclose(model.interval(FRAME), model.interval(FRAME[["age"]], weights=FRAME.years))
    assert np.isnan(model.interval(FRAME[:2], weights=[0, 1]).lower).tolist() == [True, False]
    assert np.isnan(model.interval(FRAME[:2], weights=[1, np.nan]).lower).tolist() == [False, True]
    with pytest.raises(ValueError, match="Pass weights= for these rows"):
        model.interval(FRAME[["age"]])
    with pytest.raises(ValueError, match="Only precision weights"):
        jaxreg.fit_cv(FRAME, **options).interval(FRAME, weights=1)


def test_a_path_takes_the_kind_of_its_weights():
    options = {"formula": "cost ~ age", "weights": FRAME.young + 1}
    assert "weight_kind" in jaxreg.fit_path(FRAME, lams=[1], **options)[0].summary()
    path = jaxreg.fit_path(FRAME, lams=[1], weight_kind="frequency", **options)
    assert "weight_kind" not in path[0].summary()


def patients(rows=40):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 2))
    return X, np.c_[np.ceil(3 * rng.exponential(np.exp(X[:, 0]))), rng.random(rows) < 0.8]


@pytest.mark.parametrize(("scale", "kind"), [(1000.5, None), (7, "sampling"), (7, "precision")])
def test_cox_does_not_depend_on_the_scale_of_weights_that_count_no_rows(scale, kind):
    X, y = patients()
    options = {"family": "cox", "weights": np.full(40, scale), "weight_kind": kind}
    expected = jaxreg.fit(X, y, 0, family="cox").coef
    assert_allclose(jaxreg.fit(X, y, 0, **options).coef, expected, rtol=1e-6)
    draws = jaxreg.resample(X, y, 0, draws=1, **options)
    rows = draws.rows(0)
    assert_allclose(draws.coef[0], jaxreg.fit(X[rows], y[rows], 0, family="cox").coef, rtol=1e-4)


def test_a_stratum_of_dates_matches_in_any_unit():
    X, y = patients()
    days = np.datetime64("2020-01-01") + np.arange(40) % 2
    spellings = days, days.astype("datetime64[ns]"), days.astype(datetime.date), pd.Series(days)
    expected = jaxreg.fit(X, y, family="cox", strata=np.arange(40) % 2)
    expected = expected.survival(X, [1], strata=np.arange(40) % 2)
    for fitted in spellings[:2]:
        model = jaxreg.fit(X, y, family="cox", strata=fitted)
        for strata in spellings:
            assert_allclose(model.survival(X, [1], strata=strata), expected)


def test_one_stratum_shuffles_as_none_does():
    options = {"family": "cox", "method": "permute", "draws": 2}
    alone = jaxreg.resample(*patients(), strata=np.zeros(40), **options)
    assert_allclose(np.sort(alone.rows(0)), np.arange(40))
    assert (alone.rows(0) != np.arange(40)).sum() > 30


def test_a_memmap_has_the_clusters_and_intervals_of_its_array(tmp_path):
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(200, 3)), rng.normal(size=200), np.arange(200) % 12
    mapped = np.memmap(tmp_path / "X", X.dtype, "w+", shape=X.shape)
    mapped[:] = X
    options = {"covariance": "sandwich", "groups": groups, "weights": 1.0 * (groups < 4)}
    used = groups < 4
    expected = jaxreg.fit(X[used], y[used], covariance="sandwich", groups=groups[used])
    assert_allclose(jaxreg.fit(mapped, y, **options).table()["upper"], expected.table()["upper"])
    assert_allclose(*(jaxreg.fit_cv(each, y, [1]).interval(X) for each in (mapped, X)))


@pytest.mark.filterwarnings("ignore:.*unseen in training", "ignore:.*separable")
@pytest.mark.parametrize("lam", [0, 1e-3, 1])
@pytest.mark.parametrize("formula", [None, "y ~ g", "y ~ C(code)"])
@pytest.mark.parametrize("family", ["poisson", "binomial"])
def test_a_level_with_no_events_counts_by_its_share_for_an_unseen_one(family, formula, lam):
    code = np.repeat([0, 1, 2], [100, 450, 450])
    y = (code > 0) * (np.arange(1000) % 25 == 0)
    frame = pd.DataFrame({"g": np.array(list("abc"))[code], "code": code, "y": 1 * y})
    X = frame if formula else frame[["g", "y"]]
    model = jaxreg.fit(X, None if formula else "y", lam, formula=formula, family=family)
    [rate] = model.predict(pd.DataFrame({"g": ["new"], "code": [9]}))
    assert_allclose(rate, y.mean(), rtol=0.02)
