"""Strata, late entry and survival curves."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import logsumexp

import jaxreg

pytestmark = pytest.mark.host
Y = ["time", "event"]
ROLES = {"family": "cox", "strata": "site", "entry": "start"}


def patients(m=200, seed=0):
    """With tied times, and entries that tie with them."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(size=m), "b": rng.normal(5, 2, m)})
    frame["site"] = rng.choice(["Ayr", "Ely", "Rye"], m)
    frame["start"] = rng.integers(0, 8, m) * (rng.random(m) < 0.6)
    wait = rng.exponential(12 * np.exp(-0.7 * frame.a + (frame.site == "Ely")))
    frame["time"], frame["event"] = frame.start + np.ceil(wait), 1 * (rng.random(m) < 0.7)
    return frame


def risk_sets(frame):
    """For each event, a mask of the rows that are at risk."""
    site, start, time = (frame[name].to_numpy() for name in ("site", "start", "time"))
    for i in np.flatnonzero(frame.event):
        yield i, (site == site[i]) & (start < time[i]) & (time >= time[i])


# From R's survival 3.8: coxph(Surv(start, time, event) ~ a + b + strata(site)), with the robust
# errors of cluster = row %/% 2, concordance(), and survfit() for the first two rows.
R = {
    "efron": {
        "coef": [0.7345832812, -0.02719390876],
        "se": [0.1120456212, 0.04030931647],
        "robust": [0.1211963137, 0.03549423229],
        "fit": [838.1437909, 0.694035438],
        "curves": [0.9555149096, 0.8087675886, 0.8602122078, 0.5646064775],
    },
    "breslow": {
        "coef": [0.7173612943, -0.02558855991],
        "se": [0.1114602779, 0.04044157258],
        "robust": [0.1169423215, 0.0345324708],
        "fit": [844.7353702, 0.6942850012],
        "curves": [0.9550773644, 0.8087766074, 0.8631574573, 0.5765023024],
    },
}


@pytest.mark.parametrize("ties", R)
def test_everything_equals_r(ties, tmp_path):
    frame, options, r = patients(), ROLES | {"family": jaxreg.Cox(ties)}, R[ties]
    jaxreg.fit(frame, Y, covariance="model", **options).save(tmp_path / "m")
    robust = jaxreg.fit(frame, Y, covariance="hc0", groups=np.arange(200) // 2, **options)
    model = pickle.loads(pickle.dumps(jaxreg.load(tmp_path / "m")))
    assert_allclose([model.coef, model.table()["se"][1:]], [r["coef"], r["se"]], rtol=1e-6)
    assert_allclose(robust.table()["se"][1:], r["robust"], rtol=1e-6)
    assert_allclose([200 * model.score(frame), model.score(frame, metric="concordance")], r["fit"])
    curves = model.survival(frame[:2], [0, 3, 10.5])
    assert_allclose(curves, np.c_[[1, 1], np.reshape(r["curves"], (2, 2))], rtol=1e-6)
    ratio = f"{np.exp(r['coef'][0]):.4g}"
    assert "each of 3 strata" in model.summary() and f" {ratio} " in model.summary()


@pytest.mark.parametrize("seed", range(6))
def test_the_deviance_and_concordance_are_those_of_the_risk_sets(seed):
    """An outlier makes some risks e^1000 times the others."""
    frame, rng = patients(20 + 17 * seed, seed), np.random.default_rng(seed)
    model = jaxreg.fit(frame, Y, **ROLES | {"family": jaxreg.Cox("breslow")})
    frame.loc[[3, 8], "a"] = np.array([1, -1]) * 10 ** (seed % 3 * 2)
    w = rng.integers(0, 3, len(frame)) * 0.7
    eta, loss, agreed, pairs = frame[["a", "b"]].to_numpy() @ model.coef, 0, 0, 0
    for i, at_risk in ((i, at_risk & (w > 0)) for i, at_risk in risk_sets(frame) if w[i]):
        loss += w[i] * (logsumexp(eta[at_risk], b=w[at_risk]) - eta[i])
        later = w * (at_risk & ((frame.time > frame.time[i]) | (frame.event == 0)))
        agreed, pairs = agreed + w[i] * later @ (eta < eta[i]), pairs + w[i] * later.sum()
    assert_allclose(model.score(frame, weights=w), 2 * loss / w.sum())
    assert_allclose(model.score(frame, metric="concordance", weights=w), agreed / pairs)


@pytest.mark.parametrize("outlier", [1, 3000])
@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_splitting_a_row_in_time_changes_nothing(ties, outlier):
    whole = patients().drop(columns=["site", "start"])
    whole.loc[0], cut = [outlier, 5, 0.5, 1], whole.time.to_numpy() * 0.4
    cut[0] = 0.2
    parts = pd.concat([whole.assign(start=0, time=cut, event=0), whole.assign(start=cut)])
    options = {"family": jaxreg.Cox(ties), "covariance": "hc0"}
    one = jaxreg.fit(whole, Y, groups=np.arange(200), **options)
    two = jaxreg.fit(parts, Y, entry="start", groups=np.arange(400) % 200, **options)
    assert_allclose(two.coef, one.coef, rtol=1e-6)
    assert_allclose(two.covariance, one.covariance, rtol=1e-5)
    assert_allclose(two.survival(whole[1:], [2, 9]), one.survival(whole[1:], [2, 9]), rtol=1e-5)


@pytest.mark.parametrize("kind", ["dense", "sparse", "float32"])
def test_arrays_weights_and_offsets(kind):
    frame, counts = patients(), np.arange(200) % 3
    frame["shift"] = frame.b / 10
    repeated = frame.loc[frame.index.repeat(counts)]
    expected = jaxreg.fit(repeated, Y, offset="shift", standardize=False, **ROLES)
    X, given = frame[["a", "b"]].to_numpy(), {"strata": frame.site, "offset": frame["shift"]}
    model = jaxreg.fit(
        sparse.csr_array(X) if kind == "sparse" else X, frame[Y], family="cox", weights=counts,
        entry=frame.start.where(counts > 0), dtype="f4" if kind == "float32" else None, **given,
    )  # fmt: skip
    assert_allclose(model.coef, expected.coef, atol=1e-4)
    assert_allclose(model.survival(X, [4, 9], **given), expected.survival(frame, [4, 9]), atol=1e-4)


@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_a_fold_is_a_fit_to_its_rows():
    frame, held = patients(), np.arange(200) % 4 == 0
    options = ROLES | {"formula": "time + event ~ a + b", "penalty": "l1"}
    fold = jaxreg.fit(frame[~held], lam=3, **options)
    added = 200 * fold.score(frame) - 150 * fold.score(frame[~held])
    expected = {
        "deviance": added / 50,
        "concordance": fold.score(frame[held], metric="concordance"),
    }
    for metric, value in expected.items():
        model = jaxreg.fit_cv(frame, lams=[3], cv=[(~held, held)], metric=metric, **options)
        assert_allclose(model.cv.mean, value, rtol=1e-5)


def test_a_column_that_follows_the_stratum_has_no_estimate():
    frame = patients()
    with pytest.warns(UserWarning, match="'size' never differ"):
        model = jaxreg.fit(
            frame.assign(size=7.0 * (frame.site == "Ely")), Y, covariance="model", **ROLES
        )
    assert_allclose(model.coef, [*R["efron"]["coef"], 0], rtol=1e-6)
    assert_allclose(model.table()["se"][1:3], R["efron"]["se"], rtol=1e-6)
    assert np.isnan(model.effect("size").table()["ratio_upper"][1])


def test_a_series_of_the_frame_is_no_feature_and_one_stratum_serves_all_rows():
    frame = patients()
    model = jaxreg.fit(frame, Y, 0, family="cox", strata=frame.site, entry=frame.start)
    assert_allclose(model.coef, R["efron"]["coef"], rtol=1e-6)
    expected = model.survival(frame.assign(site="Ely"), [3])
    assert_allclose(model.survival(frame[["a", "b"]], [3], strata="Ely"), expected)


def test_draws_and_the_estimator_keep_the_strata():
    frame = patients()
    draws = jaxreg.resample(frame, Y, draws=2, **ROLES)
    assert_allclose(
        draws.coef[1], jaxreg.fit(frame.iloc[draws.rows(1)], Y, **ROLES).coef, rtol=1e-5
    )
    order = jaxreg.resample(frame, Y, draws=1, method="permute", **ROLES).rows(0)
    assert (frame.site.to_numpy()[order] == frame.site).all() and (np.diff(order) < 0).any()
    X, y = frame.drop(columns=Y), frame[Y]
    estimator = jaxreg.sklearn.GLMRegressor(0, **ROLES).fit(X, y)
    assert_allclose(estimator.score(X, y), R["efron"]["fit"][1])


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("start", 999, "At row 5 the entry, 999, is not before the time"),
        ("start", -1, "entry holds -1.0 at row 5"),
        ("start", np.nan, "entry holds NaN at row 5"),
        ("site", None, "strata holds .* at row 5"),
        ("site", "ELY", "differ only in letter case"),
    ],
)
def test_a_bad_row_is_named(column, value, message):
    frame = patients().astype({"start": float})
    frame.loc[5, column] = value
    with pytest.raises(ValueError, match=message):
        jaxreg.fit(frame, Y, **ROLES)


def test_what_has_no_curve():
    frame = patients()
    model = jaxreg.fit(frame, Y, **ROLES)
    with pytest.raises(ValueError, match="'Hull' at row 1 was not seen"):
        model.survival(frame[:2].assign(site=["ayr", "Hull"]), [1])
    ends = frame.groupby("site").time.max()
    curves = model.survival(frame, [1, ends.max(), 1e4])
    assert_allclose(curves[:, 0], model.survival(frame, 1))
    assert np.isnan(curves[:, 2]).all()
    assert (np.isnan(curves[:, 1]) == (frame.site != ends.idxmax())).all()
    assert model.survival(frame, frame.groupby("site").time.max().min()).shape == (200,)
    with pytest.raises(ValueError, match="no baseline hazard"):
        jaxreg.fit_path(frame, Y, [1], **ROLES)[0].survival(frame, [1])
    with pytest.raises(ValueError, match="strata is for the cox family"):
        jaxreg.fit(frame, "time", strata="site")
