"""Which Hessian the step uses. Only this depends on the size of the problem."""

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

# Up to so many coefficients and multiplications, each fit builds its own Hessian in each pass.
_OWN_SIZE, _OWN_FLOPS = 64, 2e6
_OWN_STREAMED = 128  # where reading the rows takes longer than any arithmetic on them
# Past so many coefficients, conjugate gradients are tried before a factorization.
_FACTORED, _FACTORED_ON_A_PATH = 512, 1024
_ROTATED = 256  # up to this size, an eigendecomposition that makes a factor exact in lam is cheap
_LONG_RUN = 2000  # products in one solve, where there is nothing to fall back on
# A pass costs as much as so many columns of a Hessian: to read X, and for each fit.
_COLUMNS_READ, _COLUMNS_A_FIT = 10, 4
_CHEAP = 3  # iterations: a batch that starts with a stale Hessian loses about so many
_MOST_PRICE = 20  # keeps slow fits from using up their steps


class Setting(NamedTuple):
    """What a driver knows of the data, beside the problem."""

    rows: int
    fits: int  # that will be asked for in all
    gram: bool = False  # the loss is least squares from X'X
    sparse: bool = False
    streamed: bool = False
    unpenalized: bool = False  # lam is 0
    compiled: bool = False  # so lam and the penalty's factors are not known, and may be 0
    fallback: bool = True  # conjugate gradients may give up, and leave the fit to a factorization

    def has_own_hessians(self, problem: ScaledProblem) -> bool:
        traits, size = problem.penalty.traits, problem.size
        # Only a whitened Hessian resolves collinear columns, and that is built for one fit.
        whitened = traits.ridge and (self.unpenalized or self.compiled)
        if self.fits > 1 and (whitened or problem.family.couples_rows):
            return False
        if self.gram:
            return self.fits == 1 or size <= _OWN_SIZE // 2
        if self.streamed:
            return size <= _OWN_STREAMED
        width = problem.loss.classes * min(size, problem.width) if self.fits > 1 else size
        return size <= _OWN_SIZE and (self.rows * width**2 <= _OWN_FLOPS)


class Method(NamedTuple):
    build: Build
    own_matrices: bool = False  # each pass gives each fit's Hessian
    price: float | None = None  # that of a shared Hessian, in iterations; None if there is none
    constant: bool = False  # it is right for every fit and every theta
    accelerated: bool = False
    refreshes: bool = True  # if not, the driver has built the only shared Hessian
    at_once: int | None = None  # how many shared Hessians a `vmap` may build; None is all

    @property
    def eager(self) -> bool:
        """Whether each new batch is worth a new shared Hessian."""
        return self.price is not None and self.price < _CHEAP and not self.constant


def factored(problem: ScaledProblem, batch: int) -> Method:
    traits, family = problem.penalty.traits, problem.family
    rotate = batch > 1 and (problem.size <= _ROTATED or family.quadratic)
    constant = family.quadratic and not traits.ridge
    return Method(
        build=partial(Whitened.of, rotate=rotate) if traits.ridge else Matrices.of,
        price=min(problem.size / (_COLUMNS_READ + _COLUMNS_A_FIT * batch), _MOST_PRICE),
        constant=constant,
        accelerated=not (constant or family.needs_damping or traits.known_by_prox),
    )


def by_products(problem: ScaledProblem, setting: Setting, patient: bool) -> Method:
    many_classes = problem.loss.classes > 1 and problem.width <= SQUARE_LIMIT // 2
    suits_axes = many_classes and problem.penalty.traits.ridge and not setting.sparse
    axes = principal_axes(problem) if suits_axes else None
    limit = _LONG_RUN if patient else problem.size // 4  # about the price of a factorization
    return Method(partial(Products.of, axes=axes, limit=limit, patient=patient))


def methods(problem: ScaledProblem, setting: Setting, batch: int) -> list[Method]:
    """The one to try, for so many fits at a time, and any to fall back on where it fails."""
    traits, size = problem.penalty.traits, problem.size
    if size > SQUARE_LIMIT:
        if traits.known_by_prox:
            raise ValueError(
                f"A Penalty with a prox serves up to {SQUARE_LIMIT:,} coefficients; this model has "
                f"{size:,}. Use a built-in penalty, or fewer columns."
            )
        return [by_products(problem, setting, patient=True)]
    shared = factored(problem, batch)
    if setting.has_own_hessians(problem):
        if traits.ridge and setting.fits == 1:
            return [Method(shared.build, own_matrices=True)]
        return [Method(Matrices.of, own_matrices=True), *[shared] * traits.ridge]
    dense_path = setting.fits > 1 and not setting.sparse
    # Products need the rows at hand. Only a factor tells collinear or separating free columns.
    must_factor = setting.gram or setting.streamed or setting.unpenalized or traits.known_by_prox
    must_factor |= not setting.compiled and bool(
        (problem.is_slope & ~problem.penalty.penalized).any()
    )
    # A Hessian that never changes is built once for all the lams of a path.
    repaid = dense_path and (shared.constant or size <= _FACTORED_ON_A_PATH)
    if must_factor or repaid or size <= _FACTORED:
        return [shared]
    if not setting.fallback:
        return [by_products(problem, setting, patient=True)]
    return [by_products(problem, setting, patient=False), shared]


def hessian_by_products(
    problem: ScaledProblem, theta: Array, active: Array, accuracy: float
) -> tuple[Operator, Operator]:
    """J's Hessian at one fit, among the `active` entries: the product with it, and its inverse."""
    point = Point(theta, cost=problem.lam, gradient=theta, damping=0 * problem.lam)
    method = by_products(problem, Setting(rows=0, fits=1), patient=True)
    hessian = cast(Products, method.build(problem, point))
    curvature, centring = problem.penalty.curvature(theta, theta, problem.lam), problem.centring()
    precondition = hessian.preconditioner(problem, curvature, active)

    def times(v: Array) -> Array:
        product = hessian.times(active * v) + curvature.times(active * v)
        return namespace(product).where(active, product, v)

    def inverse(b: Array) -> Array:
        b = centring(active * b)
        enough = accuracy**2 * dot(b, precondition(b))
        return conjugate_gradients(
            times, b, precondition, lambda s: s.size <= enough, 10 * b.shape[1]
        ).x

    return times, inverse
