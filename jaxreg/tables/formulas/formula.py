"""A formula as plain data: its terms, and the columns and other names that they use."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from jaxreg.extras import require
from jaxreg.notices import users_frame
from jaxreg.tables.formulas import expressions, monotone, operators
from jaxreg.tables.formulas.transforms import FUNCTIONS, STATEFUL, added
from jaxreg.tables.text import listing, no_such_column, printable
from jaxreg.wording import either, option


class Factor(NamedTuple):
    text: str
    kind: str  # "lookup" for a column, "literal" for a number, or "python"


Term: TypeAlias = tuple[Factor, ...]
INTERCEPT: Term = (Factor("1", "literal"),)


def label(term: Term) -> str:
    return ":".join(factor.text for factor in term)


def calls(factor: Factor) -> list[str]:
    return expressions.calls(factor.text) if factor.kind == "python" else [""]


def is_monotone(term: Term) -> bool:
    return any(calls(factor)[0] in monotone.SIGNS for factor in term)


@dataclass(frozen=True, kw_only=True)
class Formula:
    """One side of a formula."""

    text: str  # the whole, as it was written
    terms: list[Term]
    columns: list[str]
    scope: dict[str, object]  # the user's own functions and constants that it names

    @property
    def has_intercept(self) -> bool:
        return INTERCEPT in self.terms

    def without_intercept(self) -> "Formula":
        return replace(self, terms=[term for term in self.terms if term != INTERCEPT])

    @property
    def plain(self) -> bool:
        """Whether each term is one column as it stands."""
        return all(len(term) == 1 and term[0].kind == "lookup" for term in self.terms)

    @property
    def coded_columns(self) -> dict[str, str]:
        """Those whose values C() takes for levels, each with the code of that factor."""
        called = (f for term in self.terms for f in term if f.kind == "python")
        return {name: self.code(f) for f in called for name in expressions.coded_columns(f.text)}

    def code(self, factor: Factor, labelled: Collection[str] = ()) -> str:
        if factor.kind == "python":
            return expressions.as_code(factor.text, self.columns, labelled)
        return expressions.alias(factor.text) if factor.kind == "lookup" else factor.text

    def unlisted(self) -> list[str]:
        """The factors that a model file may not hold."""
        factors = dict.fromkeys(factor for term in self.terms for factor in term)
        return [factor.text for factor in factors if not self._is_listed(factor)]

    def _is_listed(self, factor: Factor) -> bool:
        if factor.kind == "python":
            return expressions.is_listed(factor.text, self.columns)
        if factor.kind == "literal":
            return bool(re.fullmatch(r"[\d.]+", factor.text))
        return factor.kind == "lookup" and factor.text in self.columns

    def is_repeatable(self) -> bool:
        """Whether its text alone says what it makes of new rows."""
        called = {name for term in self.terms for factor in term for name in calls(factor)}
        return not (self.unlisted() or called & STATEFUL)

    def check_listed(self) -> None:
        if unlisted := self.unlisted():
            raise ValueError(
                f"{either('A model file holds', 'A --formula runs')} no code, so it cannot hold "
                f"{listing(unlisted)}. Use columns, "
                f"numbers, operators and {', '.join(sorted(f for f in FUNCTIONS if '.' not in f))}"
                "; or add the result to the table as a column."
            )


def sides(
    text: str, spare: list[str], columns: Collection[str] | None = None
) -> tuple[list[Term], list[Term]]:
    """The terms on the left, if any, and on the right. A dot stands for the `spare` columns."""
    formulaic = require("formulaic", "formulas")
    if not isinstance(text, str):
        raise ValueError(f"formula must be text, such as 'y ~ a + b'; got {type(text).__name__}.")
    try:
        source = operators.as_in_python(text, columns)
        whole = formulaic.Formula(source, _context={"__formulaic_variables_available__": spare})
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        cause = printable(str(error).splitlines()[0])
        raise ValueError(f"The formula {text!r} cannot be read: {cause}") from error
    both = getattr(whole, "lhs", None), getattr(whole, "rhs", whole)
    if not all(side is None or isinstance(side, formulaic.SimpleFormula) for side in both):
        raise ValueError(f"The formula {text!r} has parts. Write one, as in 'y ~ a + b'.")
    left, right = (
        [tuple(Factor(f.expr, f.eval_method.value) for f in term.factors) for term in side or []]
        for side in both
    )
    return left, right


def values_named(terms: list[Term]) -> list[str]:
    """The names that would have to be columns, were the user to supply none of their own."""
    names = []
    for text, kind in (factor for term in terms for factor in term):
        names += expressions.values_named(text) if kind == "python" else [text] * (kind == "lookup")
    return list(dict.fromkeys(names))


def left_side(text: str, columns: Collection[str]) -> Formula | None:
    """That of a fitted model's formula. It has none of the user's own names."""
    terms = sides(text, list(columns), columns)[0]
    return Formula(text=text, terms=terms, columns=values_named(terms), scope={}) if terms else None


def bare_names(text: str) -> list[str]:
    """The names outside any call, among them those that a minus takes out of the terms."""
    tokens = require("formulaic.parser.algos", "formulas").tokenize(text)
    return [token.token for token in tokens if token.kind.name == "NAME"]


def parsed(text: str, columns: Collection[str], spare: list[str]) -> tuple[Formula | None, Formula]:
    left, right = sides(text, spare, columns)
    operators.check(text)
    for name in bare_names(text):
        if name not in columns:
            raise no_such_column(name, columns)
    return _side(text, left, columns) if left else None, _side(text, right, columns)


def _side(text: str, terms: list[Term], columns: Collection[str]) -> Formula:
    known = {*require("formulaic.transforms", "formulas").TRANSFORMS, *added()} - {"Q"}
    frame, used, scope = users_frame()[0], [], {}
    users = {**frame.f_builtins, **frame.f_globals, **frame.f_locals}
    for expression, kind in (factor for term in terms for factor in term):
        if kind != "python":
            used += [expression] * (kind == "lookup")
            continue
        values = expressions.values_named(expression)
        for name in expressions.all_named(expression):
            if name in columns and name in values:
                used.append(name)
            elif name not in known and name in users:
                scope[name] = users[name]
            elif name not in known:
                raise no_such_column(name, columns) if name in values else _no_such_function(name)
    return Formula(text=text, terms=terms, columns=list(dict.fromkeys(used)), scope=scope)


def _no_such_function(name: str) -> ValueError:
    cures = {
        "offset": either("Pass offset= or exposure= beside the formula.", "Pass --exposure."),
        "strata": either("Pass strata= beside the formula.", "Pass --strata."),
        "Q": "Put a column's name in backticks.",
        "factor": "Write C(column).",
        "Surv": f"Write 'time + event ~ ...', and pass any start as {option('entry')}.",
    }
    listed = ", ".join(sorted(each for each in FUNCTIONS if "." not in each))
    return ValueError(
        f"The formula calls {name}, which is unknown. {cures.get(name, f'There are {listed}.')}"
    )
