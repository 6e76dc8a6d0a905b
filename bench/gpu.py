"""`python -m bench.gpu`: check a card in under 8 minutes, with the most telling rows first."""

import argparse
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from importlib.util import find_spec
from itertools import product
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxreg
from bench import contenders, pure, report
from bench.brief import usually
from bench.pure import Row, warm_times
from bench.workloads import Workload
from jaxreg.linalg.products import matmul

# No group starts after this many seconds, so that the last one ends within 8 minutes.
_DEADLINE = 390
_LANES = 100
_DTYPES = ("float32", "float64")
_ALLOWED_ERROR = {"float32": 1e-3, "float64": 1e-6}  # as a share of the largest coefficient


class Sizes(NamedTuple):
    rows: int  # of the paths. They race the host, which sets the limit
    columns: int
    roofline_bytes: int  # of X
    roofline_columns: int

    @classmethod
    def of_device(cls) -> "Sizes":
        room = (jax.devices()[0].memory_stats() or {}).get("bytes_limit")
        if room is None:
            # A rehearsal has enough columns for a shared Hessian and working sets, as a card has.
            return cls(rows=5000, columns=130, roofline_bytes=2**22, roofline_columns=100)
        # A seventh of the card leaves room for the copies of X.
        return cls(rows=500_000, columns=200, roofline_bytes=room // 7, roofline_columns=1000)

    def logistic(self, penalty: str) -> Workload:
        grid = (1e4, 1e-2, 100) if penalty == "l2" else (1, 1e-2, 100)
        options = {"family": "binomial", "penalty": penalty, "grid": grid}
        return Workload("", self.rows, self.columns, 1, (), **options)


# A check takes its name and the sizes, and gives one row or a few. It fails by raising an error.
Check = Callable[[str, Sizes], Iterator[Row | str]]


def _once(call) -> tuple[float, object]:
    started = time.perf_counter()
    result = jax.block_until_ready(call())
    return time.perf_counter() - started, result


def _answer(name: str, sizes: Sizes, family: str, penalty: str, dtype: str) -> Iterator[str]:
    """The device's fits against the host's, which the tests hold to an independent solver."""
    X, y, _ = Workload("", 2000, 20, 1, (), family=family).data()
    options = {"family": family, "penalty": penalty}
    placed = jnp.asarray(X, dtype)
    truth = jaxreg.fit(X, y, 5.0, tol=1e-10, **options).theta
    fitted = jaxreg.fit(placed, y, 5.0, dtype=dtype, **options).theta
    solved = jaxreg.solve(placed, y.astype(dtype), 5.0, **options).theta
    error = abs(np.array([fitted, solved]) - truth).max() / abs(truth).max()
    allowed = _ALLOWED_ERROR[dtype]
    if not error <= allowed:
        raise AssertionError(f"WRONG by {error:.1e}")
    yield report.line([name, "2,000 x 20", f"error {error:.0e}", "", "", f"{allowed:g}"])


def _descent(name: str, sizes: Sizes, family: str, steps: int) -> Iterator[Row]:
    grid = (1e3, 1e-2, usually(256, brief=4))
    work = replace(sizes.logistic("l2"), m=sizes.rows // 5, family=family, grid=grid)
    data = (jnp.asarray(a, "f4") for a in work.data())
    yield pure.descent_row(name, *data, family, steps, rounds=2)


def _scikit_learn(work: Workload, X, y, lams) -> float:
    """To end in time: one cold fit, and 9 of the 99 warm starts, at a loose tolerance."""
    one, ten = (
        _once(partial(contenders.scikit_learn, work, X, y, lams[45:stop], 1e-4))[0]
        for stop in (46, 55)
    )
    return one + 11 * max(ten - one, 0)


@cache
def _judged_l2_problem(sizes: Sizes) -> tuple[tuple, Callable[[object], bool]]:
    """Both precisions share the data, and the tight fit that judges them."""
    data = sizes.logistic("l2").data()
    return data, pure.judge(*jax.device_put(data))


def _l2_path(name: str, sizes: Sizes, dtype: str) -> Iterator[Row]:
    data, accurate = _judged_l2_problem(sizes)
    row = pure.torch_row(name, *(a.astype(dtype) for a in data), accurate)
    yield row
    if dtype == "float64" and find_spec("sklearn"):
        seconds = _scikit_learn(sizes.logistic("l2"), *data)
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


def _l1_path(name: str, sizes: Sizes) -> Iterator[Row]:
    X, y, lams = replace(sizes.logistic("l1"), m=sizes.rows // 2).data()
    call = partial(jaxreg.fit_path, y=y, lams=lams, family="binomial", penalty="l1")
    yield from _against_host(name, call, X, lambda path: path.theta)


def _cross_validation(name: str, sizes: Sizes) -> Iterator[Row]:
    X, y, lams = replace(sizes.logistic("l1"), m=sizes.rows // 10).data()
    lams = usually(None, brief=lams[:20:5])
    call = partial(jaxreg.fit_cv, y=y, lams=lams, family="binomial", penalty="l1")
    yield from _against_host(name, call, X, lambda model: model.cv.mean)


def _roofline(name: str, sizes: Sizes, dtype: str) -> Iterator[Row]:
    """A Gram matrix and a batched gradient through the public calls, with X on the device."""
    gradient = partial(jaxreg.gradient, lam=1.0, family="binomial")
    gradients = jax.jit(jax.vmap(gradient, (0, None, None)))
    n = sizes.roofline_columns
    m = sizes.roofline_bytes // (n * np.dtype(dtype).itemsize)
    X = jax.random.normal(jax.random.key(0), (m, n), dtype)
    y = (X[:, 0] > 0).astype(dtype)
    square = jnp.ones((8 * n, 8 * n), dtype)
    product_time, read_time, gram, batch = warm_times(
        partial(jax.jit(matmul), square, square),
        partial(jax.jit(jnp.sum), X),
        partial(jaxreg.solve, X, y, 1.0),
        partial(gradients, jnp.zeros((_LANES, n + 1), dtype), X, y),
        rounds=2,
    )
    for work, operations, seconds in (
        ("Gram and solve", 2 * m * n * n, gram),
        (f"{_LANES} gradients", 4 * m * n * _LANES, batch),
    ):
        least = max(product_time * operations / (2 * len(square) ** 3), read_time)
        yield Row(f"{name}, {work}", X.shape, seconds, "the roofline", least, goal=0.5)


GROUPS: dict[str, dict[str, Check]] = {
    "answers": {
        f"answers: {family}, {penalty}, {dtype}": partial(
            _answer, family=family, penalty=penalty, dtype=dtype
        )
        for family, penalty, dtype in product(("gaussian", "binomial"), ("l2", "l1"), _DTYPES)
    },
    "descent": {
        "descent, gaussian, float32": partial(_descent, family="gaussian", steps=1000),
        "descent, binomial, float32": partial(_descent, family="binomial", steps=100),
    },
    "l2": {f"L2 path, {dtype}": partial(_l2_path, dtype=dtype) for dtype in _DTYPES},
    "l1": {"L1 path": _l1_path},
    "cv": {"fit_cv, L1": _cross_validation},
    "roofline": {f"roofline, {dtype}": partial(_roofline, dtype=dtype) for dtype in _DTYPES},
}


def _passes(name: str, check: Check) -> bool:
    """Print a check's rows, or its failure. Time on a card is too scarce to stop at one fault."""
    try:
        for row in check(name, Sizes.of_device()):
            print(row, flush=True)
    except Exception as error:
        print(report.line([name, "", report.failure(error), "", "", ""]), flush=True)
        return False
    return True


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of {', '.join(GROUPS)}")
    parser.add_argument("--rehearse", action="store_true", help="run small sizes with no GPU")
    options, started = parser.parse_args(), time.perf_counter()
    if unknown := set(options.names) - set(GROUPS):
        parser.error(f"unknown names {sorted(unknown)}; there are {', '.join(GROUPS)}")
    if jax.default_backend() != "gpu" and not options.rehearse:
        raise SystemExit('JAX sees no GPU. Install ".[cuda12]" or ".[cuda13]", or pass --rehearse.')
    jax.config.update("jax_enable_x64", True)
    print(f"{report.machine()}\n\n{report.markdown([pure.HEAD])}", flush=True)
    failed = []
    for group in options.names or GROUPS:
        if time.perf_counter() - started > _DEADLINE:
            print(f"Out of time before {group}. Run: python -m bench.gpu {group}")
            continue
        for name, check in GROUPS[group].items():
            if not _passes(name, check):
                failed.append(name)
    if failed:
        raise SystemExit(f"These rows failed: {'; '.join(failed)}.")


if __name__ == "__main__":
    main()
