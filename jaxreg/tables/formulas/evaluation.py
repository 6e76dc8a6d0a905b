"""Evaluate a formula's terms as columns of numbers, through formulaic.

This is the only module that runs a formula's code. The `data` that it takes is a pandas frame which
`FormulaSchema` has prepared: its gaps are filled, and its columns go by their aliases (see
`expressions.py`).

Without a penalty, a category needs a reference level, or its indicators are collinear with the
intercept. With a penalty it is better to keep all the levels, so that the fit does not depend on
which one comes first. formulaic makes that choice for a whole formula at once. But a term that
names its contrasts, such as C(g, contr.sum), must keep them. So a formula with both kinds of term
is evaluated twice, and each term takes its features from the run that suits it.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from jaxreg.extras import require
from jaxreg.tables.formulas import expressions, rewriting
from jaxreg.tables.formulas.formula import INTERCEPT, Factor, Formula, Term, label
from jaxreg.tables.formulas.state import packed, unpacked
from jaxreg.tables.formulas.transforms import extra_functions
from jaxreg.tables.matrix import is_worth_sparse
from jaxreg.tables.text import printable

if TYPE_CHECKING:
    from formulaic import ModelMatrix, ModelSpec
    from pandas import DataFrame

# formulaic makes features one at a time, so far more than this would seem to hang.
_MAX_FEATURES = 100_000


class Evaluated(NamedTuple):
    """The features that a formula made of some rows, and what it learned from them."""

    X: np.ndarray | csr_array  # (rows, features), without the intercept's column
    made: dict[str, list[str]]  # the names of each term's features
    transforms: object  # as in `Evaluator`
    levels: object


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """A formula, and the state with which it is evaluated. Pickles hold these fields.

    Attributes:
        formula: One side of a formula.
        labelled: The names of the columns that hold categories.
        transforms: What the stateful transforms have learned, in the form of `state.packed`. If it
            is empty, they learn from the rows that they are given.
        levels: The levels of each categorical factor by its code, likewise packed or empty.
        all_levels: Whether every level gets an indicator, with no reference level. This does not
            apply to a term that names its contrasts.
        mended: Whether expressions go through `rewriting.as_meant`. They do not in models that were
            saved in versions 1 and 2 of the model file's format.
    """

    formula: Formula
    labelled: list[str]
    transforms: object
    levels: object
    all_levels: bool
    mended: bool

    def code(self, factor: Factor) -> str:
        """Return the code that is run for a factor."""
        code = self.formula.code(factor, self.labelled)
        if self.mended and factor.kind == "python":
            return rewriting.as_meant(code)
        return code

    def aliases(self, term: Term) -> list[str]:
        """Return the distinct aliases of the columns that a term uses."""
        aliases = []
        for factor in term:
            aliases += expressions.aliases_in(self.code(factor))
        return list(dict.fromkeys(aliases))

    def known_levels(self) -> dict[str, list[float | str]]:
        """Return the levels that each categorical factor had in training, by the factor's code."""
        levels = unpacked(self.levels)
        assert isinstance(levels, dict)
        return levels

    def reduced(self, terms: list[Term]) -> "Evaluator":
        """Return an evaluator of only these terms, which drops levels to give them full rank."""
        return replace(self, formula=replace(self.formula, terms=terms), all_levels=False)

    def of(self, data: "DataFrame") -> Evaluated:
        """Return the features of these rows, and the state after seeing them."""
        terms = [term for term in self.formula.terms if term != INTERCEPT]
        choices = [self._keeps_all_levels(term) for term in terms]
        sparse = self._should_be_sparse(data, terms)

        # A formula with only an intercept still needs one run.
        needed_choices = set(choices) or {False}
        runs = {choice: self._run(data, choice, sparse) for choice in needed_choices}

        feature_names = {}
        sources = []  # for each term, its run and the indices of its features in that run
        for term, choice in zip(terms, choices, strict=True):
            spec = runs[choice].model_spec
            formulaic_term = spec.terms[self.formula.terms.index(term)]
            indices = spec.term_indices[formulaic_term]
            names = [spec.column_names[index] for index in indices]
            feature_names[label(term)] = self._as_written(term, names)
            sources.append((runs[choice], indices))

        # A ModelMatrix is a proxy, and `__wrapped__` is the array behind it.
        first_run = next(iter(runs.values()))
        if len(runs) == 1:
            first_feature = 1 if self.formula.has_intercept else 0
            X = first_run.__wrapped__[:, first_feature:]
        else:
            stack = hstack if sparse else np.hstack
            X = stack([run.__wrapped__[:, indices] for run, indices in sources])

        return Evaluated(
            X=csr_array(X, dtype=float) if sparse else np.asarray(X, float),
            made=feature_names,
            transforms=packed(first_run.model_spec.transform_state),
            levels=packed(_learned_levels(first_run.model_spec)),
        )

    def _keeps_all_levels(self, term: Term) -> bool:
        if not self.all_levels:
            return False
        calls = (factor.text for factor in term if factor.kind == "python")
        return not any(expressions.has_contrasts(call) for call in calls)

    def _as_written(self, term: Term, names: list[str]) -> list[str]:
        """Return formulaic's names for a term's features, with the rewriting of its code undone."""
        for factor in term:
            code_as_run = self.code(factor)
            code_as_written = self.formula.code(factor, self.labelled)
            names = [name.replace(code_as_run, code_as_written) for name in names]
        return [expressions.as_written(name) for name in names]

    def _should_be_sparse(self, data: "DataFrame", terms: list[Term]) -> bool:
        """Return whether X is best stored sparse, and raise an error if it would be too wide."""
        widths = self._estimated_widths(data, terms)
        features = sum(widths.values())
        if features > _MAX_FEATURES:
            widest = max(widths, key=lambda term: widths[term])
            raise ValueError(
                f"The formula makes {features:,} features, and the limit is {_MAX_FEATURES:,}. "
                f"Merge rare levels in {widest!r}, or join its columns into one that holds only "
                "the pairs that occur."
            )
        return is_worth_sparse(len(data), features, len(terms))

    def _estimated_widths(self, data: "DataFrame", terms: list[Term]) -> dict[str, int]:
        """Return a rough count of each term's features: the product of its factors' level counts.

        A factor that is not a category counts as 1, even if it is a spline.
        """
        known_levels = self.known_levels()
        coded_factors = set(self.formula.coded_columns.values())

        def level_count(factor: Factor) -> int:
            code = self.code(factor)
            if code in known_levels:
                return len(known_levels[code])
            if self.formula.code(factor) in coded_factors or factor.text in self.labelled:
                column = expressions.aliases_in(code)[0]
                return data[column].nunique()
            return 1

        return {label(term): math.prod(level_count(factor) for factor in term) for term in terms}

    def _run(self, data: "DataFrame", all_levels: bool, sparse: bool) -> "ModelMatrix":
        """Return formulaic's matrix for the whole formula, the intercept's column included."""
        formulaic = require("formulaic", "formulas")
        spec = self._model_spec(all_levels, sparse)
        try:
            # A value such as log(0) is refused later, in a message that names its row.
            with np.errstate(all="ignore"):
                return spec.get_model_matrix(data, context=extra_functions() | self.formula.scope)
        except (formulaic.errors.FormulaicError, TypeError) as error:
            cause = printable(expressions.as_written(str(error)))
            raise ValueError(f"The formula {self.formula.text!r} fails. {cause}") from error

    def _model_spec(self, all_levels: bool, sparse: bool) -> "ModelSpec":
        """Return the formula and its state as formulaic's objects, with no text parsed again."""
        formulaic = require("formulaic", "formulas")
        types = formulaic.parser.types
        encoder_state = {
            code: (types.Factor.Kind.CATEGORICAL, {"categories": levels})
            for code, levels in self.known_levels().items()
        }

        terms = []
        for term in self.formula.terms:
            factors = [types.Factor(self.code(factor), eval_method=factor.kind) for factor in term]
            terms.append(types.Term(factors))

        return formulaic.ModelSpec(
            formula=formulaic.SimpleFormula(terms, _ordering="none"),
            ensure_full_rank=not all_levels,
            na_action="ignore",  # By default, formulaic would drop a row that holds NaN.
            output="sparse" if sparse else "numpy",
            transform_state=unpacked(self.transforms),
            encoder_state=encoder_state,
        )


def _learned_levels(spec: "ModelSpec") -> dict[str, object]:
    """Return the levels that formulaic found for each categorical factor, by the factor's code."""
    return {
        code: state["categories"]
        for code, (_, state) in spec.encoder_state.items()
        if "categories" in state
    }
