"""`jaxreg demo`: a short tour of the library, on two of scikit-learn's sample data sets.

For each data set it chooses lam by cross-validation, and measures the error on held-out rows. It
then checks gradient descent, under `jit` and under `vmap`, against the exact answers, and checks
the hand-written gradient. It uses only public calls, so it also serves as an example of them.
"""

import time
from functools import partial

import jax
import numpy as np

import jaxreg
from jaxreg.extras import require

# Every fourth row is held out for testing.
_TEST_ROW_SPACING = 4

# The demonstration of `vmap` fits this many lams, from the chosen lam up to this multiple of it.
_SWEEP_LAMS = 16
_SWEEP_RANGE = 100


def run() -> None:
    """Print the tour for a linear and for a logistic model."""
    datasets = require("sklearn.datasets", "sklearn")
    device = jax.devices()[0]
    print(f"jaxreg {jaxreg.__version__}, jax {jax.__version__}, device: {device.device_kind}\n")

    X, y = datasets.load_diabetes(return_X_y=True)
    _show_example("Linear regression, diabetes", X, y, "gaussian")

    X, y = datasets.load_breast_cancer(return_X_y=True)
    _show_example("Logistic regression, breast cancer", X, y, "binomial")


def _show_example(title: str, X: np.ndarray, y: np.ndarray, family: str) -> None:
    """Print the whole tour for one data set."""
    started = time.perf_counter()

    # The columns are standardized by the training rows alone, so that the test rows stay unseen.
    is_test = np.arange(len(y)) % _TEST_ROW_SPACING == 0
    X = (X - X[~is_test].mean(axis=0)) / X[~is_test].std(axis=0)
    X_train = X[~is_test]
    y_train = y[~is_test]

    model = jaxreg.fit_cv(X_train, y_train, family=family)
    assert model.cv is not None
    lam = float(model.lam)
    print(f"{title}: {len(y)} rows, {X.shape[1]} columns")
    print(f"  cross-validation  {len(model.cv.lams)} lambdas x 5 folds chose lam = {lam:.3g}")

    _show_test_error(model, X[is_test], y[is_test], family)
    _show_descent(X_train, y_train, lam, family)

    gradient = partial(jaxreg.hand_gradient, X=X_train, y=y_train, lam=lam, family=family)
    report = jaxreg.check_gradient(gradient, X_train, y_train, lam, family=family)
    print(f"  gradient check    {report}")

    seconds = time.perf_counter() - started
    print(f"  time              {seconds:.1f} s, compiling included\n")


def _show_test_error(model: jaxreg.Model, X: np.ndarray, y: np.ndarray, family: str) -> None:
    if family == "gaussian":
        rmse = np.sqrt(np.mean((model.predict(X) - y) ** 2))
        print(f"  held-out error    RMSE {rmse:.1f}, where y has sd {y.std():.1f}")
    else:
        error_rate = np.mean(model.classify(X) != y)
        print(f"  held-out error    {error_rate:.1%} misclassified")


def _show_descent(X: np.ndarray, y: np.ndarray, lam: float, family: str) -> None:
    """Print how far gradient descent ends from the exact fit, at one lam and at many at once."""
    lams = lam * np.geomspace(1, _SWEEP_RANGE, _SWEEP_LAMS)
    exact_path = jaxreg.fit_path(X, y, lams, family=family).theta
    descend = partial(jaxreg.gradient_descent, family=family, history=False)

    with jax.enable_x64(True):
        if family == "gaussian":
            exact = jaxreg.normal_equation(X, y, lam)
            exact_method = "the closed form"
        else:
            exact = exact_path[0]
            exact_method = "Newton's method"

        theta = jax.jit(descend)(X, y, lam).theta
        error = abs(theta - exact).max()
        print(f"  jit of descent    within {error:.0e} of {exact_method}")

        thetas = jax.vmap(descend, in_axes=(None, None, 0))(X, y, lams).theta
        error = abs(thetas - exact_path).max()
        print(
            f"  vmap of descent   {len(lams)} lambdas at once, within {error:.0e} of the exact path"
        )
