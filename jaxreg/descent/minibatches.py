"""The cost as one minibatch of rows estimates it, for stochastic gradient descent.

Each epoch shuffles the m rows and cuts them into m // size minibatches. The rows that are left over
sit out that epoch. `first_order.py` asks for a new cost at each step.
"""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreg.descent.steps import SplitCost
from jaxreg.linalg.arrays import Array
from jaxreg.linalg.meshes import varying_like
from jaxreg.objective.cost import for_evaluation, is_read_in_blocks
from jaxreg.objective.problem import Problem


class Minibatches(NamedTuple):
    """All that is needed to draw a problem's minibatches, apart from the order of its rows."""

    problem: Problem
    lam: Array
    total_weight: Array  # of all the rows
    key: Array
    size: int  # the number of rows in a minibatch

    def cost_at(self, step: Array, row_order: Array) -> tuple[SplitCost, Array]:
        """Return the cost for this step number, and the row order to pass to the next step."""
        m = len(row_order)
        place_in_epoch = step % (m // self.size)
        key = jax.random.fold_in(self.key, step)

        def shuffled() -> Array:
            return varying_like(jax.random.permutation(key, m), row_order)

        new_order = jax.lax.cond(place_in_epoch == 0, shuffled, lambda: row_order)
        chosen = jax.lax.dynamic_slice_in_dim(new_order, place_in_epoch * self.size, self.size)
        minibatch = self._on_rows(chosen)

        # The divisor is the minibatch's expected weight, not its actual one, so that the estimate
        # is unbiased. lam is multiplied by the same share, which leaves the penalty as it is in J.
        share = self.size / m
        cost = SplitCost.of(minibatch, share * self.lam, share * self.total_weight)
        return cost, new_order

    def _on_rows(self, chosen: Array) -> Problem:
        """Return the problem that has only the rows with these indices."""
        rows = self.problem.rows

        if rows.layout.mesh is not None:
            # Rows must stay on their devices, so the others are given a weight of 0.
            is_chosen = jnp.zeros(rows.shape[0], bool).at[chosen].set(True)
            masked_rows = rows._replace(weights=rows.weights * is_chosen)
            return replace(self.problem, rows=masked_rows, weighted=True)

        minibatch = replace(self.problem, rows=rows.pick(lambda array: array[chosen]))
        if is_read_in_blocks(self.problem):
            # X was too large to clean as a whole, so its rows of weight 0 may still hold NaN.
            return for_evaluation(minibatch)
        return minibatch
