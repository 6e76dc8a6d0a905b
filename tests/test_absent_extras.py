"""Only an extra that is not installed turns a failure into a skip."""

import os
import pathlib
import subprocess
import sys

ROOT = pathlib.Path(__file__).parents[1]
FILES = {
    "test_file_needs_it.py": "import polars",
    "test_file_is_broken.py": "import jaxreg.no_such_module",
    "test_functions.py": """
from jaxreg.extras import require

def test_needs_it():
    import polars.selectors

def test_jaxreg_needs_it():
    require("polars", "frames")

def test_misspells_a_module_of_an_installed_extra():
    require("rich.no_such_module", "cli")

def test_fails_later():
    try:
        import polars
    except ImportError:
        assert False
""",
    "rich.py": "",  # With this, rich counts as installed on any machine.
}
_WITHOUT_POLARS = "import sys, pytest; sys.modules['polars'] = None; pytest.main(sys.argv[1:])"


def test_what_is_skipped_and_what_still_fails(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    options = ["-p", "tests.absent_extras", "--continue-on-collection-errors", "-rfEs"]
    printed = subprocess.check_output(
        [sys.executable, "-c", _WITHOUT_POLARS, *options],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        text=True,
    )
    assert "2 failed, 3 skipped, 1 error" in printed
    assert "ERROR test_file_is_broken.py" in printed
    assert "FAILED test_functions.py::test_misspells" in printed
    assert "FAILED test_functions.py::test_fails_later" in printed
    assert "polars is not installed" in printed
