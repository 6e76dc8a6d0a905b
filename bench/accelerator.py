"""The GPU table: sizes that fill the card, against its roofline, scikit-learn and PyTorch."""

import time
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import contenders
from bench.race import ACCURACY
from bench.report import best_time, duration, markdown
from bench.workloads import STANDARD
from jaxreg.linalg.products import matmul

_LANES = 100


def _warm(function: Any, *args: Any) -> float:
    jax.block_until_ready(function(*args))
    return best_time(lambda: jax.block_until_ready(function(*args)))


def _row(name: str, X: Any, seconds: float, transfer: float, compared: str) -> tuple[str, ...]:
    size = f"{X.shape[0]:,} x {X.shape[1]:,}"
    return name, size, X.dtype.name, duration(seconds), duration(transfer), compared


def _kernels(dtype: Any, m: int, n: int) -> list[tuple[str, ...]]:
    """A Gram matrix and a batched gradient through the public calls, with X on the device."""
    X = jax.random.normal(jax.random.key(0), (m, n), dtype)
    y, square = (X[:, 0] > 0).astype(dtype), jnp.ones((8 * n, 8 * n), dtype)
    rate = 2 * len(square) ** 3 / _warm(jax.jit(matmul), square, square)
    bandwidth = X.nbytes / _warm(jax.jit(jnp.sum), X)
    transfer = 8 * _warm(jax.device_put, np.array(X[: m // 8]))
    gradient = partial(jaxreg.gradient, lam=1.0, family="binomial")
    gradients, thetas = (
        jax.jit(jax.vmap(gradient, (0, None, None))),
        jnp.zeros((_LANES, n + 1), dtype),
    )
    rows = []
    for name, operations, seconds in (
        ("Gram and solve", 2 * m * n * n, _warm(jaxreg.solve, X, y, 1.0)),
        (f"{_LANES} gradients", 4 * m * n * _LANES, _warm(gradients, thetas, X, y)),
    ):
        roofline = max(operations / rate, X.nbytes / bandwidth)
        compared = f"{seconds / roofline:.2g}x the roofline of {duration(roofline)} (goal 2x)"
        rows.append(_row(name, X, seconds, transfer, compared))
    return rows


def _torch_path(X: Any, y: Any, lams: Any, steps: int) -> Any:
    """L2 logistic for all lams at once: L-BFGS in a basis that whitens each lam's Hessian."""
    import torch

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


@jax.jit
def _costs(theta: Any, X: Any, y: Any, lams: Any) -> Any:
    return jax.lax.map(lambda a: jaxreg.cost(a[0], X, y, a[1], family="binomial"), (theta, lams))


def _logistic_path(m: int, n: int) -> list[tuple[str, ...]]:
    work = replace(STANDARD[0], m=m, n=n)
    X, y, lams = work.data()
    held = jax.device_put((X, y))
    best = _costs(jaxreg.sweep(*held, lams, family="binomial", tol=1e-9).theta, *held, lams)

    def accurate(theta: Any, at: slice = slice(None)) -> bool:
        costs = _costs(jnp.asarray(theta, float), *held, lams[at])
        return bool((costs / best[at] - 1).max() <= ACCURACY)

    def loosest(run: Any, settings: Any, at: slice = slice(None)) -> float | str:
        for setting in settings:
            started = time.perf_counter()
            theta, seconds = run(setting), time.perf_counter() - started
            if accurate(theta, at):
                return seconds
        return "inaccurate"

    def scikit_learn(at: slice) -> Any:
        def run(tol: float) -> np.ndarray:
            return contenders.scikit_learn(work, X, y, lams[at], tol)[:, 1:]

        return loosest(run, (1e-3, 1e-4, 1e-6), at)

    host: float | str = "absent"
    if find_spec("sklearn"):  # to end in minutes: one cold fit, and 9 of the 99 warm starts
        one, ten = scikit_learn(slice(45, 46)), scikit_learn(slice(45, 55))
        host = "inaccurate" if "inaccurate" in (one, ten) else one + 11 * max(ten - one, 0)
    rows = []
    for dtype in (np.float32, np.float64):
        given = X.astype(dtype), y.astype(dtype), lams.astype(dtype)
        transfer, placed = _warm(jax.device_put, given), jax.device_put(given)
        sweep = partial(jaxreg.sweep, *placed, family="binomial")
        seconds = _warm(sweep)
        peers = {"scikit-learn, extrapolated (goal 20x)": host, "PyTorch": "absent"}
        if find_spec("torch"):
            import torch

            device = "cpu" if jax.default_backend() == "cpu" else "cuda"
            run = partial(_torch_path, *(torch.as_tensor(a, device=device) for a in given))
            run(2)
            peers["PyTorch"] = loosest(run, (6, 8, 10, 13, 16, 20, 30, 50, 100))
        ratios = {k: t if isinstance(t, str) else f"{t / seconds:.3g}x" for k, t in peers.items()}
        compared = "; ".join(f"{name}: {ratio}" for name, ratio in ratios.items())
        compared = compared if accurate(sweep().theta) else "jaxreg is inaccurate"
        rows.append(_row(work.name, given[0], seconds, transfer, compared))
    return rows


def table() -> str:
    """X takes a seventh of the card, which leaves room for its copies. A CPU gets small sizes."""
    room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
    n, size = (1000, room // 7) if room else (100, 2**24)
    rows: list[tuple[str, ...]] = [("Work", "Size", "dtype", "jaxreg", "Transfer", "Compared")]
    with jax.enable_x64(True):
        for dtype in (np.float32, np.float64):
            rows += _kernels(dtype, size // (n * np.dtype(dtype).itemsize), n)
        rows += _logistic_path(min(size // (8 * n), 2_000_000), n // 2)
    return markdown(rows)
