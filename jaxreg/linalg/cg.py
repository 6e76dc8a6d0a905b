"""Preconditioned conjugate gradients (Hestenes and Stiefel, 1952), for a batch of systems.

Each row of the right side belongs to a separate system A x = rhs, with A symmetric and positive
semidefinite. A is only needed as a function, so Newton's method uses this where the Hessian is too
large to build (`newton/hessians/products.py`). The systems advance together, and a system that has
finished takes steps of length 0.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg.arrays import Array, Operator, dot, namespace, ratio
from jaxreg.linalg.loops import repeat


class Search(NamedTuple):
    """The state of conjugate gradients, for q systems of p unknowns each."""

    x: Array  # (q, p), the current solution
    residual: Array  # (q, p), rhs - A x
    size: Array  # (q, 1), residual . precondition(residual), a squared norm of the residual
    direction: Array  # (q, p), the direction of the next step
    going: Array  # (q, 1), whether the system is still being solved
    steps: Array | int  # the number of steps taken so far


def conjugate_gradients(
    times: Operator,
    rhs: Array,
    precondition: Operator,
    solved: Callable[[Search], Array],
    limit: int,
) -> Search:
    """Solve A x = rhs for each row of `rhs`, starting from 0, and return the final state.

    A system stops when it is solved, or when it meets a direction without positive curvature.
    Those that are still `going` in the result ran out of steps.

    Args:
        times: Multiplies each row by its A.
        rhs: The right sides, of shape (q, p).
        precondition: Multiplies each row by an approximate inverse of its A.
        solved: Returns a column of flags that say which systems are accurate enough.
        limit: The most steps to take.
    """

    def stop_solved_systems(search: Search) -> Search:
        going = search.going & (search.size > 0) & ~solved(search)
        return search._replace(going=going)

    def step(search: Search) -> Search:
        """Minimize along the current direction, and make the next one conjugate to it."""
        product = times(search.direction)
        curvature = dot(search.direction, product)
        # `ratio` gives 0 where the curvature is not positive, and that stops the system.
        step_length = search.going * ratio(search.size, curvature)

        residual = search.residual - step_length * product
        preconditioned = precondition(residual)
        size = dot(residual, preconditioned)
        beta = search.going * ratio(size, search.size)

        advanced = Search(
            x=search.x + step_length * search.direction,
            residual=residual,
            size=size,
            direction=preconditioned + beta * search.direction,
            going=step_length > 0,
            steps=search.steps + 1,
        )
        return stop_solved_systems(advanced)

    def unfinished(search: Search) -> Array:
        return search.going & (search.steps < limit)

    direction = precondition(rhs)
    size = dot(rhs, direction)
    zeros = namespace(rhs).zeros_like(rhs)
    start = Search(x=zeros, residual=rhs, size=size, direction=direction, going=size > 0, steps=0)
    return repeat(unfinished, step, stop_solved_systems(start))
