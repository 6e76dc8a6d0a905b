import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

import jaxreg
from jaxreg import Banded, Status, fit, fit_cv
from jaxreg.workflows.banded import search as band_search
from jaxreg.workflows.banded import slopes as band_slopes
from tests.reference import FAMILIES, extras, optimum, overdispersed, problem, survival

GROUPS = np.array(list("bbbaac"))
LAMS = np.array([40.0, 0.5, 7.0])  # of a, b and c
FACTORS = LAMS[[1, 1, 1, 0, 0, 2]]


def bands(m, sizes, scales, seed=0, targets=None):
    """X, y, the groups and the true slopes. `scales` are the bands' shares of the signal's sd."""
    rng, groups = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    shape = () if targets is None else (targets,)
    slopes = (rng.normal(size=(*shape, len(groups))) * (scales / np.sqrt(sizes))[..., groups]).T
    X = rng.normal(size=(m, len(groups)))
    return X, X @ slopes + rng.normal(size=(m, *shape)), groups, slopes


def ridge(X, y, factors):
    """theta, and each slope's degrees of freedom."""
    X1 = np.c_[np.ones(len(X)), X]
    pull = np.linalg.solve(X1.T @ X1 + np.diag(np.r_[0, factors]), X1.T)
    return pull @ y, (pull @ X1).diagonal()[1:]


@pytest.mark.parametrize("name", ["gaussian", "poisson", "multinomial"])
def test_given_lams(name):
    (X, y), given = problem(name), extras(family=name)
    model = fit(X, y, LAMS, family=FAMILIES[name], penalty=Banded(GROUPS), **given)
    assert_allclose(model.theta, optimum(X, y, 1, name, factor=FACTORS, **given), atol=1e-7)
    assert_array_equal(model.lam, LAMS)


@pytest.mark.parametrize("form", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("m", [200, 15])
def test_each_target_has_its_own_lams(m, form, monkeypatch):
    X, Y, groups, _ = bands(m, [3, 12, 40], np.ones(3), targets=4)
    X, lams = X * np.logspace(-1, 1, 55) + 2, np.exp(np.random.default_rng(1).normal(2, 2, (3, 4)))
    lams[0, 3], alone, solve = 0, [], jaxreg.workflows.spec.optimum
    monkeypatch.setattr("jaxreg.workflows.spec.optimum", lambda *a: alone.append(1) or solve(*a))
    model = fit(form(X), Y, lams, penalty=Banded(groups))
    assert len(alone) == 1 and model.status == Status.CONVERGED  # no ridge bounds the last
    for k in range(4):
        theta, shares = ridge(X, Y[:, k], lams[groups, k])
        assert_allclose(model.theta[:, k], theta, atol=1e-6)
        assert_allclose(model._bands.df[k], np.bincount(groups, shares), atol=1e-6)
        assert_allclose(model.df[k], 1 + shares.sum())


def test_pure_functions(x64):
    X, y = problem(m=40)
    Y, lams, options = np.c_[y, y**2], np.c_[LAMS, LAMS[::-1]], {"penalty": Banded(GROUPS)}
    expected = np.column_stack([ridge(X, Y[:, k], lams[[1, 1, 1, 0, 0, 2], k])[0] for k in (0, 1)])
    assert_allclose(jaxreg.solve(X, Y, lams, **options).theta, expected, atol=1e-8)
    assert_allclose(jaxreg.gradient(expected[:, 0], X, y, LAMS, **options), 0, atol=1e-12)
    assert jaxreg.check_gradient(
        lambda theta: jaxreg.hand_gradient(theta, X, y, LAMS, **options), X, y, LAMS, **options
    ).ok


@pytest.mark.slow
def test_sweep_and_scores_by_group_and_target(x64):
    X, y = problem(m=40)
    Y, lams = np.c_[y, y**2], np.array([np.c_[LAMS, LAMS[::-1]], np.c_[2 * LAMS, LAMS]])
    swept = jaxreg.sweep(X, Y, lams, penalty=Banded(GROUPS))
    assert_allclose(swept.theta[1, :, 1], ridge(X, y**2, FACTORS)[0], atol=1e-8)
    found = jaxreg.cross_validate(X, Y, lams, cv="loo", per_target=True, penalty=Banded(GROUPS))
    alone = fit_cv(X, y**2, [1], cv="loo", penalty=jaxreg.L2(factor=FACTORS))
    assert_allclose(found.mean[1, 1], alone.cv.mean[0])


@pytest.mark.parametrize("penalty", ["l2", "l1"])
def test_fit_takes_a_lam_for_each_target(penalty):
    X, y = problem(m=60)
    model = fit(X, np.c_[y, y**2], [3, 0], penalty=penalty)
    assert_allclose(model.theta[:, 0], fit(X, y, 3, penalty=penalty).theta, atol=1e-8)
    assert_allclose(model.theta[:, 1], fit(X, y**2, 0).theta, atol=1e-8)
    assert model.lam.tolist() == [3, 0] and "lam 0 to 3" in model.summary()


def data_for(name):
    if name in FAMILIES:
        return *problem(name, 150), extras(150, name) | {"family": FAMILIES[name]}
    if name == "cox":
        return *survival(150), extras(150) | {"family": "cox"}
    X, y = problem(name.split("-")[1], 30, 300)
    return X, y, {"family": name.split("-")[1], "standardize": True}


@pytest.mark.parametrize("name", [*FAMILIES, "cox", "wide-gaussian", "wide-binomial"])
def test_slopes_are_those_of_the_held_out_score(name, monkeypatch):
    X, y, options = data_for(name)
    groups, seen = np.arange(X.shape[1]) % 3, []
    monkeypatch.setattr(band_slopes, "_SLOPE_ACCURACY", 1e-8)
    monkeypatch.setattr(band_slopes, "_FIT_ACCURACY", 1e-8)

    def search(data, spec, validation, single):
        data, moments = band_search.with_fold_moments(data, validation.splits)
        folds, _, weight = band_search._SearchFolds.of(data, spec, validation, moments)
        found = [fold.held_out(LAMS[None]) for fold in folds]
        seen.extend(np.sum(part, 0)[0] / weight for part in zip(*found, strict=True))
        return LAMS[None]

    def score(lams):
        penalty = jaxreg.L2(factor=lams[groups])
        return fit_cv(X, y, [1], penalty=penalty, tol=1e-10, **options).cv.mean[0]

    monkeypatch.setattr("jaxreg.workflows.banded.cv.search", search)
    model = fit_cv(X, y, [5], penalty=Banded(groups), tol=1e-10, **options)
    slopes = [(score(LAMS * np.exp(h)) - score(LAMS / np.exp(h))) / 2e-3 for h in np.eye(3) / 1e3]
    assert_allclose([seen[0], model.cv.mean[2]], score(LAMS), rtol=1e-6)
    assert_allclose(seen[1], slopes, rtol=2e-3, atol=1e-7)


@pytest.mark.parametrize(
    "name", ["gaussian", "binomial", "multinomial", "cox", "negative_binomial"]
)
def test_a_useless_group_gets_the_larger_lam(name):
    make = {"cox": lambda _: survival(), "negative_binomial": lambda _: overdispersed()}
    X, y = make.get(name, problem)(name)
    X = np.c_[X, np.random.default_rng(5).normal(size=(500, 50))]
    options = {"family": name, "penalty": Banded(["signal"] * 3 + ["noise"] * 53)}
    model = fit_cv(X, y, predictions=True, **options)
    assert model.lam[0] > 30 * model.lam[1] and model.cv.mean[2] < model.cv.mean[1]
    assert_allclose(fit(X, y, model.lam, **options).theta, model.theta, atol=1e-6)
    if name == "gaussian":
        assert_allclose(((model.cv.predictions - y) ** 2).mean(), model.cv.mean[2])


def test_a_stream_gets_the_same_lams():
    X, y, groups, _ = bands(200, [10, 30], np.array([1, 0]))
    stream = jaxreg.Stream(lambda: zip(np.split(X, 4), np.split(y, 4), strict=True))
    lams = [fit_cv(*data, penalty=Banded(groups)).lam for data in ((X, y), (stream,))]
    assert_allclose(*lams)


@pytest.mark.parametrize("m", [300, 60])
def test_each_target_finds_its_own_band(m, monkeypatch):
    X, Y, groups, _ = bands(m, [20, 20, 90], np.array([[3, 0, 0], [0, 3, 0]] * 3), targets=6)
    options = {"penalty": Banded(groups), "per_target": True, "metric": "correlation"}
    model = fit_cv(X, Y, **options)
    assert model.lam.shape == (3, 6) and model.lam.argmin(0).tolist() == [0, 1] * 3
    assert_allclose(fit(X, Y, model.lam, penalty=Banded(groups)).theta, model.theta, atol=1e-8)
    monkeypatch.setattr("jaxreg.workflows.holdout.target_blocks.in_a_fold", lambda data: 5)
    assert_allclose(np.log(fit_cv(X, Y, **options).lam), np.log(model.lam), atol=0.5)


@pytest.mark.host
@pytest.mark.parametrize(
    ("scales", "most"), [([1, 1] + [0] * 28, 0.9), ([0.26] * 30, 1.01), ([0] * 30, 1.01)]
)
@pytest.mark.filterwarnings("ignore:.*edge of the grid")
def test_many_groups_and_few_rows_do_not_overfit(scales, most):
    """The error on new rows, where two groups matter, all matter alike, or none does."""
    errors = []
    for seed in range(10):
        X, y, groups, slopes = bands(60, [4] * 30, np.array(scales), seed)
        models = fit_cv(X, y, penalty=Banded(groups)), fit_cv(X, y)
        errors.append([1 + ((m.theta - np.r_[0, slopes]) ** 2).sum() for m in models])
    banded, single = np.mean(errors, 0)
    assert banded < most * single


@pytest.mark.host
@pytest.mark.parametrize("seed", [4, 6])
def test_classes_that_the_search_separates_do_not_make_it_overconfident(seed):
    rng, groups = np.random.default_rng(seed), np.arange(120) // 4
    slopes, X = rng.normal(size=120) * (groups < 2), rng.normal(size=(5120, 120))
    y = rng.logistic(size=5120) < X @ slopes
    banded, single = (
        fit_cv(X[:120], y[:120], family="binomial", penalty=p).theta for p in (Banded(groups), "l2")
    )
    X, sign = X[120:], 1 - 2 * y[120:]
    losses = [np.logaddexp(0, sign * (t[0] + X @ t[1:])).mean() for t in (banded, single)]
    assert losses[0] < 1.001 * losses[1]


def test_a_frame_its_summary_its_picture_and_its_file(tmp_path):
    pd, rng = pytest.importorskip("pandas"), np.random.default_rng(0)
    frame = pd.DataFrame(
        {"x": rng.normal(size=900), "code": [f"c{k}" for k in rng.integers(300, size=900)]}
    )
    frame["y"] = np.sin(2 * frame.x) + rng.normal(0, 0.3, 900)
    frame.loc[::50, "x"] = np.nan
    options = {"formula": "y ~ bs(x, df=8) + code", "penalty": "banded"}
    model = fit_cv(frame, **options)
    (spline, code), [df] = model.lam, model._bands.df
    assert code > 100 * spline and df[0] > 5 > df[1] and np.isclose(1 + df.sum(), model.df)
    assert_allclose(fit(frame, lam=model.lam, **options).theta, model.theta)
    assert ["code", f"{code:.3g}", f"{df[1]:.3g}"] in map(str.split, model.summary().splitlines())
    model.save(tmp_path / "m")
    for again in (jaxreg.load(tmp_path / "m"), pickle.loads(pickle.dumps(model))):
        assert again.summary() == model.summary()
        ax = again.cv.plot()
        assert [text.get_text() for text in ax.get_yticklabels()] == ["bs(x, df=8)", "code"]
        assert_array_equal(ax.lines[0].get_xdata(), model.lam)


def test_the_estimators():
    clone = pytest.importorskip("sklearn.base").clone
    X, y, groups, _ = bands(200, [10, 30], np.array([1, 0]))
    chosen = clone(jaxreg.sklearn.GLMRegressorCV(penalty=Banded(groups))).fit(X, y)
    again = jaxreg.sklearn.GLMRegressor(chosen.lam_, penalty=Banded(groups)).fit(X, y)
    assert chosen.lam_[1] > 30 * chosen.lam_[0]
    assert_allclose(pickle.loads(pickle.dumps(again)).predict(X), chosen.predict(X))


@pytest.mark.parametrize(
    ("call", "options", "message"),
    [
        (fit, {"lam": [1, 2]}, "one for each of the 3 groups"),
        (fit, {"lam": np.ones((3, 2))}, r"got shape \(3, 2\)"),
        (fit, {"lam": [1, -1, 1]}, "0 or more"),
        (fit, {"lam": [1, 2], "penalty": "l2"}, "must be one number"),
        (fit_cv, {"penalty": Banded([0, 1])}, "one label for each of X's 6"),
        (fit_cv, {"cv": "loo"}, "does not serve the banded"),
        (fit_cv, {"penalty": ["l1", "banded"]}, "one of a list"),
    ],
)
def test_mistakes(call, options, message):
    with pytest.raises(ValueError, match=message):
        call(*problem(m=30), **{"penalty": Banded(GROUPS)} | options)


@pytest.mark.host
@pytest.mark.parametrize("kind", ["weights", "groups"])
def test_rows_that_say_little_do_not_pass_for_evidence(kind):
    """All the groups matter alike, and the 480 rows are worth 60."""
    rows = np.arange(480) // 8
    for seed in range(4):
        X, y, groups, _ = bands(480, [2] * 20, np.full(20, 0.22), seed)
        X, y = (X[rows], y[rows]) if kind == "groups" else (X, y)
        given = rows if kind == "groups" else np.where(np.arange(480) < 60, 1, 1e-6)
        assert np.ptp(fit_cv(X, y, penalty=Banded(groups), **{kind: given}).lam) == 0


def test_large_groups_of_independent_rows_lose_no_evidence():
    X, y, groups, _ = bands(600, [10, 60], np.array([1, 0]))
    model = fit_cv(X, y, penalty=Banded(groups), groups=np.arange(600) // 120, rule="1se")
    assert model.cv.lam_min[1] > 30 * model.cv.lam_min[0] and "chance" not in model.summary()


def test_a_lam_with_labels_is_refused():
    lam = pytest.importorskip("pandas").Series({"c": 1.0, "b": 2.0, "a": 3.0})
    with pytest.raises(ValueError, match="labels would be ignored"):
        fit(*problem(), lam, penalty=Banded(GROUPS))
