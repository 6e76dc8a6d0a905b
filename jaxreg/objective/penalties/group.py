"""The group lasso (Yuan and Lin, 2006), with an optional L1 term as in Simon and others (2013).

    lam sum_g weight_g norm2(b_g)  +  lam sum_j l1_j |theta_j|

b_g holds the entries of b = scale * theta that are in group g. The norm has a kink where the whole
group is 0, so the penalty drops groups whole. `GroupLasso` is the user's class, and `GroupNorms` is
its term.

No array here has an axis of groups. A quantity that belongs to a group, such as its norm or weight,
is repeated for each of its members, so that all the formulas are elementwise.
"""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, Operator, epsilon, is_traced, namespace, ratio, totals
from jaxreg.objective.families.base import as_parameter
from jaxreg.objective.penalties.base import BasePenalty
from jaxreg.objective.penalties.columns import Columns, PerColumn
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import STATIC, GeneralPenalty
from jaxreg.objective.penalties.grouping import LABELS_DOC, Grouping, Labels
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented

# `prox` and `critical_lams` each solve one equation for each group by Newton's method. It rises to
# those roots from below, so it needs no safeguard. The number of steps is a tuning choice.
_ROOT_STEPS = 16
# A step that heads for a group's 0 takes all its members to their own zeros at about the same time.
# A member that would arrive earlier by less than this fraction stops with its group, not alone.
_SIMULTANEOUS = 0.01
# A norm has no curvature along b_g, where two terms of its Hessian cancel. For a tiny group both
# are huge, and rounding could leave a negative eigenvalue. So the diagonal term is raised by a
# relative margin of this many eps.
_HESSIAN_MARGIN_IN_EPS = 100
# An error message lists at most this many groups.
_MAX_GROUPS_LISTED = 10


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorms(GeneralPenalty):
    """The term of the group lasso. Coefficients with the same `label` form a group."""

    weight: Array
    # Whether each group spans all the classes or targets.
    joint: bool = field(metadata=STATIC)
    # Whether each group spans the rows of theta. That is so for a joint penalty until `for_solving`
    # has laid the classes or targets end to end in one row.
    spans_rows: bool = field(metadata=STATIC)

    per_coefficient = (*GeneralPenalty.per_coefficient, "weight")

    @property
    def traits(self) -> Traits:
        return Traits("group lasso", selects=True, joint=self.joint)

    @property
    def kink(self) -> Array:
        return self._lasso.kink + self.weight * self.scale

    def valid(self) -> Array:
        weight_is_valid = (self.weight >= 0) & (self.weight < np.inf)
        return self._lasso.valid() & weight_is_valid.all()

    def _group_sums(self, values: Array) -> Array:
        """Return, for each coefficient, the sum of the values over its group."""
        if self.spans_rows and values.ndim > 1:
            values = values.sum(-2, keepdims=True)
        return totals(values, self.label)

    def _group_norms(self, values: Array) -> Array:
        """Return, for each coefficient, the norm of the values over its group."""
        xp = namespace(values)
        squares = self._group_sums(values * values)
        # The root has an infinite derivative at 0, so autodiff must never see it there.
        nonzero_squares = xp.where(squares > 0, squares, 1)
        return xp.where(squares > 0, xp.sqrt(nonzero_squares), 0)

    def _in_nonzero_group(self, theta: Array) -> Array:
        return self._group_sums((self.scale * theta) ** 2) > 0

    def value(self, theta: Array, lam: Lam) -> Array:
        b = self.scale * theta
        shares_of_norm = ratio(b * b, self._group_norms(b))  # A group's shares sum to its norm.
        return (lam * self.weight * shares_of_norm).sum(-1) + self._lasso.value(theta, lam)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        # |b + d| - |b| = (2 b + d)'d / (|b| + |b + d|), in which nothing cancels for a tiny d.
        b = self.scale * theta
        d = self.scale * step
        sum_of_norms = self._group_norms(b) + self._group_norms(b + d)
        shares_of_change = ratio((2 * b + d) * d, sum_of_norms)
        group_change = (lam * self.weight * shares_of_change).sum(-1)
        return group_change + self._lasso.change(theta, step, lam)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        b = self.scale * theta
        direction = ratio(b, self._group_norms(b))
        return lam * self.weight * self.scale * direction + self._lasso.gradient(theta, lam)

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        """Return the Hessian, which in each group is a diagonal minus a matrix of rank one.

        In terms of b_g it is c (I - u u'), where u = b_g / |b_g| and c = lam weight / |b_g|. So a
        group curves in every direction but its own, and the more sharply the nearer it is to 0.
        """
        b = self.scale * theta
        norm = self._group_norms(b)
        u = ratio(b, norm)
        c = ratio(lam * self.weight, norm)
        # In terms of theta, the Hessian is diag(diagonal_part) - c v v'.
        diagonal_part = c * self.scale**2
        v = self.scale * u

        def times(x: Array) -> Array:
            return diagonal_part * x - c * v * self._group_sums(v * x)

        def matrices() -> Array:
            rank_one = (c * v)[..., None] * v[:, None]
            same_group = self.label[:, None] == self.label
            identity = namespace(b).eye(self.size, dtype=b.dtype)
            raised_diagonal = diagonal_part * (1 + _HESSIAN_MARGIN_IN_EPS * epsilon(b))
            return raised_diagonal[:, None] * identity - rank_one * same_group

        def inverse_plus(diagonal: Array) -> Operator:
            """Return the exact inverse, by the Sherman-Morrison formula in each group."""
            inverse = 1 / (diagonal + diagonal_part)
            # This equals 1 - c v' diag(inverse) v, but does not cancel.
            denominator = self._group_sums(u**2 * diagonal * inverse)
            update = v * inverse * ratio(c, denominator)
            return lambda x: inverse * x + update * self._group_sums(v * inverse * x)

        return Curvature(
            diagonal=diagonal_part * abs(1 - u**2),
            times=times,
            matrices=matrices,
            inverse_plus=inverse_plus,
        )

    def prox(self, theta: Array, lam: Lam) -> Array:
        """Soft-threshold each coefficient for the L1 term, and then shrink each group.

        A coefficient is multiplied by norm / (norm + threshold), where norm is that of its group
        after the shrinking. Thresholds differ within a group, as scales and step lengths do.
        """
        xp = namespace(theta, lam)
        theta = self._lasso.prox(theta, lam)
        threshold = lam * self.weight * self.scale**2
        norm = self._shrunken_norms(self.scale * theta, threshold, xp)
        return xp.where(threshold > 0, theta * ratio(norm, norm + threshold), theta)

    def _shrunken_norms(self, b: Array, threshold: Array, xp: ModuleType) -> Array:
        """Solve sum_j (b_j / (norm + threshold_j))^2 = 1 for the norm of each group.

        A group with no positive root is dropped, and gets the norm 0. This is the secular equation
        of a trust region, and is solved as More and Sorensen (1983) do, by Newton's method on the
        inverse square root of the sum. If a group's thresholds are equal, one step is exact.
        """
        has_root = self._group_sums(ratio(b, threshold) ** 2) > 1
        norm = 0 * b
        for _ in range(_ROOT_STEPS):
            inverse = ratio(1.0, norm + threshold)
            terms = (b * inverse) ** 2
            total = xp.where(has_root, self._group_sums(terms), 1)
            newton_step = ratio(total * (total**0.5 - 1), self._group_sums(terms * inverse))
            norm = norm + newton_step
            # Convergence is quadratic, so a step under sqrt(eps) leaves an error near eps. Only
            # NumPy can stop early, since traced values are unknown.
            if xp is np and (newton_step <= epsilon(b) ** 0.5 * norm).all():
                break
        return norm

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        group_gradient = self.gradient(theta, lam) - self._lasso.gradient(theta, lam)
        subgradient = self._lasso.violation(theta, gradient + group_gradient, lam)

        # At 0, a group's kink can cancel any gradient in b_g with a norm up to lam * weight.
        norm = self._group_norms(ratio(subgradient, self.scale))
        cancelled_fraction = ratio(lam * self.weight, norm).clip(max=1)
        in_zero_group = ~self._in_nonzero_group(theta)
        return subgradient * (1 - cancelled_fraction * in_zero_group)

    def active(self, theta: Array, lam: Lam) -> Array:
        off_group_kink = self._in_nonzero_group(theta) | (lam * self.weight == 0)
        return self._lasso.active(theta, lam) & off_group_kink

    def breakpoints(self, theta: Array, step: Array, lam: Lam) -> tuple[Array, Array]:
        """Stop a group at 0 once the step has turned it through a right angle.

        A step almost never takes a group exactly through 0. The point at which b_g + t d_g is
        orthogonal to b_g takes the place of a single coefficient's change of sign.
        """
        xp = namespace(theta, step)
        b = self.scale * theta
        inward_rate = -self._group_sums(b * self.scale * step)
        heads_for_kink = (inward_rate > 0) & (lam * self.weight > 0)
        right_angle = ratio(self._group_sums(b * b), inward_rate)
        group_fraction = xp.where(heads_for_kink, right_angle, np.inf)

        single_fraction, _ = self._lasso.breakpoints(theta, step, lam)
        stops_alone = single_fraction < (1 - _SIMULTANEOUS) * group_fraction
        return xp.where(stops_alone, single_fraction, group_fraction), 0 * theta

    def critical_lams(self, theta: Array, gradient: Array) -> Array:
        """Return the lam below which each group would leave 0.

        It solves norm2(soft_threshold(g, lam l1)) = lam weight, where g is the gradient in b_g.
        With an L1 term that has no closed form, and takes Newton's method.
        """
        xp = namespace(gradient)
        gradient_size = ratio(xp.abs(gradient), self.scale)
        if self.l1 is None:
            return ratio(self._group_norms(gradient_size), self.weight)

        l1 = ratio(self.l1, self.scale)
        lam = 0 * gradient_size
        for _ in range(_ROOT_STEPS):
            thresholded = (gradient_size - lam * l1).clip(0)
            norm = self._group_norms(thresholded)
            excess = norm - lam * self.weight
            rate_of_fall = self.weight + ratio(self._group_sums(thresholded * l1), norm)
            lam = lam + ratio(excess, rate_of_fall)

        # A group of weight 0 is under a plain lasso.
        return xp.where(self.weight > 0, lam, ratio(gradient_size, l1))

    def take(self, index: Array) -> Self:
        """Also renumber the groups, since `totals` needs labels no larger than the array's size."""
        taken = super().take(index)
        xp = namespace(taken.label)
        # A group's new label is the first position of its old one among the sorted labels.
        return replace(taken, label=xp.searchsorted(xp.sort(taken.label), taken.label))

    def for_solving(self, inv_scale: Array, classes: int) -> Self:
        return replace(super().for_solving(inv_scale, classes), spans_rows=False)


@documented(
    groups=LABELS_DOC,
    l1_ratio="The share r of the L1 term, from 0 to 1. Above 0, single coefficients of a selected "
    "group can be 0 too. That is known as the sparse group lasso.",
    factor="What multiplies lam for each group: one number, one for each group, or a dict by "
    "label. None is 1. The groups are in the sorted order of their labels or, if `groups` is None "
    "or a dict, in the order of the columns of X.",
    joint="If True, each group spans all the classes or targets, so that they select the same "
    "columns. size_g is still the number of columns.",
)
class GroupLasso(BasePenalty):
    """The group lasso, which sets whole groups of coefficients to exactly 0.

        lam sum_g factor_g ((1 - r) sqrt(size_g) norm2(b_g) + r norm1(b_g))

    b_g holds the coefficients of group g, size_g is its number of columns, and r is `l1_ratio`. Use
    it to keep or drop related columns together, such as the indicators of a categorical column.
    """

    static = ("groups", "joint")

    def __init__(
        self,
        groups: Labels = None,
        *,
        l1_ratio: Array | float = 0,
        factor: PerColumn = None,
        joint: bool = False,
    ) -> None:
        self.groups = groups
        self.l1_ratio = l1_ratio
        self.factor = factor
        self.joint = joint

    def for_columns(self, columns: Columns) -> Self:
        """Return the penalty with a group number for each feature, and factors in that order."""
        names, member_of = Grouping.of_columns(self.groups, columns)
        return type(self)(
            member_of.tolist(),
            l1_ratio=self.l1_ratio,
            factor=self._factors_in_order(names),
            joint=self.joint,
        )

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """Return the term on n slopes, in which weight_g = (1 - r) factor_g sqrt(size_g)."""
        names, member_of = Grouping.of(self.groups, n)
        self._check_l1_ratio()
        factor = self._factor_of_each_group(names, dtype, xp)[member_of]
        l1_ratio = xp.asarray(self.l1_ratio, dtype)

        # Only a Python number is known to be 0 in every run of a compiled program.
        has_l1_term = not isinstance(self.l1_ratio, int | float) or self.l1_ratio != 0
        root_of_size = np.sqrt(np.bincount(member_of))[member_of].astype(dtype)
        return GroupNorms.on_slopes(
            xp.ones(n, dtype),
            label=member_of + 1,
            l1=l1_ratio * factor if has_l1_term else None,
            weight=(1 - l1_ratio) * factor * root_of_size,
            joint=bool(self.joint),
            spans_rows=bool(self.joint),
        )

    def _check_l1_ratio(self) -> None:
        l1_ratio = as_parameter("l1_ratio", self.l1_ratio)
        if not is_traced(l1_ratio) and not 0 <= l1_ratio <= 1:
            raise ValueError(f"GroupLasso's l1_ratio must be from 0 to 1; got {l1_ratio}.")

    def _factor_of_each_group(
        self, names: list[Hashable], dtype: DTypeLike, xp: ModuleType
    ) -> Array:
        """Check `factor`, and return it with one entry for each of the named groups."""
        given = self._factors_in_order(names)
        factor = xp.asarray(1 if given is None else given, dtype)
        if factor.shape not in ((), (len(names),)):
            raise ValueError(
                f"GroupLasso needs one factor, or one for each of its {len(names)} groups; got "
                f"shape {factor.shape}."
            )
        return xp.full(len(names), factor)

    def _factors_in_order(self, names: list[Hashable]) -> PerColumn:
        """Turn a dict of factors into a list in the order of `names`. Leave other forms alone."""
        if not isinstance(self.factor, Mapping):
            return self.factor

        factor_by_label = {str(label): value for label, value in self.factor.items()}
        unknown = factor_by_label.keys() - set(map(str, names))
        if unknown:
            raise ValueError(
                f"factor names {sorted(unknown)}, but the groups are "
                f"{names[:_MAX_GROUPS_LISTED]}. Correct it."
            )
        return [factor_by_label.get(str(name), 1.0) for name in names]
