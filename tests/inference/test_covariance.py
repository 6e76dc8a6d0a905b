"""Standard errors and information criteria, against statsmodels and the textbook's formulas."""

import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

import jaxreg
from jaxreg import ConvergenceWarning, NegativeBinomial, Quadratic, Stream, fit, fit_cv
from jaxreg.inference.information import LossInBasis
from tests.reference import FAMILIES, overdispersed, problem, survival

LOG = sm.families.links.Log()
PEERS = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(LOG),
    "tweedie": sm.families.Tweedie(LOG, 1.5),
    "negative_binomial": sm.families.NegativeBinomial(alpha=0.5),
}
GROUPS = np.arange(500) % 40
KINDS = {
    "model": ({"covariance": "model"}, {}),
    "hc0": ({"covariance": "hc0"}, {"cov_type": "HC0"}),
    "clustered": (
        {"covariance": "hc0", "groups": GROUPS},
        {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS, "use_correction": False}},
    ),
}


def drawn(name):
    if name == "negative_binomial":
        return *overdispersed(), NegativeBinomial(0.5)
    return *problem(name), FAMILIES[name]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", PEERS)
def test_a_glm_agrees_with_statsmodels(name, kind):
    (X, y, family), (ours, theirs) = drawn(name), KINDS[kind]
    X, offset = X * [1, 100, 0.01, 1, 1, 1] + 3, 0.1 * np.cos(np.arange(500))
    model = fit(X, y, 0, family=family, offset=offset, **ours)
    use_t = kind == "model" and name in ("gaussian", "gamma", "tweedie")
    peer = sm.GLM(y, sm.add_constant(X), PEERS[name], offset).fit(tol=1e-13, use_t=use_t, **theirs)
    expected = np.c_[peer.params, peer.bse, peer.tvalues, peer.pvalues, peer.conf_int(0.1)]
    table = pd.DataFrame(model.table(level=0.9))
    assert list(table) == ["name", "coef", "se", "z", "p", "lower", "upper"]
    assert_allclose(table.iloc[:, 1:], expected, rtol=1e-4, atol=1e-9)
    found = model.df, model.deviance, model.aic, model.bic
    assert_allclose(found, (7, peer.deviance, peer.aic, peer.bic_llf), rtol=1e-7)


@pytest.mark.parametrize("kind", KINDS)
def test_an_estimated_dispersion_is_one_more_unknown(kind):
    (X, y), (ours, theirs) = overdispersed(), KINDS[kind]
    model = fit(X, y, 0, family="negative_binomial", **ours)
    start = np.append(model.theta, model.dispersion)
    peer = sm.NegativeBinomial(y, sm.add_constant(X)).fit(start, "newton", disp=0, **theirs)
    assert_allclose(model.table()["se"], peer.bse[:-1], rtol=1e-4)
    assert_allclose((model.aic, model.bic), (peer.aic, peer.bic))


@pytest.mark.parametrize("kind", ["model", "hc0"])
def test_multinomial_contrasts(kind):
    (X, y), (ours, theirs) = problem("multinomial"), KINDS[kind]
    model = fit(X, y, 0, family="multinomial", **ours)
    peer = sm.MNLogit(y, sm.add_constant(X)).fit(disp=0, **theirs)
    against_first = np.kron([[-1, 1, 0], [-1, 0, 1]], np.eye(7))
    assert_allclose(
        against_first @ model.covariance @ against_first.T, peer.cov_params(), atol=1e-8
    )
    assert_allclose((model.df, model.aic, model.bic), (14, peer.aic, peer.bic))
    assert model.table()["class"].tolist() == [0] * 7 + [1] * 7 + [2] * 7


@pytest.mark.parametrize("ties", ["efron", "breslow"])
def test_cox(ties):
    (X, y), family = survival(), jaxreg.Cox(ties)
    model = fit(X, y, 0, family=family, covariance="model")
    peer = sm.PHReg(y[:, 0], X, y[:, 1], ties=ties).fit()
    assert_allclose(model.table()["se"], [np.nan, *peer.bse], rtol=1e-6)
    assert_allclose(model.aic, 12 - 2 * peer.llf)


@pytest.mark.parametrize("name", ["cox", "huber"])
def test_hc0_is_the_infinitesimal_jackknife(name):
    X, y = survival(m=60, n=3) if name == "cox" else problem("huber", m=60, n=3)
    options = {"family": jaxreg.Cox("breslow") if name == "cox" else FAMILIES[name], "lam": 0}
    model = fit(X, y, covariance="hc0", **options)
    moved = np.array([fit(X, y, weights=1 + 1e-5 * e, **options).theta for e in np.eye(60)])
    slopes = (moved - model.theta) / 1e-5
    assert_allclose(model.covariance, slopes.T @ slopes, rtol=2e-3, atol=1e-6)


def test_efrons_scores_add_up_to_the_gradient():
    X, y = survival()
    sets, eta = jaxreg.Cox().for_rows(y, np.ones(500)), X[:, :1]
    scores = sets.row_scores(eta, y[:, 1:], X.T[..., None])
    assert_allclose(scores.sum(1), X.T @ sets.gradient(eta, y[:, 1:])[:, 0])


def test_your_own_loss_is_a_negative_log_likelihood():
    X, y = problem("binomial")
    probit = jaxreg.Family(lambda eta, y: -log_ndtr((2 * y - 1) * eta))
    model, peer = fit(X, y, 0, family=probit, covariance="model"), sm.Probit(y, sm.add_constant(X))
    assert_allclose(model.table()["se"], peer.fit(disp=0).bse, rtol=1e-5)


@pytest.mark.parametrize("kind", [*KINDS, "sandwich"])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "gamma"])
def test_a_weight_is_a_repeated_row(name, kind):
    (X, y), w, options = (
        problem(name),
        np.arange(500) % 3,
        KINDS.get(kind, [{"covariance": kind}])[0],
    )
    repeated = {key: a.repeat(w) if key == "groups" else a for key, a in options.items()}
    a = fit(X, y, 3, family=name, weights=w, weight_kind="frequency", standardize=True, **options)
    b = fit(X.repeat(w, 0), y.repeat(w), 3, family=name, standardize=True, **repeated)
    assert_allclose(a.covariance, b.covariance, atol=1e-10)
    assert_allclose((a.df, a.deviance, a.aic, a.bic), (b.df, b.deviance, b.aic, b.bic))


@pytest.mark.parametrize("kind", ["model", "hc0"])
def test_proportions_with_their_trials(kind):
    X, rng, (ours, theirs) = problem()[0], np.random.default_rng(0), KINDS[kind]
    trials = rng.integers(1, 30, 500)
    wins = rng.binomial(trials, 1 / (1 + np.exp(-X[:, 0])))
    model = fit(X, wins / trials, 0, family="binomial", weights=trials, **ours)
    peer = sm.GLM(np.c_[wins, trials - wins], sm.add_constant(X), PEERS["binomial"]).fit(**theirs)
    assert_allclose(model.table()["se"], peer.bse, rtol=1e-5)
    assert_allclose((model.deviance, model.aic), (peer.deviance, peer.aic))


@pytest.mark.parametrize(("m", "n"), [(500, 6), (30, 100)])
@pytest.mark.parametrize("smooth", [False, True])
def test_penalized_least_squares(m, n, smooth):
    (X, y), D = problem(m=m, n=n), np.diff(np.eye(n), axis=0) if smooth else np.eye(n)
    X1, P = sm.add_constant(X), np.pad(D.T @ D, (1, 0))
    model = fit(X, y, 50, penalty=Quadratic(D.T @ D) if smooth else "l2", covariance="model")
    linear = np.linalg.solve(X1.T @ X1 + 50 * P, X1.T)
    df = np.trace(linear @ X1)
    assert_allclose(model.df, df)
    if m < n:
        assert np.isnan(model.table()["p"]).all() and "too few rows" in model.summary()
        return
    peer, table = sm.OLS(y, X1).fit(), model.table()
    assert_allclose(np.c_[table["lower"], table["upper"]], peer.conf_int())
    assert_allclose(table["unpenalized"], peer.params)


@pytest.mark.parametrize("penalty", ["l1", "elasticnet", "group", "mcp"])
def test_df_is_the_divergence_of_the_fitted_values(penalty):
    X, y = problem(m=40)
    penalty = jaxreg.GroupLasso([0, 0, 1, 1, 2, 2]) if penalty == "group" else penalty
    model = fit(X, y, 6, penalty=penalty)
    moved = fit(X, y[:, None] + 1e-4 * np.eye(40), 6, penalty=penalty, tol=1e-9).predict(X)
    assert_allclose(model.df, (moved.diagonal() - model.predict(X)).sum() / 1e-4, rtol=1e-3)


def test_wide_logistic_df():
    X, y = problem("binomial", m=30, n=100)
    model, X1 = fit(X + 5, y, 4, family="binomial"), sm.add_constant(X)
    p = model.predict(X + 5)
    H = X1.T * (p * (1 - p)) @ X1
    assert_allclose(model.df, np.trace(np.linalg.solve(H + 4 * np.diag([0] + [1] * 100), H)))


@pytest.mark.parametrize("name", ["gaussian", "poisson"])
def test_every_kind_of_x_gives_the_same(name):
    X, y = problem(name)
    options = {"lam": 2, "family": name, "covariance": "sandwich", "groups": GROUPS}
    dense = fit(X, y, **options)
    stream = Stream(lambda: ((X[at : at + 70], y[at : at + 70]) for at in range(0, 500, 70)))
    for data in ((sparse.csr_array(X), y), (stream,), (jnp.asarray(X), y)):
        other = fit(*data, **options)
        assert_allclose(other.covariance, dense.covariance, atol=1e-8)
        assert_allclose(other.aic, dense.aic, rtol=1e-6)


def test_each_target_has_its_own():
    X, y = problem()
    both, second = (fit(X, t, 3, covariance="model") for t in (np.c_[y, y**2], y**2))
    assert_allclose(both.covariance[1], second.covariance, atol=1e-12)
    assert_allclose(both.table()["se"][7:], second.table()["se"])
    assert_allclose(both.aic[1], second.aic)


def test_longley_has_its_certified_errors():
    data = sm.datasets.longley.load()
    model = fit(data.exog, data.endog, 0, covariance="model")
    certified = [890420.383607373, 84.9149257747669, 455.478499142212]
    assert_allclose(model.table()["se"][[0, 1, 6]], certified, rtol=1e-9)


def test_what_is_not_known_has_no_error():
    X, y = problem()
    with pytest.warns(ConvergenceWarning, match="collinear"):
        model = fit(np.c_[X, X[:, 0], np.ones(500)], y, 0, covariance="model")
    se, plain = model.table()["se"], fit(X, y, 0, covariance="model").table()["se"]
    assert_allclose(se, [plain[0], np.nan, *plain[2:], np.nan, np.nan])
    assert_allclose(model.df, 7)
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = fit(X, X[:, 0] > 0, 0, family="binomial", covariance="model")
    assert np.isnan(model.table()["p"]).all()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"weights": 1 + GROUPS}, "weight_kind='frequency'"),
        ({"weight_kind": "survey"}, "'sampling' or 'precision'"),
        ({"groups": GROUPS}, "ignores groups"),
        ({"family": jaxreg.Huber()}, "sandwich"),
        ({"covariance": "HC3"}, "'sandwich' or 'hc0'"),
        ({"covariance": None, "groups": GROUPS}, "only clusters"),
        ({"covariance": "sandwich", "groups": GROUPS[1:]}, "one label for each row"),
        ({"weights": np.full(500, 1e-3), "weight_kind": "frequency"}, "leaves none"),
    ],
)
def test_what_would_mislead_is_refused(options, text):
    with pytest.raises(ValueError, match=text):
        fit(*problem(), **{"covariance": "model", **options})


def test_the_file_and_the_summary_carry_them(tmp_path):
    model = fit_cv(*problem(), covariance="sandwich", groups=GROUPS, predictions=True)
    plain = fit(*problem(), covariance="sandwich", groups=GROUPS)
    assert_allclose(model.covariance, plain.covariance, atol=1e-10)
    model.save(tmp_path / "model")
    for loaded in (jaxreg.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_equal((loaded.table(), loaded.bic), (model.table(), model.bic))
        assert_equal(loaded.cv.predictions, model.cv.predictions)
        assert loaded.summary() == model.summary() and "in 40 groups" in loaded.summary()


def test_the_sandwich_is_hc3():
    X, y = problem(m=30)
    table = fit(X, y, covariance="sandwich").table()
    peer = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC3", use_t=True)
    assert_allclose(np.c_[table["lower"], table["upper"]], peer.conf_int())


@pytest.mark.parametrize("size", [1, 25])
@pytest.mark.parametrize("name", ["gaussian", "poisson", "multinomial", "cox"])
def test_the_sandwich_is_near_real_refits(name, size):
    X, y = survival(m=200, n=3) if name == "cox" else problem(name, m=200, n=3)
    groups = np.arange(200) // size
    model = fit(X, y, family=name, covariance="sandwich", groups=groups if size > 1 else None)
    refits = (fit(X, y, 0, family=name, weights=groups != g).theta for g in np.unique(groups))
    moves = np.array([(theta - model.theta).T.ravel() for theta in refits])
    variances = (moves**2).sum(0) * (1 - size / 200 if size > 1 else 1)
    tolerance = 1e-6 if name == "gaussian" else 0.12
    assert_allclose(model.covariance.diagonal() ** 0.5, variances**0.5, rtol=tolerance)


def test_precision_weights_are_weighted_least_squares():
    (X, y), w = problem(), np.linspace(0.2, 30, 500)
    model, peer = (
        fit(X, y, weights=w, weight_kind="precision", covariance="model"),
        sm.WLS(y, sm.add_constant(X), w).fit(),
    )
    assert_allclose(model.table()["se"], peer.bse)
    assert_allclose((model.aic, model.bic), (peer.aic, peer.bic))


def test_a_rate_with_its_exposure_is_a_count_with_an_offset():
    (X, y), exposure = problem("poisson"), np.linspace(0.3, 3, 500)
    for kind in ("model", "sandwich"):
        options = {"family": "poisson", "covariance": kind}
        rate = fit(X, y / exposure, weights=exposure, weight_kind="precision", **options)
        count = fit(X, y, offset=np.log(exposure), **options)
        assert_allclose(rate.covariance, count.covariance, atol=1e-9)
        assert_allclose(rate.aic, count.aic)


def test_the_scale_of_sampling_weights_does_not_matter():
    (X, y), w = problem("binomial"), 1 + GROUPS
    options = {"family": "binomial", "covariance": "model", "weight_kind": "sampling"}
    few, many = (fit(X, y, weights=scale * w, **options) for scale in (1, 1000))
    assert_allclose((*few.table()["se"], few.bic), (*many.table()["se"], many.bic), rtol=1e-6)
    assert fit(X, y, family="binomial", weights=w).aic is None


def test_gaps_are_refused():
    X, y = problem()
    frame = pd.DataFrame({"a": X[:, 0], "b": np.where(GROUPS, X[:, 1], np.nan)})
    with pytest.raises(ValueError, match=r"'b' have gaps.*dropna"):
        fit(frame, y, covariance="model")
    with pytest.raises(ValueError, match="'b' have gaps"):
        jaxreg.resample(frame, y, 0, draws=3).interval()


@pytest.mark.filterwarnings("ignore:.*(separable|collinear)")
@pytest.mark.parametrize("kind", ["model", "sandwich"])
def test_a_coefficient_with_no_estimate_spoils_no_other(kind):
    X, y = overdispersed()
    rare = (y == 0) & (GROUPS < 5)
    options = {"family": "negative_binomial", "covariance": kind}
    model, rest = fit(np.c_[X, rare], y, **options), fit(X[~rare], y[~rare], **options)
    assert_allclose(model.table()["se"], [*rest.table()["se"], np.nan], rtol=1e-3)
    assert_allclose(model.dispersion, rest.dispersion, rtol=1e-4)


def test_an_error_that_is_zero_by_construction_is_nan():
    X, y = problem()
    alone = fit(np.c_[X, np.arange(500) == 0], y, covariance="sandwich").table()["se"]
    assert np.isnan(alone).tolist() == [False] * 7 + [True]
    sites = np.eye(40)[GROUPS][:, 1:]
    se = fit(sites, y, covariance="sandwich", groups=GROUPS).table()["se"]
    assert np.isnan(se).all()


@pytest.mark.parametrize("name", ["gaussian", "binomial", "gamma", "tweedie"])
def test_a_sparse_x_is_not_made_dense_for_its_information(name, monkeypatch):
    X, y, family = drawn(name)
    X = X * (np.random.default_rng(0).random(X.shape) < 0.3)
    monkeypatch.delattr(LossInBasis, "_information_in_basis")
    model = fit(sparse.csr_array(X), y, family=family, covariance="model")
    peer = sm.GLM(y, sm.add_constant(X), PEERS[name]).fit(tol=1e-13)
    assert_allclose(model.covariance, peer.cov_params(), rtol=1e-5, atol=1e-10)
