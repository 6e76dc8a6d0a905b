"""The cost as one minibatch estimates it."""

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
    problem: Problem
    lam: Array
    weight: Array  # of all the rows
    key: Array
    size: int

    def cost_at(self, step: Array, order: Array) -> tuple[SplitCost, Array]:
        """This step's cost, and the order of the rows, which each epoch shuffles anew."""
        rows, m = self.problem.rows, len(order)
        place, key = step % (m // self.size), jax.random.fold_in(self.key, step)
        order = jax.lax.cond(
            place == 0, lambda: varying_like(jax.random.permutation(key, m), order), lambda: order
        )
        chosen = jax.lax.dynamic_slice_in_dim(order, place * self.size, self.size)
        if rows.layout.mesh is None:
            batch = replace(self.problem, rows=rows.pick(lambda a: a[chosen]))
            if is_read_in_blocks(self.problem):
                batch = for_evaluation(batch)
        else:  # rows stay on their devices
            weights = rows.weights * jnp.zeros(m, bool).at[chosen].set(True)
            batch = replace(self.problem, rows=rows._replace(weights=weights), weighted=True)
        share = self.size / m
        return SplitCost.of(batch, share * self.lam, share * self.weight), order
