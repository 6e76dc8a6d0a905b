import sys

import pytest


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    from jaxreg.__main__ import main

    monkeypatch.chdir(tmp_path)

    def run(line, text=None, fails=None):
        if text is not None:
            (tmp_path / "t.csv").write_bytes(text.encode())
        monkeypatch.setattr(
            sys, "argv", ["jaxreg", *map(str, line.split() if isinstance(line, str) else line)]
        )
        with pytest.raises(SystemExit) as exit_:
            main()
        out, err = capsys.readouterr()
        assert bool(exit_.value.code) == bool(fails), err
        assert not fails or (fails in err and len(err.splitlines()) == 1)
        return out

    return run
