"""Intervals for a new y cover the rows that are least like the average. Run with -s for figures."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import RepeatedKFold

import jaxreg

pytestmark = [pytest.mark.host, pytest.mark.filterwarnings("ignore:.*edge of the grid")]


def share_inside(model, X, y, **given):
    lower, upper = model.interval(X, level=0.9, **given)
    return np.mean((lower <= y) & (y <= upper))


def nearly_square(rng, cv=5):
    X = rng.normal(size=(600, 99))
    y = X @ rng.normal(size=99) / 10 + rng.normal(size=600)
    return share_inside(jaxreg.fit_cv(X[:100], y[:100], [1e-3], cv=cv), X[100:], y[100:])


def nearly_square_left_out(rng):
    return nearly_square(rng, cv="loo")


def nearly_square_formula(rng):
    frame = pd.DataFrame(rng.normal(size=(400, 30))).add_prefix("x")
    frame["y"] = rng.normal(size=400)
    formula = "y ~ scale(x0) + " + " + ".join(frame.columns[1:30])
    model = jaxreg.fit_cv(frame[:31], formula=formula, lams=[1e-4])
    return share_inside(model, frame[31:], frame.y[31:])


def precision(rng, new_weight=1):
    w = np.r_[rng.choice([1, 5, 25, 100], 200, p=[0.1, 0.3, 0.3, 0.3]), np.full(1000, new_weight)]
    X = rng.normal(size=(1200, 10))
    y = X[:, 0] + 3 * rng.normal(size=1200) / w**0.5
    model = jaxreg.fit_cv(X[:200], y[:200], [1], weights=w[:200], weight_kind="precision")
    return share_inside(model, X[200:], y[200:], weights=w[200:])


def high_precision(rng):
    return precision(rng, new_weight=10_000)


def fleets(rng, share=0.03, spread=0.0):
    is_fleet = np.r_[rng.random(3000) < share, np.ones(1000, bool)]
    years = np.where(is_fleet, rng.uniform(100, 500, 4000), rng.uniform(0.2, 1, 4000))
    X = rng.normal(size=(4000, 2))
    y = rng.poisson(0.1 * years * np.exp(0.3 * X[:, 0] + spread * rng.normal(size=4000)))
    model = jaxreg.fit_cv(X[:3000], y[:3000], [1], family="poisson", exposure=years[:3000])
    return share_inside(model, X[3000:], y[3000:], exposure=years[3000:])


def fleets_unlike_any_training_row(rng):
    return fleets(rng, share=0)


def fleets_that_differ(rng):
    return fleets(rng, spread=0.4)


def sites(rng):
    site = np.repeat(np.arange(20), rng.integers(2, 20, 20))
    m = len(site)
    X = rng.normal(size=(m + 1000, 3))
    y = X[:, 0] + np.r_[rng.normal(size=20)[site], rng.normal(size=1000)]
    y += 0.2 * rng.normal(size=m + 1000)
    return share_inside(jaxreg.fit_cv(X[:m], y[:m], [1], groups=site), X[m:], y[m:])


def repeated_folds(rng):
    X = rng.normal(size=(1020, 3))
    y = X.sum(1) + rng.normal(size=1020)
    folds = RepeatedKFold(n_splits=4, n_repeats=5, random_state=0)
    return share_inside(jaxreg.fit_cv(X[:20], y[:20], [1], cv=folds), X[20:], y[20:])


@pytest.mark.parametrize("samples", [8, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "case",
    [
        nearly_square,
        nearly_square_left_out,
        pytest.param(nearly_square_formula, marks=pytest.mark.slow),
        precision,
        high_precision,
        fleets,
        fleets_unlike_any_training_row,
        fleets_that_differ,
        sites,
        repeated_folds,
    ],
)
def test_90_percent_are_covered(case, samples):
    shares = [case(np.random.default_rng(seed)) for seed in range(samples)]
    print(case.__name__, np.mean(shares))
    assert np.mean(shares) > 0.89 - 0.15 / samples**0.5
    assert np.mean(shares) < 0.995


@pytest.mark.parametrize(
    ("rows", "options"),
    [
        (200, {"groups": np.arange(200) % 6}),
        (15, {"cv": RepeatedKFold(n_splits=5, n_repeats=20, random_state=0)}),
    ],
)
def test_a_level_needs_enough_independent_units(rows, options):
    X = np.random.default_rng(0).normal(size=(rows, 3))
    model = jaxreg.fit_cv(X[:, 1:], X[:, 0], [1], **options)
    with pytest.raises(ValueError, match=r"needs 39 rows \(or 39 groups"):
        model.interval(X[:, 1:])
    assert np.isfinite(model.interval(X[:, 1:], level=0.7)).all()
