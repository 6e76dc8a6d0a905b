"""`python -m bench.inside_jit`: a research step through jaxreg and by hand, in float32."""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import by_hand, report, tables
from bench.brief import usually
from bench.pure import warm_times
from bench.race import ACCURACY

HEAD = ("Row", "Step", "By hand", "Ratio", "Goal", "Compile", "By hand", "Ratio", "Goal", "Gap")
# A goal is for the peer's time over jaxreg's, so a step may take 1.5 times as long as by hand.
_STEP_GOAL = 1 / 1.5
_LASSO_STEP_GOAL = 1 / 2
_ADD_GOAL = 1 / 1.3
_COMPILE_GOAL = 1 / 3
_NEWTON_STEPS = 10
_FISTA_STEPS = np.geomspace(10, 10_000, 40).astype(int).tolist()  # Each is a fifth above the last.
_SWEPT_LAMS = 100


class Race(NamedTuple):
    ours: Callable
    theirs: Callable
    data: tuple[np.ndarray, ...]
    goal: float = _STEP_GOAL
    compared: Callable[[np.ndarray], np.ndarray] = np.asarray  # what must agree in two answers


def _woodbury(X, Y):
    Z = X - X.mean(0)
    slopes = Z.T @ jnp.linalg.solve(Z @ Z.T + jnp.eye(len(X)), Y - Y.mean(0))
    return jnp.vstack([Y.mean(0) - X.mean(0) @ slopes, slopes])


def _softmax_in_the_span(X, Y):
    """Newton's method on the kernel's Cholesky factor, differentiated by `custom_root`."""
    root = jnp.linalg.cholesky(X @ X.T)

    def cost(theta):
        losses = Y * jax.nn.log_softmax(theta[0] + root @ theta[1:])
        return ((theta[1:] ** 2).sum() + theta[0].sum() ** 2) / 2 - losses.sum()

    def solve_linear(function, b):
        return jnp.linalg.solve(jax.jacfwd(function)(b).reshape(b.size, -1), b.ravel()).reshape(
            b.shape
        )

    def newton(gradient, start):
        def step(_, theta):
            slope, linear = jax.linearize(gradient, theta)
            return theta - solve_linear(linear, slope)

        return jax.lax.fori_loop(0, _NEWTON_STEPS, step, start)

    theta = jax.lax.custom_root(
        jax.grad(cost), jnp.zeros((len(X) + 1, Y.shape[1])), newton, solve_linear
    )
    slopes = X.T @ jax.scipy.linalg.solve_triangular(root, theta[1:], lower=True, trans=1)
    return jnp.vstack([theta[0], slopes])


def few_shot(family: str):
    """The gradient of a query loss in the support rows of 16 tasks."""
    rng, Y = np.random.default_rng(0), np.eye(5, dtype="f4")[np.arange(25) % 5]
    X, queries = (np.float32(rng.normal(0.5, 1, (16, m, 512)).clip(0)) for m in (25, 75))

    def step(head, X, queries):
        def loss(X):
            theta = jax.vmap(head, (0, None))(X, Y)
            return ((theta[:, :1] + queries @ theta[:, 1:]) ** 2).mean()

        return jax.grad(loss)(X)

    def ours(X, Y):
        return jaxreg.solve(X, Y, 1.0, family=family).theta

    theirs = _woodbury if family == "gaussian" else _softmax_in_the_span
    return Race(partial(step, ours), partial(step, theirs), (X, queries))


def own_factors():
    """500 targets, each with its own L2 factors."""
    rng = np.random.default_rng(0)
    X, Y, factors = (
        rng.normal(size=(1200, 300)),
        rng.normal(size=(500, 1200)),
        rng.normal(5, 2, (500, 300)),
    )

    def ours(X, Y, factors):
        return jax.vmap(
            lambda y, own: jaxreg.solve(X, y, 1.0, penalty=jaxreg.L2(factor=own)).theta[1:]
        )(Y, factors)

    def theirs(X, Y, factors):
        Z = X - X.mean(0)
        gram = Z.T @ Z

        def one(target):
            return jax.scipy.linalg.cho_solve(
                jax.scipy.linalg.cho_factor(gram + jnp.diag(target[1])), target[0]
            )

        return jax.lax.map(one, (Y @ Z, factors))

    return Race(ours, theirs, jax.tree.map(np.float32, (X, Y, np.exp(factors))))


def _held_out_gradient(m: int, cv, plain_score):
    """The gradient of a ridge's held-out squared error in the logs of 100 factors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 100))
    y = X[:, :10].sum(1) + 3 * rng.normal(size=m)

    def ours(logs, X, y):
        return jaxreg.cross_validate(X, y, jnp.exp(logs)[None], cv=cv, penalty="banded").mean[0]

    def theirs(logs, X, y):
        return plain_score(jnp.c_[jnp.ones(m), X], y, jnp.diag(jnp.r_[0, jnp.exp(logs)]))

    data = jax.tree.map(np.float32, (np.full(100, 3), X, y))
    return Race(jax.grad(ours), jax.grad(theirs), data)


def fold_gradient():
    held_out = np.arange(2000) % 5 == np.arange(5)[:, None]

    def score(X, y, ridge):
        def fold(held):
            train = X.T * ~held
            return (held * (X @ jnp.linalg.solve(train @ X + ridge, train @ y) - y) ** 2).sum()

        return jax.lax.map(fold, held_out).sum() / len(y)

    return _held_out_gradient(2000, held_out, score)


def loo_gradient():
    def score(X, y, ridge):
        pull = jnp.linalg.solve(X.T @ X + ridge, X.T)
        return (((X @ (pull @ y) - y) / (1 - (X * pull.T).sum(1))) ** 2).mean()

    return _held_out_gradient(500, "loo", score)


def _swept_table() -> tuple[np.ndarray, np.ndarray]:
    """With standardized columns, which the peers need. A brief run takes a table at hand."""
    X, y, _ = tables.load(usually("ames", brief="diabetes"))
    return np.float32((X - X.mean(0)) / X.std(0)), np.float32(y - y.mean())


def _fitted(X: np.ndarray, thetas: np.ndarray) -> np.ndarray:
    """In float64. These are unique even where collinear columns leave a lasso's theta open."""
    thetas = np.asarray(thetas, float)
    return thetas[:, :1] + thetas[:, 1:] @ X.T


def ridge_sweep():
    X, y = _swept_table()
    lams = np.geomspace(1e4, 1, _SWEPT_LAMS, dtype="float32")

    def ours(X, y, lams):
        return jaxreg.sweep(X, y, lams).theta

    return Race(ours, by_hand.ridge_sweep, (X, y, lams), compared=partial(_fitted, X))


def lasso_sweep():
    """Down to a hundredth of lam_max. FISTA takes the fewest steps that match jaxreg's costs."""
    X, y = _swept_table()
    lams = np.float32(abs(y @ X).max() * np.geomspace(1, 0.01, _SWEPT_LAMS))

    def ours(X, y, lams):
        return jaxreg.sweep(X, y, lams, penalty="l1").theta

    def costs(thetas):
        thetas = np.asarray(thetas, float)
        return ((_fitted(X, thetas) - y) ** 2).sum(1) / 2 + lams * abs(thetas[:, 1:]).sum(1)

    best = costs(jaxreg.fit_path(X, y, lams, penalty="l1", device="host").theta)
    allowed = max((costs(ours(X, y, lams)) / best - 1).max(), ACCURACY)
    fista = jax.jit(by_hand.lasso_sweep)
    for steps in _FISTA_STEPS:
        if (costs(fista(X, y, lams, steps)) / best - 1).max() <= allowed:
            theirs = partial(by_hand.lasso_sweep, steps=steps)
            return Race(ours, theirs, (X, y, lams), _LASSO_STEP_GOAL, partial(_fitted, X))
    raise ArithmeticError(f"FISTA's costs do not come within {allowed:.0e} of the least.")


def _embeddings(*rows: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    X = rng.standard_normal((*rows, usually(512, brief=32)), "float32")
    return X, X[..., :10].sum(-1) + rng.standard_normal(rows, "float32")


def running_sums():
    """One `Moments.add` of 4,096 x 512, against the two bare products."""
    X, y = _embeddings(4096)
    sums = jaxreg.Moments.empty(X.shape[1])

    def ours(sums, X, y):
        return sums.add(X, y)

    def theirs(_, X, y):
        return X.T @ X, X.T @ y

    def products(answer):
        if not isinstance(answer, jaxreg.Moments):
            return np.c_[answer]
        weight, x, y, xx, xy, _ = answer.latest
        pivots = np.r_[x.pivot, y.pivot]
        totals = np.r_[x.total, y.total] + weight.value * pivots
        return np.c_[xx.value, xy.value] + np.outer(x.pivot, totals) + np.outer(x.total, pivots)

    return Race(ours, theirs, (sums, X, y), _ADD_GOAL, products)


def online_probe():
    """20 steps that each add 1,024 x 512 with decay, solve a ridge, and predict the next batch."""
    X, y = _embeddings(20, 1024)
    n, lam, decay = X.shape[-1], 10.0, 0.9

    def ours(X, y):
        def step(sums, batch):
            rows, targets, following = batch
            sums = sums.add(rows, targets, decay=decay)
            return sums, sums.solve(lam).predict(following)

        return jax.lax.scan(step, jaxreg.Moments.empty(n), (X, y, jnp.roll(X, -1, 0)))[1]

    def theirs(X, y):
        def step(sums, batch):
            rows, targets, following = batch
            rows = jnp.pad(rows, ((0, 0), (1, 0)), constant_values=1)
            gram = decay * sums[0] + rows.T @ rows
            moment = decay * sums[1] + targets @ rows
            factor = jax.scipy.linalg.cho_factor(gram + jnp.diag(lam * (jnp.arange(n + 1) > 0)))
            theta = jax.scipy.linalg.cho_solve(factor, moment)
            return (gram, moment), theta[0] + following @ theta[1:]

        start = jnp.zeros((n + 1, n + 1)), jnp.zeros(n + 1)
        return jax.lax.scan(step, start, (X, y, jnp.roll(X, -1, 0)))[1]

    return Race(ours, theirs, (X, y))


ROWS = {
    "few-shot-ridge": partial(few_shot, "gaussian"),
    "few-shot-classes": partial(few_shot, "multinomial"),
    "own-factors": own_factors,
    "fold-gradient": fold_gradient,
    "loo-gradient": loo_gradient,
    "ridge-sweep": ridge_sweep,
    "lasso-sweep": lasso_sweep,
    "running-sums": running_sums,
    "online-probe": online_probe,
}


def _compiled(function, data):
    jax.clear_caches()
    started = time.perf_counter()
    program = jax.jit(function).lower(*data).compile()
    return time.perf_counter() - started, partial(program, *data)


def race(name: str) -> list[str]:
    try:
        row = ROWS[name]()
    except FileNotFoundError:
        return [name, "absent", *[""] * (len(HEAD) - 2)]
    functions = row.ours, by_hand.at_full_precision(row.theirs)
    data = jax.device_put(row.data)
    compiling, calls = zip(*(_compiled(f, data) for f in functions), strict=True)
    ours, theirs = (row.compared(call()) for call in calls)
    cells = [name]
    for (own, other), goal in ((warm_times(*calls), row.goal), (compiling, _COMPILE_GOAL)):
        cells += [*map(report.duration, (own, other)), report.ratio_text(other / own)]
        cells.append(report.goal_text(goal, other / own))
    return [*cells, f"{np.linalg.norm(ours - theirs) / np.linalg.norm(theirs):.0e}"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.inside_jit", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(ROWS)}")
    names = parser.parse_args().names or ROWS
    if unknown := set(names) - set(ROWS):
        parser.error(f"unknown names {sorted(unknown)}; there are {', '.join(ROWS)}")
    jax.config.update("jax_enable_compilation_cache", False)
    jax.jit(jnp.linalg.cholesky)(np.eye(2))  # JAX's first program takes longer, whoever asks
    print(f"{report.machine()}\n\n{report.markdown([HEAD])}", flush=True)
    for name in names:
        print(report.line(race(name)), flush=True)


if __name__ == "__main__":
    main()
