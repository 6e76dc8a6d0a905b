"""Each `fit` call gives the right answer past each threshold that is cheap to reach."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxreg
from tests.sizes import thresholds
from tests.sizes.judged import Judged, cheap_shapes

pytestmark = [
    pytest.mark.parametrize("shape", sorted(cheap_shapes(thresholds.HOST)), ids=str),
    pytest.mark.filterwarnings("ignore:.*edge of the grid"),
]
SHARES_OF_LAM = np.array([2, 1.5, 1])


def test_fit(shape):
    case = Judged.of(shape, "fit")
    case.assert_optimal(jaxreg.fit(case.X, case.y, case.lam, **case.model).theta)


def test_fit_path(shape):
    case = Judged.of(shape, "fit_path")
    lams = case.lam * SHARES_OF_LAM
    path = jaxreg.fit_path(case.X, case.y, lams, **case.model)
    for lam, theta in zip(lams, path.theta, strict=True):
        case._replace(lam=lam).assert_optimal(theta)


def test_fit_cv(shape):
    case = Judged.of(shape, "fit_cv")
    folds = case.even_and_odd_rows()
    pairs = [(np.flatnonzero(~held), np.flatnonzero(held)) for held in folds]
    model = jaxreg.fit_cv(case.X, case.y, case.lam * SHARES_OF_LAM, cv=pairs, **case.model)
    case._replace(lam=model.lam).assert_optimal(model.theta)
    assert_allclose(model.cv.mean[-1], case.held_out_deviance(folds), rtol=1e-4)


def test_resample(shape):
    """With the default seed of 0, draw k takes its rows from `default_rng([0, k])`."""
    case = Judged.of(shape, "resample")
    found = jaxreg.resample(case.X, case.y, case.lam, draws=2, **case.model)
    assert len(found.theta) == 2
    for draw, theta in enumerate(found.theta):
        rows = np.random.default_rng([0, draw]).integers(shape.rows, size=shape.rows)
        case.rows(rows).assert_optimal(theta)
