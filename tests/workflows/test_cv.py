import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import ConvergenceWarning, fit, fit_cv
from tests.reference import extras, optimum, problem

LAMS = np.array([3.0, 0.0, 1e9, 30.0])
ROWS = np.arange(500)
FOLDS = [(ROWS[k != ROWS % 4], ROWS[k == ROWS % 4]) for k in range(4)]
FORWARD = [(ROWS[:end], ROWS[end : end + 100]) for end in (200, 300, 400)]
no_edge = pytest.mark.filterwarnings("ignore:.*edge of the grid")


def deviance(name, eta, y):
    from scipy.special import log_softmax, xlogy

    if name == "multinomial":
        return -2 * log_softmax(eta, 1)[np.arange(len(y)), y.astype(int)]
    if name == "poisson":
        return 2 * (xlogy(y, y) - y * eta - y + np.exp(eta))
    return (eta - y) ** 2 if name == "gaussian" else 2 * (np.logaddexp(0, eta) - y * eta)


@no_edge
@pytest.mark.parametrize("pairs", [FOLDS, FORWARD], ids=["folds", "forward"])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "multinomial"])
def test_scores_equal_refits(name, penalty, pairs):
    (X, y), (w, offset), ratio = problem(name), extras(family=name).values(), penalty == "l1"
    X, lams = X * np.geomspace(0.1, 10, 6) + 5, LAMS[[0, 3]]
    options = {"family": name, "penalty": penalty, "weights": w, "offset": offset}
    model = fit_cv(X, y, lams, cv=pairs, standardize=True, **options)
    scores = np.empty((len(pairs), 2))
    for fold, (a, b) in enumerate(pairs):
        Z = X / np.sqrt(np.cov(X[a].T, aweights=w[a], ddof=0).diagonal())
        for i, lam in enumerate(lams):
            theta = optimum(Z[a], y[a], lam, name, ratio, weights=w[a], offset=offset[a])
            eta = theta[0] + Z[b] @ theta[1:] + offset[b]
            scores[fold, i] = np.average(deviance(name, eta, y[b]), weights=w[b])
    sizes = [w[b].sum() for _, b in pairs]
    mean = np.average(scores, 0, sizes)
    assert_allclose(model.cv.mean, mean, rtol=1e-6)
    variance = np.average((scores - mean) ** 2, 0, sizes)
    assert_allclose(model.cv.se, np.sqrt(variance / (len(pairs) - 1)), rtol=1e-4)
    assert model.lam == lams[mean.argmin()]
    assert_allclose(model.theta, fit(X, y, model.lam, standardize=True, **options).theta, atol=1e-7)


@no_edge
def test_metrics_equal_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    X, y = problem("binomial")
    options = {
        "family": "binomial",
        "penalty": "l1",
    }  # at the larger lam, no row ranks above another
    held = [(y[b], fit(X[a], y[a], 3, **options).predict(X[b])) for a, b in FOLDS]
    for metric, peer in (
        ("auc", metrics.roc_auc_score),
        ("mae", metrics.mean_absolute_error),
        ("error_rate", lambda y, p: metrics.zero_one_loss(y, p > 0.5)),
        (lambda y, p: (y - p) ** 2, metrics.brier_score_loss),
        (metrics.brier_score_loss, metrics.brier_score_loss),
    ):
        model = fit_cv(X, y, [3, 1e9], cv=FOLDS, metric=metric, **options)
        assert_allclose(model.cv.mean[0], np.mean([peer(*fold) for fold in held]), rtol=1e-6)
        assert model.lam == 3


@no_edge
@pytest.mark.parametrize("case", ["l2", "l1", "offset", "poisson", "stream"])
def test_r2_and_correlation_of_each_target(case):
    r2_score = pytest.importorskip("sklearn.metrics").r2_score
    (X, y), w, lams = problem("poisson"), extras()["weights"], [1e7, 3]
    Y, offset = np.c_[y, y**2 + 1e6 * (case != "poisson")], extras()["offset"] * (case == "offset")
    options = {"penalty": "l1" if case == "l1" else "l2"}
    options["family"] = "poisson" if case == "poisson" else "gaussian"
    expected = np.zeros((2, len(FOLDS), 2, 2))
    for fold, at, k in np.ndindex(expected.shape[1:]):
        a, b = FOLDS[fold]
        model = fit(X[a], Y[a, k], lams[at], weights=w[a], offset=offset[a], **options)
        p = model.predict(X[b], offset=offset[b])
        (yy, yp), (_, pp) = np.cov(Y[b, k], p - p[0], aweights=w[b])
        r2 = r2_score(Y[b, k], p, sample_weight=w[b])
        expected[:, fold, at, k] = r2, yp / np.sqrt(yy * pp) if pp else 0
    data, given = (X, Y), {"weights": w, "offset": offset if case == "offset" else None}
    if case == "stream":
        parts = [np.split(a, [3, 200]) for a in (X, Y, w)]
        data, given = (jaxreg.Stream(lambda: zip(*parts, strict=True)), None), {}
    for metric, truth in zip(("r2", "correlation"), expected, strict=True):
        model = fit_cv(*data, lams, cv=FOLDS, metric=metric, per_target=True, **given, **options)
        assert_allclose(model.cv.scores, truth, atol=2e-5)


@no_edge
@pytest.mark.parametrize(("m", "n", "noise"), [(40, 6, 1), (40, 6, 0), (20, 30, 0), (20, 70, 1)])
def test_leave_one_out_is_exact_for_ridge(m, n, noise):
    (X, y), w, lams = problem(m=m, n=n), extras(m)["weights"], [1e-14, 0.1, 10]
    y, errors = X[:, 0] + noise * y, np.empty((m, 3))
    for i in range(m):
        weights = np.where(np.arange(m) == i, 0, w)
        data = np.c_[X, y] - np.average(np.c_[X, y], 0, weights)
        u, s, vt = np.linalg.svd(np.sqrt(weights)[:, None] * data[:, :-1], full_matrices=False)
        pull = (s > 1e-9) * s * ((np.sqrt(weights) * data[:, -1]) @ u)
        errors[i] = [(data[i, :-1] @ (pull / (s**2 + a) @ vt) - data[i, -1]) ** 2 for a in lams]
    cv = fit_cv(X, y, lams, cv="loo", weights=w).cv
    assert_allclose(cv.mean, np.average(errors, 0, w), rtol=1e-6, atol=1e-24)


@no_edge
@pytest.mark.parametrize(
    ("name", "penalty"), [("binomial", "l2"), ("gaussian", "l1"), ("multinomial", "l2")]
)
def test_approximate_leave_one_out_is_near_refits(name, penalty):
    (X, y), rows = problem(name, 120), np.arange(120)
    options = {"family": name, "penalty": penalty}
    exact = fit_cv(X, y, [1, 30], cv=[(rows != i, [i]) for i in rows], **options).cv
    near = fit_cv(X, y, [1, 30], cv="loo", **options).cv
    assert_allclose(near.mean, exact.mean, rtol=5e-3)
    assert_allclose(near.se, exact.se, rtol=2e-2)


@no_edge
@pytest.mark.filterwarnings("ignore:.*folds hold out")
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_rows_of_high_leverage_are_refitted(family):
    (X, y), options = problem(family, m=20, n=30), {"penalty": "l1", "family": family}
    model = fit_cv(X, y, [0.05], cv="loo", predictions=True, **options)
    exact = fit_cv(X, y, [0.05], cv=20, predictions=True, **options)
    assert_allclose(model.cv.mean, exact.cv.mean, rtol=0.02)
    assert abs(model.cv.predictions - exact.cv.predictions).mean() < 0.04


def test_the_order_of_the_grid_is_no_matter():
    (X, y), lams = problem(), np.geomspace(1e-2, 1e4, 30)
    first = fit_cv(X, y, lams, rule="1se")
    best = first.cv.mean.argmin()
    assert first.lam == lams[first.cv.mean <= (first.cv.mean + first.cv.se)[best]].max()
    for order in (np.arange(30)[::-1], np.random.default_rng(0).permutation(30)):
        cv = fit_cv(X, y, lams[order]).cv
        assert (cv.lam_min, cv.lam_1se) == (lams[best], first.lam)
        assert_allclose(cv.mean, first.cv.mean[order])


def test_a_choice_at_the_edge_warns():
    X, y = problem()
    with pytest.warns(ConvergenceWarning, match="edge.*smaller"):
        fit_cv(X, y, [1e3, 1e4])
    with pytest.warns(ConvergenceWarning, match="2 of 2 targets.*edge.*larger"):
        fit_cv(X, np.c_[y[::-1], np.roll(y, 7)], [1e-2, 1], per_target=True)


@no_edge
@pytest.mark.parametrize("cv", [5, "loo"])
@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_each_target_gets_its_own_lam(cv, penalty):
    X, y = problem()
    targets = np.c_[y, y[::-1], X[:, 0] + 0.01 * y]
    options = {"cv": cv, "penalty": penalty, "weights": extras()["weights"]}
    options |= {"groups": ROWS // 7} if cv == 5 else {}
    model = fit_cv(X, targets, LAMS, per_target=True, **options)
    assert len(set(model.lam)) > 1
    for k, target in enumerate(targets.T):
        alone = fit_cv(X, target, LAMS, **options)
        assert model.lam[k] == alone.lam
        assert_allclose(model.theta[:, k], alone.theta, atol=1e-7)
        assert_allclose(model.cv.mean[:, k], alone.cv.mean, rtol=1e-6)


@no_edge
def test_weights_are_repeated_or_deleted_rows():
    (X, y), counts = problem(), np.random.default_rng(0).integers(0, 3, 500)
    splitter = pytest.importorskip("sklearn.model_selection").LeaveOneGroupOut()
    repeated = fit_cv(
        *(a.repeat(counts, 0) for a in (X, y)), cv=splitter, groups=ROWS.repeat(counts) % 4
    )
    X[counts == 0] = np.nan
    weighted = fit_cv(X, y, cv=FOLDS, weights=counts)
    assert_allclose(weighted.cv.lams, repeated.cv.lams)
    assert_allclose(weighted.cv.mean, repeated.cv.mean)


def held_out(X, y, **options):
    seen = []
    fit_cv(X, y, [1], metric=lambda y, prediction: seen.append(y) or 0.0, **options)
    return seen[::3]  # Each fold also makes two calls that check the direction of the metric.


def test_folds_are_stratified_and_keep_groups_whole():
    X, _ = problem()
    assert [fold.sum() for fold in held_out(X, ROWS >= 490, family="binomial")] == [2] * 5
    folds = held_out(X, ROWS // 9, groups=ROWS // 9)
    assert sorted(group for fold in folds for group in set(fold)) == list(range(56))
    assert (held_out(X, ROWS)[0] != held_out(X, ROWS, seed=1)[0]).any()
    with pytest.raises(ValueError, match="'rare' has only 1"):
        fit_cv(X, np.where(ROWS == 3, "rare", "usual"), family="binomial")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cv": 1}, "2 folds"),
        ({"cv": 501}, "Lower cv"),
        ({"cv": [([0, 1], [500])]}, "outside X"),
        ({"groups": ROWS % 2}, "5 groups"),
        ({"metric": "auc"}, "does not apply"),
        ({"rule": "best"}, "rule"),
        ({"per_target": True}, "per_target"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        fit_cv(*problem(), **options)


def test_plots_show_the_results():
    ax = pytest.importorskip("matplotlib.figure").Figure().subplots()
    cv = jaxreg.fit_cv(*problem(), penalty="l1").cv
    assert cv.plot(ax) is ax
    assert_allclose(ax.lines[0].get_ydata(), cv.mean[::-1])
    assert [line.get_xdata()[0] for line in ax.lines[1:]] == [cv.lam_min, cv.lam_1se]
    effects = cv.path.coef[::-1, 0] * problem()[0][:, 0].std()
    assert_allclose(cv.path.plot().lines[0].get_ydata(), effects)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"metric": lambda y, p: np.corrcoef(y, p)[0, 1]},
            "gets larger as the predictions improve",
        ),
        ({"metric": "auc", "cv": "loo"}, "biased"),
    ],
)
def test_metrics_that_would_choose_wrongly(options, message):
    with pytest.raises(ValueError, match=message):
        jaxreg.fit_cv(*problem("binomial"), [1, 10], family="binomial", **options)


@no_edge
@pytest.mark.parametrize("name", ["gaussian", "binomial", "multinomial"])
@pytest.mark.parametrize("penalty", ["l1", "l2"])
def test_it_shows_its_work(name, penalty):
    (X, y), lams = problem(name), [60, 20, 3]
    options = {"family": name, "penalty": penalty}
    model = fit_cv(X, y, lams, cv=FOLDS, predictions=True, **options)
    assert_allclose(model.cv.scores.mean(0), model.cv.mean)
    for (train, test), scores in zip(FOLDS, model.cv.scores, strict=True):
        path = jaxreg.fit_path(X[train], y[train], lams, **options)
        predicted = path.predict(X[test])
        assert_allclose(predicted[1], path[1].predict(X[test]))
        assert_allclose(model.cv.predictions[test], predicted[lams.index(model.lam)], atol=1e-5)
        if name == "gaussian":
            assert_allclose(scores, ((predicted - y[test]) ** 2).mean(1), rtol=1e-5)
    used = [jaxreg.fit(X, y, lam, **options).coef.reshape(6, -1).any(1).sum() for lam in lams]
    assert model.cv.nonzero.tolist() == used


@no_edge
@pytest.mark.parametrize(
    "options",
    [{"cv": "loo"}, {"cv": "loo", "per_target": True}, {"per_target": True}, {"scale_lam": True},
     {"penalty": "l1", "relax": True}],
)  # fmt: skip
def test_held_out_predictions_give_the_score(options):
    X, y = problem(m=60)
    y = np.c_[y, y**2] if "per_target" in options else y
    model = fit_cv(X, y, [100, 10, 1], predictions=True, **options)
    assert_allclose(((model.cv.predictions - y) ** 2).mean(0), model.cv.mean.min(0), rtol=1e-5)


@no_edge
def test_a_row_that_is_never_held_out_has_no_prediction():
    X, y = problem()
    model = fit_cv(X, y, cv=[(np.arange(400), np.arange(400, 500))], predictions=True)
    assert np.isnan(model.cv.predictions).tolist() == [True] * 400 + [False] * 100
    assert fit_cv(X, y).cv.predictions is None


def test_leave_one_out_past_its_limit_is_refused_before_any_fit(monkeypatch):
    X = problem(m=1500, n=100)[0]
    monkeypatch.delattr("jaxreg.workflows.spec.optimum")
    with pytest.raises(ValueError, match="5,050 coefficients"):
        fit_cv(X, np.arange(1500) % 50, family="multinomial", cv="loo")
