"""Which form of Hessian Newton's method uses, which depends mainly on the size of the problem.

A driver describes its data by a `Setting`, calls `methods`, and hands a `Method` to the iteration.
There are three kinds:

own matrices, for a small problem
    The pass that gives each fit's gradient gives its Hessian too. Convergence is quadratic.
a shared matrix, for a middling one
    The batch has one factored Hessian, which is rebuilt when it serves badly (`sharing.py`).
    Anderson acceleration makes up for some of the difference.
products, for a large one
    Each fit runs conjugate gradients on its own Hessian, and no matrix is formed.

The limits on size below trade the time to form and factor a matrix against that of more passes
over the rows. Their exact values are tuning choices.
"""

from functools import partial
from typing import NamedTuple, cast

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, Operator, dot, namespace
from jaxreg.linalg.cg import conjugate_gradients
from jaxreg.newton.hessians.matrices import Matrices
from jaxreg.newton.hessians.products import Products, principal_axes
from jaxreg.newton.hessians.whitened import Whitened
from jaxreg.newton.problem import ScaledProblem
from jaxreg.newton.sharing import Build
from jaxreg.newton.state import Point

# Each fit builds its own matrix in each pass if it has at most this many entries, and if the matrix
# takes at most this many multiplications.
_MAX_PER_FIT_SIZE = 64
_MAX_PER_FIT_MULTIPLICATIONS = 2e6

# Streamed rows take longer to read than any arithmetic on them, so they allow more entries.
_MAX_PER_FIT_SIZE_STREAMED = 128

# Past this many entries, conjugate gradients are tried before a factorization. On a path, one
# factorization serves many lams, so the limit is higher.
_MAX_FACTORED_SIZE = 512
_MAX_FACTORED_SIZE_ON_A_PATH = 1024

# Up to this size, the eigendecomposition that makes a factorization exact in lam is cheap.
_MAX_ROTATED_SIZE = 256

# One solve by conjugate gradients may take this many products if there is nothing to fall back on.
_MAX_PATIENT_PRODUCTS = 2000

# Otherwise it may take one for every so many entries, which costs about as much as a factorization.
_ENTRIES_PER_PRODUCT = 4

# In exact arithmetic, conjugate gradients end within one product for each entry. An accurate
# inverse allows them this many, since rounding slows them down.
_INVERSE_PRODUCTS_PER_ENTRY = 10

# The time of an iteration, counted in columns of a Hessian: this many to read X, and this many
# more for each fit in the batch.
_COLUMNS_PER_READ = 10
_COLUMNS_PER_FIT = 4

# A batch that starts with the last batch's Hessian loses about this many iterations.
_ITERATIONS_LOST_TO_STALENESS = 3

# The price of a Hessian is capped, so that a slow fit asks for one before it has used up its steps.
_MAX_PRICE = 20


class Setting(NamedTuple):
    """What a driver knows of its data and its task, beyond the `ScaledProblem`."""

    rows: int  # the number of rows of X
    fits: int  # how many will be asked for in all, over every batch
    gram: bool = False  # the loss is least squares from Z'Z
    sparse: bool = False  # X is a sparse matrix
    streamed: bool = False  # X is read anew in each pass
    unpenalized: bool = False  # lam is 0
    compiled: bool = False  # lam and the penalty's factors are traced, and so may be 0
    fallback: bool = True  # conjugate gradients may give up, and leave the fit to a factorization

    def has_hessian_per_fit(self, problem: ScaledProblem) -> bool:
        """Return whether each fit should build its own Hessian matrix in each pass."""
        size = problem.size
        several_fits = self.fits > 1

        # Only a whitened Hessian resolves collinear columns that no penalty holds. That form is
        # built for one fit at a time, and so is the matrix of a loss that couples the rows.
        needs_whitening = problem.penalty.traits.ridge and (self.unpenalized or self.compiled)
        if several_fits and (needs_whitening or problem.family.couples_rows):
            return False

        if self.gram:
            # The matrix is at hand, so only its factorization for each fit takes time.
            return self.fits == 1 or size <= _MAX_PER_FIT_SIZE // 2
        if self.streamed:
            return size <= _MAX_PER_FIT_SIZE_STREAMED

        # A batch computes every class's block for each column in use, and not only its entries.
        side = problem.loss.classes * min(size, problem.width) if several_fits else size
        multiplications = self.rows * side**2
        return size <= _MAX_PER_FIT_SIZE and multiplications <= _MAX_PER_FIT_MULTIPLICATIONS


class Method(NamedTuple):
    """How the iteration gets its Hessian. The fields after `price` concern only a shared one."""

    build: Build
    matrix_per_fit: bool = False  # each pass gives each fit's Hessian matrix
    price: float | None = None  # what a shared Hessian costs, in iterations; None if there is none
    constant: bool = False  # it is exact for every fit at every theta
    accelerated: bool = False  # steps get Anderson's correction
    refreshes: bool = True  # if not, the driver has built the only one that will be used
    at_once: int | None = None  # how many of them a `vmap` may build at a time; None is all

    @property
    def eager(self) -> bool:
        """Whether a shared Hessian is so cheap that each new batch should start with a new one."""
        if self.price is None or self.constant:
            return False
        return self.price < _ITERATIONS_LOST_TO_STALENESS


def methods(problem: ScaledProblem, setting: Setting, batch: int) -> list[Method]:
    """Return the method to try for `batch` fits at a time, and any to fall back on if it fails."""
    traits = problem.penalty.traits

    if problem.size > SQUARE_LIMIT:
        if traits.known_by_prox:
            raise ValueError(
                f"A Penalty with a prox serves up to {SQUARE_LIMIT:,} coefficients; this model has "
                f"{problem.size:,}. Use a built-in penalty, or fewer columns."
            )
        return [_by_products(problem, setting, no_fallback=True)]

    shared = factored(problem, batch)
    if setting.has_hessian_per_fit(problem):
        if not traits.ridge:
            return [Method(Matrices.of, matrix_per_fit=True)]
        if setting.fits == 1:
            # The single fit's own matrix is whitened, as a shared one would be.
            return [Method(shared.build, matrix_per_fit=True)]
        # A ridge gives up on plain Cholesky if its columns are nearly collinear.
        return [Method(Matrices.of, matrix_per_fit=True), shared]

    if _must_factor(problem, setting) or _is_worth_factoring(problem, setting, shared):
        return [shared]
    if not setting.fallback:
        return [_by_products(problem, setting, no_fallback=True)]
    return [_by_products(problem, setting, no_fallback=False), shared]


def _must_factor(problem: ScaledProblem, setting: Setting) -> bool:
    """Return whether conjugate gradients cannot serve this problem."""
    # Products need the rows at hand, and a penalty that has a Hessian.
    if setting.gram or setting.streamed or problem.penalty.traits.known_by_prox:
        return True

    # Only a factorization shows that unpenalized columns are collinear, or that they separate. A
    # compiled driver learns of such columns as it runs, and then falls back on one.
    if setting.unpenalized:
        return True
    if setting.compiled:
        return False
    return bool((problem.is_slope & ~problem.penalty.penalized).any())


def _is_worth_factoring(problem: ScaledProblem, setting: Setting, shared: Method) -> bool:
    """Return whether a shared matrix is likely to be quicker than conjugate gradients."""
    if problem.size <= _MAX_FACTORED_SIZE:
        return True
    # A Hessian that never changes is built once for all the lams of a path, whatever its size.
    dense_path = setting.fits > 1 and not setting.sparse
    return dense_path and (shared.constant or problem.size <= _MAX_FACTORED_SIZE_ON_A_PATH)


def factored(problem: ScaledProblem, batch: int) -> Method:
    """Return the method in which `batch` fits share one Hessian matrix."""
    traits = problem.penalty.traits
    family = problem.family

    build: Build = Matrices.of
    if traits.ridge:
        rotate = batch > 1 and (problem.size <= _MAX_ROTATED_SIZE or family.quadratic)
        build = partial(Whitened.of, rotate=rotate)

    # A whitened Hessian includes the ridge, and so depends on lam even for least squares.
    constant = family.quadratic and not traits.ridge

    # Anderson's method needs a step that is a smooth function of theta, apart from known kinks.
    smooth = not (family.needs_damping or traits.known_by_prox)

    columns_per_iteration = _COLUMNS_PER_READ + _COLUMNS_PER_FIT * batch
    return Method(
        build=build,
        price=min(problem.size / columns_per_iteration, _MAX_PRICE),
        constant=constant,
        accelerated=smooth and not constant,
    )


def _by_products(problem: ScaledProblem, setting: Setting, no_fallback: bool) -> Method:
    """Return the method of conjugate gradients. If there is a fallback, it gives up when slow."""
    # The principal axes need a dense matrix of the columns, which pays if several classes use it.
    affordable = problem.width <= SQUARE_LIMIT // 2 and not setting.sparse
    use_axes = affordable and problem.loss.classes > 1 and problem.penalty.traits.ridge
    axes = principal_axes(problem) if use_axes else None

    limit = _MAX_PATIENT_PRODUCTS if no_fallback else problem.size // _ENTRIES_PER_PRODUCT
    return Method(partial(Products.of, axes=axes, limit=limit, no_fallback=no_fallback))


def inverse_hessian_by_products(
    problem: ScaledProblem, theta: Array, active: Array, accuracy: float
) -> Operator:
    """Return a function that multiplies by the inverse of the Hessian of J at one fit.

    It acts on the `active` entries, and runs conjugate gradients to the relative `accuracy`. It
    serves to differentiate an optimum when there are too many entries to factor.
    """
    # Only theta and the damping are read. The cost and the gradient are placeholders.
    point = Point(theta, cost=problem.lam, gradient=theta, damping=0 * problem.lam)
    method = _by_products(problem, Setting(rows=0, fits=1), no_fallback=True)
    hessian = cast(Products, method.build(problem, point))

    curvature = problem.penalty.curvature(theta, point.gradient, problem.lam)
    remove_common_shift = problem.centring()
    precondition = hessian.preconditioner(problem, curvature, active)

    def times(v: Array) -> Array:
        product = hessian.times(active * v) + curvature.times(active * v)
        return namespace(product).where(active, product, v)

    def inverse(rhs: Array) -> Array:
        rhs = remove_common_shift(active * rhs)
        goal = accuracy**2 * dot(rhs, precondition(rhs))
        limit = _INVERSE_PRODUCTS_PER_ENTRY * rhs.shape[1]
        end = conjugate_gradients(times, rhs, precondition, lambda cg: cg.size <= goal, limit)
        return end.x

    return inverse
