"""Describe each of a model's features as a product of indicators and numeric factors.

For example, the feature "area[T.B]:age" is the indicator of level B of the category area, times the
number age. `base_levels.py` needs this to see which features differ only in a level, and
`printed_tables.py` to see which coefficients can be read as ratios.

A formula's features are made by the library formulaic, so their parts are parsed from their names.
"""

import re
from collections import Counter
from typing import NamedTuple

from jaxreg.model.context import Context
from jaxreg.tables.formulas import expressions
from jaxreg.tables.formulas.formula import INTERCEPT, Factor, Term, label, values_named
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.schema import Column, Schema

# formulaic puts this before a level that is compared with a base level, as in "area[T.B]".
_TREATMENT_PREFIX = "T."
_COMPARISON_OPERATOR = re.compile(r"[<>]|[=!]=")


class Feature(NamedTuple):
    """One column of the design matrix: the product of some levels' indicators and some numbers."""

    name: str
    levels: dict[str, str]  # For each category in the product, its level.
    numbers: frozenset[str] = frozenset()  # The names of the numeric factors.
    # Whether it is one of the basis functions of a curve, such as a spline or a polynomial. Such a
    # feature cannot change while the others stay fixed.
    in_basis: bool = False

    @property
    def is_interaction(self) -> bool:
        return len(self.levels) + len(self.numbers) > 1

    def with_level(self, category: str, level: str) -> "Feature":
        """Return the same product with another level of one category, and a name to match."""
        # The level follows "category=" for a frame, and "category[" or "category[T." for a formula.
        prefix = rf"({re.escape(category)}(?:=|\[(?:{re.escape(_TREATMENT_PREFIX)})?))"
        pattern = prefix + re.escape(self.levels[category])
        name = re.sub(pattern, lambda match: match[1] + level, self.name, count=1)
        return self._replace(name=name, levels=self.levels | {category: level})


class Layout(NamedTuple):
    """All the features of a model, and the categories that they are made from."""

    features: list[Feature]  # In the order of `coef`.
    levels: dict[str, list[str]]  # Each category's levels, including any that has no feature.


def layout_of(context: Context) -> Layout:
    """Return the layout of a model that was fitted to a formula, a frame or an array."""
    schema = context.schema
    if isinstance(schema, FormulaSchema):
        return _formula_layout(schema)
    if schema is not None:
        return _frame_layout(schema)
    return Layout([_numeric_feature(name) for name in context.names], levels={})


def _numeric_feature(name: str) -> Feature:
    return Feature(name, levels={}, numbers=frozenset([name]))


def _level_labels(column: Column) -> list[str]:
    return ["(missing)" if level is None else level for level in column.levels or []]


def _frame_layout(schema: Schema) -> Layout:
    """Return the layout of a frame: a feature for each numeric column, and for each level."""
    features = []
    for column in schema.columns:
        if column.levels is None:
            features.append(_numeric_feature(column.name))
            continue
        labels = _level_labels(column)
        if column.reference:
            labels = labels[1:]  # The first level has no indicator.
        for name, level in zip(column.names, labels, strict=True):
            features.append(Feature(name, levels={column.name: level}))

    levels = {column.name: _level_labels(column) for column in schema.columns if column.levels}
    return Layout(features, levels)


def _formula_layout(schema: FormulaSchema) -> Layout:
    """Return the layout of a formula, by matching each feature's name to its term's factors."""
    evaluator = schema.evaluator
    terms = [term for term in schema.formula.terms if term != INTERCEPT]

    # Each factor's text, as it appears in the names of the features.
    texts = {
        factor: expressions.as_written(schema.formula.code(factor, evaluator.labelled))
        for term in terms
        for factor in term
    }

    # The factors whose levels the evaluator knows are categories, and the others are numeric.
    known_levels = evaluator.known_levels()
    levels = {}
    for factor, text in texts.items():
        code = evaluator.code(factor)
        if code in known_levels:
            levels[text] = [str(level) for level in known_levels[code]]
    numeric_factors = [factor for factor, text in texts.items() if text not in levels]
    curve_factors = _factors_sharing_a_column(numeric_factors)

    level_sets = {category: set(labels) for category, labels in levels.items()}
    features = []
    for term in terms:
        in_basis = not curve_factors.isdisjoint(term)
        for name in schema.terms[label(term)]:
            features.append(_parse_feature(name, term, texts, level_sets, in_basis))
    return Layout(features, levels)


def _factors_sharing_a_column(factors: list[Factor]) -> set[Factor]:
    """Return the numeric factors that together make a curve in one column, as x and I(x ** 2) do.

    A comparison, such as I(x > 0), is a step with an effect of its own, and so does not count.
    """
    smooth = [factor for factor in factors if not _COMPARISON_OPERATOR.search(factor.text)]
    columns = {factor: values_named([(factor,)]) for factor in smooth}
    uses = Counter(name for names in columns.values() for name in names)
    return {factor for factor, names in columns.items() if any(uses[name] > 1 for name in names)}


def _parse_feature(
    name: str, term: Term, texts: dict[Factor, str], level_sets: dict[str, set[str]], in_basis: bool
) -> Feature:
    """Return the feature of this term that has a name such as "area[T.B]:bs(age)[2]".

    Such a name joins factors with colons. Each is the factor's text and an optional subscript,
    which is a level or the index of a basis function. A name may lack some of the term's factors.
    """
    patterns = [rf"(?:({re.escape(texts[factor])})(?:\[(.*?)\])?(?::|\Z))?" for factor in term]
    match = re.fullmatch("".join(patterns), name, re.DOTALL)
    if match is None:
        # Marking it as part of a curve makes sure that no ratio is printed for it.
        return _numeric_feature(name)._replace(in_basis=True)

    levels = {}
    numbers = {factor.text for factor in term if factor.kind == "literal"}
    groups = match.groups()
    for text, subscript in zip(groups[::2], groups[1::2], strict=True):
        if text is None:
            continue
        if subscript is None:
            numbers.add(text)
            continue
        level = _level_named(subscript, level_sets.get(text, set()))
        if level is not None:
            levels[text] = level
        else:
            numbers.add(f"{text}[{subscript}]")
            in_basis = True
    return Feature(name, levels, frozenset(numbers), in_basis)


def _level_named(subscript: str, levels: set[str]) -> str | None:
    """Return the level that a subscript such as "B" or "T.B" names, or None if it names none."""
    if subscript in levels:
        return subscript
    level = subscript.removeprefix(_TREATMENT_PREFIX)
    return level if level in levels else None
