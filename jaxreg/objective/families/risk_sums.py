"""The two kinds of sum over Cox's risk sets that `risk_sets.py` needs.

With weights w, events d (0 or 1) and risks r = exp(eta):

    over_rows(v)[k]   = sum of w_i r_i v_i, over the rows i that are at risk at the time of event k
    over_events(v)[i] = r_i * sum of w_k d_k v_k, over the events k at which row i is at risk

Done directly, each takes m^2 steps for m rows. Here they take m log m at most, and never subtract
one partial sum from another, which could lose digits. `NestedSets` serves rows that are all at risk
from the start. `IntervalSets` serves strata and late entry.

exp(eta) may overflow in one risk set and vanish in another. So each risk set measures risks in its
own "unit", which is exp of about its largest eta. The log of a unit is called a "level", as in
`linalg/exponential_sums.py`. `over_rows` is in the unit of event k, and `over_events` takes r_i in
that unit too, so the units cancel in all of Cox's formulas. If eta is a NumPy array with a narrow
range, one level serves all the risk sets, and the array of levels has a last axis of length 1.

Rows lie on the last axis, in order of time. Any axes before it are a batch of fits.
"""

from collections.abc import Callable
from typing import NamedTuple, Self, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from jaxreg.linalg.arrays import Array, Operator, namespace
from jaxreg.linalg.exponential_sums import levels, running_sum

# A row that is not in the risk set at its own time, such as one of weight 0, may lie far above that
# set's level. Its log risk is capped, so that the risk and its square are finite in float32.
_MAX_LOG_RISK = 30

# Three sparse matrices, to be applied in turn.
_Chain: TypeAlias = list[csr_array]


class RiskSums(NamedTuple):
    """The risks and the two sums, at one eta."""

    log_risk: Array  # Each row's eta, minus the level at its own time.
    risk: Array  # exp(log_risk).
    over_rows: Operator
    over_events: Operator


class NestedSets(NamedTuple):
    """Risk sets of rows that are all at risk from the start, so each holds all the later ones.

    `over_rows` is then a cumulative sum from the last row back, and `over_events` is one forwards.
    """

    first: Array  # For each row, the first row that has the same time.
    last: Array  # And the last such row.

    def at(self, eta: Array, weights: Array, event: Array) -> RiskSums:
        """Return the risks and the sums at this eta."""
        xp = namespace(eta)
        level = levels(eta[..., ::-1], weights[::-1] > 0)[..., ::-1]
        if level.shape[-1] > 1:
            # Rows with the same time have one risk set, and so must have one level.
            level = level.take(self.first, -1)

        log_risk = xp.minimum(eta - level, _MAX_LOG_RISK)
        risk = xp.exp(log_risk)
        weighted_risk = weights * risk
        weighted_event = weights * event

        def over_rows(v: Array) -> Array:
            reversed_sums = running_sum((weighted_risk * v)[..., ::-1], level[..., ::-1])
            reversed_first = len(self.first) - 1 - self.first
            return reversed_sums.take(reversed_first, -1)

        def over_events(v: Array) -> Array:
            return risk * running_sum(weighted_event * v, -level).take(self.last, -1)

        return RiskSums(log_risk=log_risk, risk=risk, over_rows=over_rows, over_events=over_events)


class IntervalSets(NamedTuple):
    """Risk sets of rows that are each at risk for a run of event times. They need NumPy arrays.

    The distinct event times are the leaves of a segment tree. A row adds its risk to the few nodes
    that cover its run, and a risk set is the sum of the nodes on the path from its leaf to the
    root. So `over_rows` is a product with the three 0/1 matrices below in turn, and `over_events`
    is the transposed product.

    The tree is stored as a heap: node j has the children 2j and 2j + 1, and the leaves come last.
    """

    members: csr_array  # (nodes, rows): the nodes that cover each row's run.
    ancestors: csr_array  # (event times, nodes): each leaf and the nodes above it.
    time_of_row: csr_array  # (rows, event times): each row's time, if an event happens then.

    @classmethod
    def of(
        cls, entry: np.ndarray, time: np.ndarray, has_weight: np.ndarray, event: np.ndarray
    ) -> Self:
        """Build the tree. A row that has weight is at risk at each t with entry < t <= time."""
        event_times = np.unique(time[has_weight & event])
        n_times = len(event_times)
        start = event_times.searchsorted(entry, "right")
        stop = event_times.searchsorted(time, "right")
        members = _covering_nodes(start, np.where(has_weight, stop, 0), n_times)

        leaves = np.arange(n_times)
        heights = range(n_times.bit_length() + 1)
        paths = [(leaves, (leaves + n_times) >> height) for height in heights]
        ancestors = _indicator_matrix(paths, (n_times, members.shape[0]))

        rows = np.flatnonzero(np.isin(time, event_times))
        time_of_row = _indicator_matrix([(rows, stop[rows] - 1)], (len(time), n_times))

        # A node that covers no row adds nothing to any sum, and is dropped.
        occupied = np.flatnonzero(np.diff(members.indptr))
        return cls(
            members=members[occupied], ancestors=ancestors[:, occupied], time_of_row=time_of_row
        )

    def at(self, eta: Array, weights: Array, event: Array) -> RiskSums:
        """Return the risks and the sums at this eta."""
        level = levels(eta, weights > 0)
        has_one_level = level.shape[-1] == 1
        if has_one_level:
            chains = [[self.members, self.ancestors, self.time_of_row]]
            log_risk = eta - level
        else:
            chains, log_risk = self._chains_with_risks(eta)
        log_risk = np.minimum(log_risk, _MAX_LOG_RISK)
        risk = np.exp(log_risk)

        # With many levels, the matrices already hold the risks.
        factor = risk if has_one_level else np.ones_like(risk)
        forward = _chain_product(chains)
        backward = _chain_product([_transposed(chain) for chain in chains])
        return RiskSums(
            log_risk=log_risk,
            risk=risk,
            over_rows=lambda v: forward(weights * factor * v),
            over_events=lambda v: factor * backward(weights * event * v),
        )

    def _chains_with_risks(self, eta: Array) -> tuple[list[_Chain], Array]:
        """Return a chain for each fit, and the log risks, where eta is too wide for one level.

        Each node and each event time gets its own level. The matrices then hold the factors that
        convert from one unit to the next, instead of ones.
        """
        chains = []
        log_risks = []
        for fit_eta in np.reshape(eta, (-1, eta.shape[-1])):
            members, node_levels = _scaled_exponentials(self.members, fit_eta)
            ancestors, time_levels = _scaled_exponentials(self.ancestors, node_levels)
            chains.append([members, ancestors, self.time_of_row])
            log_risks.append(fit_eta - self.time_of_row @ time_levels)
        return chains, np.reshape(log_risks, eta.shape)


def _indicator_matrix(
    positions: list[tuple[np.ndarray, np.ndarray]], shape: tuple[int, int]
) -> csr_array:
    """Return a sparse matrix with ones at the positions, given as pairs (rows, columns)."""
    rows = np.concatenate([rows for rows, _ in positions], dtype=np.int32)
    columns = np.concatenate([columns for _, columns in positions], dtype=np.int32)
    return csr_array((np.ones(len(rows), np.float32), (rows, columns)), shape=shape)


def _covering_nodes(start: np.ndarray, stop: np.ndarray, n_leaves: int) -> csr_array:
    """Return a (nodes, rows) matrix of the fewest nodes that cover the leaves start to stop - 1.

    This is the bottom-up range query of a segment tree, for all the rows at once.
    """
    rows = np.arange(len(start))
    low = start + n_leaves
    high = stop + n_leaves
    # The empty first entry lets the list be concatenated even if no row is ever at risk.
    positions = [(rows[:0], rows[:0])]

    while (low < high).any():
        unfinished = low < high
        rows = rows[unfinished]
        low = low[unfinished]
        high = high[unfinished]

        # A node at either end is taken if its sibling lies outside the range. The parents cover
        # the rest.
        takes_low = low % 2 > 0
        takes_high = high % 2 > 0
        positions.append((low[takes_low], rows[takes_low]))
        positions.append((high[takes_high] - 1, rows[takes_high]))
        low = (low + 1) // 2
        high = high // 2
    return _indicator_matrix(positions, (2 * n_leaves + 1, len(start)))


def _scaled_exponentials(pattern: csr_array, exponents: np.ndarray) -> tuple[csr_array, np.ndarray]:
    """Return the pattern filled with exp(exponents[column] - level[row]), and those levels.

    A row's level is the largest exponent among its columns, so no entry exceeds 1.
    """
    rows, columns = pattern.nonzero()
    level = np.full(pattern.shape[0], -np.inf, exponents.dtype)
    np.maximum.at(level, rows, exponents[columns])
    entries = np.exp(exponents[columns] - level[rows])
    return csr_array((entries, (rows, columns)), pattern.shape), level


def _transposed(chain: _Chain) -> _Chain:
    return [matrix.T for matrix in reversed(chain)]


def _chain_product(chains: list[_Chain]) -> Callable[[Array], np.ndarray]:
    """Return the function that applies the chains. There is one for each fit, or one for all."""

    def times(v: Array) -> np.ndarray:
        # The axes become (chains, rows, vectors), so that each chain takes its vectors at once.
        by_chain = np.reshape(v, (-1, len(chains), v.shape[-1])).transpose(1, 2, 0)
        products = [
            third @ (second @ (first @ vectors))
            for (first, second, third), vectors in zip(chains, by_chain, strict=True)
        ]
        return np.array(products, v.dtype).transpose(2, 0, 1).reshape(v.shape)

    return times
