"""`Moments`: the public face of the running sums, and the checks of its arguments."""

import math
import operator
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxreg.linalg.arrays import SQUARE_LIMIT, Array, namespace
from jaxreg.linalg.meshes import may_differ_by_device, varying_like
from jaxreg.linalg.modes import in_standard_modes
from jaxreg.linalg.programs import kernel
from jaxreg.objective.alignment import check_aligned
from jaxreg.objective.families import Gaussian
from jaxreg.objective.penalties import Banded, BasePenalty, PenaltyTerm, as_penalty
from jaxreg.objective.problem import as_array
from jaxreg.parameters import documented
from jaxreg.running import fitting
from jaxreg.running.sums import Sums
from jaxreg.solvers.results import Solution
from jaxreg.solvers.unpenalized import Unpenalized

_PENALTY = "'l2', 'l1' or 'elasticnet', or an `L2`, `L1` or `ElasticNet` with factors and bounds."
_STANDARDIZE = "Penalize the coefficients of columns scaled to unit sd, as `fit` does."


class Moments(NamedTuple):
    """Running sums of X and y, from which least squares is solved with no rows kept.

    It is a pytree of arrays whose shapes never change, and each method returns a new one.
    The sums hold X'X, so an ill-conditioned fit has fewer digits than `solve` gives on the rows.
    Its status is then MAX_STEPS.

    >>> sums = Moments.empty(1).add(jnp.array([[0.0]]), jnp.array([0.0]))
    >>> sums = sums.add(jnp.array([[2.0]]), jnp.array([4.0]))
    >>> sums.solve(2.0).theta.round(3).tolist()
    [1.0, 1.0]
    """

    # The rows are held in two parts, so that `across` can tell the rows that every device has a
    # copy of from those that are one device's own. Pickles hold these fields.
    earlier: Sums
    latest: Sums
    latest_is_own: jax.Array  # 1 if it was added on this device and not yet pooled, or else 0

    @classmethod
    @documented(
        features="The number of columns of X.",
        targets="The number of columns of y. None is one number for each row.",
        dtype="float32 or float64. None is JAX's default. Rows are cast to it as they are added.",
    )
    @in_standard_modes
    def empty(
        cls, features: int, targets: int | None = None, dtype: DTypeLike | None = None
    ) -> "Moments":
        """The sums of no rows."""
        n = operator.index(features)
        shape = () if targets is None else (operator.index(targets),)
        if not 1 <= n < SQUARE_LIMIT or min(shape, default=1) < 1:
            raise ValueError(
                f"Moments takes from 1 to {SQUARE_LIMIT - 1:,} features, and 1 target or more; got "
                f"{features} and {targets}. For more features, call solve on the rows."
            )
        dtype = jnp.result_type(float if dtype is None else dtype)
        if dtype not in (jnp.float32, jnp.float64):
            raise ValueError(f"dtype must be float32 or float64, to hold sums; got {dtype}.")
        return cls(Sums.empty(n, shape, dtype), Sums.empty(n, shape, dtype), jnp.zeros((), dtype))

    @property
    @in_standard_modes
    def weight(self) -> jax.Array:
        """The total weight of the rows, after any decay."""
        return self.earlier.weight.value + self.latest.weight.value

    @documented(
        X="Rows of n features, along any leading axes, such as (batch, time, n).",
        y="The targets, with the same leading axes, and a last one if `targets` was given.",
        weights="A weight of 0 or more for each row, with the same leading axes. A row of weight 0 "
        "may hold anything.",
        decay="What multiplies the weight of all the earlier rows. 0 forgets them.",
    )
    @in_standard_modes
    def add(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None, decay: ArrayLike = 1.0
    ) -> "Moments":
        """With these rows too. A bad value makes the sums invalid, until a decay of 0."""
        check_aligned(X=X, y=y, weights=weights)
        n, targets, dtype = _layout(self)
        X = as_array("X", X)
        if X.shape[-1:] != (n,):
            raise ValueError(f"X must have the {n} features on its last axis; got shape {X.shape}.")
        rows = X.shape[:-1]
        y = _with_shape("y", y, (*rows, *targets), "X's leading axes, then any targets")
        if weights is not None:
            weights = _with_shape("weights", weights, rows, "X's leading axes")
        decay = _with_shape("decay", decay, (), "one number for all the earlier rows")
        return _added(self, X, y, weights, decay.astype(dtype))

    @documented(other="Another `Moments` of the same shapes and dtype.")
    @in_standard_modes
    def merge(self, other: "Moments") -> "Moments":
        """The sums of the rows of both."""
        if not isinstance(other, Moments):
            raise TypeError(
                f"merge takes a Moments; got {type(other).__name__}. For rows, use add."
            )
        if _layout(other) != _layout(self):
            raise ValueError(
                f"Both must have the same (features, targets, dtype); got {tuple(_layout(self))} "
                f"and {tuple(_layout(other))}."
            )
        return _merged(self, other)

    @documented(axis_name="The name of an axis of `shard_map` or `pmap`, or a tuple of names.")
    @in_standard_modes
    def across(self, axis_name: Hashable) -> "Moments":
        """The sums of the rows of all the devices along that axis, on each of them.

        Rows that all of them already held count once. So `sums.add(X, y).across(axis)` can be
        repeated at each step, with the same decay on every device.
        """
        _layout(self)
        is_first = jax.lax.axis_index(axis_name) == 0
        earlier_counts = is_first | ~self.earlier.are_copies(axis_name)
        latest_counts = is_first | (self.latest_is_own > 0) | ~self.latest.are_copies(axis_name)
        earlier = self.earlier.kept_if(earlier_counts).across(axis_name)
        latest = self.latest.kept_if(latest_counts).across(axis_name)
        return _assembled(earlier, latest, latest_is_own=False)

    @documented(
        lam="The strength of the penalty, against the sum of the rows' losses. An array is many "
        "lams, as in `sweep`, and a second axis gives each target its own.",
        penalty=_PENALTY,
        standardize=_STANDARDIZE,
    )
    @in_standard_modes
    def solve(
        self, lam: ArrayLike, penalty: str | BasePenalty = "l2", standardize: bool = False
    ) -> Solution:
        """Linear regression on all the rows. With no rows, or a bad value, it is INVALID_INPUT.

        It is differentiable in lam, in the penalty's numbers, and in all that was added.
        """
        layout = _layout(self)
        term = _as_term(penalty, layout)
        unpenalized = Unpenalized.of_penalty(term, lam)
        found = _solve(self, term, _as_lam(lam, layout), bool(standardize), unpenalized)
        return found._of_family(Gaussian())

    @documented(
        theta="As from `solve`. A first axis of lams gives a cost for each.",
        lam="One number, or one for each theta. At 0 the cost is half the mean squared error.",
        penalty=_PENALTY,
        standardize=_STANDARDIZE,
    )
    @in_standard_modes
    def cost(
        self,
        theta: ArrayLike,
        lam: ArrayLike,
        penalty: str | BasePenalty = "l2",
        standardize: bool = False,
    ) -> jax.Array:
        """J on these rows. It is NaN with no rows, or a bad value.

        It is a difference of sums, so it cannot resolve a cost under eps times the variance of y.
        """
        layout = _layout(self)
        theta = as_array("theta", theta, layout.dtype)
        one = (layout.features + 1, *layout.targets)
        if one not in (theta.shape, theta.shape[1:]):
            raise ValueError(
                f"theta must have shape {one}, with the intercept first, or one more first axis of "
                f"lams; got {theta.shape}."
            )
        lams = _as_lam(lam, layout)
        if lams.ndim and (theta.shape == one or len(lams) != len(theta)):
            raise ValueError(f"lam must be one number, or one for each theta; got {lams.shape}.")
        return _cost(self, theta, _as_term(penalty, layout), lams, bool(standardize))


class _Layout(NamedTuple):
    features: int
    targets: tuple[int, ...]
    dtype: str


def _layout(moments: Moments) -> _Layout:
    sums = moments.earlier
    if jnp.ndim(sums.weight.value):
        raise ValueError(
            f"This Moments is a stack of shape {sums.weight.value.shape}, as from vmap or pmap. "
            "Call its methods under jax.vmap, or pool it with across and pick one of the "
            "copies with jax.tree.map."
        )
    return _Layout(len(sums.x.pivot), sums.y.pivot.shape, sums.xx.value.dtype.name)


def _with_shape(name: str, value: ArrayLike, shape: tuple[int, ...], meaning: str) -> jax.Array:
    array = as_array(name, value)
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}: {meaning}. Got {array.shape}.")
    return array


def _as_lam(lam: ArrayLike, layout: _Layout) -> jax.Array:
    array = as_array("lam", lam, layout.dtype)
    if not array.size or array.shape[1:] not in ((), layout.targets):
        raise ValueError(
            "lam must be one number, an array of lams, or of shape (lams, targets); got shape "
            f"{array.shape}."
        )
    return array


def _as_term(penalty: str | BasePenalty, layout: _Layout) -> PenaltyTerm:
    given = as_penalty(penalty)
    term = given.bind(layout.features, layout.dtype, namespace(*jax.tree.leaves(given)))
    if isinstance(given, Banded) or not term.traits.elastic or term.traits.joint:
        raise ValueError(
            f"Moments serves the L2, L1 and elastic net penalties; got {given}. For others, call "
            "solve on the rows."
        )
    return term


def _assembled(earlier: Sums, latest: Sums, latest_is_own: bool) -> Moments:
    mark = jnp.asarray(latest_is_own, latest.weight.value.dtype)
    return Moments(earlier, latest, varying_like(mark, latest))


def _parts(moments: Moments) -> tuple[Sums, Sums]:
    """The rows that other devices may hold copies of, and those that are this one's own."""
    earlier, latest, mark = moments
    is_own = mark > 0
    return earlier.merged(latest.kept_if(~is_own)), latest.kept_if(is_own)


@kernel()
def _added(
    moments: Moments, X: jax.Array, y: jax.Array, weights: jax.Array | None, decay: jax.Array
) -> Moments:
    n, targets, dtype = _layout(moments)
    m = math.prod(X.shape[:-1])
    earlier, own = (part.decayed(decay) for part in _parts(moments))
    if m:
        weights = None if weights is None else weights.reshape(m).astype(dtype)
        X = X.reshape(m, n).astype(dtype)
        own = own.merged(Sums.of_rows(X, y.reshape(m, *targets).astype(dtype), weights))
    return _assembled(earlier, own, may_differ_by_device(own))


@kernel()
def _merged(first: Moments, second: Moments) -> Moments:
    earlier, own = map(Sums.merged, _parts(first), _parts(second))
    return _assembled(earlier, own, may_differ_by_device(own))


def _by_lam(lam: Array) -> jax.Array:
    """With the axes (lams, 1 or targets, 1)."""
    return jnp.reshape(lam, (len(lam) if lam.ndim else 1, -1, 1))


@kernel("standardize", "unpenalized")
def _solve(
    moments: Moments, penalty: PenaltyTerm, lam: Array, standardize: bool, unpenalized: Unpenalized
) -> Solution:
    sums = moments.earlier.merged(moments.latest)
    fits = fitting.solve(sums, penalty, _by_lam(lam), standardize, unpenalized)
    fits = fits._replace(theta=fits.theta.mT if _layout(moments).targets else fits.theta[:, 0])
    return fits if lam.ndim else jax.tree.map(lambda a: a[0], fits)


@kernel("standardize")
def _cost(
    moments: Moments, theta: Array, penalty: PenaltyTerm, lam: Array, standardize: bool
) -> jax.Array:
    n, targets, _ = _layout(moments)
    sums = moments.earlier.merged(moments.latest)
    thetas = theta.reshape(-1, n + 1, math.prod(targets)).mT
    costs = fitting.cost(sums, thetas, penalty, _by_lam(lam), standardize)
    return costs.reshape(theta.shape[: theta.ndim - 1 - len(targets)])
