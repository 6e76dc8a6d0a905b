import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import expit, logit
from sklearn.model_selection import KFold

import jaxreg
from jaxreg.inference import conformal
from jaxreg.workflows.holdout import folds, row_sample
from tests.reference import problem
from tests.using.tables import policies

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


@pytest.mark.parametrize("lam", [0, 30])
@pytest.mark.parametrize(
    ("family", "target", "peer"),
    [("poisson", "claims", sm.families.Poisson()), ("binomial", "any", sm.families.Binomial())],
)
def test_the_mean_has_the_limits_of_statsmodels(family, target, peer, lam, tmp_path):
    frame, text = policies(), f"{target} ~ age + area * young"
    options = {"formula": text, "family": family, "offset": "shift", "covariance": "model"}
    jaxreg.fit(frame, lam=lam, **options).save(tmp_path / "m")
    theirs = smf.glm(text, frame, family=peer, offset=frame["shift"]).fit(tol=1e-12)
    expected = theirs.get_prediction(frame[:9], offset=frame["shift"][:9]).conf_int(alpha=0.2)
    found = jaxreg.load(tmp_path / "m").interval(frame[:9], level=0.8, of="mean")
    assert_allclose(found, expected.T, rtol=1e-5)


def test_least_squares_has_the_classical_limits():
    X, y = problem(m=25)
    Y, new = np.c_[y, X[:, 0] ** 2], X[:4] + 1
    model = jaxreg.fit(X, Y, covariance="model")
    for target, column in enumerate(Y.T):
        theirs = sm.OLS(column, np.c_[np.ones(25), X]).fit().get_prediction(np.c_[np.ones(4), new])
        for of in ("mean", "observation"):
            found = np.array(model.interval(sparse.csr_array(new), of=of))[..., target]
            assert_allclose(found, theirs.conf_int(obs=of == "observation").T)
    assert model.interval(new[0]).lower.shape == (2,) and not model.interval(new[:0]).lower.size


def test_many_classes_follow_the_delta_method():
    X, y = problem("multinomial")
    model, z = jaxreg.fit(X, y, family="multinomial", covariance="model"), np.c_[np.ones(500), X]
    theirs = sm.MNLogit(y, z).fit(disp=False)
    flat = theirs.params.T.ravel()

    def log_odds(flat):
        return logit(theirs.model.predict(flat.reshape(-1, z.shape[1]).T, z[:1])[0])

    slopes = np.array([log_odds(flat + h) - log_odds(flat - h) for h in 1e-6 * np.eye(len(flat))])
    reach = 1.959964 * np.sqrt(np.diag(slopes.T @ theirs.cov_params() @ slopes)) / 2e-6
    expected = expit([log_odds(flat) - reach, log_odds(flat) + reach])
    assert_allclose(model.interval(X[0], of="mean"), expected, rtol=1e-4)


def test_only_rows_that_need_a_missing_estimate_lack_limits():
    frame = policies()
    frame.loc[frame.area == "C", "claims"] = 0
    with pytest.warns(jaxreg.ConvergenceWarning):
        model = jaxreg.fit(frame, formula="claims ~ area", family="poisson", covariance="model")
    assert_array_equal(np.isnan(model.interval(frame, of="mean").lower), frame.area == "C")


def draw(kind, rng, m):
    X = rng.normal(size=(m, 80 if kind == "wide" else 3))
    mean = np.exp(1 + X[:, 0] / 2)
    return X, {
        "wide": lambda: X[:, 0] + rng.normal(size=m),
        "skewed": lambda: X[:, 0] + rng.lognormal(size=m),
        "curved": lambda: X[:, 0] ** 2 + abs(X[:, 1]) * rng.standard_t(3, m),
        "gamma": lambda: rng.gamma(2, mean / 2),
        "counts": lambda: rng.negative_binomial(5, 5 / (5 + 10 * mean)),
    }[kind]()


@pytest.mark.host
@pytest.mark.parametrize("samples", [12, pytest.param(300, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("wide", {"penalty": "l1"}),
        ("wide", {"penalty": jaxreg.Banded(np.arange(80) // 20)}),
        ("skewed", {"cv": "loo"}),
        ("curved", {"rule": "1se"}),
        ("gamma", {"family": "gamma"}),
        ("counts", {"family": "poisson"}),
    ],
)
def test_a_new_y_is_covered(kind, options, samples):
    """From 79 rows. Run with -s for the figures."""
    shares = []
    for rng in map(np.random.default_rng, range(samples)):
        model, (X, y) = jaxreg.fit_cv(*draw(kind, rng, 79), **options), draw(kind, rng, 1000)
        lower, upper = model.interval(X, level=0.9)
        shares.append(np.mean((lower <= y) & (y <= upper)))
    print(kind, options, np.mean(shares))
    slack = 0.1 / samples**0.5  # three standard errors
    assert 0.89 - slack < np.mean(shares) < 0.94 + slack


@pytest.mark.parametrize("kept", [True, False])
@pytest.mark.parametrize(
    ("targets", "options"),
    [
        (1, {}),
        (1, {"penalty": "l1", "relax": True, "scale_lam": True}),
        (1, {"family": jaxreg.Huber(1.0), "offset": np.linspace(0, 1, 99)}),
        (1, {"cv": "loo", "penalty": "l1"}),
        (2, {"cv": "loo", "per_target": True}),
        (2, {"penalty": ["l1", "l2"], "per_target": True}),
    ],
)
def test_the_limits_are_ranks_of_the_held_out_errors(targets, options, kept, monkeypatch):
    monkeypatch.setattr(folds, "_KEPT_COEFFICIENTS", kept * 10**6)
    X, y = problem(m=99)
    y = y if targets == 1 else np.c_[y, np.sin(9 * y)]
    model = jaxreg.fit_cv(X, y, np.geomspace(300, 1, 6), predictions=True, **options)
    given = {"offset": options.get("offset")}
    errors = np.sort(y - model.cv.predictions, 0)[[4, 94], None]
    model._assessment = model._assessment.replace(fold_theta=None)  # which would widen them
    assert_allclose(
        model.interval(X, level=0.9, **given), model.predict(X, **given) + errors, atol=1e-4
    )


def test_the_limits_also_lie_around_the_mean_of_the_folds_fits():
    rng = np.random.default_rng(0)
    X, y, new = rng.normal(size=(20, 15)), rng.normal(size=20), rng.normal(size=(9, 15))
    pairs = list(KFold(4).split(X))
    model = jaxreg.fit_cv(X, y, [0.1], cv=pairs, predictions=True)
    folds_mean = np.mean([jaxreg.fit(X[a], y[a], 0.1).predict(new) for a, _ in pairs], 0)
    centres = np.sort([model.predict(new), folds_mean], 0)
    errors = np.sort(y - model.cv.predictions)[[1, 18], None]
    assert_allclose(model.interval(new, level=0.8), centres + errors, atol=1e-5)


def test_a_whole_weight_counts_as_repeated_rows():
    errors, counts = np.arange(1000.0), 1 + 3 * (np.arange(1000) > 800)
    found, repeated = conformal.limits(errors, counts, 1000), errors.repeat(counts)
    assert_allclose(found[:, conformal.tail_index(0.1)], np.quantile(repeated, [0.1, 0.9]), atol=2)


def test_rare_counts_may_always_be_zero():
    frame = policies(4000)
    frame["claims"] = np.random.default_rng(1).binomial(frame.claims, 0.1)
    model = jaxreg.fit_cv(frame, formula="claims ~ age + area", family="poisson", exposure="years")
    lower, upper = model.interval(frame)
    assert not lower.any() and 0.96 < np.mean(frame.claims <= upper) < 0.99


@pytest.mark.parametrize("most", [3000, 50_000])
def test_a_stream_that_is_read_once_has_the_limits_of_its_array(most, monkeypatch, tmp_path):
    monkeypatch.setattr(row_sample, "_MAX_ROWS", most)
    X, y = draw("skewed", np.random.default_rng(0), 20_000)
    passes = []

    def batches():
        passes.append(1)
        return zip(np.split(X, 8), np.split(y, 8), strict=True)

    lower, upper = jaxreg.fit_cv(jaxreg.Stream(batches), lams=[1.0]).interval(X, level=0.8)
    assert len(passes) == 1
    assert_allclose([np.mean(y < lower), np.mean(y > upper)], 0.1, atol=0.015)
    model = jaxreg.fit_cv(X, y, [1.0])
    assert_allclose(
        model.interval(X, level=0.8), [lower, upper], atol=0.2 if most < 20_000 else 1e-8
    )
    model.save(tmp_path / "m")
    assert (tmp_path / "m").stat().st_size < 10_000


@pytest.mark.parametrize(
    ("call", "options", "asked", "message"),
    [
        (jaxreg.fit, {}, {}, r"with fit_cv\. Or, if the errors are normal .* covariance='model'"),
        (jaxreg.fit, {"covariance": "sandwich"}, {}, "interval of the mean, pass of='mean'"),
        (jaxreg.fit_cv, {}, {"of": "mean"}, "again with covariance="),
        (jaxreg.fit_cv, {}, {"level": 0.99}, "too few .* level of 0.99, .* up to 0.95,"),
        (jaxreg.fit_cv, {}, {"level": 95}, "between 0 and 1"),
        (jaxreg.fit_cv, {}, {"of": "y"}, "'observation' or 'mean'"),
        (jaxreg.fit_cv, {"family": "binomial"}, {}, "probability, pass of='mean'"),
    ],
)
def test_the_error_says_how_to_fit(call, options, asked, message):
    X, y = problem(options.get("family", "gaussian"), 40)
    with pytest.raises(ValueError, match=message):
        call(X, y, **options).interval(X, **asked)


@pytest.mark.filterwarnings("ignore:.*unseen in training")
@pytest.mark.parametrize("formula", [None, "y ~ bs(x, df=4) + idle + g", "y ~ x + idle + C(code)"])
def test_a_row_whose_guessed_cell_matters_has_no_limits(formula):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(2000, 2)), columns=["x", "idle"])
    code = rng.integers(3, size=2000)
    frame["g" if formula is None or "g" in formula else "code"] = (
        code if formula and "code" in formula else np.array(list("abc"))[code]
    )
    frame["y"] = 5 * frame.x + 3 * code + rng.normal(size=2000)
    model = jaxreg.fit_cv(frame, None if formula else "y", formula=formula, covariance="model")
    new = frame[:4].copy()
    new.iloc[1, 0] = new.iloc[2, 1] = np.nan
    new.iloc[3, 2] = 7 if "code" in new else "unseen"
    for of, lacking in (("observation", [1, 3]), ("mean", [1, 2, 3])):
        limits = np.array(model.interval(new, of=of))
        assert np.flatnonzero(np.isnan(limits).all(0)).tolist() == lacking
        assert_allclose(limits[:, :1], model.interval(frame[:1], of=of))


@pytest.mark.parametrize(("gaps", "has_limits"), [(5, False), (200, True)])
def test_a_gap_in_a_category_is_a_level_only_if_it_was_common(gaps, has_limits):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.choice(list("ab"), 500)})
    frame["y"] = 9 * (frame.g == "a") + rng.normal(size=500)
    frame.loc[: gaps - 1, "g"] = None
    lower, _ = jaxreg.fit_cv(frame, "y", [1]).interval(frame)
    assert_array_equal(np.isfinite(lower), frame.g.notna() | has_limits)


@pytest.mark.parametrize("noisy", [1, 100])
def test_weights_of_unknown_kind_are_covered_under_either_reading(noisy):
    rng = np.random.default_rng(0)
    X, w = rng.normal(size=(2000, 1)), rng.choice([1, 100], 2000)
    y = X[:, 0] + rng.normal(size=2000) * np.where(w == noisy, 1, 0.1)
    for kind, readings in ((None, [w, None]), ("frequency", [w]), ("precision", [None])):
        model = jaxreg.fit_cv(X, y, weights=w, weight_kind=kind)
        lower, upper = model.interval(X, level=0.9, weights=w if kind == "precision" else None)
        least = min(np.average((lower < y) & (y < upper), weights=each) for each in readings)
        assert_allclose(least, 0.9, atol=0.01)


def test_uneven_weights_whose_squares_add_up_as_they_do_are_not_taken_for_equal():
    X, y = problem(m=200)
    weights = np.tile([0.5, 0.5, 0.5, 1.5], 50)
    model = jaxreg.fit(X, y, weights=weights, weight_kind="precision", covariance="model")
    assert "with precision weights" in model.summary()
    with pytest.raises(ValueError, match="held-out residuals"):
        model.interval(X[:1], weights=[100])
