"""A formula as plain data: its terms, and the columns and other names that they use.

formulaic does the parsing. Its result is copied into tuples of text, which a model file can hold.
The right side of "y ~ a + g:log(b)" has these terms:

    (Factor("1", "literal"),)                               the intercept
    (Factor("a", "lookup"),)
    (Factor("g", "lookup"), Factor("log(b)", "python"))

`parsed` is the entry point. Pickles hold the fields of `Factor` and `Formula`, so those must stay.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

from jaxreg.extras import require
from jaxreg.notices import users_frame
from jaxreg.tables.formulas import expressions, monotone, operators, rewriting, safety
from jaxreg.tables.formulas.transforms import FUNCTIONS, STATEFUL, extra_functions
from jaxreg.tables.text import listing, no_such_column, printable
from jaxreg.wording import either, option

if TYPE_CHECKING:
    from formulaic import SimpleFormula

# A number that stands as a factor, such as "1" or "2.5".
_LITERAL = r"[\d.]+"


class Factor(NamedTuple):
    """One of the things that a term multiplies together."""

    text: str
    kind: str  # "lookup" for a column, "literal" for a number, or "python" for an expression


Term: TypeAlias = tuple[Factor, ...]
INTERCEPT: Term = (Factor("1", "literal"),)


def label(term: Term) -> str:
    """Return the term as it would be written, such as "g:log(b)"."""
    return ":".join(factor.text for factor in term)


def factors_of(terms: list[Term]) -> Iterator[Factor]:
    """Yield the factors of each term in turn."""
    for term in terms:
        yield from term


def calls(factor: Factor) -> list[str]:
    """Return the functions that a factor calls, in the form that `expressions.calls` describes."""
    if factor.kind == "python":
        return expressions.calls(factor.text)
    return [""]


def is_monotone_curve(factor: Factor) -> bool:
    """Return whether the whole factor is a call of `increasing` or `decreasing`."""
    return calls(factor)[0] in monotone.SIGNS


def values_named(terms: list[Term]) -> list[str]:
    """Return the distinct names of values in the terms: columns, and the user's variables."""
    names = []
    for factor in factors_of(terms):
        if factor.kind == "python":
            names += expressions.values_named(factor.text)
        elif factor.kind == "lookup":
            names.append(factor.text)
    return list(dict.fromkeys(names))


@dataclass(frozen=True, kw_only=True)
class Formula:
    """One side of a formula."""

    text: str  # the whole formula with both its sides, as it was written
    terms: list[Term]
    columns: list[str]  # those of the table that the terms use
    scope: dict[str, object]  # the user's functions and variables that the terms use, by name

    @property
    def has_intercept(self) -> bool:
        return INTERCEPT in self.terms

    def without_intercept(self) -> "Formula":
        return replace(self, terms=[term for term in self.terms if term != INTERCEPT])

    @property
    def plain(self) -> bool:
        """Whether each term is a single column, with no transform."""
        return all(len(term) == 1 and term[0].kind == "lookup" for term in self.terms)

    @property
    def coded_columns(self) -> dict[str, str]:
        """The columns that appear as `C(column)`, each with the code of that factor."""
        codes = {}
        for factor in factors_of(self.terms):
            if factor.kind == "python":
                for name in expressions.coded_columns(factor.text):
                    codes[name] = self.code(factor)
        return codes

    def code(self, factor: Factor, labelled: Collection[str] = ()) -> str:
        """Return the factor with aliases for its columns. Those in `labelled` hold categories."""
        if factor.kind == "python":
            return rewriting.as_code(factor.text, self.columns, labelled)
        if factor.kind == "lookup":
            return expressions.alias(factor.text)
        return factor.text

    def unlisted(self) -> list[str]:
        """Return the factors that could run any code, and so may not be saved (see `safety.py`)."""
        distinct_factors = dict.fromkeys(factors_of(self.terms))
        return [factor.text for factor in distinct_factors if not self._is_listed(factor)]

    def _is_listed(self, factor: Factor) -> bool:
        if factor.kind == "python":
            return safety.is_listed(factor.text, self.columns)
        if factor.kind == "literal":
            return bool(re.fullmatch(_LITERAL, factor.text))
        return factor.kind == "lookup" and factor.text in self.columns

    def check_listed(self) -> None:
        """Raise an error if any factor is `unlisted`."""
        unlisted = self.unlisted()
        if unlisted:
            subject = either("A model file holds", "A --formula runs")
            raise ValueError(
                f"{subject} no code, so it cannot hold {listing(unlisted)}. Use columns, numbers, "
                f"operators and {_function_names()}; or add the result to the table as a column."
            )

    def is_repeatable(self) -> bool:
        """Return whether this side can be evaluated on new rows from its text alone.

        It cannot if it has `unlisted` code, or a transform that learns from the training rows.
        """
        called = {name for factor in factors_of(self.terms) for name in calls(factor)}
        return not self.unlisted() and called.isdisjoint(STATEFUL)


def parsed(text: str, columns: Collection[str], spare: list[str]) -> tuple[Formula | None, Formula]:
    """Return a formula's left side, or None if it has none, and its right side.

    `columns` are all those of the table. A dot in the formula stands for the `spare` ones, which
    have no other role, such as that of the weights.
    """
    left_terms, right_terms = sides(text, spare, columns)
    operators.refuse_arithmetic(text)
    for name in bare_names(text):
        if name not in columns:
            raise no_such_column(name, columns)

    left = _with_names_resolved(text, left_terms, columns) if left_terms else None
    right = _with_names_resolved(text, right_terms, columns)
    return left, right


def sides(
    text: str, spare: list[str], columns: Collection[str] | None = None
) -> tuple[list[Term], list[Term]]:
    """Return the terms on the left, if any, and those on the right, without checking their names.

    The arguments are as for `parsed`, but `columns` may be None if they are not yet known.
    """
    formulaic = require("formulaic", "formulas")
    if not isinstance(text, str):
        raise ValueError(f"formula must be text, such as 'y ~ a + b'; got {type(text).__name__}.")

    # formulaic expands a dot into the names that it finds under this key.
    context = {"__formulaic_variables_available__": spare}
    try:
        whole = formulaic.Formula(operators.from_r_syntax(text, columns), _context=context)
    except (formulaic.errors.FormulaicError, SyntaxError) as error:
        cause = printable(str(error).splitlines()[0])
        raise ValueError(f"The formula {text!r} cannot be read: {cause}") from error

    # A formula with no "~" has neither attribute, and is a right side.
    left = getattr(whole, "lhs", None)
    right = getattr(whole, "rhs", whole)
    for side in (left, right):
        # formulaic also allows a side with several parts, as in "y ~ a | b".
        if side is not None and not isinstance(side, formulaic.SimpleFormula):
            raise ValueError(f"The formula {text!r} has parts. Write one, as in 'y ~ a + b'.")
    return _terms_of(left), _terms_of(right)


def _terms_of(side: "SimpleFormula | None") -> list[Term]:
    """Return the terms of one of formulaic's formulas as plain data."""
    return [
        tuple(Factor(factor.expr, factor.eval_method.value) for factor in term.factors)
        for term in side or []
    ]


def left_side(text: str, columns: Collection[str]) -> Formula | None:
    """Return the left side of a fitted model's formula, with an empty `scope`, or else None."""
    terms, _ = sides(text, list(columns), columns)
    if not terms:
        return None
    return Formula(text=text, terms=terms, columns=values_named(terms), scope={})


def bare_names(text: str) -> list[str]:
    """Return the names outside any call. Unlike the terms, these include the x of ". - x"."""
    tokens = require("formulaic.parser.algos", "formulas").tokenize(text)
    return [token.token for token in tokens if token.kind.name == "NAME"]


def _with_names_resolved(text: str, terms: list[Term], columns: Collection[str]) -> Formula:
    """Return a `Formula` for one side's terms, having found what each name in them refers to.

    A name is looked for among the columns, then among the built-in functions, and then among the
    variables of the user's code that called jaxreg.
    """
    built_in = {*require("formulaic.transforms", "formulas").TRANSFORMS, *extra_functions()}
    # Q("name") looks up a column by its name, which cannot work when columns go by aliases.
    built_in.discard("Q")
    caller = users_frame()[0]
    callers_variables = {**caller.f_builtins, **caller.f_globals, **caller.f_locals}

    used_columns = []
    scope = {}
    for factor in factors_of(terms):
        if factor.kind == "lookup":
            used_columns.append(factor.text)
        if factor.kind != "python":
            continue

        values = expressions.values_named(factor.text)
        for name in expressions.all_named(factor.text):
            if name in columns and name in values:
                used_columns.append(name)
            elif name in built_in:
                continue
            elif name in callers_variables:
                scope[name] = callers_variables[name]
            elif name in values:
                raise no_such_column(name, columns)
            else:
                raise _no_such_function(name)

    return Formula(text=text, terms=terms, columns=list(dict.fromkeys(used_columns)), scope=scope)


def _no_such_function(name: str) -> ValueError:
    """Return the error for an unknown function, with advice for some that R and patsy have."""
    cures = {
        "offset": either("Pass offset= or exposure= beside the formula.", "Pass --exposure."),
        "strata": either("Pass strata= beside the formula.", "Pass --strata."),
        "Q": "Put a column's name in backticks.",
        "factor": "Write C(column).",
        "Surv": f"Write 'time + event ~ ...', and pass any start as {option('entry')}.",
    }
    cure = cures.get(name, f"There are {_function_names()}.")
    return ValueError(f"The formula calls {name}, which is unknown. {cure}")


def _function_names() -> str:
    """Return the listed functions for a message, without second spellings such as np.log."""
    return ", ".join(sorted(name for name in FUNCTIONS if "." not in name))
