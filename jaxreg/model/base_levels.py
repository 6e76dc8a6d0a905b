"""A model's coefficients as contrasts with a base level of each category.

Under a penalty a category keeps all its levels, and only their differences have a meaning. The
indicators of the levels add up to a margin, such as the intercept's column. So

    sum_k theta_k x_k = theta_b margin + sum_k (theta_k - theta_b) x_k

for any base level b. This is done to each term in turn, from the last, and no prediction changes.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, eye_array

from jaxreg.model.assessment import INTERCEPT
from jaxreg.model.estimate import Estimate
from jaxreg.model.features import Feature, Features

_INTERCEPT = Feature(INTERCEPT, levels={})


class Row(NamedTuple):
    """What one of the contrasts stands for."""

    feature: Feature
    base: dict[str, str]  # the levels that it is compared with, by category


class Coding(NamedTuple):
    """`contrasts @ theta` has a value for each row. The intercept's is the first."""

    contrasts: csr_array
    rows: list[Row]


class _Block(NamedTuple):
    """The features that differ only in their levels."""

    numbers: frozenset[str]
    categories: frozenset[str]
    places: list[int]  # in theta


class _Shift(NamedTuple):
    """The coefficient of `base` is taken from all its `fellows`, and added to the `margin`."""

    base: int
    fellows: list[int]  # with the base itself
    margin: list[int]  # these add up to the same column as all the levels do


def against_bases(features: Features, has_constant: bool, estimate: Estimate | None) -> Coding:
    """`has_constant` is whether an intercept or a baseline hazard takes up a common shift."""
    if not features.levels:
        rows = [Row(feature, base={}) for feature in (_INTERCEPT, *features.each)]
        return Coding(eye_array(len(rows), format="csr"), rows)
    recoding = _Recoding(features, has_constant)
    bases = {category: recoding.base_of(category, estimate) for category in features.levels}
    for category, level in bases.items():
        recoding.replace_base(category, level)
    for block in reversed(recoding.blocks):
        recoding.subtract_bases(block, bases)
    return recoding.finished()


class _Recoding:
    """The contrasts so far, and the features that they are the coefficients of."""

    def __init__(self, features: Features, has_constant: bool) -> None:
        self.levels = features.levels
        self.features = [_INTERCEPT, *features.each]
        self.contrasts = eye_array(len(self.features), format="csr")
        self.bases: dict[int, dict[str, str]] = defaultdict(dict)  # by place in theta
        places = defaultdict(list)
        for place in range(0 if has_constant else 1, len(self.features)):
            feature = self.features[place]
            places[feature.numbers, frozenset(feature.levels)].append(place)
        self.blocks = [_Block(*key, own) for key, own in places.items()]
        self.alike: dict[frozenset[str], list[_Block]] = defaultdict(list)  # by their numbers
        self.having: dict[str, list[_Block]] = defaultdict(list)  # and by each of their categories
        for block in self.blocks:
            self.alike[block.numbers].append(block)
            for category in block.categories:
                self.having[category].append(block)

    def base_of(self, category: str, estimate: Estimate | None) -> str:
        """The level that has no feature, or else the first.

        A level with no events would leave no contrast estimable, so the next one is taken then.
        """
        blocks = (b for b in self.having[category] if len(b.categories) == 1 and not b.numbers)
        places = {self.features[at].levels[category]: at for b in blocks for at in b.places}
        absent = {self._absent_levels(block).get(category) for block in self.having[category]}
        candidates = sorted(self.levels[category], key=lambda level: level not in absent)
        if estimate is None or not estimate.undecided.any() or not places:
            return candidates[0]
        rows = [row for row, level in enumerate(candidates) if level in places]
        columns = [places[candidates[row]] for row in rows]
        shape = len(candidates), len(self.features)
        indicators = csr_array((np.ones(len(rows)), (rows, columns)), shape)
        for row, level in enumerate(candidates):
            differences = indicators - indicators[np.full(len(candidates), row)]
            # Its difference from itself is always estimable, so one more is needed.
            if estimate.is_estimable(differences).all((1, 2)).sum() > 1:
                return level
        return candidates[0]

    def replace_base(self, category: str, level: str) -> None:
        """Where another level has no feature, it takes over that of this one."""
        for block in reversed(self.having[category]):
            absent = self._absent_levels(block).get(category)
            if absent is None or absent == level:
                continue
            shifts = self._shifts(block, {category: level})
            # The absent level's coefficient was 0, so it becomes minus that of the new base.
            self._apply([s._replace(fellows=[*s.fellows, s.base]) for s in shifts])
            for shift in shifts:
                self.features[shift.base] = self.features[shift.base].at_level(category, absent)

    def subtract_bases(self, block: _Block, bases: dict[str, str]) -> None:
        """For a block that has all its levels, as far as earlier terms hold its margins."""
        if self._absent_levels(block):
            return
        for categories in self._spanned(block):
            base = {category: bases[category] for category in categories}
            if shifts := self._shifts(block, base):
                self._apply(shifts)
                for place in block.places:
                    self.bases[place] |= base

    def finished(self) -> Coding:
        for block in self.blocks:
            absent = self._absent_levels(block)
            for place in block.places:
                self.bases[place] |= absent
        rows = []
        for place, feature in enumerate(self.features):
            base = self.bases[place]
            rows.append(Row(feature, {key: base[key] for key in feature.levels if key in base}))
        self.contrasts.eliminate_zeros()
        return Coding(self.contrasts, rows)

    def _absent_levels(self, block: _Block) -> dict[str, str]:
        """For each category that already has a base in this block, that level."""
        absent = {}
        for category in block.categories:
            present = {self.features[place].levels[category] for place in block.places}
            for level in self.levels[category]:
                if level not in present:
                    absent[category] = level
        return absent

    def _earlier(self, block: _Block) -> Iterator[_Block]:
        return (other for other in self.alike[block.numbers] if other.places < block.places)

    def _spanned(self, block: _Block) -> list[frozenset[str]]:
        """The sets of categories over which the block adds up to a part of an earlier one.

        They are single categories, as in R. With no main effects, the cells make one category.
        """
        rests = {block.categories - other.categories for other in self._earlier(block)}
        ordered = sorted(filter(None, rests), key=lambda rest: (len(rest), sorted(rest)))
        return [rest for rest in ordered if len(rest) == 1] or ordered[:1]

    def _shifts(self, block: _Block, base: dict[str, str]) -> list[_Shift]:
        """One for each setting of the block's other categories, or none if a margin is lacking."""
        kept = sorted(block.categories - base.keys())
        groups = self._grouped(block, kept)
        for other in self._earlier(block):
            margins = self._margins(other, kept)
            if groups.keys() <= margins.keys():
                return [
                    _Shift(base=place, fellows=fellows, margin=margins[key])
                    for key, fellows in groups.items()
                    for place in fellows
                    if base.items() <= self.features[place].levels.items()
                ]
        return []

    def _margins(self, block: _Block, kept: list[str]) -> dict[tuple[str, ...], list[int]]:
        """For the kept categories' levels, the features that add up to their indicator."""
        if not block.categories.issuperset(kept):
            return {}
        cells = math.prod(len(self.levels[each]) for each in block.categories.difference(kept))
        return {key: own for key, own in self._grouped(block, kept).items() if len(own) == cells}

    def _grouped(self, block: _Block, kept: list[str]) -> dict[tuple[str, ...], list[int]]:
        groups = defaultdict(list)
        for place in block.places:
            groups[tuple(self.features[place].levels[each] for each in kept)].append(place)
        return groups

    def _apply(self, shifts: list[_Shift]) -> None:
        if not shifts:
            return
        taken = [(-1.0, place, shift.base) for shift in shifts for place in shift.fellows]
        added = [(1.0, place, shift.base) for shift in shifts for place in shift.margin]
        signs, rows, columns = zip(*taken, *added, strict=True)
        change = csr_array((signs, (rows, columns)), self.contrasts.shape)
        self.contrasts = self.contrasts + change @ self.contrasts
