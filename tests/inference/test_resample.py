"""Each draw is `fit` on its rows, and what is made of the draws keeps its promise."""

import tracemalloc
import warnings

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_equal
from scipy import sparse

import jaxreg
from jaxreg import ConvergenceWarning, Status, fit, resample
from tests.reference import FAMILIES, extras, overdispersed, problem, survival


def assert_draws_are_fits(X, y, lam, method="bootstrap", draws=4, groups=None, **options):
    result = resample(X, y, lam, method=method, draws=draws, groups=groups, **options)
    X = np.asarray(X) if isinstance(X, jnp.ndarray) else X
    for draw in np.flatnonzero(result.status != Status.INVALID_INPUT):
        rows = result.rows(draw)
        own = {k: v[rows] if k in ("weights", "offset") else v for k, v in options.items()}
        w = options.get("weights", np.ones(len(y)))
        share = w[rows].sum() / w.sum() if method == "subsample" else 1
        x = X if method == "permute" else X.iloc[rows] if hasattr(X, "iloc") else X[rows]
        with warnings.catch_warnings(action="ignore"):
            model = fit(x, y[rows], lam * share, **own)
        assert model.status == result.status[draw]
        if model.status == Status.CONVERGED:
            assert_allclose(result.theta[draw], model.theta, atol=2e-6 * abs(model.theta).max())
            assert_equal(abs(result.coef[draw]) > 1e-7, abs(model.coef) > 1e-7)
    return result


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("name", ["gaussian", "binomial", "poisson", "multinomial"])
@pytest.mark.parametrize(
    ("m", "n", "penalty", "lam"),
    [(300, 6, "l2", 2), (300, 6, "l2", 0), (300, 6, "l1", 5), (3000, 70, "l2", 2),
     (3000, 70, "elasticnet", 30), (1000, 20, "group", 15), (80, 300, "l1", 8)],
)  # fmt: skip
def test_draws_that_share_their_passes(m, n, penalty, lam, name, standardize):
    X, y = problem(name, m, n)
    penalty = jaxreg.GroupLasso(np.arange(n) // 4) if penalty == "group" else penalty
    options = {"family": name, "penalty": penalty, "standardize": standardize, **extras(m, name)}
    assert_draws_are_fits(X * np.linspace(1, 2, n) + 1, y, lam, draws=3, **options)


def test_draws_whose_supports_differ_widely():
    result = assert_draws_are_fits(*problem(m=3000, n=300), 70, penalty="l1", draws=8)
    assert ((result.selected > 0) & (result.selected < 1)).sum() > 100


def test_a_rare_category_that_is_not_selected():
    X, y = problem(m=2500, n=66)
    X[:, 4] = np.arange(2500) == 0
    result = assert_draws_are_fits(X, y, 50, penalty="l1", draws=8)
    assert any(0 not in result.rows(draw) for draw in range(8)) and not result.selected[4]


@pytest.mark.parametrize("name", ["gaussian", "binomial"])
def test_wide_ridge_draws(name):
    assert_draws_are_fits(*problem(name, 40, 200), 3, family=name, **extras(40))


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize(("lam", "decades"), [(3, 0), (3, 5), (1e-9, 0), (1e9, 2)])
def test_wide_least_squares_draws_at_any_scale(lam, decades, intercept):
    X, y = problem(m=40, n=200)
    X, weights = X * np.logspace(0, decades, 200) + 3, extras(40)["weights"] * (np.arange(40) > 2)
    X[:, 7], X[5] = 2, X[4]
    assert_draws_are_fits(X, y + 1e4, lam, intercept=intercept, weights=weights)


@pytest.mark.parametrize("kind", [sparse.csr_array, jnp.asarray])
@pytest.mark.parametrize(("m", "n", "penalty"), [(300, 6, "l1"), (3000, 70, "l2"), (80, 300, "l1")])
def test_sparse_and_device_draws(kind, m, n, penalty):
    X, y = problem("binomial", m, n)
    X = kind(X.astype("float32").astype(float))
    assert_draws_are_fits(
        X, y, 6, "subsample", family="binomial", penalty=penalty, standardize=True
    )


@pytest.mark.parametrize("method", ["bootstrap", "subsample", "permute"])
@pytest.mark.parametrize(
    ("data", "options"),
    [
        (problem(), {}),
        (
            problem("binomial"),
            {"family": "binomial", "penalty": "l1", "offset": extras()["offset"]},
        ),
        (problem("huber"), {"family": FAMILIES["huber"], **extras()}),
        (problem("multinomial"), {"family": "multinomial", "intercept": False}),
        (survival(), {"family": "cox", "penalty": "l1"}),
        (overdispersed(), {"family": "negative_binomial"}),
        (problem(), {"penalty": "mcp", "standardize": True}),
        (problem(), {"penalty": jaxreg.L2(lower=0), "groups": np.arange(500) % 50}),
        ((problem()[0], problem()[0][:, :2] ** 2), {}),
    ],
)
def test_every_model_and_method(data, options, method):
    assert_draws_are_fits(*data, 8, method, draws=2, **options)


@pytest.mark.filterwarnings("ignore:.*draws failed")
@pytest.mark.parametrize("name", ["gaussian", "binomial"])
@pytest.mark.parametrize(("penalty", "lam"), [("l2", 0), ("l2", 1e-6), ("l1", 0.05)])
@pytest.mark.parametrize(("m", "n"), [(200, 5), (2500, 66)])
def test_a_draw_that_loses_a_direction(m, n, penalty, lam, name):
    """Two columns differ in two rows alone, so that some draws cannot tell them apart."""
    X, y = problem(name, m, n)
    X[2:, 4], X[:2], y[:2] = X[2:, 3], X[0], [0, 1]
    assert_draws_are_fits(X, y, lam, draws=20, family=name, penalty=penalty)


def test_columns_that_are_the_same_in_a_draw():
    """The optimum is not unique, but its fitted values and its penalty are."""
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((30, 300)) < 0.08)
    y = X[:, :20].sum(1) + rng.normal(size=30) / 9
    result = resample(X, y, 1.0, penalty="l1", draws=12)
    for draw, coef in enumerate(result.coef):
        x = X[rows := result.rows(draw)]
        model = fit(x, y[rows], 1.0, penalty="l1")
        assert_allclose(result.intercept[draw] + x @ coef, model.predict(x), atol=1e-6)
        assert_allclose(abs(coef).sum(), abs(model.coef).sum())
        first = np.unique(x, axis=1, return_index=True)[1]
        assert set(np.flatnonzero(coef)) <= set(first)


def test_gaps_are_filled_from_the_draw():
    X, y = problem()
    X[::4, 0] = np.nan
    frame = pd.DataFrame(X).assign(level=np.resize(list("abc"), 500))
    assert_draws_are_fits(frame, y, 3, standardize=True)


def test_groups_are_drawn_whole_and_shuffled_within():
    (X, y), groups = problem(), np.arange(500) % 50
    weights = 1.0 * (groups > 0)
    for method, size in (("bootstrap", 490), ("subsample", 240)):
        rows = resample(X, y, groups=groups, weights=weights, method=method, draws=1).rows(0)
        counts = np.bincount(rows, minlength=500).reshape(10, 50)
        assert len(rows) == size and (counts == counts[0]).all() and not counts[:, 0].any()
    order = resample(X, y, groups=groups, method="permute", draws=1).rows(0)
    assert (groups[order] == groups).all() and sorted(order) == list(range(500)) != list(order)


def test_failed_draws_are_counted_and_left_out():
    X = problem(m=40)[0]
    with pytest.warns(ConvergenceWarning, match=r"of 50 draws failed.*class True has no rows"):
        result = resample(X, np.arange(40) == 7, family="binomial", draws=50)
    lacking = [7 not in result.rows(draw) for draw in range(50)]
    assert_equal(result.status == Status.INVALID_INPUT, lacking)
    assert result.failed == sum(lacking) > 0 and np.isnan(result.coef[lacking]).all()
    assert (result.selected == 1).all()
    with pytest.raises(ValueError, match="separable"):
        result.interval()


def test_intervals_cover_and_permutations_hold_their_level():
    rng, covered, rejected = np.random.default_rng(0), [], []
    for seed in range(60):
        X = rng.normal(size=(200, 10))
        noise = rng.normal(size=200) * (0.5 + abs(X[:, 0]))
        lower, upper = resample(X, X.sum(1) + noise, 0.01, seed=seed, draws=99).interval(0.9)
        covered.append((lower < 1) & (upper > 1))
        rejected.append(resample(X, noise, method="permute", seed=seed, draws=99).p <= 0.1)
    # Each mean is of 600 trials, with a standard error of 0.012.
    assert 0.86 < np.mean(covered) < 0.93 and 0.07 < np.mean(rejected) < 0.14


def test_tables_and_pictures():
    X, y = problem()
    frame = pd.DataFrame(X, columns=list("abcdef")).assign(g=np.resize(list("uvw"), 500))
    stable = resample(frame, y, 80, penalty="group", method="subsample", draws=30)
    assert stable.selected[:2].min() == 1 and stable.selected[3:].max() < 0.3
    assert sorted(label.get_text() for label in stable.plot().get_yticklabels()) == list("abcdefg")
    boot = resample(X, y, 0, draws=400)
    table, exact = pd.DataFrame(boot.table()), fit(X, y, 0, covariance="sandwich").table()
    assert_allclose(table.se, exact["se"], rtol=0.15)
    assert_allclose(boot.plot().lines[-1].get_xdata()[0], boot.model.coef[0] * X[:, 0].std())
    assert_equal(boot.interval(), [table.lower[1:], table.upper[1:]])
    assert resample(X, y, method="permute", draws=99).table()["p"][1] == 0.01


def test_memory_does_not_grow_with_the_draws():
    X, y = problem(m=50_000, n=4)
    tracemalloc.start()
    resample(X, y, draws=600)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 600 * 50_000 * 8


@pytest.mark.parametrize(
    ("options", "text"),
    [({"method": "jackknife"}, "method must"), ({"draws": 0}, "draws must"),
     ({"seed": None}, "seed must"), ({"groups": np.zeros(500)}, "one label")],
)  # fmt: skip
def test_bad_arguments(options, text):
    with pytest.raises(ValueError, match=text):
        resample(*problem(), **options)


def test_few_groups_get_the_jackknifes_limits():
    options = {"lam": 0, "groups": np.arange(500) % 5}
    result = resample(*problem(), draws=3, **options)
    table = fit(*problem(), covariance="sandwich", **options).table()
    assert_allclose(result.interval(), [table["lower"][1:], table["upper"][1:]])
    with pytest.raises(IndexError, match="from 0 to 2"):
        result.rows(3)


@pytest.mark.parametrize(("lam", "factor"), [(0, 1), (3, 0)])
def test_a_draw_without_a_category_gives_no_estimate_of_it(lam, factor):
    rng, rare = np.random.default_rng(0), np.arange(100) < 2
    X = np.c_[rng.normal(size=100), rare]
    y = X @ [1, 10] + rng.normal(size=100)
    with pytest.warns(ConvergenceWarning, match="'x1' are constant"):
        result = resample(X, y, lam, penalty=jaxreg.L2(factor=[factor, factor]))
    seen = np.array([rare[result.rows(draw)].any() for draw in range(200)])
    assert not result.failed and not seen.all() and not result.coef[~seen, 1].any()
    expected = np.quantile(result.coef[seen, 1], [0.025, 0.975], method="weibull")
    assert_allclose(result.interval()[:, 1], expected)
    assert_allclose(
        result.table()["se"][1:], [result.coef[:, 0].std(ddof=1), result.coef[seen, 1].std(ddof=1)]
    )
    assert result.plot() is not None
