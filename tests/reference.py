"""Test problems, and a NumPy and SciPy solver that shares no code with jaxreg."""

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit, logsumexp, softmax

import jaxreg

FAMILIES = {
    "gaussian": "gaussian",
    "binomial": "binomial",
    "poisson": "poisson",
    "gamma": "gamma",
    "tweedie": jaxreg.Tweedie(1.5),
    "huber": jaxreg.Huber(1.0),
    "multinomial": jaxreg.Multinomial(3),
}


def problem(family="gaussian", m=500, n=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(m, n))
    eta = 0.3 + X[:, :3] @ [0.8, -0.5, 0.3]
    draws = {
        "gaussian": lambda: eta + rng.normal(size=m),
        "huber": lambda: eta + rng.standard_t(2, size=m),
        "binomial": lambda: rng.random(m) < expit(eta),
        "poisson": lambda: rng.poisson(np.exp(eta)),
        "gamma": lambda: rng.gamma(2, np.exp(eta) / 2),
        "tweedie": lambda: rng.poisson(np.exp(eta)) * rng.gamma(2, 0.5, m),
        "multinomial": lambda: (np.c_[eta, X[:, 1], 0 * eta] + rng.gumbel(size=(m, 3))).argmax(1),
    }
    return X, draws[family]().astype(float)


def overdispersed(m=500):
    X, rng = problem(m=m)[0], np.random.default_rng(2)
    return X, rng.poisson(np.exp(1 + X[:, :2] @ [0.6, -0.4]) * rng.gamma(2, 0.5, m)).astype(float)


def survival(m=500, n=6):
    """Times that are rounded, so that many are tied."""
    X, rng = problem(m=m, n=n)[0], np.random.default_rng(2)
    time, end = rng.exponential(np.exp(-X[:, :3] @ [0.8, -0.5, 0.3])), rng.exponential(2, m)
    return X, np.c_[np.minimum(time, end).round(1), time < end]


def extras(m=500, family=None):
    """An offset that all classes shared would cancel, so each has its own."""
    rng, shape = np.random.default_rng(1), (m, 3) if family == "multinomial" else m
    return {"weights": rng.uniform(0.2, 2, m), "offset": 0.3 * rng.normal(size=shape)}


def _loss(family, eta, y):
    """The loss, up to a constant, and its slope."""
    gap = eta - y
    if family == "gaussian":
        return gap**2 / 2, gap
    if family == "huber":
        return np.where(abs(gap) < 1, gap**2 / 2, abs(gap) - 0.5), gap.clip(-1, 1)
    if family == "binomial":
        return np.logaddexp(0, eta) - y * eta, expit(eta) - y
    if family == "multinomial":
        return y * (logsumexp(eta, 1, keepdims=True) - eta), softmax(eta, 1) - y
    mean = np.exp(eta)
    if family == "poisson":
        return mean - y * eta, mean - y
    if family == "gamma":
        return eta + y / mean, 1 - y / mean
    return 2 * mean**0.5 + 2 * y * mean**-0.5, mean**0.5 - y * mean**-0.5


def optimum(
    X, y, lam, family="gaussian", ratio=0, factor=1, lower=-np.inf, upper=np.inf, weights=None,
    offset=None,
):  # fmt: skip
    """L-BFGS-B finds the support, Newton's method polishes it, and the conditions are asserted."""
    m, n = X.shape
    w = np.ones(m) if weights is None else weights
    lam, w = lam / w.sum(), w[:, None] / w.sum()
    y = np.eye(int(y.max()) + 1)[y.astype(int)] if family == "multinomial" else y[:, None]
    mean, sd, k = X.mean(0), X.std(0), y.shape[1]
    Z, offset = np.c_[np.ones(m), (X - mean) / sd], 0 if offset is None else offset.reshape(m, -1)
    level = {"gaussian": y.mean(), "poisson": np.log(abs(y.mean()))}.get(family, 0)
    y, offset = (y - level, offset) if family == "gaussian" else (y, offset + level)
    size = y.mean() if family == "poisson" else 1

    def spread(first, slopes):
        return np.repeat(np.append(first, slopes), k)

    l1 = spread(0, lam * ratio * np.asarray(factor) / sd) / size
    l2 = spread(0, lam * (1 - ratio) * np.asarray(factor) / sd**2) / size
    low, high = spread(-np.inf, lower * sd), spread(np.inf, upper * sd)
    unit = (1 + l2) ** -0.5

    def smooth(t):
        loss, slope = _loss(family, Z @ t.reshape(n + 1, k) + offset, y)
        return (w * loss).sum() / size + l2 @ t**2 / 2, (Z.T @ (w * slope)).ravel() / size + l2 * t

    def split(u):
        plus, minus = u.reshape(2, -1) * unit
        value, slope = smooth(plus - minus)
        return value + l1 @ (plus + minus), ([l1 + slope, l1 - slope] * unit).ravel()

    bounds = np.c_[np.r_[low / unit, -high / unit].clip(0), np.r_[high / unit, -low / unit].clip(0)]
    options = {"ftol": 0, "gtol": 1e-12, "maxiter": 20000, "maxfun": 40000, "maxcor": 30}
    with np.errstate(all="ignore"):
        found = minimize(split, bounds[:, 0], jac=True, bounds=bounds, options=options)
    theta = np.subtract(*found.x.reshape(2, -1)) * unit
    if k == 3 and ratio == 1 and np.isinf([low, high]).all():  # a weak penalty's exact shift
        theta -= np.median(theta.reshape(-1, k), axis=1).repeat(k)
    free = ((theta != 0) | (l1 == 0)) & (theta > low + 1e-12) & (theta < high - 1e-12)
    for _ in range(5):
        steps = 1e-6 * np.diag(unit)[free]
        hessian = np.array([smooth(theta + s)[1] - smooth(theta - s)[1] for s in steps]) / 2e-6
        slope = (smooth(theta)[1] + l1 * np.sign(theta)) * unit
        theta[free] -= unit[free] * np.linalg.lstsq((hessian * unit)[:, free], slope[free], 1e-8)[0]
    moved = theta - unit**2 * smooth(theta)[1]
    moved = (np.sign(moved) * np.maximum(abs(moved) - unit**2 * l1, 0)).clip(low, high)
    assert abs(moved - theta).max() < 1e-10 * max(abs(theta).max(), 1), "the reference failed"
    theta = theta.reshape(n + 1, k)
    slopes = theta[1:] / sd[:, None]
    first = theta[0] + level - mean @ slopes
    if k > 1:
        return np.r_[[first - first.mean()], slopes]
    return np.r_[first, slopes[:, 0]]


def error(theta, truth, X):
    """The largest standardized error in a slope, over the largest standardized slope."""
    gap, truth = (abs(np.asarray(a)[1:].T * X.std(0)) for a in (theta - truth, truth))
    return gap.max() / truth.max()
