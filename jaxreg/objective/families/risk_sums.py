"""Sums over Cox's risk sets, in m log m steps that only add, so that nothing cancels.

Rows lie on the last axis, in order of time. A risk set's unit is exp of about its largest eta, so
that none overflows or vanishes.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from scipy.sparse import csr_array

from jaxreg.linalg.arrays import Array, Operator, namespace
from jaxreg.linalg.running import levels, running_sum

_LARGEST_EXPONENT = 30  # for a row that is not in the risk set at its own time, over that unit


class RiskSums(NamedTuple):
    """At one eta."""

    eta: Array  # each row's, less the log of the unit at its own time
    own: Array  # exp of that
    over_rows: Operator  # at each event, the sum of weight x risk x v over those at risk
    over_events: Operator  # for each row, the sum of weight x its risk x v over the events it saw


class Nested(NamedTuple):
    """Each row is at risk from the start, so each set holds all the later ones."""

    first: Array  # the first and the last row with the same time
    last: Array

    def at(self, eta: Array, weights: Array, event: Array) -> RiskSums:
        xp, (first, last) = namespace(eta), self
        level = levels(eta[..., ::-1], weights[::-1] > 0)[..., ::-1]
        if level.shape[-1] > 1:  # rows with the same time have one risk set
            level = level.take(first, -1)
        eta = xp.minimum(eta - level, _LARGEST_EXPONENT)
        own = xp.exp(eta)
        risk, deaths = weights * own, weights * event

        def over_rows(v: Array) -> Array:
            sums = running_sum((risk * v)[..., ::-1], level[..., ::-1])
            return sums.take(len(first) - 1 - first, -1)

        def over_events(v: Array) -> Array:
            return own * running_sum(deaths * v, -level).take(last, -1)

        return RiskSums(eta=eta, own=own, over_rows=over_rows, over_events=over_events)


def _marks(parts: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]) -> csr_array:
    rows, columns = (np.concatenate(each, dtype=np.int32) for each in zip(*parts, strict=True))
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)


def _covering_nodes(start: np.ndarray, stop: np.ndarray, leaves: int) -> csr_array:
    """(nodes, rows): the fewest nodes whose leaves are those from start to stop - 1."""
    rows, low, high = np.arange(len(start)), start + leaves, stop + leaves
    parts = [(rows[:0], rows[:0])]
    while (left := low < high).any():
        rows, low, high = rows[left], low[left], high[left]
        parts += [
            (ends[own], rows[own]) for ends, own in ((low, low % 2 > 0), (high - 1, high % 2 > 0))
        ]
        low, high = (low + 1) // 2, high // 2
    return _marks(parts, (2 * leaves + 1, len(start)))


def _in_own_units(marks: csr_array, exponents: np.ndarray) -> tuple[csr_array, np.ndarray]:
    """exp of each column's exponent less the largest in the row, and those largest."""
    (rows, columns), top = marks.nonzero(), np.full(marks.shape[0], -np.inf, exponents.dtype)
    np.maximum.at(top, rows, exponents[columns])
    return csr_array((np.exp(exponents[columns] - top[rows]), (rows, columns)), marks.shape), top


def _through(chains: list[list[csr_array]]) -> Callable[[Array], np.ndarray]:
    """The product with each matrix of a chain in turn. There is one for each fit, or for all."""

    def times(v: Array) -> np.ndarray:
        by_chain = np.reshape(v, (-1, len(chains), v.shape[-1])).transpose(1, 2, 0)
        found = [
            last @ (second @ (first @ own))
            for (first, second, last), own in zip(chains, by_chain, strict=True)
        ]
        return np.array(found, v.dtype).transpose(2, 0, 1).reshape(v.shape)

    return times


class Intervals(NamedTuple):
    """Each row is at risk for a run of event times, as with strata or late entry. For the host.

    The event times are the leaves of a segment tree. A row adds its risk to the few nodes that
    cover its run, and a risk set is the sum of the nodes above its leaf.
    """

    members: csr_array  # (nodes, rows)
    above: csr_array  # (event times, nodes)
    own_time: csr_array  # (rows, event times)

    @classmethod
    def of(cls, entry: np.ndarray, time: np.ndarray, used: np.ndarray, event: np.ndarray) -> Self:
        """A row that is `used` is at risk at each t with entry < t <= time."""
        times = np.unique(time[used & event])
        start, stop = (times.searchsorted(each, "right") for each in (entry, time))
        members, leaves = _covering_nodes(start, stop * used, len(times)), np.arange(len(times))
        paths = [(leaves, (leaves + len(times)) >> up) for up in range(len(times).bit_length() + 1)]
        occupied = np.flatnonzero(np.diff(members.indptr))
        rows = np.flatnonzero(np.isin(time, times))
        return cls(
            members=members[occupied],
            above=_marks(paths, (len(times), members.shape[0]))[:, occupied],
            own_time=_marks([(rows, stop[rows] - 1)], (len(time), len(times))),
        )

    def at(self, eta: Array, weights: Array, event: Array) -> RiskSums:
        level, chains = levels(eta, weights > 0), [list(self)]
        if one_unit := level.shape[-1] == 1:
            eta = eta - level
        else:
            each = [self._for_wide_range(own) for own in np.reshape(eta, (-1, len(weights)))]
            chains, eta = [own[0] for own in each], np.reshape([own[1] for own in each], eta.shape)
        own = np.exp(eta := np.minimum(eta, _LARGEST_EXPONENT))
        risk = own if one_unit else np.ones_like(own)  # else it is in the matrices
        forward, back = _through(chains), _through([[a.T for a in c[::-1]] for c in chains])
        return RiskSums(
            eta=eta,
            own=own,
            over_rows=lambda v: forward(weights * risk * v),
            over_events=lambda v: risk * back(weights * event * v),
        )

    def _for_wide_range(self, eta: np.ndarray) -> tuple[list[csr_array], np.ndarray]:
        members, of_nodes = _in_own_units(self.members, eta)
        above, of_times = _in_own_units(self.above, of_nodes)
        return [members, above, self.own_time], eta - self.own_time @ of_times
