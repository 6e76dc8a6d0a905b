"""Banded ridge (Nunez-Elizalde, Huth and Gallant, 2019): a ridge with a lam for each group.

It needs no `PenaltyTerm` of its own. At given lams it is a ridge with lam = 1, in which each
feature's factor is the lam of its group. What sets it apart is the shape of lam, and callers learn
of that through `BasePenalty.has_lam_per_group` and `BasePenalty.lam_groups`.
"""

from types import ModuleType
from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxreg.linalg.arrays import Array
from jaxreg.objective.penalties.base import BasePenalty
from jaxreg.objective.penalties.columns import Columns
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.penalties.grouping import LABELS_DOC, Grouping, Labels
from jaxreg.parameters import documented


@documented(groups=LABELS_DOC)
class Banded(BasePenalty):
    """Banded ridge: a ridge penalty in which each group of columns has its own lam.

        sum_g lam_g norm2(b_g)^2 / 2

    b_g holds the coefficients of group g. Use it when some groups of features need much more
    shrinkage than others. `fit_cv` searches for the lams of all the groups.

    To give lam yourself, pass one value for each group, in sorted order of the labels. If `groups`
    is None or a dict, the groups are instead in the order of the columns of X. With many targets,
    lam may have shape (groups, targets). A single number gives an ordinary ridge.
    """

    static = ("groups",)
    has_lam_per_group = True

    def __init__(self, groups: Labels = None) -> None:
        self.groups = groups

    def selects(self) -> bool:
        return False

    def lam_groups(self, columns: Columns | int) -> Grouping:
        if isinstance(columns, int):
            return Grouping.of(self.groups, columns)
        if not columns.owners:
            raise ValueError("The banded penalty needs some columns in X. Use 'l2'.")
        return Grouping.of_columns(self.groups, columns)

    def for_columns(self, columns: Columns) -> Self:
        grouping = Grouping.of_columns(self.groups, columns)
        return type(self)(grouping.member_of)

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """Return a plain ridge, which is the term when all the groups have the same lam."""
        return PenaltyTerm(l2=xp.ones(n, dtype))


def ridge_for_group_lams(lam: Array, member_of: Array) -> PenaltyTerm:
    """Return the ridge that, at lam = 1, equals the banded penalty with these lams.

    `lam` has shape (groups, 1), and `member_of` holds the group number of each feature.
    """
    if lam.shape[1] > 1:
        raise ValueError(
            "Only solve, sweep and cross_validate take a lam for each group and target. Here, "
            "use jax.vmap over the targets."
        )
    return PenaltyTerm(l2=lam[member_of, 0])


def lam_layout(
    name: str, shape: tuple[int, ...], targets: tuple[int, ...], groups: int | None
) -> tuple[int, int]:
    """Check the shape of the user's lam, and return it in the form (1 or groups, 1 or targets).

    `name` is what the error message calls lam. `targets` is () for a single fit, and else holds the
    number of targets. `groups` is None unless the penalty has a lam for each group.
    """
    if not shape:
        return 1, 1
    if groups is None:
        return _layout_without_groups(name, shape, targets)
    return _layout_with_groups(name, shape, targets, groups)


def _layout_without_groups(
    name: str, shape: tuple[int, ...], targets: tuple[int, ...]
) -> tuple[int, int]:
    """Accept a lam for each target, and refuse any other array."""
    if shape == targets:
        return 1, targets[0]

    allowed = "one number"
    if targets:
        allowed += f", or one for each of the {targets[0]} targets"
    cure = " For many, use fit_path, sweep or jax.vmap." if name == "lam" else ""
    raise ValueError(f"{name} must be {allowed}; got shape {shape}.{cure}")


def _layout_with_groups(
    name: str, shape: tuple[int, ...], targets: tuple[int, ...], groups: int
) -> tuple[int, int]:
    """Accept a lam for each group, or for each group and target, and refuse any other array."""
    if shape == (groups,):
        return groups, 1
    if shape == (groups, *targets):
        return groups, targets[0]

    allowed = f"one number, or one for each of the {groups} groups"
    if targets:
        allowed += f", or have the shape (groups, targets) = {(groups, *targets)}"
    raise ValueError(f"{name} must be {allowed}; got shape {shape}.")
