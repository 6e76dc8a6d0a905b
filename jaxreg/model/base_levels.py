"""Rewrite a model's coefficients as contrasts with a base level of each category.

Under a penalty a category keeps an indicator for every level, so only the differences between its
coefficients mean anything. Tables show those differences, as R's treatment contrasts do.

The indicators x_k of a category's levels add up to a column that the model already has, called
their margin. For a main effect the margin is the intercept's column of ones. For the features
area[k]:age it is age. So for any base level b,

    sum_k theta_k x_k = theta_b margin + sum_k (theta_k - theta_b) x_k.

That is a shift: subtract theta_b from the coefficient of every level, and add it to that of the
margin. No prediction changes. With the levels A, B and C, and the base A:

                  intercept    area=A    area=B    area=C
    theta            10          1         3         7
    contrasts        11          0         2         6

A shift is linear in theta. So the result is a sparse matrix that serves for any theta, and for its
covariance. The matrix starts as the identity, and each shift is a row operation on it.

Here a term is a set of features that differ only in their levels, and a position is an index into
theta. `coefficients.py` calls `against_base_levels`.
"""

import math
from collections import defaultdict
from typing import NamedTuple, TypeAlias

import numpy as np
from scipy.sparse import csr_array, eye_array

from jaxreg.model.assessment import INTERCEPT
from jaxreg.model.estimate import Estimate
from jaxreg.model.features import Feature, Layout

_INTERCEPT = Feature(INTERCEPT, levels={})

# For each combination of levels of some categories, the positions of the features that have it.
_Groups: TypeAlias = dict[tuple[str, ...], list[int]]


class Row(NamedTuple):
    """What one contrast stands for."""

    feature: Feature
    base: dict[str, str]  # For each category of the feature, the level that it is compared with.


class Coding(NamedTuple):
    """`contrasts @ theta` has a value for each of `rows`, of which the intercept is the first."""

    contrasts: csr_array  # Of shape (n + 1, n + 1). The row of a base level is all zeros.
    rows: list[Row]


class _Term(NamedTuple):
    """Features that differ only in their levels. The intercept is the term with no factors."""

    numbers: frozenset[str]  # The names of its numeric factors, such as age in area:age.
    categories: frozenset[str]  # The names of its categorical factors, such as area.
    positions: list[int]


class _Shift(NamedTuple):
    """One use of the identity above. All three fields hold positions."""

    base: int  # The coefficient to move.
    subtract_from: list[int]  # The feature of every level, including the base.
    add_to: list[int]  # The features that add up to the margin.


def against_base_levels(layout: Layout, has_constant: bool, estimate: Estimate | None) -> Coding:
    """Return the contrasts of a model's coefficients with a base level of each category.

    `has_constant` says whether the model has an intercept, or a baseline hazard, that can be the
    margin of a main effect. The `estimate`, if any, helps to choose the base levels.
    """
    if not layout.levels:
        rows = [Row(feature, base={}) for feature in (_INTERCEPT, *layout.features)]
        return Coding(eye_array(len(rows), format="csr"), rows)

    recoding = _Recoding(layout, has_constant)
    bases = {category: recoding.choose_base(category, estimate) for category in layout.levels}

    # Some terms already omit a level, which is their base. Make them omit the chosen one.
    for category, level in bases.items():
        recoding.change_omitted_level(category, level)

    # Shift the terms that have all their levels. A shift adds to an earlier term, so going from
    # last to first means that no term changes after its own turn.
    for term in reversed(recoding.terms):
        recoding.subtract_bases(term, bases)
    return recoding.result()


class _Recoding:
    """A change of coding in progress.

    Its invariant is that `contrasts @ theta`, taken as the coefficients of `features`, makes the
    same predictions as theta does with the model's own features.
    """

    def __init__(self, layout: Layout, has_constant: bool) -> None:
        # These three change as the work goes on, and each is indexed by position.
        self.features = [_INTERCEPT, *layout.features]
        self.contrasts = eye_array(len(self.features), format="csr")
        self.compared_with: dict[int, dict[str, str]] = defaultdict(dict)

        # The rest are fixed. The two indexes save searching all the terms of a wide model.
        self.levels = layout.levels
        self.terms = _group_into_terms(self.features, has_constant)
        self.terms_by_numbers: dict[frozenset[str], list[_Term]] = defaultdict(list)
        self.terms_by_category: dict[str, list[_Term]] = defaultdict(list)
        for term in self.terms:
            self.terms_by_numbers[term.numbers].append(term)
            for category in term.categories:
                self.terms_by_category[category].append(term)

    # The four steps, in the order in which they are called.

    def choose_base(self, category: str, estimate: Estimate | None) -> str:
        """Return the base level: one that some term already omits, or else the first level.

        A level is passed over if no difference from it is estimable, as when it has no events.
        """
        terms = self.terms_by_category[category]
        omitted = {self._omitted_levels(term).get(category) for term in terms}
        # The sort is stable, so this only moves the omitted levels to the front.
        candidates = sorted(self.levels[category], key=lambda level: level not in omitted)
        # `undecided` records the directions of theta that the data do not determine.
        if estimate is None or not estimate.undecided.any():
            return candidates[0]

        main_effect = self._main_effect_positions(category)
        if not main_effect:
            return candidates[0]

        # Row i picks the coefficient of candidate i out of theta. An omitted level's row is zero.
        rows = [row for row, level in enumerate(candidates) if level in main_effect]
        columns = [main_effect[candidates[row]] for row in rows]
        shape = (len(candidates), len(self.features))
        selectors = csr_array((np.ones(len(rows)), (rows, columns)), shape)

        for row, level in enumerate(candidates):
            differences = selectors - selectors[np.full(len(candidates), row)]
            # A difference must be estimable for every target and class, which are axes 1 and 2.
            is_estimable = estimate.is_estimable(differences).all(axis=(1, 2))
            # A level's difference from itself is always estimable, so a second one is needed.
            if is_estimable.sum() > 1:
                return level
        return candidates[0]

    def change_omitted_level(self, category: str, base: str) -> None:
        """Make each term that omits another level of this category omit `base` instead.

        The omitted level has a coefficient of 0, which the shift turns into -theta_b. It needs a
        position to hold that, and takes over the position of the base, which needs none.
        """
        for term in reversed(self.terms_by_category[category]):
            omitted = self._omitted_levels(term).get(category)
            if omitted is None or omitted == base:
                continue

            # Subtracting theta_b a second time at the base's position leaves -theta_b there.
            shifts = [
                shift._replace(subtract_from=[*shift.subtract_from, shift.base])
                for shift in self._shifts(term, {category: base})
            ]
            self._apply(shifts)
            for shift in shifts:
                self.features[shift.base] = self.features[shift.base].with_level(category, omitted)

    def subtract_bases(self, term: _Term, bases: dict[str, str]) -> None:
        """Shift a term that has all its levels, over each category for which it has a margin."""
        if self._omitted_levels(term):
            return
        for categories in self._categories_to_shift(term):
            base = {category: bases[category] for category in categories}
            shifts = self._shifts(term, base)
            if not shifts:
                continue
            self._apply(shifts)
            for position in term.positions:
                self.compared_with[position] |= base

    def result(self) -> Coding:
        """Return the finished contrasts, each labelled with its feature and its base levels."""
        # A term that omits a level is compared with that level, with no need of a shift.
        for term in self.terms:
            omitted = self._omitted_levels(term)
            for position in term.positions:
                self.compared_with[position] |= omitted

        rows = []
        for position, feature in enumerate(self.features):
            bases = self.compared_with[position]
            in_order = {
                category: bases[category] for category in feature.levels if category in bases
            }
            rows.append(Row(feature, in_order))

        self.contrasts.eliminate_zeros()
        return Coding(self.contrasts, rows)

    # Questions about the terms.

    def _main_effect_positions(self, category: str) -> dict[str, int]:
        """Return the position of each level in the term that has this category and nothing else."""
        for term in self.terms_by_category[category]:
            if len(term.categories) == 1 and not term.numbers:
                return {
                    self.features[position].levels[category]: position
                    for position in term.positions
                }
        return {}

    def _omitted_levels(self, term: _Term) -> dict[str, str]:
        """Return the level that has no feature in this term, for each category that has one."""
        omitted = {}
        for category in term.categories:
            present = {self.features[position].levels[category] for position in term.positions}
            for level in self.levels[category]:
                if level not in present:
                    omitted[category] = level
        return omitted

    def _earlier_terms(self, term: _Term) -> list[_Term]:
        """Return the terms that could hold this term's margins: earlier, with the same numbers."""
        similar = self.terms_by_numbers[term.numbers]
        return [other for other in similar if other.positions[0] < term.positions[0]]

    def _categories_to_shift(self, term: _Term) -> list[frozenset[str]]:
        """Return the sets of categories over which the term may add up to an earlier term.

        As in R, these are single categories where possible. In a * b, the term a:b adds up to a
        over b, and to b over a. With no main effects, a:b only adds up to the intercept, over both
        at once. Its combinations of levels are then treated as the levels of one category.
        """
        extra_sets = {term.categories - other.categories for other in self._earlier_terms(term)}
        extra_sets.discard(frozenset())
        smallest_first = sorted(extra_sets, key=lambda extra: (len(extra), sorted(extra)))
        singles = [extra for extra in smallest_first if len(extra) == 1]
        return singles or smallest_first[:1]

    def _grouped_by(self, term: _Term, categories: list[str]) -> _Groups:
        groups = defaultdict(list)
        for position in term.positions:
            levels = self.features[position].levels
            groups[tuple(levels[category] for category in categories)].append(position)
        return groups

    def _margins_in(self, term: _Term, categories: list[str]) -> _Groups:
        """Return the term's features that add up to each combination of these categories' levels.

        A combination is left out unless the term has it with every level of its other categories.
        """
        if not term.categories.issuperset(categories):
            return {}
        others = term.categories.difference(categories)
        full_size = math.prod(len(self.levels[category]) for category in others)
        groups = self._grouped_by(term, categories)
        return {levels: group for levels, group in groups.items() if len(group) == full_size}

    # Shifts.

    def _shifts(self, term: _Term, base: dict[str, str]) -> list[_Shift]:
        """Return the shifts that compare a term with these base levels.

        There is one for each combination of the term's other categories. So to shift area:sex over
        area, there is one for each sex. The list is empty if no earlier term holds all the margins.
        """
        other_categories = sorted(term.categories - base.keys())
        groups = self._grouped_by(term, other_categories)
        for earlier in self._earlier_terms(term):
            margins = self._margins_in(earlier, other_categories)
            if all(levels in margins for levels in groups):
                return [
                    _Shift(base=position, subtract_from=group, add_to=margins[levels])
                    for levels, group in groups.items()
                    for position in group
                    if self._has_levels(position, base)
                ]
        return []

    def _has_levels(self, position: int, levels: dict[str, str]) -> bool:
        return levels.items() <= self.features[position].levels.items()

    def _apply(self, shifts: list[_Shift]) -> None:
        """Do all the shifts at once, as contrasts <- (I + change) @ contrasts."""
        if not shifts:
            return
        # Each entry is (value, row, column). Entries at the same row and column add up.
        entries = []
        for shift in shifts:
            entries += [(-1.0, position, shift.base) for position in shift.subtract_from]
            entries += [(1.0, position, shift.base) for position in shift.add_to]

        values, rows, columns = zip(*entries, strict=True)
        change = csr_array((values, (rows, columns)), self.contrasts.shape)
        self.contrasts = self.contrasts + change @ self.contrasts


def _group_into_terms(features: list[Feature], has_constant: bool) -> list[_Term]:
    """Return the terms, in the order of their first features. `features[0]` is the intercept."""
    positions = defaultdict(list)
    first = 0 if has_constant else 1
    for position in range(first, len(features)):
        feature = features[position]
        positions[feature.numbers, frozenset(feature.levels)].append(position)
    return [
        _Term(numbers, categories, members) for (numbers, categories), members in positions.items()
    ]
