"""A fit call lets go of X when it returns, so that a loop of fits does not pile up copies."""

import gc
import weakref
from functools import partial

import pytest

import jaxreg
from tests.reference import problem

CALLS = {
    "logistic": partial(jaxreg.fit, family="binomial"),
    "errors": partial(jaxreg.fit, covariance="sandwich"),
    "lasso path": partial(jaxreg.fit_path, penalty="l1"),
    "folds": partial(jaxreg.fit_cv, family="binomial", penalty="l1"),
    "leave-one-out": partial(jaxreg.fit_cv, cv="loo"),
    "draws": partial(jaxreg.resample, draws=20),
}


@pytest.mark.host
@pytest.mark.parametrize("name", CALLS)
def test_no_reference_cycle_holds_x(name):
    X, y = problem("binomial")
    watch = weakref.ref(X)
    gc.disable()
    try:
        result = CALLS[name](X, y)
        del X
        assert result is not None
        assert watch() is None
    finally:
        gc.enable()
