"""The optimality conditions of a standardized path, in NumPy and with no help from jaxreg."""

import numpy as np
from scipy import sparse
from scipy.special import expit, softmax

_MEANS = {
    "gaussian": lambda eta: eta,
    "binomial": expit,
    "poisson": np.exp,
    "multinomial": lambda eta: softmax(eta, axis=1),
}


def worst_breach(
    X: np.ndarray | sparse.csr_matrix,
    y: np.ndarray,
    family: str,
    penalty: str,
    lams: np.ndarray,
    thetas: np.ndarray,
) -> float:
    """The largest entry of the least subgradient at any lam, over the null model's largest.

    Gradients are taken in standardized columns. The null model's largest is the lasso's lam_max.
    """
    Y = np.eye(y.max() + 1)[y] if family == "multinomial" else y[:, None]
    mean = np.asarray(X.mean(0)).reshape(-1, 1)
    if sparse.issparse(X):
        sd = np.sqrt(np.asarray(X.power(2).mean(0)).reshape(-1, 1) - mean**2)
    else:
        sd = X.std(0)[:, None]

    def gradient(errors: np.ndarray) -> np.ndarray:
        return (X.T @ errors - mean * errors.sum(0)) / sd

    breaches = []
    for lam, theta in zip(lams, thetas.reshape(len(lams), len(sd) + 1, -1), strict=True):
        errors = _MEANS[family](X @ theta[1:] + theta[0]) - Y
        pull, slopes = gradient(errors), theta[1:] * sd
        if penalty == "l2":
            left = pull + lam * slopes
        else:
            left = pull + np.where(slopes == 0, np.clip(-pull, -lam, lam), lam * np.sign(slopes))
        breaches += [abs(left).max(), abs(errors.sum(0)).max()]
    return float(np.max(breaches) / abs(gradient(Y.mean(0) - Y)).max())
