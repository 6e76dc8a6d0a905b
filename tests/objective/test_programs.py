"""Which compiled programs are kept, and which are freed."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.backend import get_backend

import jaxreg
from jaxreg.linalg import programs

THETA = np.zeros(2, np.float32)


def cost(rows=3, **options):
    data = np.ones((rows, 1), np.float32), np.ones(rows, np.float32)
    return jaxreg.cost(THETA, *data, 1.0, **options)


def mapped_cost():
    return jax.vmap(lambda lam: jaxreg.cost(THETA, np.ones((3, 1)), np.ones(3), lam))(jnp.ones(2))


@pytest.fixture
def compiles(caplog):
    """Whether a call compiles the cost."""

    def check(call):
        caplog.clear()
        with jax.log_compiles():
            call()
        return any("Compiling" in line and "_cost" in line for line in caplog.messages)

    return check


@pytest.fixture(autouse=True)
def _little_room(monkeypatch):
    monkeypatch.setattr(programs, "_SHAPES_KEPT", 2)
    monkeypatch.setattr(programs, "_UNCLAIMED_KEPT", 2)
    programs._caches.clear()


@pytest.mark.parametrize("call", [cost, mapped_cost])
def test_tracing_other_shapes_evicts_nothing(call, compiles):
    assert compiles(call)
    for rows in range(4, 8):
        jax.eval_shape(lambda rows=rows: cost(rows))
    assert not compiles(call)


def test_the_shape_that_ran_longest_ago_is_dropped(compiles):
    for rows in (3, 4, 3, 5):
        cost(rows)
    assert not compiles(lambda: cost(3))
    assert compiles(lambda: cost(4))


def new_family():
    return {"family": jaxreg.Family(lambda eta, y: (eta - y) ** 2)}


def new_penalty():
    return {"penalty": jaxreg.Penalty(lambda b: (b**2).sum())}


@pytest.mark.parametrize("new", [new_family, new_penalty])
def test_only_discarded_functions_lose_their_programs(new, compiles):
    def live_programs_after(count):
        for _ in range(count):
            cost(**new())
        gc.collect()
        return len(get_backend().live_executables())

    kept = new()
    cost(**kept)
    before = live_programs_after(4)
    assert 0 < live_programs_after(4) <= before
    assert not compiles(lambda: cost(**kept))


def test_a_family_made_anew_from_one_loss_keeps_its_program(compiles):
    def loss(eta, y):
        return (eta - y) ** 2

    assert compiles(lambda: cost(family=jaxreg.Family(loss)))
    assert not compiles(lambda: cost(family=jaxreg.Family(loss)))
