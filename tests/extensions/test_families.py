"""The negative binomial and Cox families, against statsmodels."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg import Cox, NegativeBinomial, fit, fit_cv, fit_path
from jaxreg.sklearn import GLMRegressor
from tests.reference import extras, overdispersed, survival

pytestmark = [pytest.mark.usefixtures("x64"), pytest.mark.filterwarnings("ignore:.*edge of the")]
OFFSET, REPEATS = extras()["offset"], np.arange(500) % 4


def peer_cox(X, y, ties="efron", **options):
    return sm.PHReg(y[:, 0], X, y[:, 1], ties=ties, **options)


def test_a_given_dispersion():
    X, y = overdispersed()
    peer = sm.GLM(
        y, sm.add_constant(X), sm.families.NegativeBinomial(alpha=0.7), offset=OFFSET
    ).fit(tol=1e-13)
    options = {"family": NegativeBinomial(0.7), "offset": OFFSET}
    assert_allclose(fit(X, y, 0, **options).theta, peer.params, atol=1e-7)
    solution = jaxreg.solve(X, y, 0, **options)
    assert_allclose(solution.theta, peer.params, atol=1e-7)
    assert_allclose(solution.cost, peer.deviance / 2 / 500)
    at = peer.params + 0.1, X, y, 1
    assert_allclose(jaxreg.gradient(*at, **options), jaxreg.hand_gradient(*at, **options))
    with pytest.raises(ValueError, match="Only the fit calls"):
        jaxreg.solve(X, y, 0, family=NegativeBinomial())


def test_an_estimated_dispersion(tmp_path):
    X, y = overdispersed()
    peer = sm.NegativeBinomial(y, sm.add_constant(X)).fit(method="newton", disp=0, tol=1e-12)
    path = fit_path(X, y, [0, 30], family=NegativeBinomial(), penalty="l1")
    assert_allclose([*path.theta[0], path[0].dispersion], peer.params, atol=1e-6)
    model = fit_cv(X, y, [100, 30, 3], family="negative_binomial", penalty="l1")
    again = fit(X, y, model.lam, family=NegativeBinomial(), penalty="l1")
    model.save(tmp_path / "m")
    assert_allclose(jaxreg.load(tmp_path / "m").dispersion, again.dispersion, rtol=1e-5)
    assert fit(X, np.arange(500) % 2 + 3, family=NegativeBinomial()).dispersion < 1e-6


@pytest.mark.parametrize("kind", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox_equals_phreg_on_repeated_rows(ties, kind):
    (X, y), rows = survival(), np.arange(500).repeat(REPEATS)
    peer = peer_cox(X[rows], y[rows], ties, offset=OFFSET[rows]).fit()
    model = fit(kind(X + 50), y, 0, family=Cox(ties), weights=REPEATS, offset=OFFSET)
    assert_allclose(model.theta, [0, *peer.params], atol=1e-8)
    risks = np.exp((X - X[rows].mean(0)) @ peer.params + OFFSET)
    assert_allclose(model.predict(X + 50, offset=OFFSET), risks, rtol=1e-7)


@pytest.mark.parametrize("ties", ["efron", pytest.param("breslow", marks=pytest.mark.slow)])
def test_cox_in_the_pure_functions(ties):
    (X, y), b, options = survival(), np.linspace(-1, 1, 6), {"family": Cox(ties)}
    peer, at = peer_cox(X, y, ties), (np.r_[0, b], X, y, 0)
    assert_allclose(jaxreg.cost(*at, **options), -peer.loglike(b) / 500)
    for gradient in (jaxreg.gradient, jaxreg.hand_gradient):
        assert_allclose(gradient(*at, **options), np.r_[0, -peer.score(b) / 500], atol=1e-12)
    assert_allclose(
        jaxreg.gradient_descent(X, y, 0, **options).theta[1:], peer.fit().params, atol=1e-6
    )


@pytest.mark.parametrize(
    "penalty",
    [
        pytest.param("l2", marks=pytest.mark.slow),
        "l1",
        pytest.param(jaxreg.GroupLasso([0, 0, 1, 1, 2, 2]), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_cox_solve_and_its_derivative(penalty):
    (X, y), w = survival(), 1 + extras()["weights"]

    def solved(t, call):
        options = {
            "family": "cox",
            "penalty": penalty,
            "weights": w + t * w[::-1],
            "offset": t * OFFSET,
        }
        return call(X + t * X[::-1], y, 40 + 30 * t, tol=1e-10, **options).theta

    theta, slope = jax.jvp(lambda t: solved(t, jaxreg.solve), (0.0,), (1.0,))
    assert_allclose(theta, solved(0.0, fit), atol=1e-8)
    assert_allclose(slope, (solved(1e-5, fit) - solved(-1e-5, fit)) / 2e-5, atol=1e-5)


@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_a_wide_cox_path_is_optimal(penalty):
    X, y = survival(80, 300)
    path = fit_path(X, y, family="cox", penalty=penalty)
    for i in (5, 50):
        b, pull = path.coef[i], peer_cox(X, y).score(path.coef[i]) / path.lams[i]
        slope, slack = (np.sign(b), b == 0) if penalty == "l1" else (b, 0)
        assert (abs(pull - slope) <= slack + 1e-4 * abs(slope).max()).all()


def harrell(risk, y):
    (time, event), later = y.T, y[:, 0] > y[:, :1]
    pairs = (event[:, None] == 1) & (later | (time == time[:, None]) & (event == 0))
    return ((risk[:, None] > risk) + (risk[:, None] == risk) / 2)[pairs].mean()


def test_cox_metrics():
    (X, y), (train, test) = survival(), np.split(np.arange(500), [300])
    X, options = X.round(), {"family": "cox", "penalty": "l1", "cv": [(train, test)]}
    b = fit(X[train], y[train], 40, family="cox", penalty="l1").coef
    deviance = 2 * (peer_cox(X[train], y[train]).loglike(b) - peer_cox(X, y).loglike(b)) / 200
    assert_allclose(fit_cv(X, y, [40], **options).cv.mean, deviance, rtol=1e-5)
    model = fit_cv(X, y, [1e4, 40], metric="concordance", **options)
    assert_allclose(model.cv.mean, [0.5, harrell(X[test] @ b, y[test])])
    estimator = GLMRegressor(40, family="cox", penalty="l1").fit(X[train], y[train])
    assert model.lam == 40 and estimator.score(X[test], y[test]) == pytest.approx(model.cv.mean[1])


def test_cox_on_a_frame(tmp_path):
    (X, y), level = survival(), np.arange(500) % 3
    frame = pd.DataFrame(
        {"x": X[:, 0], "arm": np.array([*"abc"])[level], "t": y[:, 0], "dead": y[:, 1] > 0}
    )
    fit(frame, ["t", "dead"], 0, family=Cox("breslow")).save(tmp_path / "m")
    model, plain = jaxreg.load(tmp_path / "m"), np.c_[X[:, 0], level == 1, level == 2]
    assert_allclose(model.coef, peer_cox(plain, y, "breslow").fit().params, atol=1e-8)
    assert model.family == Cox("breslow") and "(intercept)" not in model.summary()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: fit(X, y * [1, 0], family="cox"), "no events"),
        (lambda X, y: fit(X, y[:, 0], family="cox"), "time and event"),
        (lambda X, y: fit(X, y[:, ::-1], family="cox"), "an event of 0 or 1"),
        (lambda X, y: fit(jaxreg.Stream(lambda: [(X, y)]), family="cox"), "no Stream"),
        (lambda X, y: fit_cv(X, y, family="cox", cv="loo"), "does not serve the cox"),
        (lambda X, y: fit_cv(X, y, family="cox", metric="mae"), "concordance"),
        (
            lambda X, y: jaxreg.gradient_descent(
                X, y, 1, family="cox", batch_size=9, key=jax.random.key(0)
            ),
            "batch_size",
        ),
    ],
)
def test_what_cox_refuses(call, message):
    with pytest.raises(ValueError, match=message):
        call(*survival())
