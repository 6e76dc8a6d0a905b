"""Whitening for a Hessian H that is too ill-conditioned for Cholesky, and may be singular.

Forming H squares the condition number of the rows. Read again in a basis that roughly whitens H,
the rows give it without that loss, which is as accurate as a QR factorization of them.

Along a null direction of H the loss's gradient is all rounding, which a weak penalty would magnify.
But at any lam the optimum has the least penalty along those directions. So they are left out, and
the system is solved among the coefficients of least norm.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, absolute, namespace, ratio
from jaxreg.linalg.loops import chosen_lazily, repeat
from jaxreg.linalg.pencil import equilibrated
from jaxreg.linalg.products import matmul

# An eigenvalue under so many rounding errors of the largest is not known, until the next turn.
_UNRESOLVED = 100
# Two turns find singular values down to a few hundred rounding errors, and three down to one.
_TURNS, _STRICT_TURNS = 2, 3
# A strict search calls v null if |Z v| is within so many rounding errors of each of its terms.
_ROUNDINGS = 2
# A loose one does so if the second turn leaves it an eigenvalue under this power of eps. That is
# well clear of that turn's rounding, and keeps the last direction of NIST's Filip problem.
_LOOSE_NULL = 0.7
# An entry of a null direction is noise if it is within so many of its own rounding errors. But one
# above this power of eps is always kept, as dropping it would move a float32 fit past its `tol`.
_ENTRY_ROUNDINGS = 8
_MOST_NOISE = 0.65


class Directions(NamedTuple):
    """A basis that whitens H, in rising order of curvature."""

    basis: Array
    null: Array  # marks those along which H is 0
    noise: Array  # what rounding may have put in each entry of such a direction of length 1


class _Turn(NamedTuple):
    basis: Array
    values: Array  # the curvature that each direction had before this turn scaled it
    number: Array


def principal_directions(
    hessian: Array, in_basis: Callable[[Array], Array], eps: float, strict: Array
) -> Directions:
    """`in_basis(B)` is B' H B from the rows, whose rounding error is `eps`.

    If the search is `strict`, a direction is null only where rounding could explain all of its
    curvature. That suits a fit that will be called unique.
    """
    xp = namespace(hessian)
    matrix, scale = equilibrated(hessian)
    identity = xp.eye(len(scale), dtype=scale.dtype)

    def floor(values: Array) -> Array:
        return _UNRESOLVED * eps * xp.maximum(values[-1], 1)

    def turn(last: _Turn) -> _Turn:
        current = chosen_lazily(last.number > 0, lambda: in_basis(last.basis), matrix)
        # Whitened directions sit out a third turn, whose very long vectors would swamp them.
        in_play = (last.number < _TURNS) | (last.values < floor(last.values))
        # The others lose what rounding has left of those in them, as in Gram-Schmidt.
        overlap = xp.where(in_play & ~in_play[:, None], current, 0)
        current = current - matmul(overlap.T, overlap)
        values, vectors = dense.eigh(xp.where(in_play & in_play[:, None], current, identity))
        vectors = vectors - matmul(overlap, vectors)
        basis = matmul(last.basis, vectors) * xp.maximum(values, floor(values)) ** -0.5
        return _Turn(basis, values, number=last.number + 1)

    def going(last: _Turn) -> Array:
        in_doubt = strict & (last.values[0] < floor(last.values))
        return last.number < xp.where(in_doubt, _STRICT_TURNS, _TURNS)

    first = _Turn(xp.diag(scale), values=0 * scale, number=xp.zeros((), xp.int32))
    basis, values, _ = repeat(going, turn, first)
    # No direction now has a curvature above 1, so a long one has next to none for its length.
    lengths = absolute(basis / scale[:, None])
    within_rounding = _ROUNDINGS * eps * lengths.sum(0) > 1
    null = xp.where(strict, within_rounding, values < eps**_LOOSE_NULL)
    # A null direction's entry is as uncertain as that column's coefficient in a regression.
    noise = _ENTRY_ROUNDINGS * eps * ((lengths * ~null) ** 2).sum(1) ** 0.5
    most = eps**_MOST_NOISE
    return Directions(basis, null, noise=xp.where(strict, noise.clip(eps, most), most))


def projector(directions: Directions) -> Array:
    """The orthogonal projector on the null directions.

    Entries that may be rounding become 0. They would tie a null direction to unrelated columns,
    whose penalty may be many powers of ten larger.
    """
    xp = namespace(directions.basis)
    span = dense.qr(directions.basis)[0] * directions.null  # the null directions come first
    whole = matmul(span, span.T)
    part = (span**2).sum(1) ** 0.5
    noise = part[:, None] * directions.noise
    return xp.where(absolute(whole) > noise + noise.T, whole, 0)


def excess(null: Array, norm: Array) -> Array:
    """The projector on the range of `null` that is orthogonal in the diagonal metric `norm`.

    It solves a least-squares problem. Its second block only fixes the part that `null` ignores.
    """
    xp = namespace(null, norm)
    size = len(null)
    root = norm[:, None] ** 0.5
    # A row of that block must weigh as much as those that it is tied to, or it would fix nothing.
    tied = ratio((null**2 * norm).sum(1), (null**2).sum(1))
    rest = xp.maximum(norm, tied)[:, None] ** 0.5 * (xp.eye(size, dtype=null.dtype) - null)
    q, r = dense.qr(xp.concatenate([root * null, rest]))
    return matmul(null, dense.solve_upper(r, (root * q[:size]).T))


def with_penalty(basis: Array, diagonal: Array) -> Array:
    """From a basis that whitens H, one that whitens H + diag(diagonal)."""
    xp = namespace(basis, diagonal)
    size = len(basis)
    stack = xp.concatenate([xp.eye(size, dtype=basis.dtype), diagonal[:, None] ** 0.5 * basis])
    # The top block of Q is the inverse of R.
    return matmul(basis, dense.qr(stack)[0][:size])
