"""Results as Markdown tables."""

import os
import platform
import textwrap
import time
import traceback
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from typing import Any

import jax
import numpy as np

from bench.brief import usually
from bench.results import Result, Timing
from bench.workloads import Workload

TABLE_HEAD = (
    "Table", "Data", "First call", "glmnet", "Ratio", "Warm", "Warm ratio", "Peak GB", "Breach",
)  # fmt: skip
WORKLOAD_HEAD = (
    "Workload", "First call", "Fastest peer", "Ratio", "Goal", "Warm", "Warm ratio", "Warm goal",
    "Peak GB",
)  # fmt: skip
_MEAN_GOAL, _LEAST_GOAL = 1.5, 0.7  # for first calls on the real tables
_LIBRARIES = ("jax", "numpy", "scikit-learn", "glum", "skglm", "himalaya", "torch")
_LONGEST_REASON = 100  # in letters


def best_time(work: Callable[[], Any], repeats: int = 3) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def host_rates() -> tuple[float, float]:
    """Operations and bytes a second, by BLAS in float64."""
    side = usually(2000, brief=200)
    square = np.ones((side, side))
    tall = np.ones((100 * side, 500))
    rate = 2 * side**3 / best_time(lambda: square @ square.T.copy())
    return rate, tall.nbytes / best_time(lambda: tall @ tall[0])


def machine() -> str:
    found = {package.name: package.version for package in distributions()}
    listed = (f"{name} {found[name]}" for name in _LIBRARIES if name in found)
    versions = ", ".join([f"Python {platform.python_version()}", *listed])
    return f"Device: {jax.devices()[0].device_kind}; {os.cpu_count()} cores; {versions}."


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.01 else f"{1000 * seconds:.2g} ms"


def line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown(rows: list[Any]) -> str:
    head, *body = rows
    return "\n".join(map(line, [head, ["---"] * len(head), *body]))


def failure(error: Exception) -> str:
    """The cell of a row that has raised an error. The whole traceback goes to stderr."""
    traceback.print_exception(error)
    reason = textwrap.shorten(f"{type(error).__name__}: {error}", _LONGEST_REASON)
    return f"FAILED with {reason}"


def _time(seconds: float | str) -> str:
    return seconds if isinstance(seconds, str) else duration(seconds)


def ratio_text(ratio: float) -> str:
    return f"{ratio:.3g}" if ratio > 0 else ""


def goal_text(goal: float, ratio: float) -> str:
    return f"{goal:.2g}{' (missed)' * bool(ratio < goal)}" if goal else ""


def _cells(result: Result) -> dict[str, str]:
    """jaxreg's cells, by the heads of their columns."""
    ours, (first, warm) = result.jaxreg, result.ratios()
    if not isinstance(ours, Timing):
        return {"First call": ours or ""}
    return {
        "First call": duration(ours.first),
        "Ratio": ours.fault or ratio_text(first),
        "Warm": duration(ours.warm),
        "Warm ratio": ratio_text(warm),
        "Peak GB": f"{ours.peak / 1e9:.2f}",
        "Breach": f"{ours.error:.0e}",
    }


def table_row(name: str, data: str, result: Result) -> list[str]:
    glmnet = _time(result.peers.get("glmnet", ""))
    cells = _cells(result) | {"Table": name, "Data": data, "glmnet": glmnet}
    return [cells.get(head, "") for head in TABLE_HEAD]


def workload_row(work: Workload, result: Result) -> list[str]:
    (seconds, peer), (first, warm) = result.fastest_peer(), result.ratios()
    cells = _cells(result) | {"Workload": work.name, "Warm goal": goal_text(work.goal, warm)}
    cells["Fastest peer"] = f"{peer} {duration(seconds)}" if seconds > 0 else peer
    if work.first_within:
        missed = isinstance(result.jaxreg, Timing) and result.jaxreg.first >= work.first_within
        cells["Goal"] = f"under {1000 * work.first_within:g} ms" + " (missed)" * missed
    elif work.goal:
        cells["Goal"] = goal_text(work.first_goal, first)
    return [cells.get(head, "") for head in WORKLOAD_HEAD]


def means(results: dict[str, Result], rows: list[str]) -> str:
    """The geometric mean and the least of the first calls' ratios, out of all of `rows`."""
    table = [("First calls", "Rows counted", "Geometric mean", "Goal", "Least ratio", "Goal")]
    for label, ending in (("L1", "/l1"), ("L2", "/l2"), ("Both", "")):
        wanted = [row for row in rows if row.endswith(ending)]
        ratios = {row: results[row].ratios()[0] for row in wanted if row in results}
        ratios = {row: ratio for row, ratio in ratios.items() if ratio > 0}
        mean = np.exp(np.log([*ratios.values()]).mean()) if ratios else np.nan
        least, row = min(((ratio, row) for row, ratio in ratios.items()), default=(np.nan, ""))
        table.append((
            label, f"{len(ratios)} of {len(wanted)}", ratio_text(mean), goal_text(_MEAN_GOAL, mean),
            row and f"{ratio_text(least)} ({row})", goal_text(_LEAST_GOAL, least),
        ))  # fmt: skip
    return markdown(table)


def other_peers(results: dict[str, Result]) -> list[str]:
    lines = []
    for name, result in results.items():
        winner = result.fastest_peer()[1]
        if rest := [f"{peer} {_time(t)}" for peer, t in result.peers.items() if peer != winner]:
            lines.append(f"- {name}: {', '.join(rest)}")
    return lines
