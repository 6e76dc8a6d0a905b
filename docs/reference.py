"""`python docs/reference.py` writes docs/reference.md from the docstrings."""

import inspect
import pathlib
import re

import jaxreg
import jaxreg.sklearn
from jaxreg.model.effects import Effect
from jaxreg.model.model import CrossValidation
from jaxreg.parameters import HEADING, SHARED
from jaxreg.workflows.resampling.result import Resamples

PAGE = pathlib.Path(__file__).with_suffix(".md")
_INTRODUCTION = """# Every call and parameter

`python docs/reference.py` draws this page from the docstrings, which `help()` shows too. A
parameter that its call does not describe is one of the [shared ones](#shared-parameters).
[The overview](api.md) lists what the results hold.
"""


def calls():
    """Each public call by name. Results are made by other calls, so only their methods count."""
    public = {name: getattr(jaxreg, name) for name in jaxreg.__all__}
    public |= {f"sklearn.{name}": getattr(jaxreg.sklearn, name) for name in jaxreg.sklearn.__all__}
    results = {"model.cv": CrossValidation, "refits": Resamples, "effect": Effect}
    for name, value in (public | results).items():
        if HEADING in (value.__doc__ or ""):
            yield name, value
        for method, member in inspect.getmembers(value, inspect.isroutine):
            if HEADING in (member.__doc__ or "") and member.__module__.startswith("jaxreg"):
                yield f"{name}.{method}", member


def _signature(call):
    given = inspect.signature(call).parameters.values()
    bare = [p.replace(annotation=p.empty) for p in given if p.name not in ("self", "cls")]
    return inspect.Signature(bare)


def _list(meanings):
    return "".join(f"- `{name}`: {text}\n" for name, text in meanings.items())


def _section(name, call):
    prose, listed = call.__doc__.split(HEADING)
    paragraphs = [part for part in prose.strip().split("\n\n") if not part.startswith(">>>")]
    meanings = {
        key: " ".join(text.split()) for key, text in re.findall(r"\n(\w+)((?:\n    .*)+)", listed)
    }
    own = {key: text for key, text in meanings.items() if text != SHARED.get(key)}
    parts = [f"## {name}\n", f"`{name}{_signature(call)}`\n", "\n\n".join(paragraphs) + "\n"]
    return "\n".join(parts + [_list(own)] * bool(own))


def page():
    sections = (_section(name, call) for name, call in calls())
    return "\n".join([_INTRODUCTION, "## Shared parameters\n", _list(SHARED), *sections])


if __name__ == "__main__":
    PAGE.write_text(page())
