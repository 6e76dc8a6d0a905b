"""`jaxreg demo`."""

import time
from functools import partial

import jax
import numpy as np

import jaxreg
from jaxreg.extras import require


def _descend(X: np.ndarray, y: np.ndarray, lam: float, family: str) -> None:
    """Descent under jit at the chosen lam, and under vmap around it, against exact fits."""
    lams = lam * np.geomspace(1, 100, 16)
    exact = jaxreg.fit_path(X, y, lams, family=family).theta
    descend = partial(jaxreg.gradient_descent, family=family, history=False)
    with jax.enable_x64(True):
        linear = family == "gaussian"
        one = jaxreg.normal_equation(X, y, lam) if linear else exact[0]
        gap = abs(jax.jit(descend)(X, y, lam).theta - one).max()
        reference = "the closed form" if linear else "Newton's method"
        print(f"  jit of descent    within {gap:.0e} of {reference}")
        gap = abs(jax.vmap(descend, (None, None, 0))(X, y, lams).theta - exact).max()
        print(
            f"  vmap of descent   {len(lams)} lambdas at once, within {gap:.0e} of the exact path"
        )


def _example(title: str, X: np.ndarray, y: np.ndarray, family: str) -> None:
    started, test = time.perf_counter(), np.arange(len(y)) % 4 == 0
    X = (X - X[~test].mean(0)) / X[~test].std(0)
    rows = X[~test], y[~test]
    model = jaxreg.fit_cv(*rows, family=family)
    lam, linear = float(model.lam), family == "gaussian"
    assert model.cv is not None
    print(f"{title}: {len(y)} rows, {X.shape[1]} columns")
    print(f"  cross-validation  {len(model.cv.lams)} lambdas x 5 folds chose lam = {lam:.3g}")
    if linear:
        error = np.sqrt(np.mean((model.predict(X[test]) - y[test]) ** 2))
        print(f"  held-out error    RMSE {error:.1f}, where y has sd {y[test].std():.1f}")
    else:
        print(
            f"  held-out error    {np.mean(model.classify(X[test]) != y[test]):.1%} misclassified"
        )
    _descend(*rows, lam, family)
    hand = partial(jaxreg.hand_gradient, X=rows[0], y=rows[1], lam=lam, family=family)
    report = jaxreg.check_gradient(hand, *rows, lam, family=family)
    print(f"  gradient check    {report}")
    print(f"  time              {time.perf_counter() - started:.1f} s, compiling included\n")


def run() -> None:
    datasets, device = require("sklearn.datasets", "sklearn"), jax.devices()[0]
    print(f"jaxreg {jaxreg.__version__}, jax {jax.__version__}, device: {device.device_kind}\n")
    X, y = datasets.load_diabetes(return_X_y=True)
    _example("Linear regression, diabetes", X, y, "gaussian")
    X, y = datasets.load_breast_cancer(return_X_y=True)
    _example("Logistic regression, breast cancer", X, y, "binomial")
