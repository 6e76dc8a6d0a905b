"""Penalties as users name them, and as solvers ask them."""

from jaxreg.objective.penalties.banded import Banded
from jaxreg.objective.penalties.concave import MCP, SCAD
from jaxreg.objective.penalties.custom import Penalty
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.penalties.group import GroupLasso
from jaxreg.objective.penalties.named import L1, L2, BasePenalty, ElasticNet
from jaxreg.objective.penalties.quadratic import Quadratic

__all__ = [
    "L1", "L2", "MCP", "SCAD", "Banded", "BasePenalty", "ElasticNet", "GroupLasso", "Penalty",
    "PenaltyTerm", "Quadratic", "as_penalty", "penalty_name",
]  # fmt: skip

_NAMED: dict[str, type[BasePenalty]] = {
    "l2": L2,
    "l1": L1,
    "elasticnet": ElasticNet,
    "group": GroupLasso,
    "banded": Banded,
    "mcp": MCP,
    "scad": SCAD,
}
_ALSO_CALLED = {"ridge": "l2", "lasso": "l1", "grouplasso": "group"}


def penalty_name(name: str) -> str:
    """In its usual spelling."""
    name = name.lower().replace("_", "").replace("-", "").replace(" ", "")
    return _ALSO_CALLED.get(name, name)


def as_penalty(penalty: str | BasePenalty) -> BasePenalty:
    if isinstance(penalty, BasePenalty):
        return penalty
    if not isinstance(penalty, str) or penalty_name(penalty) not in _NAMED:
        raise ValueError(
            f"Unknown penalty {penalty!r}. Use 'l2' (or 'ridge'), 'l1' (or 'lasso'), "
            "'elasticnet', 'group', 'banded', 'mcp', 'scad', or an object such as "
            "ElasticNet(l1_ratio). Only fit_cv takes a list of penalties."
        )
    return _NAMED[penalty_name(penalty)]()
