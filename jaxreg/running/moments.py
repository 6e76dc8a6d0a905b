"""`Moments`, the public class for linear regression from running sums.

`add`, `merge`, `solve` and `cost` check their arguments in Python, and then call the compiled
functions at the end of this file. The arithmetic is in `sums.py` and `fitting.py`.
"""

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
from jaxreg.objective.arguments import as_array
from jaxreg.objective.families import Gaussian
from jaxreg.objective.penalties import BasePenalty, PenaltyTerm, as_penalty
from jaxreg.parameters import documented
from jaxreg.running import fitting
from jaxreg.running.sums import Sums
from jaxreg.solvers.results import Solution
from jaxreg.solvers.unpenalized import Unpenalized

_PENALTY_DOC = (
    "'l2', 'l1' or 'elasticnet', or an `L2`, `L1` or `ElasticNet` object, which may have factors "
    "and bounds."
)
_STANDARDIZE_DOC = (
    "If True, penalize the coefficients of columns scaled to unit standard deviation, as `fit` "
    "does. theta is still in the units of X."
)


class Moments(NamedTuple):
    """Running sums of X and y, from which you can solve linear regression without keeping rows.

    Start with `Moments.empty`, `add` each batch of rows, and call `solve` whenever you want the
    fit to all the rows so far. A `Moments` is never changed in place: `add`, `merge` and `across`
    return a new one. It is a pytree of arrays of fixed shapes, so it can be passed through
    `jax.jit` or carried by `jax.lax.scan`.

    The sums hold X'X, which squares the condition number of X. So with nearly collinear columns the
    fit has fewer correct digits than `jaxreg.solve` gives on the rows. If it may miss the
    tolerance for that reason, its status is MAX_STEPS.

    >>> sums = Moments.empty(1).add(jnp.array([[0.0]]), jnp.array([0.0]))
    >>> sums = sums.add(jnp.array([[2.0]]), jnp.array([4.0]))
    >>> sums.solve(2.0).theta.round(3).tolist()
    [1.0, 1.0]
    """

    # After `across`, every device holds a copy of the same rows. The next `across` must count those
    # once, but add up the rows that each device has added since. So the rows are held in two parts,
    # and the sums of all of them are `earlier.merged(latest)`. Pickles hold these fields.
    earlier: Sums
    latest: Sums
    # This is 1 if `latest` is *local*: it may differ by device, and has not yet been pooled.
    # It is 0 after `across`, and after rows are added outside `shard_map` and `pmap`.
    latest_is_own: jax.Array

    @classmethod
    @documented(
        features="The number of columns of X.",
        targets="The number of columns of y. Leave it at None if y has one number for each row.",
        dtype="float32 or float64. None is JAX's default. Rows are cast to it as they are added.",
    )
    @in_standard_modes
    def empty(
        cls, features: int, targets: int | None = None, dtype: DTypeLike | None = None
    ) -> "Moments":
        """Return a `Moments` that holds no rows yet."""
        n = operator.index(features)
        target_shape = () if targets is None else (operator.index(targets),)
        if not 1 <= n < SQUARE_LIMIT or min(target_shape, default=1) < 1:
            raise ValueError(
                f"Moments takes from 1 to {SQUARE_LIMIT - 1:,} features, and 1 target or more; got "
                f"{features} and {targets}. For more features, call solve on the rows."
            )

        dtype = jnp.result_type(float if dtype is None else dtype)
        if dtype not in (jnp.float32, jnp.float64):
            raise ValueError(f"dtype must be float32 or float64, to hold sums; got {dtype}.")

        return cls(
            earlier=Sums.empty(n, target_shape, dtype),
            latest=Sums.empty(n, target_shape, dtype),
            latest_is_own=jnp.zeros((), dtype),
        )

    @property
    @in_standard_modes
    def weight(self) -> jax.Array:
        """The total weight of the rows, after any decay. By default it is the number of rows."""
        return self.earlier.weight.value + self.latest.weight.value

    @documented(
        X="The new rows, with the features on the last axis. There may be any number of leading "
        "axes, as in (batch, time, features).",
        y="The targets, with the same leading axes as X. If you passed `targets` to "
        "`Moments.empty`, y has a last axis of that length.",
        weights="A weight of 0 or more for each row, shaped as the leading axes of X. A row of "
        "weight 0 is ignored even if it holds NaN, so weights can mask padding.",
        decay="The weights of all earlier rows are multiplied by this before the new rows are "
        "added. 1 keeps them as they are, and 0 forgets them.",
    )
    @in_standard_modes
    def add(
        self, X: ArrayLike, y: ArrayLike, weights: ArrayLike | None = None, decay: ArrayLike = 1.0
    ) -> "Moments":
        """Return the sums with a batch of rows added.

        A NaN or infinite value, or a negative weight or decay, raises no error but makes the sums
        invalid. `solve` then reports INVALID_INPUT, until you start again by adding with `decay=0`.
        """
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

    @documented(other="Another `Moments` with the same features, targets and dtype.")
    @in_standard_modes
    def merge(self, other: "Moments") -> "Moments":
        """Return the sums of the rows of both, as if they had all been added to one `Moments`."""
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
        """Pool the rows of all the devices along an axis, and return the result on each device.

        Call it inside `shard_map` or `pmap`. Rows that every device already holds are counted only
        once, so you can call `sums.add(X, y).across(axis)` at each step of a loop. Use the same
        decay on every device.
        """
        _check_not_stacked(self)

        # Rows that all the devices hold copies of are contributed by the first device alone.
        is_first_device = jax.lax.axis_index(axis_name) == 0
        include_earlier = is_first_device | ~self.earlier.are_copies(axis_name)
        latest_is_local = self.latest_is_own > 0
        include_latest = is_first_device | latest_is_local | ~self.latest.are_copies(axis_name)

        earlier = self.earlier.kept_if(include_earlier).across(axis_name)
        latest = self.latest.kept_if(include_latest).across(axis_name)
        return _from_parts(earlier, latest, latest_is_local=False)

    @documented(
        lam="The strength of the penalty, weighed against the sum of the rows' losses. An array of "
        "lams gives a fit for each, as in `sweep`. An array of shape (lams, targets) gives each "
        "target its own lam.",
        penalty=_PENALTY_DOC,
        standardize=_STANDARDIZE_DOC,
    )
    @in_standard_modes
    def solve(
        self, lam: ArrayLike, penalty: str | BasePenalty = "l2", standardize: bool = False
    ) -> Solution:
        """Fit a penalized linear regression to all the rows so far, and return a `Solution`.

        If there are no rows, or the sums, lam or the penalty hold an invalid value, theta is NaN
        and the status is INVALID_INPUT. You can differentiate the result with respect to lam, the
        penalty's numbers, and everything that was passed to `add`.
        """
        layout = _layout(self)
        term = _as_penalty_term(penalty, layout)
        unpenalized = Unpenalized.of_penalty(term, lam)
        solution = _solve(self, term, _as_lam(lam, layout), bool(standardize), unpenalized)
        return solution._with_link_of(Gaussian())

    @documented(
        theta="The coefficients, shaped as `solve` returns them. If they have a first axis of "
        "lams, you get a cost for each.",
        lam="One number, or one for each theta. With 0, the cost is half the mean squared error.",
        penalty=_PENALTY_DOC,
        standardize=_STANDARDIZE_DOC,
    )
    @in_standard_modes
    def cost(
        self,
        theta: ArrayLike,
        lam: ArrayLike,
        penalty: str | BasePenalty = "l2",
        standardize: bool = False,
    ) -> jax.Array:
        """Return the cost J of the given coefficients on all the rows so far.

        J is what `solve` minimizes. It is infinite if theta is outside the penalty's bounds.

        To validate a fit, keep a second `Moments` of held-out rows, and call its `cost` with
        `lam=0`. The result is NaN if there are no rows, or an input is invalid. It is computed as a
        difference of sums, so a cost below machine epsilon times the variance of y is not accurate.
        """
        layout = _layout(self)
        theta = as_array("theta", theta, layout.dtype)
        single_shape = (layout.features + 1, *layout.targets)
        if single_shape not in (theta.shape, theta.shape[1:]):
            raise ValueError(
                f"theta must have shape {single_shape}, with the intercept first, or one more "
                f"first axis of lams; got {theta.shape}."
            )

        lams = _as_lam(lam, layout)
        is_single_theta = theta.shape == single_shape
        if lams.ndim and (is_single_theta or len(lams) != len(theta)):
            raise ValueError(f"lam must be one number, or one for each theta; got {lams.shape}.")

        return _cost(self, theta, _as_penalty_term(penalty, layout), lams, bool(standardize))


# Checks of the arguments.


class _Layout(NamedTuple):
    """The shapes and dtype that were given to `Moments.empty`."""

    features: int
    targets: tuple[int, ...]  # the shape of one row of y
    dtype: str


def _check_not_stacked(moments: Moments) -> None:
    weight = moments.earlier.weight.value
    if jnp.ndim(weight):
        raise ValueError(
            f"This Moments is a stack of shape {weight.shape}, as from vmap or pmap. "
            "Call its methods under jax.vmap, or pool it with across and pick one of the "
            "copies with jax.tree.map."
        )


def _layout(moments: Moments) -> _Layout:
    _check_not_stacked(moments)
    sums = moments.earlier
    return _Layout(len(sums.x.pivot), sums.y.pivot.shape, sums.xx.value.dtype.name)


def _with_shape(name: str, value: ArrayLike, shape: tuple[int, ...], meaning: str) -> jax.Array:
    """Convert an argument that must have this shape. `meaning` explains the shape to the user."""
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


def _as_penalty_term(penalty: str | BasePenalty, layout: _Layout) -> PenaltyTerm:
    """Bind the penalty to the features, and refuse any but an elastic net with a single lam."""
    penalty = as_penalty(penalty)
    xp = namespace(*jax.tree.leaves(penalty))
    term = penalty.bind(layout.features, layout.dtype, xp)
    if penalty.has_lam_per_group or not term.traits.elastic or term.traits.joint:
        raise ValueError(
            f"Moments serves the L2, L1 and elastic net penalties; got {penalty}. For others, call "
            "solve on the rows."
        )
    return term


# The two parts of a `Moments`.


def _shared_and_local(moments: Moments) -> tuple[Sums, Sums]:
    """Split the rows into those that other devices may hold too, and those of this device alone."""
    earlier, latest, latest_is_own = moments
    latest_is_local = latest_is_own > 0
    shared = earlier.merged(latest.kept_if(~latest_is_local))
    local = latest.kept_if(latest_is_local)
    return shared, local


def _from_parts(earlier: Sums, latest: Sums, latest_is_local: bool) -> Moments:
    flag = jnp.asarray(latest_is_local, latest.weight.value.dtype)
    return Moments(earlier, latest, varying_like(flag, latest))


# The compiled functions.


@kernel()
def _added(
    moments: Moments, X: jax.Array, y: jax.Array, weights: jax.Array | None, decay: jax.Array
) -> Moments:
    """Decay the sums, and add the rows to the part that is local to this device."""
    n, targets, dtype = _layout(moments)
    shared, local = _shared_and_local(moments)
    shared = shared.decayed(decay)
    local = local.decayed(decay)

    m = math.prod(X.shape[:-1])
    if m:
        if weights is not None:
            weights = weights.reshape(m).astype(dtype)
        X = X.reshape(m, n).astype(dtype)
        y = y.reshape(m, *targets).astype(dtype)
        local = local.merged(Sums.of_rows(X, y, weights))
    return _from_parts(shared, local, may_differ_by_device(local))


@kernel()
def _merged(first: Moments, second: Moments) -> Moments:
    first_shared, first_local = _shared_and_local(first)
    second_shared, second_local = _shared_and_local(second)
    shared = first_shared.merged(second_shared)
    local = first_local.merged(second_local)
    return _from_parts(shared, local, may_differ_by_device(local))


def _with_three_axes(lam: Array) -> jax.Array:
    """Reshape the user's lam to (lams, 1 or targets, 1), to broadcast against the slopes."""
    lam_count = len(lam) if lam.ndim else 1
    return jnp.reshape(lam, (lam_count, -1, 1))


@kernel("standardize", "unpenalized")
def _solve(
    moments: Moments, penalty: PenaltyTerm, lam: Array, standardize: bool, unpenalized: Unpenalized
) -> Solution:
    """Solve, and return the result with only the axes that the user's y and lam call for."""
    sums = moments.earlier.merged(moments.latest)
    fits = fitting.solve(sums, penalty, _with_three_axes(lam), standardize, unpenalized)

    theta = fits.theta.mT if _layout(moments).targets else fits.theta[:, 0]
    fits = fits._replace(theta=theta)
    if lam.ndim:
        return fits
    return jax.tree.map(lambda part: part[0], fits)


@kernel("standardize")
def _cost(
    moments: Moments, theta: Array, penalty: PenaltyTerm, lam: Array, standardize: bool
) -> jax.Array:
    """Return J for a theta in the user's layout, with or without a first axis of lams."""
    n, targets, _ = _layout(moments)
    sums = moments.earlier.merged(moments.latest)
    thetas = theta.reshape(-1, n + 1, math.prod(targets)).mT
    costs = fitting.cost(sums, thetas, penalty, _with_three_axes(lam), standardize)

    lam_axes = theta.ndim - 1 - len(targets)
    return costs.reshape(theta.shape[:lam_axes])
