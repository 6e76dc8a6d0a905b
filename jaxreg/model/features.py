"""What each of a model's features is a product of: levels of categories, and numbers."""

import re
from collections import Counter
from typing import NamedTuple

from jaxreg.model.context import Context
from jaxreg.tables.formulas import expressions
from jaxreg.tables.formulas.formula import INTERCEPT, Factor, Term, label, values_named
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.schema import Column, Schema

_TREATMENT = "T."  # what formulaic puts before a level that is compared with a base
_COMPARISON = re.compile(r"[<>]|[=!]=")


class Feature(NamedTuple):
    """Its column is the product of the indicators of some levels, and of some numbers."""

    name: str
    levels: dict[str, str]  # by category
    numbers: frozenset[str] = frozenset()
    in_basis: bool = False  # whether it is one column of a curve, which cannot move alone

    def at_level(self, category: str, level: str) -> "Feature":
        """The same product with another level of one category."""
        old = self.levels[category]
        before_level = rf"({re.escape(category)}(?:=|\[(?:{re.escape(_TREATMENT)})?))"
        name = re.sub(before_level + re.escape(old), lambda m: m[1] + level, self.name, count=1)
        return self._replace(name=name, levels=self.levels | {category: level})


class Features(NamedTuple):
    each: list[Feature]  # in the order of `coef`
    levels: dict[str, list[str]]  # all those of each category, even one with no feature


def features_of(context: Context) -> Features:
    schema = context.schema
    if isinstance(schema, FormulaSchema):
        return _of_formula(schema)
    if schema is not None:
        return _of_frame(schema)
    return Features([_number(name) for name in context.names], levels={})


def _number(name: str) -> Feature:
    return Feature(name, levels={}, numbers=frozenset([name]))


def _labels(column: Column) -> list[str]:
    return ["(missing)" if level is None else level for level in column.levels or []]


def _of_frame(schema: Schema) -> Features:
    levels = {column.name: _labels(column) for column in schema.columns if column.levels}
    each = []
    for column in schema.columns:
        if column.levels is None:
            each.append(_number(column.name))
            continue
        named = zip(column.names, _labels(column)[column.reference :], strict=True)
        each += [Feature(name, {column.name: level}) for name, level in named]
    return Features(each, levels)


def _of_formula(schema: FormulaSchema) -> Features:
    evaluator = schema.evaluator
    terms = [term for term in schema.formula.terms if term != INTERCEPT]
    shown = {
        factor: expressions.as_written(schema.formula.code(factor, evaluator.labelled))
        for term in terms
        for factor in term
    }
    known = evaluator.known_levels()
    levels = {
        text: [str(level) for level in known[evaluator.code(factor)]]
        for factor, text in shown.items()
        if evaluator.code(factor) in known
    }
    powers = _powers([factor for factor, text in shown.items() if text not in levels])
    lookup = {category: set(own) for category, own in levels.items()}
    each = [
        _parsed(name, term, shown, lookup, in_basis=not powers.isdisjoint(term))
        for term in terms
        for name in schema.terms[label(term)]
    ]
    return Features(each, levels)


def _powers(numbers: list[Factor]) -> set[Factor]:
    """Those that are functions of a column that another one uses too, as x and I(x ** 2) are."""
    smooth = [factor for factor in numbers if not _COMPARISON.search(factor.text)]
    columns = {factor: values_named([(factor,)]) for factor in smooth}
    uses = Counter(name for names in columns.values() for name in names)
    return {factor for factor, names in columns.items() if any(uses[name] > 1 for name in names)}


def _parsed(
    name: str, term: Term, shown: dict[Factor, str], known: dict[str, set[str]], in_basis: bool
) -> Feature:
    """From a name such as "area[T.B]:bs(age)[2]", which may lack some of the term's factors."""
    pattern = "".join(rf"(?:({re.escape(shown[f])})(?:\[(.*?)\])?(?::|\Z))?" for f in term)
    found = re.fullmatch(pattern, name, re.DOTALL)
    if found is None:
        return _number(name)._replace(in_basis=True)
    levels = {}
    numbers = {factor.text for factor in term if factor.kind == "literal"}
    parts = found.groups()
    for text, column in zip(parts[::2], parts[1::2], strict=True):
        if text is None:
            continue
        level = _level(column, known.get(text, set()))
        if level is not None:
            levels[text] = level
        elif column is None:
            numbers.add(text)
        else:
            numbers.add(f"{text}[{column}]")
            in_basis = True
    return Feature(name, levels, frozenset(numbers), in_basis)


def _level(column: str | None, levels: set[str]) -> str | None:
    """That which a factor's column is the indicator of, if any."""
    if column is None or column in levels:
        return column
    treated = column.removeprefix(_TREATMENT)
    return treated if treated in levels else None
