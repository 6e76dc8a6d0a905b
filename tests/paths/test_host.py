"""What NumPy data on a CPU never waits for: compiling, memory, or a computation that runs on."""

import io
import subprocess
import sys
import threading
import time
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.special import softmax

import jaxreg
from jaxreg.paths import solver
from jaxreg.workflows import progress
from tests.reference import FAMILIES, optimum, problem

pytestmark = pytest.mark.filterwarnings("ignore:.*edge of the grid")


@pytest.fixture
def programs(caplog):
    """Counts the programs compiled so far."""
    jax.clear_caches()
    with jax.log_compiles():
        yield lambda: caplog.text.count("Compiling")


@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.host
def test_nothing_is_compiled(name, programs, tmp_path):
    X, y = problem(name, 120)
    for penalty in ("l2", "l1", jaxreg.ElasticNet(lower=-1)):
        options = {"family": FAMILIES[name], "penalty": penalty}
        jaxreg.fit_path(sparse.csr_array(X), y, **options)
        jaxreg.fit(jaxreg.Stream(lambda: [(X, y)]), **options)
        jaxreg.fit_cv(X, y, [1, 10], cv="loo", **options)
        jaxreg.fit_cv(X, y, [1, 10], metric="mae", **options).save(tmp_path / "model")
        assert len(jaxreg.load(tmp_path / "model").predict(X[:7])) == 7
    assert programs() == 0
    jaxreg.fit(jnp.asarray(X), y, family=FAMILIES[name]) if name == "gaussian" else jnp.ones(3) + 1
    assert programs() > 0


@pytest.mark.host
def test_the_command_line_compiles_nothing(tmp_path):
    pytest.importorskip("duckdb")
    X, y = problem("binomial")
    np.savetxt(tmp_path / "t.csv", np.c_[X, y], delimiter=",", header="a,b,c,d,e,f,y", comments="")
    script = "import jax; jax.config.update('jax_log_compiles', True); import jaxreg.__main__ as m"
    for command in ("fit t.csv --target y --penalty l1 -o m", "predict m t.csv"):
        call = [sys.executable, "-c", script + "; m.main()", *command.split()]
        done = subprocess.run(call, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert done.stdout and "Compiling" not in done.stderr


def test_predicting_for_new_row_counts_keeps_nothing(programs):
    X, y = problem("binomial")
    own = jaxreg.Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta, jax.nn.sigmoid)
    models = [jaxreg.fit(X, y, family=family) for family in ("binomial", own)]
    assert_allclose(*(model.predict(X) for model in models), atol=1e-8)
    before = programs()
    for rows in range(40):
        assert [len(model.predict(X[:rows])) for model in models] == [rows, rows]
    assert programs() == before


@pytest.mark.parametrize("kind", [np.asarray, jnp.asarray])
@pytest.mark.parametrize("family", ["binomial", "own"])
def test_fit_works_on_concrete_data_under_jit(family, kind):
    X, y = problem("binomial")
    X = np.float32(X).astype(float)
    own = jaxreg.Family(lambda eta, y: jnp.logaddexp(0, eta) - y * eta)
    given = kind(X)

    @jax.jit
    def scaled(factor):
        return factor * jaxreg.fit(given, y, family=own if family == "own" else family).theta

    assert_allclose(scaled(2.0), 2 * optimum(X, y, 1.0, "binomial"), atol=1e-6)


@pytest.mark.host
def test_a_thousand_classes_fit_in_little_memory():
    rng = np.random.default_rng(0)
    y = np.arange(4000) % 1000
    X = rng.normal(size=(1000, 3))[y] + rng.normal(size=(4000, 3))
    tracemalloc.start()
    try:
        model = jaxreg.fit(X, y, 10.0, family="multinomial")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1e9
    pull = X.T @ (np.eye(1000)[y] - softmax(model.intercept + X @ model.coef, 1))
    assert_allclose(pull, 10 * model.coef, atol=1e-5)


def test_what_cannot_fit_is_refused():
    X = sparse.csr_array((4000, 10**7))
    with pytest.raises(ValueError, match=r"GB.*fewer"):
        jaxreg.fit_path(X, np.arange(4000) % 1000, family="multinomial")


@pytest.fixture
def terminal(monkeypatch):
    """Work that takes one long step, and ends once the bar has appeared."""
    pytest.importorskip("rich")  # Without it, jaxreg shows no bar and raises no error.

    class Terminal(io.StringIO):
        def isatty(self):
            return True

    screen = Terminal()

    def fit(then):
        def long_step(*args):
            deadline = time.monotonic() + 30
            while "Fitting" not in screen.getvalue() and time.monotonic() < deadline:
                time.sleep(0.01)
            return then(*args)

        monkeypatch.setattr(sys, "stderr", screen)
        monkeypatch.setattr(solver, "iterate", long_step)
        return jaxreg.fit(*problem("binomial"), family="binomial")

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.0)
    return screen, fit


def test_progress_shows_during_one_long_step(terminal):
    screen, fit = terminal
    shown, iterate = [], solver.iterate
    fit(then=lambda *args: shown.append("Fitting" in screen.getvalue()) or iterate(*args))
    assert shown[0]


def test_an_interrupt_leaves_nothing_running(terminal):
    def interrupt(*_):
        raise KeyboardInterrupt

    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt):
        terminal[1](then=interrupt)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()
