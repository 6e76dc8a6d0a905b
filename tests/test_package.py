import ast
import graphlib
import pathlib
import subprocess
import sys

import pytest

import jaxreg

ROOT = pathlib.Path(__file__).parents[1]
SOURCES = sorted((ROOT / "jaxreg").rglob("*.py"))
LAYERS = [
    "extras", "wording", "notices",
    "parameters", "linalg", "design", "objective", "newton", "solvers", "descent",
    "running", "paths",
    "inference", "tables", "plots", "data", "scoring", "model", "workflows", "sklearn", "cli",
]  # fmt: skip


def loaded_by(code):
    script = f"import atexit, sys; atexit.register(lambda: print(*sys.modules)); {code}"
    return set(subprocess.check_output([sys.executable, "-c", script], text=True).split())


def imports():
    """Each module of the package, and those of the package that it imports, anywhere in it."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in SOURCES
    }
    graph = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                graph[name] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                whole = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[name] |= {one if one in paths else node.module for one in whole}
    # The package itself imports the rest only when a name is first used.
    return {name: used & set(paths) - {"jaxreg"} for name, used in graph.items()}


def test_imports_go_down_only():
    for name, used in imports().items():
        for other in used:
            layer, below = ([*module.split("."), None][1] for module in (name, other))
            assert layer not in LAYERS or LAYERS.index(below) <= LAYERS.index(layer), (name, other)
            assert (layer, below) != ("paths", "solvers"), (name, other)


def test_there_is_no_import_cycle():
    order = list(graphlib.TopologicalSorter(imports()).static_order())
    assert order.index("jaxreg.linalg.arrays") < order.index("jaxreg.workflows.fit")


def test_the_core_loads_no_extra_and_sets_no_flag():
    code = (
        "import jax, jaxreg; jaxreg.fit([[0], [1]], [0, 1]); assert not jax.config.jax_enable_x64"
    )
    extras = {"sklearn", "matplotlib", "narwhals", "duckdb", "typer", "rich", "pandas", "pyarrow"}
    extras.add("formulaic")
    assert not loaded_by(code) & extras


def test_help_loads_no_jax():
    pytest.importorskip("typer")
    code = "sys.argv = ['jaxreg', 'fit', '--help']; from jaxreg.__main__ import main; main()"
    assert "jax" not in loaded_by(code)


def test_an_absent_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"jaxreg\[plots\]"):
        jaxreg.fit_path([[0], [1]], [0, 1], [1, 2]).plot()
