"""Ctrl-C, and progress."""

import io
import signal
import sys
import time

import pytest

from jaxreg.__main__ import main
from jaxreg.cli import predicting
from jaxreg.tables.files.table_file import TableFile
from jaxreg.workflows import progress

pytest.importorskip("duckdb")
TEXT = "x,y\n1,2\n2,5\n4,7\n"
FIT = "fit t.csv --target y --lam 0 -o m"
_LONGEST_WAIT = 30  # seconds


def press_ctrl_c():
    signal.raise_signal(signal.SIGINT)


def in_a_query():
    """DuckDB raises an error of its own in the place of KeyboardInterrupt."""
    try:
        press_ctrl_c()
    except KeyboardInterrupt:
        raise RuntimeError("Query interrupted") from None


def in_a_finalizer():
    class Garbage:
        def __del__(self):
            press_ctrl_c()

    Garbage()
    for _ in range(100 * _LONGEST_WAIT):
        time.sleep(0.01)
    print("The work went on.")


@pytest.fixture
def foreground():
    """A background job, which the tests may be, ignores the signal."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("interrupt", [press_ctrl_c, in_a_query, in_a_finalizer])
def test_ctrl_c_leaves_no_trace(run, foreground, monkeypatch, capsys, tmp_path, interrupt):
    run(FIT, TEXT)
    (tmp_path / "p.csv").write_text("old")
    write = predicting.write_tables
    monkeypatch.setattr(predicting, "write_tables", lambda *args: (write(*args), interrupt()))
    monkeypatch.setattr(sys, "argv", ["jaxreg", "predict", "m", "t.csv", "-o", "p.csv"])
    with pytest.raises(SystemExit) as end:
        main()
    assert end.value.code == 130
    assert capsys.readouterr() == ("", "")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m", "p.csv", "t.csv"]
    assert (tmp_path / "p.csv").read_text() == "old"


@pytest.mark.parametrize(
    ("line", "activity"),
    [(FIT, "Reading"), ("predict m t.csv", "Predicting"), ("score m t.csv", "Scoring")],
)
@pytest.mark.parametrize("on_a_terminal", [True, False])
def test_a_long_read_shows_progress_on_a_terminal(run, monkeypatch, line, activity, on_a_terminal):
    class Screen(io.StringIO):
        def isatty(self):
            return on_a_terminal

    screen = Screen()
    typed = TableFile.typed

    def slowly(*args, **keywords):
        deadline = time.monotonic() + (_LONGEST_WAIT if on_a_terminal else 0.05)
        while activity not in screen.getvalue() and time.monotonic() < deadline:
            time.sleep(0.01)
        return typed(*args, **keywords)

    run(FIT, TEXT)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "_DELAY_SECONDS", 0.0)
    monkeypatch.setattr(TableFile, "typed", slowly)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", screen)
        assert activity not in run(line)
    assert (activity in screen.getvalue()) if on_a_terminal else not screen.getvalue()
