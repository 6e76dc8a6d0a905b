"""The one name that new pickles hold, `restored`, so that the classes behind it are free to move.

This module, that function and the keys of `_CLASSES` must stay.
"""

import copyreg

from jaxreg.linalg.compensated import Compensated
from jaxreg.objective import families, penalties
from jaxreg.running.moments import Moments
from jaxreg.running.sums import Sums, Totals
from jaxreg.tables.files.cells import Spelling
from jaxreg.tables.formulas.evaluation import Evaluator
from jaxreg.tables.formulas.formula import Factor, Formula
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.schema import Column, Schema
from jaxreg.workflows.data.roles import Roles
from jaxreg.workflows.resampling.limits import Limits
from jaxreg.workflows.resampling.result import Resamples
from jaxreg.workflows.resampling.scheme import Scheme
from jaxreg.workflows.results.assessment import Assessment
from jaxreg.workflows.results.context import Context
from jaxreg.workflows.results.effects import Effect
from jaxreg.workflows.results.intervals import Interval
from jaxreg.workflows.results.model import CrossValidation, Model, Path, _unpickled
from jaxreg.workflows.results.notes import Notes

_CLASSES: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        Model, Path, CrossValidation, Context, Assessment, Resamples, Scheme, Limits,
        Effect, Interval, Column, Schema, FormulaSchema, Formula, Factor, Evaluator,
        Roles, Notes, Spelling, Moments, Sums, Totals, Compensated,
        families.Binomial, families.Cox, families.Family, families.Gaussian, families.Huber,
        families.Multinomial, families.NegativeBinomial, families.Tweedie,
        penalties.L1, penalties.L2, penalties.ElasticNet, penalties.GroupLasso, penalties.MCP,
        penalties.SCAD, penalties.Penalty, penalties.Quadratic, penalties.Banded,
    )
}  # fmt: skip


def restored(name: str, *parts: object) -> object:
    """A model from its file, a record from its fields, or a blank for pickle to fill."""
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


for _kind in _CLASSES.values():
    copyreg.pickle(_kind, _reduced)  # type: ignore[arg-type]
