"""`python -m bench.inside_jit`: a research step through jaxreg and by hand, in float32."""

import argparse
import time
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import report
from bench.pure import warm_times

HEAD = ("Row", "Step", "By hand", "Ratio", "Goal", "Compile", "By hand", "Ratio", "Goal", "Gap")
_STEP_GOAL, _COMPILE_GOAL = 1 / 2, 1 / 3
_NEWTON_STEPS = 10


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
    return partial(step, ours), partial(step, theirs), (X, queries)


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

    return ours, theirs, jax.tree.map(np.float32, (X, Y, np.exp(factors)))


def _held_out_gradient(m: int, cv, by_hand):
    """The gradient of a ridge's held-out squared error in the logs of 100 factors."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(m, 100))
    y = X[:, :10].sum(1) + 3 * rng.normal(size=m)

    def ours(logs, X, y):
        return jaxreg.cross_validate(X, y, jnp.exp(logs)[None], cv=cv, penalty="banded").mean[0]

    def theirs(logs, X, y):
        return by_hand(jnp.c_[jnp.ones(m), X], y, jnp.diag(jnp.r_[0, jnp.exp(logs)]))

    return jax.grad(ours), jax.grad(theirs), jax.tree.map(np.float32, (np.full(100, 3), X, y))


def fold_gradient():
    held_out = np.arange(2000) % 5 == np.arange(5)[:, None]

    def by_hand(X, y, ridge):
        def fold(held):
            train = X.T * ~held
            return (held * (X @ jnp.linalg.solve(train @ X + ridge, train @ y) - y) ** 2).sum()

        return jax.lax.map(fold, held_out).sum() / len(y)

    return _held_out_gradient(2000, held_out, by_hand)


def loo_gradient():
    def by_hand(X, y, ridge):
        pull = jnp.linalg.solve(X.T @ X + ridge, X.T)
        return (((X @ (pull @ y) - y) / (1 - (X * pull.T).sum(1))) ** 2).mean()

    return _held_out_gradient(500, "loo", by_hand)


ROWS = {
    "few-shot-ridge": partial(few_shot, "gaussian"),
    "few-shot-classes": partial(few_shot, "multinomial"),
    "own-factors": own_factors,
    "fold-gradient": fold_gradient,
    "loo-gradient": loo_gradient,
}


def _compiled(function, data):
    jax.clear_caches()
    started = time.perf_counter()
    program = jax.jit(function).lower(*data).compile()
    return time.perf_counter() - started, partial(program, *data)


def race(name: str) -> list[str]:
    *functions, data = ROWS[name]()
    compiling, calls = zip(*(_compiled(f, jax.device_put(data)) for f in functions), strict=True)
    ours, theirs = (np.asarray(call()) for call in calls)
    cells = [name]
    for (own, other), goal in ((warm_times(*calls), _STEP_GOAL), (compiling, _COMPILE_GOAL)):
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
