"""The benchmarks of the `fit` calls run to their end, and say what is absent."""

import json
from importlib.util import find_spec

import pytest

from bench import banded, suite, waits
from tests.benchmarks.entries import assert_timed, is_a_time, run


def test_the_suite(tmp_path):
    pytest.importorskip("matplotlib")
    record = tmp_path / "record.json"
    chart = tmp_path / "chart.png"
    rows = run("bench", "diabetes/l1", "ames/l1", "small", f"--record={record}", f"--chart={chart}")
    assert_timed(rows, ["diabetes/l1"], column=1)
    assert_timed(rows, ["small"])
    assert rows["ames/l1"][0] == "absent"
    assert json.loads(record.read_text())["small"]["jaxreg"]["fault"] == ""
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize("name", suite.select(["synthetic"]))
def test_each_synthetic_workload_is_accurate(name):
    rows = run("bench", name, "--alone")
    assert_timed(rows, [name])
    assert "inaccurate" not in " ".join(rows[name])


def test_the_long_fits():
    with_peers = ["probe", "factors"]
    alone = [name for name in waits.ROWS if name not in with_peers]
    rows = run("bench.waits", *with_peers) | run("bench.waits", *alone, "--alone")
    assert_timed(rows, waits.ROWS)
    assert is_a_time(rows["probe"][1].removeprefix("scikit-learn "))
    assert (rows["factors"][1] == "glum is absent") == (find_spec("glum") is None)


def test_the_race_of_banded_ridge():
    rows = run("bench.banded", "race")
    assert_timed(rows, ["jaxreg", "jaxreg, one lam"])
    assert (rows["himalaya"][0] == "absent") == (find_spec("himalaya") is None)


def test_the_simulations_of_banded_ridge():
    rows = run("bench.banded", "simulate")
    assert all(0 < float(rows[name][0]) < 2 for name in banded.SIMULATIONS)


def test_scale():
    rows = run("bench.scale")
    timed = [name for name, cells in rows.items() if is_a_time(cells[0])]
    assert timed == list(rows)[2:]
    assert timed
