"""The group lasso (Yuan and Lin, 2006), with a share of L1 as in Simon and others (2013)."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array, Operator, epsilon, is_traced, namespace, ratio
from jaxreg.linalg.segments import totals
from jaxreg.objective.families.base import as_parameter
from jaxreg.objective.penalties.elastic import Lam, PenaltyTerm
from jaxreg.objective.penalties.general import STATIC, GeneralPenalty
from jaxreg.objective.penalties.grouping import LABELS, Grouping, Labels
from jaxreg.objective.penalties.named import BasePenalty, Columns, PerColumn
from jaxreg.objective.penalties.traits import Curvature, Traits
from jaxreg.parameters import documented

_ROOT_STEPS = 16  # of Newton's method, which rises to each root here from below
# A step that heads for a group's 0 takes all its members there at once, to within this share.
_TOGETHER = 0.01


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False, kw_only=True)
class GroupNorms(GeneralPenalty):
    """lam sum_g weight_g norm2(scale * theta in g), where a coefficient's label is its group."""

    weight: Array
    tied: bool = field(metadata=STATIC)  # whether a group spans the classes or targets
    across_rows: bool = field(metadata=STATIC)  # and they are the rows of theta, until it is tiled

    per_coefficient = (*GeneralPenalty.per_coefficient, "weight")

    @property
    def traits(self) -> Traits:
        return Traits("group lasso", selects=True, joint=self.tied)

    @property
    def kink(self) -> Array:
        return self._lasso.kink + self.weight * self.scale

    def valid(self) -> Array:
        return self._lasso.valid() & ((self.weight >= 0) & (self.weight < np.inf)).all()

    def _sums(self, values: Array) -> Array:
        """Each coefficient's group's."""
        rows = self.across_rows and values.ndim > 1
        return totals(values.sum(-2, keepdims=True) if rows else values, self.label)

    def _norms(self, u: Array) -> Array:
        xp, squares = namespace(u), self._sums(u * u)
        return xp.where(squares > 0, xp.sqrt(xp.where(squares > 0, squares, 1)), 0)

    def _in_use(self, theta: Array) -> Array:
        return self._sums((self.scale * theta) ** 2) > 0

    def value(self, theta: Array, lam: Lam) -> Array:
        u = self.scale * theta
        shares = ratio(u * u, self._norms(u))  # which add up to the norm
        return (lam * self.weight * shares).sum(-1) + self._lasso.value(theta, lam)

    def change(self, theta: Array, step: Array, lam: Lam) -> Array:
        u, d = self.scale * theta, self.scale * step
        shares = ratio((2 * u + d) * d, self._norms(u) + self._norms(u + d))
        return (lam * self.weight * shares).sum(-1) + self._lasso.change(theta, step, lam)

    def gradient(self, theta: Array, lam: Lam) -> Array:
        u = self.scale * theta
        pull = lam * self.weight * self.scale * ratio(u, self._norms(u))
        return pull + self._lasso.gradient(theta, lam)

    def curvature(self, theta: Array, gradient: Array, lam: Lam) -> Curvature:
        """A group is stiff in all directions but its own, and the more so the smaller it is."""
        u = self.scale * theta
        norm = self._norms(u)
        unit, stiffness = ratio(u, norm), ratio(lam * self.weight, norm)
        across, along = stiffness * self.scale**2, self.scale * unit

        def matrices() -> Array:
            outer = (stiffness * along)[..., None] * along[:, None]
            eye = namespace(u).eye(self.size, dtype=u.dtype)
            raised = across * (1 + 100 * epsilon(u))  # or rounding could bend a tiny group down
            return raised[:, None] * eye - outer * (self.label[:, None] == self.label)

        def inverse_plus(diagonal: Array) -> Operator:
            """Exact, by Sherman and Morrison."""
            inverse = 1 / (diagonal + across)
            gain = along * inverse * ratio(stiffness, self._sums(unit**2 * diagonal * inverse))
            return lambda v: inverse * v + gain * self._sums(along * inverse * v)

        return Curvature(
            diagonal=across * abs(1 - unit**2),
            times=lambda v: across * v - stiffness * along * self._sums(along * v),
            matrices=matrices,
            inverse_plus=inverse_plus,
        )

    def prox(self, theta: Array, lam: Lam) -> Array:
        """Each coefficient shrinks to norm / (norm + cut), where norm is its group's new one."""
        xp, theta = namespace(theta, lam), self._lasso.prox(theta, lam)
        u, cut = self.scale * theta, lam * self.weight * self.scale**2
        kept = self._sums(ratio(u, cut) ** 2) > 1
        # As for a trust region (More and Sorensen, 1983). With equal cuts one step is exact.
        norm = 0 * u
        for _ in range(_ROOT_STEPS):
            inverse = ratio(1.0, norm + cut)
            squares = (u * inverse) ** 2
            total = xp.where(kept, self._sums(squares), 1)
            rise = ratio(total * (total**0.5 - 1), self._sums(squares * inverse))
            norm = norm + rise
            if xp is np and (rise <= epsilon(u) ** 0.5 * norm).all():
                break
        return xp.where(cut > 0, theta * ratio(norm, norm + cut), theta)

    def violation(self, theta: Array, gradient: Array, lam: Lam) -> Array:
        smooth = self.gradient(theta, lam) - self._lasso.gradient(theta, lam)
        slope = self._lasso.violation(theta, gradient + smooth, lam)
        absorbed = ratio(lam * self.weight, self._norms(ratio(slope, self.scale))).clip(max=1)
        return slope * (1 - absorbed * ~self._in_use(theta))

    def active(self, theta: Array, lam: Lam) -> Array:
        return self._lasso.active(theta, lam) & (self._in_use(theta) | (lam * self.weight == 0))

    def breakpoints(self, theta: Array, step: Array, lam: Lam) -> tuple[Array, Array]:
        """A group meets its kink where it has turned through a right angle."""
        xp, u = namespace(theta, step), self.scale * theta
        inward = -self._sums(u * self.scale * step)
        meets = (inward > 0) & (lam * self.weight > 0)
        turned = xp.where(meets, ratio(self._sums(u * u), inward), np.inf)
        alone = self._lasso.breakpoints(theta, step, lam)[0]
        return xp.where(alone < (1 - _TOGETHER) * turned, alone, turned), 0 * theta

    def critical_lams(self, theta: Array, gradient: Array) -> Array:
        """The root of norm2(shrunk gradient) = lam weight."""
        xp = namespace(gradient)
        pull = ratio(xp.abs(gradient), self.scale)
        if self.l1 is None:
            return ratio(self._norms(pull), self.weight)
        slope, lam = ratio(self.l1, self.scale), 0 * pull
        for _ in range(_ROOT_STEPS):
            left = (pull - lam * slope).clip(0)
            norm = self._norms(left)
            lam = lam + ratio(
                norm - lam * self.weight, self.weight + ratio(self._sums(left * slope), norm)
            )
        return xp.where(self.weight > 0, lam, ratio(pull, slope))

    def take(self, index: Array) -> Self:
        """Each group's new label is its first place among the sorted old ones."""
        part = super().take(index)
        xp = namespace(part.label)
        return replace(part, label=xp.searchsorted(xp.sort(part.label), part.label))

    def for_solving(self, inv_scale: Array, classes: int) -> Self:
        return replace(super().for_solving(inv_scale, classes), across_rows=False)


@documented(
    groups=LABELS,
    l1_ratio="The share r of the L1 term, from 0 to 1.",
    factor="What multiplies lam for each group: one number, one for each group in the sorted order "
    "of the labels, or a dict by label. None is 1.",
    joint="Whether a group also spans the classes or targets. Its size still counts columns.",
)
class GroupLasso(BasePenalty):
    """sum_g factor_g ((1 - r) sqrt(size_g) norm2(b_g) + r norm1(b_g)): it selects groups."""

    static = ("groups", "joint")

    def __init__(
        self,
        groups: Labels = None,
        *,
        l1_ratio: Array | float = 0,
        factor: PerColumn = None,
        joint: bool = False,
    ) -> None:
        self.groups, self.l1_ratio, self.factor, self.joint = groups, l1_ratio, factor, joint

    def for_columns(self, columns: Columns) -> Self:
        """With a number for each feature's group, and the factors in the order of those."""
        names, index = Grouping.of_columns(self.groups, columns)
        return type(self)(
            index.tolist(), l1_ratio=self.l1_ratio, factor=self._factors(names), joint=self.joint
        )

    def _factors(self, names: list[Hashable]) -> PerColumn:
        if not isinstance(self.factor, Mapping):
            return self.factor
        given = {str(label): value for label, value in self.factor.items()}
        if unknown := given.keys() - set(map(str, names)):
            raise ValueError(
                f"factor names {sorted(unknown)}, but the groups are {names[:10]}. Correct it."
            )
        return [given.get(str(name), 1.0) for name in names]

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        names, index = Grouping.of(self.groups, n)
        if not is_traced(share := as_parameter("l1_ratio", self.l1_ratio)) and not 0 <= share <= 1:
            raise ValueError(f"GroupLasso's l1_ratio must be from 0 to 1; got {share}.")
        given = self._factors(names)
        factor = xp.asarray(1 if given is None else given, dtype)
        if factor.shape not in ((), (len(names),)):
            raise ValueError(
                f"GroupLasso needs one factor, or one for each of its {len(names)} groups; got "
                f"shape {factor.shape}."
            )
        factor, share = xp.full(len(names), factor)[index], xp.asarray(self.l1_ratio, dtype)
        sparse = not isinstance(self.l1_ratio, int | float) or self.l1_ratio != 0
        return GroupNorms.on(
            xp.ones(n, dtype),
            label=index + 1,
            l1=share * factor if sparse else None,
            weight=(1 - share) * factor * np.sqrt(np.bincount(index))[index].astype(dtype),
            tied=bool(self.joint),
            across_rows=bool(self.joint),
        )
