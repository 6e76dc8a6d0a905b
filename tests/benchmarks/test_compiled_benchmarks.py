"""The benchmarks of compiled code run to their end, and that of a card survives a failing row."""

import re
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from bench import by_hand, gpu, inside_jit, programs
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


def test_a_sweep_of_an_absent_table_says_so(monkeypatch):
    monkeypatch.setenv("JAXREG_DATA", "")
    assert inside_jit.race("lasso-sweep")[:2] == ["lasso-sweep", "absent"]


def _lowered_products(function, *data):
    text = jax.jit(function).trace(*data).lower(lowering_platforms=("cuda",)).as_text()
    return re.findall(r"dot_general.*", text)


@pytest.mark.parametrize(
    "peer",
    [
        partial(by_hand.jax_descent, family="gaussian", steps=3),
        partial(by_hand.jax_descent, family="binomial", steps=3),
        jax.vmap(partial(by_hand.newton, family="binomial", penalty="l1"), (None, None, 0)),
        by_hand.ridge_sweep,
        partial(by_hand.lasso_sweep, steps=3),
    ],
    ids=["linear descent", "logistic descent", "Newton", "ridge sweep", "lasso sweep"],
)
def test_no_peer_would_use_tf32(peer):
    data = (np.ones(shape, "float32") for shape in [(20, 3), (20,), (2,)])
    products = _lowered_products(peer, *data)
    assert products and all("HIGHEST, HIGHEST" in product for product in products)


def test_no_step_inside_jit_would_use_tf32(monkeypatch):
    """The peer is at full precision only because the race sees to it."""
    products = []

    def compiled(function, data):
        products.extend(_lowered_products(function, *data))
        return 1.0, lambda: np.ones(1)

    row = inside_jit.Race(jnp.sum, lambda X: X @ X, (np.eye(2, dtype="float32"),))
    monkeypatch.setattr(inside_jit, "ROWS", {"square": lambda: row})
    monkeypatch.setattr(inside_jit, "_compiled", compiled)
    inside_jit.race("square")
    assert len(products) == 1 and "HIGHEST, HIGHEST" in products[0]


def test_the_counts_of_programs():
    rows = run("bench.programs", "cpu")
    name = programs.CASES["cpu"][0].name
    assert list(rows)[2:] == [name]
    assert int(rows[name][1]) > 0
    assert_timed(rows, [name], column=-1)


def test_only_branches_and_open_loops_wait():
    def function(x):
        x = jax.lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), x)
        x = jax.lax.while_loop(lambda x: x.sum() < 99, jnp.exp, x)
        return jax.lax.cond(x[0] > 0, jnp.sort, jnp.cumsum, x)

    case = programs.Case("", function, (jax.ShapeDtypeStruct((9,), "float32"),))
    assert programs.measure(case, jax.devices()[0]).waits == 2


@pytest.fixture
def count_programs(monkeypatch, capsys):
    """A function that runs `bench.programs`, which must fail. It gives the message and rows."""

    def count_programs(target):
        monkeypatch.setattr(sys, "argv", ["bench.programs", target])
        with pytest.raises(SystemExit) as exit_:
            programs.main()
        return exit_.value.code, rows_of(capsys.readouterr().out)

    monkeypatch.setattr(jax.config, "update", lambda name, value: None)
    return count_programs


def test_counting_goes_on_after_a_failure_or_a_miss(count_programs, monkeypatch):
    def fused(X):
        return jnp.sin(X) + X

    def cubed(X):
        return jnp.sin(X @ X) @ X

    square = (jax.ShapeDtypeStruct((1000, 1000), "float32"),)
    cases = [
        programs.Case("broken", lambda X: X.reshape(7), square),
        programs.Case("many", fused, square, most_kernels=0),
        programs.Case("large", cubed, square, most_bytes=programs.MB),
        programs.Case("sound", fused, square, most_kernels=1, most_bytes=programs.MB),
    ]
    monkeypatch.setattr(programs, "CASES", {"cpu": cases})
    message, rows = count_programs("cpu")
    assert rows["broken"][1].startswith("FAILED with TypeError")
    assert rows["many"][1:3] == ["1", "0 (missed)"]
    assert rows["large"][4] == "1 MB (missed)"
    assert rows["sound"][:5] == ["1,000 x 1,000", "1", "1", "0 MB", "1 MB"]
    assert message == "These rows failed or missed a goal: broken; many; large."


def test_compiling_for_a_card_says_what_to_install(count_programs, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(programs, "distributions", list)
    message, _ = count_programs("h100")
    assert "jax-cuda13-plugin==" in message and "pip install nvidia-cuda-nvcc" in message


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
