"""`python -m bench.pure`: the pure functions against what a careful user would write instead.

They are timed warm, since their users compile once and call often. Compiling has its own rows.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import jax
import numpy as np

import jaxreg
from bench import by_hand, report, tables
from bench.brief import usually
from bench.race import ACCURACY
from bench.workloads import Workload

HEAD = ("Row", "Size", "jaxreg", "Fastest peer", "Ratio", "Goal")
_LBFGS_STEPS = (4, 5, 6, 7, 8, 10, 12, 14, 17, 20, 25, 30, 50, 100)


class Row(NamedTuple):
    name: str
    size: tuple[int, ...]
    seconds: float
    peer: str
    peer_seconds: float  # NaN if `peer` says why there is no time
    goal: float  # for the peer's time over jaxreg's

    def __str__(self) -> str:
        ratio = self.peer_seconds / self.seconds
        timed = f"{self.peer} {report.duration(self.peer_seconds)}" if ratio > 0 else self.peer
        size = " x ".join(f"{side:,}" for side in self.size)
        cells = report.duration(self.seconds), timed, report.ratio_text(ratio)
        return report.line([self.name, size, *cells, report.goal_text(self.goal, ratio)])


def warm_times(*calls: Callable[[], object], rounds: int = 5) -> list[float]:
    """The best of some runs after the first. They take turns, as the machine's speed drifts."""
    times = np.empty((usually(1 + rounds, brief=1), len(calls)))
    for at in np.ndindex(times.shape):
        started = time.perf_counter()
        jax.block_until_ready(calls[at[1]]())
        times[at] = time.perf_counter() - started
    return times[-rounds:].min(0).tolist()


def descent_row(name: str, X, y, lams, family: str, steps: int, rounds: int = 5) -> Row:
    """Against NumPy on its own arrays, and else plain JAX. Both must give the same iterates."""
    run = partial(jaxreg.gradient_descent, learning_rate=by_hand.RATE, steps=steps, family=family)
    ours = partial(jax.jit(jax.vmap(run, (None, None, 0))), X, y, lams)
    if isinstance(X, np.ndarray):
        peer, descent, goal = "NumPy", by_hand.numpy_descent, 1.5
    else:
        peer, descent, goal = "plain JAX", by_hand.jax_descent, 1
    theirs = partial(descent, X, y, lams, family, steps)
    rounding = np.finfo(X.dtype).eps ** 0.5
    for found, expected in zip(ours()[:2], theirs(), strict=True):
        np.testing.assert_allclose(found, expected, rtol=rounding, atol=rounding)
    seconds, peer_seconds = warm_times(ours, theirs, rounds=rounds)
    return Row(name, X.shape, seconds, peer, peer_seconds, goal)


def _standardized(names: tuple[str, ...]) -> Iterator[tuple[str, np.ndarray, np.ndarray, str]]:
    """The real tables that are present, with their names and families."""
    for name in usually(names, brief=names[:1]):
        try:
            X, y, family = tables.load(name)
        except FileNotFoundError as error:
            print(f"{name} is absent: {error}")
            continue
        y = y - y.mean() if family == "gaussian" else y
        yield name, (X - X.mean(0)) / X.std(0), y, family


def _descent() -> Iterator[Row]:
    lams = np.geomspace(1e3, 1e-2, usually(100, brief=4))
    for name, X, y, family in _standardized(("breast-cancer", "adult", "diabetes", "ames")):
        steps = 100 if family == "binomial" else 1000
        for dtype in usually(("float64", "float32"), brief=("float64",)):
            data = (part.astype(dtype) for part in (X, y, lams))
            yield descent_row(f"descent, {name}, {dtype}", *data, family, steps)
    for family, steps in (("gaussian", 1000), ("binomial", 100)):
        grid = (1e3, 1e-2, usually(256, brief=4))
        data = Workload("", 5000, 100, 1, (), family=family, grid=grid).data()
        yield descent_row(f"descent, synthetic {family}, float64", *data, family, steps)


def _many_lams() -> Iterator[Row]:
    """`sweep` against a `vmap` of Newton's descent. Both reach the optimum at each lam."""
    lams = np.geomspace(1e3, 1, usually(100, brief=4)).astype("float32")
    for name, X, y, family in _standardized(("breast-cancer", "adult", "ames")):
        data = jax.device_put((X.astype("float32"), y.astype("float32"), lams))
        descent = partial(jaxreg.gradient_descent, family=family)
        swept = partial(jax.jit(partial(jaxreg.sweep, family=family)), *data)
        mapped = partial(jax.jit(jax.vmap(descent, (None, None, 0))), *data)
        assert not swept().status.any() and not mapped().status.any()
        seconds, mapped_seconds = warm_times(swept, mapped, rounds=2)
        yield Row(f"sweep, {name}, float32", X.shape, seconds, "vmap", mapped_seconds, goal=1)


def judge(X, y, lams, penalty: str = "l2") -> Callable[[object], bool]:
    """Whether logistic fits cost no more than a tight one, at every lam."""
    options = {"family": "binomial", "penalty": penalty}

    @jax.jit
    def costs(thetas, X, y, lams):
        return jax.lax.map(lambda a: jaxreg.cost(a[0], X, y, a[1], **options), (thetas, lams))

    best = costs(jaxreg.sweep(X, y, lams, tol=1e-9, **options).theta, X, y, lams)
    return lambda thetas: bool(
        (costs(np.asarray(thetas, float), X, y, lams) / best - 1).max() <= ACCURACY
    )


def torch_row(name: str, X, y, lams, accurate: Callable[[object], bool]) -> Row:
    """PyTorch takes the fewest steps of L-BFGS that are accurate."""
    ours = partial(jaxreg.sweep, *jax.device_put((X, y, lams)), family="binomial")
    peer = "PyTorch is absent" if accurate(ours().theta) else "jaxreg is inaccurate"
    if find_spec("torch") and "absent" in peer:
        import torch

        device, peer = "cpu" if jax.default_backend() == "cpu" else "cuda", "PyTorch is inaccurate"
        run = partial(
            by_hand.torch_path, *(torch.as_tensor(a, device=device) for a in (X, y, lams))
        )
        for steps in _LBFGS_STEPS:
            if accurate(run(steps)):
                seconds, theirs = warm_times(ours, partial(run, steps))
                return Row(name, X.shape, seconds, "PyTorch", theirs, goal=1)
    return Row(name, X.shape, *warm_times(ours), peer, np.nan, goal=1)


def _sweep() -> Iterator[Row]:
    rows = usually(20_971, brief=2000)
    data = Workload("", rows, 50, 1, (), family="binomial", grid=(1e4, 1e-2, 100), rho=0.8).data()
    yield torch_row("sweep-torch", *data, judge(*data))


def _wide() -> Iterator[Row]:
    """One L1 logistic fit under jit, from a cold start."""
    from sklearn.linear_model import LogisticRegression

    work = Workload("", 63, 2308, 1, (), family="binomial", penalty="l1", grid=(0.05, 0.05, 1))
    X, y, lams = work.data()
    ours = partial(jax.jit(partial(jaxreg.solve, family="binomial", penalty="l1")), X, y, lams[0])
    peer = LogisticRegression(l1_ratio=1, C=1 / lams[0], solver="liblinear")
    assert judge(X, y, lams, "l1")(ours().theta[None]) and ours().converged
    seconds, theirs = warm_times(ours, partial(peer.fit, X, y), rounds=20)
    yield Row("wide-l1", X.shape, seconds, "liblinear, at its default tol,", theirs, goal=0.2)


def _compile_time(solver: Callable, gradient: bool, X, y, lams) -> None:
    jax.clear_caches()
    function = jax.grad(lambda *a: (solver(*a) ** 2).sum(), 2) if gradient else solver
    jax.jit(function).lower(X, y, lams).compile()


def _compiling() -> Iterator[Row]:
    """Trace and compile, with X, y and lam as arguments."""
    X, y, lams = Workload("", 2000, 20, 1, (), family="binomial", grid=(10, 0.1, 100)).data()
    models = {"ridge": ("gaussian", "l2"), "l2": ("binomial", "l2"), "l1": ("binomial", "l1")}
    cases = list(product(models.items(), ("solve", "sweep"), (False, True)))
    for (model, (family, penalty)), name, gradient in usually(cases, brief=[cases[0], cases[-1]]):
        options, function = {"family": family, "penalty": penalty}, getattr(jaxreg, name)
        plain = partial(by_hand.newton, **options)
        solvers = (
            lambda *a, function=function, options=options: function(*a, **options).theta,
            plain if name == "solve" else jax.vmap(plain, (None, None, 0)),
        )
        given = X, y, lams[0] if name == "solve" else lams
        calls = (partial(_compile_time, solver, gradient, *given) for solver in solvers)
        seconds, theirs = warm_times(*calls, rounds=1)
        title = f"compile {model} {name}" + ", grad" * gradient
        yield Row(title, X.shape, seconds, "plain Newton", theirs, goal=1 / 3)


_GROUPS = {
    "descent": _descent,
    "lams": _many_lams,
    "sweep": _sweep,
    "wide": _wide,
    "compile": _compiling,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.pure", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(_GROUPS)}")
    names = parser.parse_args().names or _GROUPS
    if unknown := set(names) - set(_GROUPS):
        parser.error(f"unknown names {sorted(unknown)}; there are {', '.join(_GROUPS)}")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_enable_compilation_cache", False)
    print(f"{report.machine()}\n\n{report.markdown([HEAD])}", flush=True)
    for name in names:
        for row in _GROUPS[name]():
            print(row, flush=True)


if __name__ == "__main__":
    main()
