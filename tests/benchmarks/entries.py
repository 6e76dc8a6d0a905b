"""Run a benchmark as its user would, but briefly, and read the table that it prints."""

import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[2]
_BRIEF = {
    "BENCH_BRIEF": "1",
    "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
    "JAXREG_DATA": "",  # The tables from files are then absent on every machine.
}


def rows_of(printed: str) -> dict[str, list[str]]:
    """The cells of each row of the Markdown tables, by its first cell."""
    lines = [line for line in printed.splitlines() if line.startswith("|")]
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return {name: cells for name, *cells in rows}


def run(*arguments: str) -> dict[str, list[str]]:
    """The rows that `python -m` prints with these arguments. It must succeed."""
    command = [sys.executable, "-m", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | _BRIEF, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return rows_of(done.stdout)


def is_a_time(cell: str) -> bool:
    number, _, unit = cell.partition(" ")
    return unit in ("s", "ms") and float(number) > 0


def assert_timed(rows: dict[str, list[str]], names, column: int = 0) -> None:
    """Each of the named rows has a time there. How long it is does not matter."""
    assert {name: rows[name] for name in names if not is_a_time(rows[name][column])} == {}
