"""The errors of many indicators are summed over a sparse X, and equal the dense sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

import jaxreg
from jaxreg.inference.information import LossInBasis

ROWS = 600


def table(family, levels=20):
    """Two numbers, one of them a year, and indicators. The last level has a single row."""
    rng = np.random.default_rng(0)
    codes = np.append(rng.integers(levels - 1, size=ROWS - 1), levels - 1)
    numbers = rng.normal(size=(ROWS, 2))
    eta = 1 + numbers[:, 0] / 3 + rng.normal(0, 0.3, levels)[codes]
    y = 1.0 + rng.poisson(np.exp(eta)) if family == "poisson" else eta + rng.normal(size=ROWS)
    return np.c_[numbers + np.array([0, 2000]), np.eye(levels)[codes, 1:]], y


@pytest.mark.host
@pytest.mark.parametrize("kind", ["sandwich", "hc0"])
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"groups": np.arange(ROWS) % 37},
        {"weights": 1 + np.arange(ROWS) % 3, "weight_kind": "frequency"},
        {"weights": 1 + np.arange(ROWS) % 3, "weight_kind": "sampling", "intercept": False},
    ],
    ids=["rows", "groups", "repeated rows", "sampled rows"],
)
def test_they_equal_the_dense_sums_and_make_no_row_dense(options, family, kind, monkeypatch):
    X, y = table(family)
    dense = jaxreg.fit(X, y, family=family, covariance=kind, **options).table()["se"]
    monkeypatch.delattr(LossInBasis, "_read")
    found = jaxreg.fit(sparse.csr_array(X), y, family=family, covariance=kind, **options)
    assert np.isfinite(dense[1:-1]).all()
    assert_allclose(found.table()["se"], dense, rtol=1e-6)


def test_they_equal_the_textbook_formula():
    X, y = (part[:-1] for part in table("gaussian"))
    X = X[:, :-1]
    rows = np.c_[np.ones(len(y)), X]
    hat = np.linalg.pinv(rows)
    residuals = (y - rows @ hat @ y) / (1 - (rows * hat.T).sum(1))
    model = jaxreg.fit(sparse.csr_array(X), y, covariance="sandwich")
    assert_allclose(model.table()["se"], np.sqrt(hat**2 @ residuals**2), rtol=1e-7)
