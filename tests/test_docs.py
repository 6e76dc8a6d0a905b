"""The manual's examples run, and print what the manual shows."""

import contextlib
import doctest
import importlib
import io
import pathlib
import re
import runpy
import shlex
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxreg
from jaxreg.__main__ import main

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
# A block of Python, and the block of text right after it, if any, which shows what it prints.
EXAMPLE = re.compile(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", re.DOTALL)
LOOSELY = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
PAGES_WITH_EXAMPLES = [
    pytest.param(page, id=page.name) for page in PAGES if EXAMPLE.search(page.read_text())
]


def run_python_examples(page):
    names = {}
    for code, shown in EXAMPLE.findall(page.read_text()):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, str(page), "exec"), names)
        printed = output.getvalue()
        matches = doctest.OutputChecker().check_output(shown, printed, LOOSELY)
        assert matches, f"{code}\nprints\n{printed}\nbut the page shows\n{shown}"


@pytest.mark.parametrize("page", PAGES_WITH_EXAMPLES)
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    try:
        run_python_examples(page)
    finally:
        jax.config.update("jax_enable_x64", False)
    shell = "".join(re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL))
    for command in re.findall(r"^jaxreg .*", shell, re.MULTILINE):
        monkeypatch.setattr(sys, "argv", shlex.split(command))
        with pytest.raises(SystemExit) as exit_:
            main()
        assert not exit_.value.code, command


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


def test_docstring_examples():
    for path in sorted((ROOT / "jaxreg").rglob("*.py")):
        if ">>>" in path.read_text():
            module = importlib.import_module(".".join(path.relative_to(ROOT).with_suffix("").parts))
            result = doctest.testmod(module, extraglobs={"jnp": jnp, "np": np})
            assert result.attempted and not result.failed, path


def test_the_changelog_opens_with_this_version():
    headings = re.findall(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)
    assert headings[0] == jaxreg.__version__


def test_the_reference_lists_every_public_name():
    text = (ROOT / "docs/api.md").read_text()
    assert [name for name in jaxreg.__all__ if not re.search(rf"`{name}\b", text)] == []


def test_the_reference_is_that_of_the_docstrings():
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))
    assert reference["PAGE"].read_text() == reference["page"](), "run: python docs/reference.py"
    described = dict(reference["calls"]())
    functions = [name for name in jaxreg.__all__ if name.islower()]
    assert {*functions, "sklearn.GLMClassifierCV", "Model.predict"} <= described.keys()
