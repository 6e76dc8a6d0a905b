"""What a careful user would write in place of the pure functions, in NumPy, JAX or PyTorch."""

from functools import partial, wraps

import jax
import jax.numpy as jnp
import numpy as np

RATE = 0.05  # stable on each table that is raced, once its columns are standardized


def at_full_precision(function):
    """A card would round a peer's float32 products to TF32, which jaxreg never allows its own."""

    @wraps(function)
    def precise(*args, **options):
        with jax.default_matmul_precision("highest"):
            return function(*args, **options)

    return precise


def numpy_descent(X, y, lams, family, steps):
    """theta and the history of J for all lams at once. Least squares works on X'X."""
    m, X1 = len(y), np.c_[np.ones(len(y), X.dtype), X]
    moment, ridge = y @ X1 / m, np.outer(lams / m, np.arange(X1.shape[1]) > 0)
    theta, history = np.zeros_like(ridge), np.empty((steps + 1, len(lams)), X.dtype)
    gram, null, total = X1.T @ X1 / m, y @ y / m / 2, X1.mean(0)
    odds, logs = np.empty((2, len(lams), m if family == "binomial" else 0), X.dtype)
    for step, costs in enumerate(history):
        pull = ridge * theta
        if family == "gaussian":
            gradient = theta @ gram
            gradient += pull
            costs[:] = np.einsum("ij,ij->i", theta, gradient) / 2 + null
        else:  # one exponential serves the loss and its gradient
            np.exp(np.matmul(theta, X1.T, out=odds), out=odds)
            odds += 1
            costs[:] = np.log(odds, out=logs).mean(1) + np.einsum("ij,ij->i", theta, pull) / 2
            gradient = total - np.reciprocal(odds, out=odds) @ X1 / m + pull
        costs -= theta @ moment
        gradient -= moment
        theta -= RATE * (step < steps) * gradient
    return theta, history[1:].T


def _cost(theta, X, y, lam, family):
    eta = theta[0] + X @ theta[1:]
    loss = (eta - y) ** 2 / 2 if family == "gaussian" else jax.nn.softplus(eta) - y * eta
    return (loss.sum() + lam / 2 * theta[1:] @ theta[1:]) / len(y)


@partial(jax.jit, static_argnames=("family", "steps"))
@at_full_precision
def jax_descent(X, y, lams, family, steps):
    """The same by `vmap` of `jax.grad`. Least squares works on X'X."""
    X1 = jnp.c_[jnp.ones(len(y), X.dtype), X]
    gram, moment, null = X1.T @ X1 / len(y), y @ X1 / len(y), y @ y / len(y) / 2

    def from_gram(theta, lam):
        product = theta @ gram + lam / len(y) * theta.at[0].set(0)
        return theta @ (product / 2 - moment) + null, product - moment

    def run(lam):
        def step(theta, _):
            value, gradient = evaluate(theta)
            return theta - RATE * gradient, value

        evaluate = jax.value_and_grad(partial(_cost, X=X, y=y, lam=lam, family=family))
        evaluate = partial(from_gram, lam=lam) if family == "gaussian" else evaluate
        theta, before = jax.lax.scan(step, jnp.zeros_like(moment), length=steps)
        return theta, jnp.append(before[1:], evaluate(theta)[0])

    return jax.vmap(run)(lams)


def _shrunk(value, by):
    return value - value.clip(-by, by)


def _proximal_step(theta, gradient, hessian, l1):
    """The minimum of the quadratic model plus the L1 term, by coordinate descent."""

    def update(j, x):
        slope = gradient[j] + hessian[j] @ (x - theta)
        return x.at[j].set(_shrunk(x[j] - slope / hessian[j, j], l1[j] / hessian[j, j]))

    def sweep(_, x):
        return jax.lax.fori_loop(0, len(x), update, x)

    return jax.lax.fori_loop(0, 100, sweep, theta) - theta


@at_full_precision
def newton(X, y, lam, family, penalty):
    """Newton's method, differentiable by `custom_root`. It has no scaling, safeguard or status."""
    gradient = jax.grad(partial(_cost, X=X, y=y, lam=lam * (penalty == "l2"), family=family))
    l1 = lam / len(y) * (jnp.arange(X.shape[1] + 1) > 0)

    def conditions(theta):
        return gradient(theta) if penalty == "l2" else theta - _shrunk(theta - gradient(theta), l1)

    def iterate(state):
        theta, _, count = state
        slope, hessian = gradient(theta), jax.jacfwd(gradient)(theta)
        if penalty == "l2":
            step = -jnp.linalg.solve(hessian, slope)
        else:
            step = _proximal_step(theta, slope, hessian, l1)
        return theta + step, abs(step).max(), count + 1

    def solve(_, theta):
        start = theta, jnp.inf, 0
        return jax.lax.while_loop(lambda s: (s[1] > 1e-8) & (s[2] < 50), iterate, start)[0]

    def solve_linear(function, b):
        return jnp.linalg.solve(jax.jacfwd(function)(b), b)

    return jax.lax.custom_root(conditions, jnp.zeros_like(l1), solve, solve_linear)


def _centred_moments(X, y):
    Z = X - X.mean(0)
    return Z.T @ Z, (y - y.mean()) @ Z


def _with_intercepts(slopes, X, y):
    return jnp.c_[y.mean() - slopes @ X.mean(0), slopes]


@at_full_precision
def ridge_sweep(X, y, lams):
    """One eigendecomposition serves all lams."""
    gram, moment = _centred_moments(X, y)
    spectrum, basis = jnp.linalg.eigh(gram)
    return _with_intercepts((moment @ basis / (spectrum + lams[:, None])) @ basis.T, X, y)


@at_full_precision
def lasso_sweep(X, y, lams, steps):
    """FISTA on X'X for all lams at once, with the restarts of O'Donoghue and Candes (2015)."""
    gram, moment = _centred_moments(X, y)
    rate = 1 / jnp.linalg.eigvalsh(gram)[-1]

    def step(_, state):
        slopes, ahead, age = state
        new = _shrunk(ahead - rate * (ahead @ gram - moment), rate * lams[:, None])
        uphill = ((ahead - new) * (new - slopes)).sum(1, keepdims=True) > 0
        age = jnp.where(uphill, 0, age + 1)
        return new, new + age / (age + 3) * (new - slopes), age

    zero = jnp.zeros((len(lams), len(gram)), X.dtype)
    slopes, _, _ = jax.lax.fori_loop(0, steps, step, (zero, zero, zero[:, :1]))
    return _with_intercepts(slopes, X, y)


def torch_path(X, y, lams, steps):
    """L2 logistic for all lams at once: L-BFGS in a basis that whitens each lam's Hessian."""
    import torch

    torch.set_float32_matmul_precision("highest")  # Some builds for a card default to TF32.
    X1 = torch.cat([torch.ones_like(X[:, :1]), X], 1)
    mask = (torch.arange(X1.shape[1], device=X.device) > 0).to(X.dtype)
    spectrum, basis = torch.linalg.eigh(X1.T @ X1 / 6)
    scale = (spectrum[:, None] + lams) ** -0.5
    u = torch.zeros_like(scale)
    optimizer = torch.optim.LBFGS([u], max_iter=steps, history_size=10, tolerance_change=0)

    def closure() -> float:
        theta = basis @ (scale * u)
        pull = X1.T @ (torch.sigmoid(X1 @ theta) - y[:, None]) + lams * mask[:, None] * theta
        u.grad = scale * (basis.T @ pull)
        return 0.0  # with no line search, the cost decides nothing

    optimizer.step(closure)
    return (basis @ (scale * u)).T.cpu().numpy()
