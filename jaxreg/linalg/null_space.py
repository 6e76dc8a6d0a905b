"""Whitening for a Hessian H = Z'Z that is too ill-conditioned for Cholesky, and may be singular.

A basis B "whitens" H if B' H B = I. `pencil.py` solves systems with such a basis, and normally gets
it from a Cholesky factor. `newton/hessians/whitened.py` turns to this module when that is too
inaccurate. Here Z stands for the rows of the design, each times the root of its curvature.

Forming H squares the condition number of Z, so rounding wipes out its small eigenvalues. But if B
whitens H even roughly, Z B is well conditioned, and (Z B)'(Z B) can be formed from the rows without
that loss. Its eigenvectors then improve B. The result is as accurate as a QR factorization of Z.

Along a null direction of H the loss's gradient is all rounding error, which a weak penalty would
magnify. But the loss is constant along it, so at any lam the optimum has the least penalty there.
The null directions are therefore left out, and the system is solved among the coefficients of least
norm.

The caller uses the four public functions in order. All the matrices have shape (p, p).

1. `principal_directions` finds the basis, and marks its null directions.
2. `projector` gives the orthogonal projector on those.
3. `excess` gives the projector that is orthogonal in the penalty's norm instead.
4. `with_penalty` adds the penalty's curvature to the basis.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxreg.linalg import dense
from jaxreg.linalg.arrays import Array, absolute, namespace, ratio
from jaxreg.linalg.loops import choose_lazily, repeat
from jaxreg.linalg.pencil import equilibrated
from jaxreg.linalg.products import matmul

# An eigenvalue below this many rounding errors of the largest is unresolved: its size is unknown
# until the next round. The exact margin is a tuning choice.
_UNRESOLVED_ROUNDINGS = 100

# Two rounds find singular values down to a few hundred rounding errors.
_ROUNDS = 2
# A third round finds them down to one rounding error.
_STRICT_ROUNDS = 3

# A search is strict or loose, as `principal_directions` explains. A strict search calls v null if
# |Z v| is within this many rounding errors of the summed sizes of its terms.
_STRICT_NULL_ROUNDINGS = 2
# A loose search calls v null if the second round gives it an eigenvalue below this power of eps.
# That is well above the rounding in that round, and keeps the last direction of NIST's Filip data.
_LOOSE_NULL_POWER = 0.7

# An entry of a null direction is noise if it is within this many of its own rounding errors.
_ENTRY_NOISE_ROUNDINGS = 8
# An entry above this power of eps is never noise. Dropping it would move a float32 fit past `tol`.
_MAX_ENTRY_NOISE_POWER = 0.65


class Directions(NamedTuple):
    """A basis that whitens H apart from its null directions, in rising order of curvature."""

    basis: Array  # (p, p), with a direction in each column
    null: Array  # (p,), flags for the directions along which H is 0
    noise: Array  # (p,), the rounding error in each entry of a null direction of length 1


class _Round(NamedTuple):
    """The state after some rounds of whitening."""

    basis: Array
    curvatures: Array  # along each direction, before the last round rescaled it; in rising order
    rounds_done: Array


def principal_directions(
    hessian: Array, in_basis: Callable[[Array], Array], eps: float, strict: Array
) -> Directions:
    """Return a basis that whitens the Hessian, with its null directions marked.

    Args:
        hessian: H, as it was formed from the rows.
        in_basis: Returns B' H B for a basis B, computed afresh from the rows as (Z B)'(Z B).
        eps: The relative rounding error of the rows.
        strict: If this flag is set, a direction is null only where rounding could explain all of
            its curvature. That suits a penalized fit, which will be reported as unique. Otherwise
            the search is loose, and a direction of very little curvature is null too.
    """
    xp = namespace(hessian)
    unit_hessian, scale = equilibrated(hessian)
    identity = xp.eye(len(scale), dtype=scale.dtype)

    def next_round(last: _Round) -> _Round:
        return _whiten_again(last, in_basis, unit_hessian, identity, eps)

    def needs_another_round(last: _Round) -> Array:
        least_is_unresolved = last.curvatures[0] < _resolution(last.curvatures, eps)
        rounds_wanted = xp.where(strict & least_is_unresolved, _STRICT_ROUNDS, _ROUNDS)
        return last.rounds_done < rounds_wanted

    start = _Round(xp.diag(scale), curvatures=0 * scale, rounds_done=xp.zeros((), xp.int32))
    end = repeat(needs_another_round, next_round, start)
    return _mark_null_directions(end, scale, eps, strict)


def _resolution(eigenvalues: Array, eps: float) -> Array:
    """Return the least eigenvalue that can be told from rounding, given all in rising order."""
    xp = namespace(eigenvalues)
    return _UNRESOLVED_ROUNDINGS * eps * xp.maximum(eigenvalues[-1], 1)


def _whiten_again(
    last: _Round,
    in_basis: Callable[[Array], Array],
    unit_hessian: Array,
    identity: Array,
    eps: float,
) -> _Round:
    """Improve the basis B by one eigendecomposition of B' H B."""
    xp = namespace(unit_hessian)
    # The first basis only rescales the columns, so the first round need not read the rows.
    matrix = choose_lazily(last.rounds_done > 0, lambda: in_basis(last.basis), unit_hessian)

    # A third round works on the unresolved directions alone. Its very long vectors would swamp the
    # directions that are already white.
    is_early_round = last.rounds_done < _ROUNDS
    active = is_early_round | (last.curvatures < _resolution(last.curvatures, eps))

    # As in Gram-Schmidt, remove what rounding has left of the white directions in the active ones.
    overlap = xp.where(active & ~active[:, None], matrix, 0)
    matrix = matrix - matmul(overlap.T, overlap)
    curvatures, vectors = dense.eigh(xp.where(active & active[:, None], matrix, identity))
    vectors = vectors - matmul(overlap, vectors)

    # Scale each direction to a curvature of 1, or as far towards that as rounding can be trusted.
    stretch = xp.maximum(curvatures, _resolution(curvatures, eps)) ** -0.5
    basis = matmul(last.basis, vectors) * stretch
    return _Round(basis, curvatures, rounds_done=last.rounds_done + 1)


def _mark_null_directions(end: _Round, scale: Array, eps: float, strict: Array) -> Directions:
    """Decide which directions of the final basis are null, and how accurate their entries are."""
    xp = namespace(end.basis)

    # For a direction v, these are the sizes of the terms of Z v, one for each column of Z. No
    # direction has |Z v| above 1. So if the rounding in its terms exceeds 1, Z v may well be 0.
    term_sizes = absolute(end.basis / scale[:, None])
    within_rounding = _STRICT_NULL_ROUNDINGS * eps * term_sizes.sum(0) > 1
    null = xp.where(strict, within_rounding, end.curvatures < eps**_LOOSE_NULL_POWER)

    # An entry of a null direction is as uncertain as that column's coefficient in a regression.
    # Its standard error is the norm of that row of the basis, without the null directions.
    standard_errors = ((term_sizes * ~null) ** 2).sum(1) ** 0.5
    noise = _ENTRY_NOISE_ROUNDINGS * eps * standard_errors
    max_noise = eps**_MAX_ENTRY_NOISE_POWER
    noise = xp.where(strict, noise.clip(eps, max_noise), max_noise)
    return Directions(end.basis, null, noise)


def projector(directions: Directions) -> Array:
    """Return the orthogonal projector on the null directions.

    Entries that may be rounding error are set to 0. They would tie a null direction to unrelated
    columns, whose penalty may be many powers of ten larger.
    """
    xp = namespace(directions.basis)
    # The null directions come first, so the leading columns of Q are an orthonormal basis of them.
    null_basis = dense.qr(directions.basis)[0] * directions.null
    projection = matmul(null_basis, null_basis.T)

    # Entry (i, j) is the product of rows i and j of that basis. Its error is the norm of each row
    # times the noise in the other.
    row_norms = (null_basis**2).sum(1) ** 0.5
    noise = row_norms[:, None] * directions.noise
    return xp.where(absolute(projection) > noise + noise.T, projection, 0)


def excess(null: Array, norm: Array) -> Array:
    """Return the projector E on the null space that is orthogonal in a weighted norm.

    `null` is the orthogonal projector N on that space. `norm` has shape (p,), and defines the
    squared norm sum_j norm_j x_j^2. Among the vectors that differ from x by a null direction,
    x - E x has the least norm.

    E x is N c, where c solves the least-squares problem of making x - N c small in that norm. N is
    singular, so a second block of equations, (I - N) c = 0, fixes the part of c that N ignores.
    """
    xp = namespace(null, norm)
    size = len(null)
    root_weights = norm[:, None] ** 0.5

    # An equation of the second block must weigh as much as the entries that N ties it to.
    # Otherwise it would be lost to rounding beside them, and would fix nothing.
    tied_weights = ratio((null**2 * norm).sum(1), (null**2).sum(1))
    second_root_weights = xp.maximum(norm, tied_weights)[:, None] ** 0.5
    second_block = second_root_weights * (xp.eye(size, dtype=null.dtype) - null)

    q, r = dense.qr(xp.concatenate([root_weights * null, second_block]))
    c_from_x = dense.solve_upper(r, (root_weights * q[:size]).T)
    return matmul(null, c_from_x)


def with_penalty(basis: Array, diagonal: Array) -> Array:
    """Return a basis that whitens H + D, given a basis B that whitens H, and the diagonal of D.

    B' (H + D) B = I + B' D B. That is R'R for the QR factorization of I stacked on sqrt(D) B, so
    the new basis is B R^-1.
    """
    xp = namespace(basis, diagonal)
    size = len(basis)
    stacked = xp.concatenate([xp.eye(size, dtype=basis.dtype), diagonal[:, None] ** 0.5 * basis])
    # The top block of the factorization reads I = Q[:size] R.
    r_inverse = dense.qr(stacked)[0][:size]
    return matmul(basis, r_inverse)
