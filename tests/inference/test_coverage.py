"""95% intervals hold the true coefficient about that often, in seeded simulations."""

import numpy as np
import pytest

from jaxreg import fit, resample


def small(rng, m=15):
    X = rng.normal(size=(m, 4))
    return X, X.sum(1) + rng.normal(size=m), {}


def uneven(rng):
    X = rng.normal(size=(30, 2))
    return X, X.sum(1) + X[:, 0] * rng.normal(size=30), {}


def clusters(rng):
    groups = np.arange(100) // 20
    X = np.c_[rng.normal(size=5)[groups], rng.normal(size=100)]
    return X, X.sum(1) + rng.normal(size=5)[groups] + rng.normal(size=100), {"groups": groups}


def survey(rng):
    X = rng.normal(size=(200, 1))
    y = rng.random(200) < 1 / (1 + np.exp(-X[:, 0]))
    return X, y, {"family": "binomial", "weights": rng.uniform(500, 2000, 200)}


def surveyed_rates(rng):
    X = rng.normal(size=(200, 1))
    y = rng.poisson(2 * np.exp(X[:, 0])) / 2
    return X, y, {"family": "poisson", "weights": rng.uniform(500, 1500, 200)}


def cells(rng):
    X, trials = np.linspace(-2, 2, 8).repeat(2)[:, None], 60
    wins = rng.binomial(trials, 1 / (1 + np.exp(-X[::2, 0])))
    options = {"family": "binomial", "weight_kind": "frequency"}
    return X, np.arange(16) % 2, options | {"weights": np.c_[trials - wins, wins].ravel()}


def shrunken(rng):
    return *small(rng, 60)[:2], {"lam": 30, "penalty": "l1"}


def limits(kind, X, y, options):
    if kind == "bootstrap":
        return resample(
            X, y, **{"lam": 0} | options, draws=2 if "lam" in options else 99
        ).interval()[:, 0]
    table = fit(X, y, covariance=kind, **options).table()
    return table["lower"][1], table["upper"][1]


@pytest.mark.parametrize("samples", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("draw", "kind"),
    [
        (small, "model"), (small, "sandwich"), (uneven, "sandwich"), (clusters, "sandwich"),
        (survey, "model"), (cells, "model"), (cells, "bootstrap"), (shrunken, "model"),
        (shrunken, "bootstrap"), (surveyed_rates, "model"),
    ],
)  # fmt: skip
def test_coverage(draw, kind, samples):
    rng = np.random.default_rng(0)
    lower, upper = np.transpose([limits(kind, *draw(rng)) for _ in range(samples)])
    covered = ((lower <= 1) & (upper >= 1)).mean()
    print(f"{draw.__name__}, {kind}: {covered:.1%}")
    assert abs(covered - 0.95) < 0.015 + 2.5 * (0.95 * 0.05 / samples) ** 0.5
