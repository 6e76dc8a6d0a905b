"""Every call and command that worked in release 0.1.0 is still accepted, with the same defaults.

Those that CHANGELOG.md gives an upgrade step for have become None.
"""

import builtins
import functools
import importlib
from operator import attrgetter

import numpy as np
import pytest

import jaxreg
from tests.release.cases import unpickled
from tests.release.surface import commands, parameters, recorded

API, CLI = recorded("api"), recorded("cli")
_CHANGED = {"Huber": ["delta"], "fit": ["lam", "standardize"]}
_CHANGED |= dict.fromkeys(["fit_path", "fit_cv"], ("standardize",))
for _call, _names in _CHANGED.items():
    for _parameter in API["calls"][_call]:
        _parameter |= {"default": "None"} if _parameter["name"] in _names else {}
for _option in CLI["fit"]["options"]:
    _option |= {"default": "None"} if "--standardize" in _option["flags"] else {}
PICKLES = {
    "Model": "frame-cv",
    "Path": "path",
    "GLMRegressor": "regressor-net",
    "GLMRegressorCV": "regressor-cv",
    "GLMClassifier": "classifier",
    "GLMClassifierCV": "classifier-cv",
}


@functools.cache
def example(kind):
    X, y = np.array([[0.0], [1], [3]]), np.array([1.0, 0, 2])
    if kind == "report":
        return jaxreg.check_gradient(lambda theta: theta, X, y, 1.0)
    if kind == "Solution":
        return jaxreg.Solution(*[np.zeros(())] * len(jaxreg.Solution._fields))
    return example("Model").cv if kind == "cv" else unpickled(PICKLES[kind])


def assert_accepts(new, old):
    """Positional parameters keep their places, and whatever was added may be left out."""
    positional = [p for p in old if p["kind"].startswith("POSITIONAL")]
    assert new[: len(positional)] == positional
    assert [p for p in old if p not in new] == []
    added = [p for p in new if p not in old]
    assert [p for p in added if "default" not in p and not p["kind"].startswith("VAR")] == []


@pytest.mark.parametrize("name", API["names"])
def test_names(name):
    module = importlib.import_module(name)
    assert set(API["names"][name]) <= set(module.__all__)
    assert [public for public in API["names"][name] if not hasattr(module, public)] == []


@pytest.mark.parametrize("name", API["calls"])
def test_calls(name):
    assert_accepts(parameters(attrgetter(name)(jaxreg)), API["calls"][name])


@pytest.mark.parametrize("name", API["methods"])
def test_methods(name):
    kind, method = name.split(".")
    assert_accepts(parameters(getattr(example(kind), method)), API["methods"][name])


@pytest.mark.parametrize("kind", API["attributes"])
def test_attributes(kind):
    assert [name for name in API["attributes"][kind] if not hasattr(example(kind), name)] == []


@pytest.mark.parametrize("name", API["fields"])
def test_results_unpack_as_before(name):
    assert list(getattr(jaxreg, name)._fields) == API["fields"][name]


def test_statuses_and_the_warning():
    assert {name: int(jaxreg.Status[name]) for name in API["statuses"]} == API["statuses"]
    assert issubclass(jaxreg.ConvergenceWarning, getattr(builtins, API["warning"]))


@pytest.mark.parametrize("name", CLI)
def test_commands(name):
    new, old = commands()[name], CLI[name]
    count = len(old["arguments"])
    assert new["arguments"][:count] == old["arguments"]
    added = new["arguments"][count:] + new["options"]
    for option in old["options"]:
        (match,) = [o for o in new["options"] if set(option["flags"]) <= set(o["flags"])]
        assert match["required"] <= option["required"]
        assert match | {key: option[key] for key in ("flags", "required")} == option
        added.remove(match)
    assert [param for param in added if param["required"]] == []
