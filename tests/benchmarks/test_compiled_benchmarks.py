"""The benchmarks of compiled code run to their end, and that of a card survives a failing row."""

import sys

import jax
import pytest

import jaxreg
from bench import gpu, inside_jit
from tests.benchmarks.entries import assert_timed, rows_of, run

_LARGEST_GAP = 1e-3  # between two float32 answers, as a share of their size


def test_the_pure_functions():
    rows = run("bench.pure")
    groups = ("descent", "sweep,", "sweep-torch", "wide", "compile")
    names = [name for name in rows if name.startswith(groups)]
    assert all(name.startswith(groups) for name in list(rows)[2:])
    assert all(any(name.startswith(group) for name in names) for group in groups)
    assert_timed(rows, names, column=1)
    assert "jaxreg is inaccurate" not in rows["sweep-torch"]


def test_the_steps_inside_jit():
    rows = run("bench.inside_jit")
    assert_timed(rows, inside_jit.ROWS)
    assert all(float(rows[name][-1]) < _LARGEST_GAP for name in inside_jit.ROWS)


def test_the_rehearsal_for_a_card():
    rows = run("bench.gpu", "--rehearse")
    checks = [name for group in gpu.GROUPS.values() for name in group]
    assert [name for name in checks if not any(row.startswith(name) for row in rows)] == []


@pytest.fixture
def rehearse(monkeypatch, capsys):
    """A function that runs some checks, of which one must fail. It gives the message and rows."""

    def rehearse(groups):
        monkeypatch.setattr(gpu, "GROUPS", groups)
        monkeypatch.setattr(sys, "argv", ["bench.gpu", "--rehearse"])
        with pytest.raises(SystemExit) as exit_:
            gpu.main()
        return exit_.value.code, rows_of(capsys.readouterr().out)

    yield rehearse
    jax.config.update("jax_enable_x64", False)  # The benchmark has switched it on.


def _sound(name, sizes):
    yield f"| {name} | done |"


def _broken(name, sizes):
    raise TypeError("it cannot\nbe traced")


def test_a_card_goes_on_after_a_row_that_raises(rehearse):
    message, rows = rehearse({"first": {"a": _broken, "b": _sound}, "second": {"c": _sound}})
    assert "FAILED with TypeError: it cannot be traced" in rows["a"]
    assert rows["b"] == rows["c"] == ["done"]
    assert message == "These rows failed: a."


def test_a_wrong_answer_is_a_failing_row(rehearse, monkeypatch):
    def at_another_lam(X, y, lam, **options):
        return jaxreg.fit(X, y, 100 * lam, **options)

    monkeypatch.setattr(jaxreg, "solve", at_another_lam)
    name = "answers: gaussian, l2, float32"
    message, rows = rehearse({"answers": {name: gpu.GROUPS["answers"][name], "next": _sound}})
    assert "WRONG" in rows[name][1]
    assert rows["next"] == ["done"]
    assert name in message
