"""Banded ridge (Nunez-Elizalde, Huth and Gallant, 2019): L2 with a lam for each group."""

from types import ModuleType
from typing import Self

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.penalties.grouping import LABELS, Grouping, Labels
from jaxreg.objective.penalties.named import BasePenalty, Columns
from jaxreg.parameters import documented


@documented(groups=LABELS)
class Banded(BasePenalty):
    """sum_g lam_g norm2(b_g)^2 / 2: ridge with a lam for each group, which `fit_cv` finds.

    lam has one value for each group, in sorted order of the labels, and may have a column for each
    target. With no labels, or a dict, a frame's columns keep their order. One number serves all.
    """

    static = ("groups",)

    def __init__(self, groups: Labels = None) -> None:
        self.groups = groups

    def selects(self) -> bool:
        return False

    def for_columns(self, columns: Columns) -> Self:
        return type(self)(Grouping.of_columns(self.groups, columns).member_of)

    def bind(self, n: int, dtype: DTypeLike, xp: ModuleType = jnp) -> PenaltyTerm:
        """With the same lam in every group."""
        return PenaltyTerm(l2=xp.ones(n, dtype))


def lam_layout(
    name: str, shape: tuple[int, ...], targets: tuple[int, ...], groups: int | None
) -> tuple[int, int]:
    """One lam's shape as (1 or groups, 1 or targets). `groups` is None unless it is `Banded`."""
    if not shape:
        return 1, 1
    if groups is None and shape == targets:
        return 1, targets[0]
    if groups is not None and shape in ((groups,), (groups, *targets)):
        return groups, shape[1] if len(shape) > 1 else 1
    if groups is None:
        each = f", or one for each of the {targets[0]} targets" if targets else ""
        many = " For many, use fit_path, sweep or jax.vmap." * (name == "lam")
    else:
        each, many = f", or one for each of the {groups} groups", ""
        each += f", or have the shape (groups, targets) = {(groups, *targets)}" * bool(targets)
    raise ValueError(f"{name} must be one number{each}; got shape {shape}.{many}")
