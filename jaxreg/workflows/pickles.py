"""Let the pickles of every release open, wherever their classes have since moved.

A pickle names the module of each class in it. New pickles avoid that: they name one function,
`restored`, and give it a key of `_CLASSES`. So this module, that function and those keys must stay.
Older pickles name modules that no longer exist, and `_MOVED` says what stands for each.
"""

import copyreg
import sys
from collections.abc import Callable
from types import ModuleType

from jaxreg.data.roles import Roles
from jaxreg.data.sources import Stream
from jaxreg.linalg.compensated import Compensated
from jaxreg.model.assessment import Assessment
from jaxreg.model.bands import Bands
from jaxreg.model.context import Context, Notes
from jaxreg.model.effects import Effect
from jaxreg.model.intervals import Interval
from jaxreg.model.model import CrossValidation, Model, Path, _unpickled, load
from jaxreg.notices import ConvergenceWarning
from jaxreg.objective import families, penalties
from jaxreg.running.moments import Moments
from jaxreg.running.sums import Sums, Totals
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.formulas.evaluation import Evaluator
from jaxreg.tables.formulas.formula import Factor, Formula
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.schema import Column, Schema
from jaxreg.workflows.resampling.limits import Limits
from jaxreg.workflows.resampling.result import Resamples
from jaxreg.workflows.resampling.scheme import Scheme

_CLASSES: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        Model, Path, CrossValidation, Context, Assessment, Resamples, Scheme, Limits,
        Effect, Interval, Column, Schema, FormulaSchema, Formula, Factor, Evaluator,
        Roles, Notes, Bands, Spelling, Moments, Sums, Totals, Compensated,
        *families.CLASSES,
        penalties.L1, penalties.L2, penalties.ElasticNet, penalties.GroupLasso, penalties.MCP,
        penalties.SCAD, penalties.Penalty, penalties.Quadratic, penalties.Banded,
    )
}  # fmt: skip

# The modules that older pickles name, and what they look for in each.
_MOVED: dict[str, list[type | Callable[..., Model]]] = {
    "jaxreg.workflows.data": [],
    "jaxreg.workflows.data.sources": [Stream],
    "jaxreg.workflows.model": [Context, CrossValidation, Model, Path],
    "jaxreg.workflows.results": [],
    "jaxreg.workflows.results.assessment": [Assessment],
    "jaxreg.workflows.results.bands": [Bands],
    "jaxreg.workflows.results.context": [Context],
    "jaxreg.workflows.results.model": [CrossValidation, Model, Path, load, _unpickled],
    "jaxreg.workflows.results.outcomes": [ConvergenceWarning],
}


def restored(name: str, *parts: object) -> object:
    """Return an object of the class with this name, while unpickling.

    A model is made from the contents of its file, and a named tuple from its fields. Any other
    object is returned blank, for pickle to fill in.
    """
    kind = _CLASSES[name]
    if kind is Model:
        return _unpickled(*parts)  # type: ignore[arg-type]
    is_record = issubclass(kind, tuple)
    return kind(*parts) if is_record else object.__new__(kind)


def _reduced(thing: object) -> tuple[object, tuple[object, ...], object]:
    name = type(thing).__name__
    if isinstance(thing, Model):
        parts, added = thing._pickled_parts()
        return restored, (name, *parts), added
    if isinstance(thing, tuple):
        return restored, (name, *thing), None
    return restored, (name,), vars(thing)


def _register() -> None:
    """Set how the classes are pickled, and put a stand-in for each moved module in `sys.modules`.

    Pickle imports `jaxreg.workflows` before any module in it, and so finds the stand-ins in time.
    """
    for kind in _CLASSES.values():
        copyreg.pickle(kind, _reduced)  # type: ignore[arg-type]
    for name, members in _MOVED.items():
        module = ModuleType(name)
        vars(module).update({member.__name__: member for member in members})
        sys.modules[name] = module


_register()
