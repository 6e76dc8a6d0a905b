"""A formula's terms as columns of numbers, through formulaic."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from scipy.sparse import csr_array, hstack

from jaxreg.extras import require
from jaxreg.tables.formulas import expressions
from jaxreg.tables.formulas.formula import INTERCEPT, Factor, Formula, Term, label
from jaxreg.tables.formulas.state import packed, unpacked
from jaxreg.tables.formulas.transforms import added
from jaxreg.tables.schema import is_worth_sparse
from jaxreg.tables.text import printable

if TYPE_CHECKING:
    from formulaic import ModelMatrix
    from pandas import DataFrame

_MOST_FEATURES = 100_000  # formulaic makes them one at a time


class Evaluated(NamedTuple):
    X: np.ndarray | csr_array  # without the intercept
    made: dict[str, list[str]]  # each term's features
    transforms: object  # what they have learned, packed
    levels: object  # those of each categorical factor, packed


@dataclass(frozen=True, kw_only=True)
class Evaluator:
    """It takes a frame whose columns go by their aliases."""

    formula: Formula
    labelled: list[str]  # the columns that hold categories
    transforms: object
    levels: object
    all_levels: bool  # whether a factor keeps its first level, unless it names contrasts
    mended: bool  # whether expressions go through `as_meant`. Those of formats 1 and 2 do not.

    def code(self, factor: Factor) -> str:
        code = self.formula.code(factor, self.labelled)
        return expressions.as_meant(code) if self.mended and factor.kind == "python" else code

    def aliases(self, term: Term) -> list[str]:
        return list(dict.fromkeys(a for f in term for a in expressions.aliases_in(self.code(f))))

    def known_levels(self) -> dict[str, list[float | str]]:
        levels = unpacked(self.levels)
        assert isinstance(levels, dict)
        return levels

    def reduced(self, terms: list[Term]) -> "Evaluator":
        """For these terms alone, each without the levels that the others make spare."""
        return replace(self, formula=replace(self.formula, terms=terms), all_levels=False)

    def of(self, data: "DataFrame") -> Evaluated:
        terms = [term for term in self.formula.terms if term != INTERCEPT]
        whole, sparse = list(map(self._keeps_levels, terms)), self._is_sparse(data, terms)
        results = {each: self._run(data, each, sparse) for each in set(whole) or {False}}
        made, parts = {}, []
        for term, each in zip(terms, whole, strict=True):
            spec = results[each].model_spec
            at = spec.term_indices[spec.terms[self.formula.terms.index(term)]]
            made[label(term)] = self._shown(term, [spec.column_names[j] for j in at])
            parts.append((each, at))
        matrices = {each: result.__wrapped__ for each, result in results.items()}
        if len(results) == 1:
            X = matrices.popitem()[1][:, int(self.formula.has_intercept) :]
        else:
            X = (hstack if sparse else np.hstack)([matrices[each][:, at] for each, at in parts])
        spec = next(iter(results.values())).model_spec
        states = {name: state for name, (_, state) in spec.encoder_state.items()}
        return Evaluated(
            X=csr_array(X, dtype=float) if sparse else np.asarray(X, float),
            made=made,
            transforms=packed(spec.transform_state),
            levels=packed({k: s["categories"] for k, s in states.items() if "categories" in s}),
        )

    def _keeps_levels(self, term: Term) -> bool:
        calls = (factor.text for factor in term if factor.kind == "python")
        return self.all_levels and not any(map(expressions.has_contrasts, calls))

    def _shown(self, term: Term, names: list[str]) -> list[str]:
        for factor in term:
            run, written = self.code(factor), self.formula.code(factor, self.labelled)
            names = [name.replace(run, written) for name in names]
        return list(map(expressions.as_written, names))

    def _is_sparse(self, data: "DataFrame", terms: list[Term]) -> bool:
        known, coded = self.known_levels(), set(self.formula.coded_columns.values())

        def levels(factor: Factor) -> int:
            code = self.code(factor)
            if code in known:
                return len(known[code])
            is_factor = self.formula.code(factor) in coded or factor.text in self.labelled
            return data[expressions.aliases_in(code)[0]].nunique() if is_factor else 1

        widths = {label(term): math.prod(map(levels, term)) for term in terms}
        if sum(widths.values()) > _MOST_FEATURES:
            raise ValueError(
                f"The formula makes {sum(widths.values()):,} features, and the limit is "
                f"{_MOST_FEATURES:,}. Merge rare levels in "
                f"{max(widths, key=widths.__getitem__)!r}, "
                "or join its columns into one that holds only the pairs that occur."
            )
        return is_worth_sparse(len(data), sum(widths.values()), len(terms))

    def _run(self, data: "DataFrame", all_levels: bool, sparse: bool) -> "ModelMatrix":
        formulaic = require("formulaic", "formulas")
        types, known = formulaic.parser.types, self.known_levels()
        terms = [
            types.Term([types.Factor(self.code(f), eval_method=f.kind) for f in term])
            for term in self.formula.terms
        ]
        kind = types.Factor.Kind.CATEGORICAL
        spec = formulaic.ModelSpec(
            formula=formulaic.SimpleFormula(terms, _ordering="none"),
            ensure_full_rank=not all_levels,
            na_action="ignore",
            output="sparse" if sparse else "numpy",
            transform_state=unpacked(self.transforms),
            encoder_state={name: (kind, {"categories": each}) for name, each in known.items()},
        )
        try:
            with np.errstate(all="ignore"):
                return spec.get_model_matrix(data, context=added() | self.formula.scope)
        except (formulaic.errors.FormulaicError, TypeError) as error:
            cause = printable(expressions.as_written(str(error)))
            raise ValueError(f"The formula {self.formula.text!r} fails. {cause}") from error
