"""Results as one table, and as a chart."""

import platform
import time
from collections.abc import Callable
from importlib.metadata import distributions
from typing import Any

import numpy as np

from bench.race import ACCURACY
from bench.workloads import Workload

_HEAD = (
    "Workload", "jaxreg", "First call", "Fastest peer", "Ratio", "Goal", "Cold ratio",
    "Over floor", "Peak GB",
)  # fmt: skip
_LIBRARIES = ("jax", "numpy", "scikit-learn", "glum", "skglm", "himalaya", "torch")


def best_time(work: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def host_rates() -> tuple[float, float]:
    """Operations and bytes a second, by BLAS in float64."""
    square, tall = np.ones((2000, 2000)), np.ones((200_000, 500))
    rate = 2 * 2000**3 / best_time(lambda: square @ square.T.copy())
    return rate, tall.nbytes / best_time(lambda: tall @ tall[0])


def versions() -> str:
    found = {package.name: package.version for package in distributions()}
    listed = (f"{name} {found[name]}" for name in _LIBRARIES if name in found)
    return ", ".join([f"Python {platform.python_version()}", *listed])


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.01 else f"{1000 * seconds:.2g} ms"


def markdown(rows: list[Any]) -> str:
    head, *body = rows
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *body])


def _winner(result: dict[str, Any]) -> tuple[float, str]:
    timed = ((t, name) for name, t in result["peers"].items() if not isinstance(t, str))
    return min(timed, default=(np.nan, "none"))


def table(results: dict[Workload, dict[str, Any]], rates: tuple[float, float]) -> str:
    rows: list[Any] = [_HEAD]
    others = []
    for work, result in results.items():
        (peer, name), floor = _winner(result), max(np.divide(work.floor(), rates))
        ratio, cold = (f"{peer / result[key]:.3g}" if peer > 0 else "" for key in ("warm", "cold"))
        missed = " (missed)" * (peer / result["warm"] < work.goal)
        rows.append((
            work.name, duration(result["warm"]), duration(result["cold"]),
            f"{name} {duration(peer)}" if peer > 0 else name,
            ratio if result["gap"] <= ACCURACY else f"inaccurate by {result['gap']:.1g}",
            f"{work.goal:g}{missed}" * (work.goal > 0), cold, f"{result['warm'] / floor:,.1f}x",
            f"{result['peak'] / 1e9:.2f}",
        ))  # fmt: skip
        times = {k: t if isinstance(t, str) else duration(t) for k, t in result["peers"].items()}
        rest = [f"{other} {text}" for other, text in times.items() if other != name]
        others += [f"- {work.name}: {', '.join(rest)}"] * bool(rest)
    return "\n".join([markdown(rows), *["", "Other peers:", ""] * bool(others), *others])


def chart(results: dict[Workload, dict[str, Any]], path: str) -> None:
    from matplotlib.figure import Figure

    peers = [(work.name, *_winner(result), result["warm"]) for work, result in results.items()]
    bars = sorted((t / ours, f"{name}  vs {peer}") for name, t, peer, ours in peers if t > 0)
    ratios, names = np.array([ratio for ratio, _ in bars]), [name for _, name in bars]
    figure = Figure((7.5, 0.9 + 0.3 * len(bars)), layout="constrained")
    ax = figure.subplots()
    drawn = ax.barh(names, ratios - 1, left=1, color=np.where(ratios >= 1, "C0", "C1"))
    ax.bar_label(drawn, [f"{ratio:.3g}x" for ratio in ratios], padding=3)
    ax.axvline(1, color="0.2", lw=1)
    ax.set(xscale="log", xlim=(min(ratios.min(), 1) / 2.5, 3 * ratios.max()))
    ax.set_xlabel("fastest peer's time / jaxreg's warm time")
    ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
