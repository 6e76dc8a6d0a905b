"""`python -m bench.gpu`: check a card in under 8 minutes, with the most telling rows first."""

import argparse
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import contenders, pure, report
from bench.pure import Row, warm_times
from bench.workloads import Workload
from jaxreg.linalg.products import matmul

# No group starts after this many seconds, so that the last one ends within 8 minutes.
_DEADLINE = 390
_LANES = 100
_CARD_ROWS, _REHEARSAL_ROWS = 500_000, 5000


class Sizes(NamedTuple):
    rows: int  # of the paths. They race the host, which sets the limit
    columns: int
    roofline: int  # bytes of X

    @classmethod
    def of_device(cls) -> "Sizes":
        room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
        if room is None:
            return cls(rows=_REHEARSAL_ROWS, columns=20, roofline=2**24)
        return cls(rows=_CARD_ROWS, columns=200, roofline=room // 7)  # leaves room for copies

    def logistic(self, penalty: str) -> Workload:
        grid = (1e4, 1e-2, 100) if penalty == "l2" else (1, 1e-2, 100)
        options = {"family": "binomial", "penalty": penalty, "grid": grid}
        return Workload("", self.rows, self.columns, 1, (), **options)


def _once(call) -> tuple[float, object]:
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - started, result


def _answers(sizes: Sizes) -> Iterator[str]:
    """The device's fits against the host's, which the tests hold to an independent solver."""
    for family, penalty, dtype in product(("gaussian", "binomial"), ("l2", "l1"), ("f4", "f8")):
        X, y, _ = Workload("", 2000, 20, 1, (), family=family).data()
        options, placed = {"family": family, "penalty": penalty}, jnp.asarray(X, dtype)
        truth = jaxreg.fit(X, y, 5.0, tol=1e-10, **options).theta
        found = (
            jaxreg.fit(placed, y, 5.0, dtype=dtype, **options).theta,
            jaxreg.solve(placed, y.astype(dtype), 5.0, **options).theta,
        )
        error = max(abs(np.asarray(theta) - truth).max() for theta in found) / abs(truth).max()
        name, allowed = f"answers: {family}, {penalty}, {placed.dtype}", {"f4": 1e-3, "f8": 1e-6}
        if not error <= allowed[dtype]:
            raise SystemExit(f"{name}: WRONG by {error:.1e}. No time is worth taking.")
        yield report.line([name, "2,000 x 20", f"error {error:.0e}", "", "", f"{allowed[dtype]:g}"])


def _descent(sizes: Sizes) -> Iterator[Row]:
    for family, steps in (("gaussian", 1000), ("binomial", 100)):
        work = replace(
            sizes.logistic("l2"), m=sizes.rows // 5, family=family, grid=(1e3, 1e-2, 256)
        )
        data = (jnp.asarray(a, "f4") for a in work.data())
        yield pure.descent_row(f"descent, {family}, float32", *data, family, steps, rounds=2)


def _scikit_learn(work: Workload, X, y, lams) -> float:
    """To end in time: one cold fit, and 9 of the 99 warm starts, at a loose tolerance."""
    one, ten = (
        _once(partial(contenders.scikit_learn, work, X, y, lams[45:stop], 1e-4))[0]
        for stop in (46, 55)
    )
    return one + 11 * max(ten - one, 0)


def _l2_path(sizes: Sizes) -> Iterator[Row]:
    work = sizes.logistic("l2")
    X, y, lams = work.data()
    accurate = pure.judge(*jax.device_put((X, y, lams)))
    for dtype in ("float32", "float64"):
        row = pure.torch_row(
            f"L2 path, {dtype}", *(a.astype(dtype) for a in (X, y, lams)), accurate
        )
        yield row
    if find_spec("sklearn"):
        seconds = _scikit_learn(work, X, y, lams)
        yield row._replace(peer="scikit-learn, extrapolated,", peer_seconds=seconds, goal=20)


def _against_host(name: str, call, X, agree) -> Iterator[Row]:
    """A fit call's first and second runs on a device array, against jaxreg's own host route."""
    with jax.default_device(jax.devices("cpu")[0]):
        host, expected = _once(partial(call, X))
    placed = jnp.asarray(X)
    for run in ("first call", "warm"):
        seconds, found = _once(partial(call, placed))
        np.testing.assert_allclose(agree(found), agree(expected), rtol=1e-4, atol=1e-6)
        yield Row(f"{name}, {run}", X.shape, seconds, "jaxreg on the host", host, goal=1)


def _l1_path(sizes: Sizes) -> Iterator[Row]:
    X, y, lams = replace(sizes.logistic("l1"), m=sizes.rows // 2).data()
    call = partial(jaxreg.fit_path, y=y, lams=lams, family="binomial", penalty="l1")
    yield from _against_host("L1 path", call, X, lambda path: path.theta)


def _cross_validation(sizes: Sizes) -> Iterator[Row]:
    X, y, _ = replace(sizes.logistic("l1"), m=sizes.rows // 10).data()
    call = partial(jaxreg.fit_cv, y=y, family="binomial", penalty="l1")
    yield from _against_host("fit_cv, L1", call, X, lambda model: model.cv.mean)


def _roofline(sizes: Sizes) -> Iterator[Row]:
    """A Gram matrix and a batched gradient through the public calls, with X on the device."""
    n, gradient = 5 * sizes.columns, partial(jaxreg.gradient, lam=1.0, family="binomial")
    gradients = jax.jit(jax.vmap(gradient, (0, None, None)))
    for dtype in map(np.dtype, ("float32", "float64")):
        m = sizes.roofline // (n * dtype.itemsize)
        X = jax.random.normal(jax.random.key(0), (m, n), dtype)
        y, square = (X[:, 0] > 0).astype(dtype), jnp.ones((8 * n, 8 * n), dtype)
        product_time, read_time, gram, batch = warm_times(
            partial(jax.jit(matmul), square, square),
            partial(jax.jit(jnp.sum), X),
            partial(jaxreg.solve, X, y, 1.0),
            partial(gradients, jnp.zeros((_LANES, n + 1), dtype), X, y),
            rounds=2,
        )
        for name, operations, seconds in (
            ("Gram and solve", 2 * m * n * n, gram),
            (f"{_LANES} gradients", 4 * m * n * _LANES, batch),
        ):
            least = max(product_time * operations / (2 * len(square) ** 3), read_time)
            yield Row(f"{name}, {dtype}", X.shape, seconds, "the roofline", least, goal=0.5)


_GROUPS = {
    "answers": _answers,
    "descent": _descent,
    "l2": _l2_path,
    "l1": _l1_path,
    "cv": _cross_validation,
    "roofline": _roofline,
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(_GROUPS)}")
    parser.add_argument("--rehearse", action="store_true", help="run small sizes with no GPU")
    options, started = parser.parse_args(), time.perf_counter()
    if unknown := set(options.names) - set(_GROUPS):
        parser.error(f"unknown names {sorted(unknown)}; there are {', '.join(_GROUPS)}")
    if jax.default_backend() != "gpu" and not options.rehearse:
        raise SystemExit('JAX sees no GPU. Install ".[cuda12]" or ".[cuda13]", or pass --rehearse.')
    jax.config.update("jax_enable_x64", True)
    print(f"{report.machine()}\n\n{report.markdown([pure.HEAD])}", flush=True)
    for name in options.names or _GROUPS:
        if time.perf_counter() - started > _DEADLINE:
            print(f"Out of time before {name}. Run: python -m bench.gpu {name}")
            continue
        for row in _GROUPS[name](Sizes.of_device()):
            print(row, flush=True)


if __name__ == "__main__":
    main()
