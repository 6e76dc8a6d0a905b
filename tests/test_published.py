"""Values from textbooks, courses and NIST."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from jaxreg import fit

pytestmark = pytest.mark.usefixtures("x64")
DIGITS = {
    "norris": 11.5, "pontius": 11.5, "longley": 12, "filip": 7, "wampler1": 9, "wampler2": 12,
    "wampler3": 9, "wampler4": 7.5, "wampler5": 5.5, "noint1": 14, "noint2": 14,
}  # fmt: skip


@pytest.fixture
def read(public):
    pandas = pytest.importorskip("pandas")
    return lambda name: pandas.read_csv(public / name)


@pytest.fixture
def agrees(public):
    values = {entry["id"]: entry for entry in json.loads((public / "published.json").read_text())}
    return lambda name, found: assert_allclose(
        found, values[name]["value"], rtol=0, atol=values[name]["tolerance"], err_msg=name
    )


@pytest.mark.parametrize("name", DIGITS)
def test_nist(name, public, read):
    entries = json.loads((public / "nist/certified.json").read_text())
    entry = entries[name]
    table = read(f"nist/{name}.csv")
    y, X = table.pop("y").to_numpy(float), table.to_numpy(float)
    X = X ** np.arange(1, entry["degree"] + 1) if X.shape[1] == 1 else X
    theta = fit(X, y, 0, intercept=entry["intercept"]).theta[not entry["intercept"] :]
    assert_allclose(theta, np.array(entry["coefficients"], float), rtol=10 ** -DIGITS[name])


def test_microchips(read, agrees):
    a, b, y = read("ng_ex2data2.csv").to_numpy().T
    X = np.array([a ** (i - j) * b**j for i in range(1, 7) for j in range(i + 1)]).T
    for name, theta, lam in (("zeros", np.zeros(28), 1), ("ones", np.ones(28), 10)):
        agrees(f"ng_ex2b_cost_{name}", jaxreg.cost(theta, X, y, lam, family="binomial"))
        agrees(f"ng_ex2b_grad_{name}", jaxreg.gradient(theta, X, y, lam, family="binomial")[:5])
    agrees("ng_ex2b_accuracy", 100 * np.mean(fit(X, y, 1, family="binomial").classify(X) == y))


def test_dam(read, agrees):
    table = read("ng_ex5data1.csv")
    X, y = table[["level_change"]].to_numpy(), table.outflow.to_numpy()
    train, test = (table.split == "train").to_numpy(), (table.split == "test").to_numpy()
    at = np.ones(2), X[train], y[train], 1
    agrees("ng_ex5_cost_grad", np.r_[jaxreg.cost(*at), jaxreg.hand_gradient(*at)])
    X = X ** np.arange(1, 9)
    X = (X - X[train].mean(0)) / X[train].std(0, ddof=1)
    theta = jaxreg.normal_equation(X[train], y[train], 3)
    agrees("ng_ex5_test_error", jaxreg.cost(theta, X[test], y[test], 0))


def test_prostate(read, agrees):
    table = read("prostate.csv")
    train, y = table.pop("train").to_numpy() == 1, table.pop("lpsa").to_numpy()
    X, mean = ((table - table.mean()) / table.std()).to_numpy(), y[train].mean()
    for name, theta in {
        "ls": fit(X[train], y[train], 0).theta,
        "ridge": np.r_[mean, fit(X[train], y[train] - mean, 24.176431, intercept=False).coef],
        "lasso": fit(X[train], y[train], 0.2092 * 67, penalty="l1", standardize=True).theta,
    }.items():
        errors = (theta[0] + X[~train] @ theta[1:] - y[~train]) ** 2
        agrees(f"esl_prostate_{name}", np.r_[theta, errors.mean(), errors.std(ddof=1) / 30**0.5])


def test_heart_disease_and_vowels(read, agrees):
    table = read("saheart.csv")
    X = table[["sbp", "tobacco", "ldl", "famhist", "obesity", "alcohol", "age"]]
    agrees("saheart_glm_7_decimals", fit(X, table.chd, 0, family="binomial").theta)
    table = read("vowel.csv")
    train = table.pop("train") == 1
    model = fit(table[train], "y", 0, family="multinomial")
    wrong = model.classify(table[~train]) != table.y[~train]
    agrees("esl_vowel_multinomial_test_error", wrong.mean())


def test_boston(read):
    table, split = read("boston.csv"), read("boston_split.csv")
    y, X = table.pop("medv").to_numpy(), table.to_numpy(float)
    train, test = (split.row[split.split == side].to_numpy() for side in ("train", "test"))
    raw = jaxreg.gradient_descent(X[train], y[train], 1, learning_rate=0.1)
    assert raw.status == jaxreg.Status.DIVERGED
    X = (X - X[train].mean(0)) / X[train].std(0)
    for theta, expected in (
        (jaxreg.gradient_descent(X[train], y[train], 1, learning_rate=0.1).theta, 4.46257673673872),
        (jaxreg.normal_equation(X[train], y[train], 1), 4.46266051226249),
    ):
        rmse = np.sqrt(np.mean((jaxreg.predict(theta, X[test]) - y[test]) ** 2))
        assert_allclose(rmse, expected, rtol=1e-12)
