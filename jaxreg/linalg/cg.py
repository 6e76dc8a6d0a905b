"""Conjugate gradients (Hestenes and Stiefel, 1952), for one system in each row."""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg.arrays import Array, Operator, dot, namespace, ratio
from jaxreg.linalg.loops import repeat


class Search(NamedTuple):
    x: Array
    residual: Array  # rhs - times(x)
    size: Array  # its square in the preconditioner's norm
    direction: Array
    going: Array
    steps: Array | int


def conjugate_gradients(
    times: Operator,
    rhs: Array,
    precondition: Operator,
    solved: Callable[[Search], Array],
    limit: int,
) -> Search:
    """x with times(x) = rhs. A row stops once it is `solved`, or meets a flat direction."""

    def judged(search: Search) -> Search:
        return search._replace(going=search.going & (search.size > 0) & ~solved(search))

    def step(search: Search) -> Search:
        product = times(search.direction)
        length = search.going * ratio(search.size, dot(search.direction, product))
        residual = search.residual - length * product
        scaled = precondition(residual)
        size = dot(residual, scaled)
        return judged(
            Search(
                x=search.x + length * search.direction,
                residual=residual,
                size=size,
                direction=scaled + search.going * ratio(size, search.size) * search.direction,
                going=length > 0,
                steps=search.steps + 1,
            )
        )

    first = precondition(rhs)
    size, x = dot(rhs, first), namespace(rhs).zeros_like(rhs)
    start = Search(x=x, residual=rhs, size=size, direction=first, going=size > 0, steps=0)
    return repeat(lambda search: search.going & (search.steps < limit), step, judged(start))
