"""The optimality conditions and the exact Newton step, in NumPy that shares no code with jaxreg."""

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax


def _derivatives(family, eta, y):
    """Each row's gradient (m, k) and Hessian (m, k, k) in eta."""
    if family == "multinomial":
        p = softmax(eta, 1)
        eye = np.eye(eta.shape[1])
        return p - eye[y.astype(int)], p[:, :, None] * (eye - p[:, None])
    mean = {"gaussian": eta, "binomial": expit(eta), "poisson": np.exp(eta.clip(max=700))}[family]
    curvature = {"gaussian": 1 + 0 * eta, "binomial": mean * expit(-eta), "poisson": mean}[family]
    return mean - y[:, None], curvature[..., None]


def newton_error(X, y, theta, lam, family="gaussian", ratio=0.0, factor=1.0, weights=None):
    """The exact Newton step on the support, over the largest standardized slope.

    It also asserts that no coefficient of 0 wants to enter.
    """
    X = X.toarray() if sparse.issparse(X) else X
    w = np.ones(len(X)) if weights is None else weights
    theta, sd = theta.reshape(len(theta), -1), np.append(1, X.std(0))
    sd[sd == 0] = 1
    Z = np.c_[np.ones(len(X)), X - X.mean(0)] / sd
    slope, curvature = _derivatives(family, theta[0] + X @ theta[1:], y)
    price = np.append(0, lam * factor * np.ones(X.shape[1]))[:, None] + 0 * theta
    gradient = Z.T @ (w[:, None] * slope) + price * (1 - ratio) * theta / sd[:, None]
    kink, free = price * ratio / sd[:, None], (theta != 0) | (price * ratio == 0)
    assert (abs(gradient) <= kink * (1 + 1e-4) + 1e-9 * abs(gradient).max())[~free].all()
    column, output = np.nonzero(free)
    weighted = Z[:, column, None] * w[:, None, None] * curvature[:, output]
    hessian = np.stack([weighted[:, :, k].T @ Z[:, j] for j, k in zip(column, output, strict=True)])
    hessian += np.diag((price * (1 - ratio) / sd[:, None] ** 2)[free])
    scale = hessian.diagonal() ** -0.5
    rhs = (gradient + kink * np.sign(theta))[free] * scale
    step = scale * np.linalg.lstsq(hessian * scale * scale[:, None], rhs, 1e-12)[0]
    return abs(step[column > 0]).max(initial=0) / max(abs(theta * sd[:, None])[1:].max(), 1e-3)
