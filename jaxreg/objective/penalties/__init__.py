"""The penalties: the part of the cost J that lam multiplies.

Each penalty has two forms. A `BasePenalty`, such as `L1(factor=...)`, is what the user writes. It
only stores its arguments, since the number of features is not known yet. Its method `bind` returns
a `PenaltyTerm`, which holds arrays with an entry for each coefficient. Solvers ask the term for its
value, gradient, proximal step and so on.

- `base.py` has `BasePenalty`, and the user's `L2`, `L1` and `ElasticNet`.
- `elastic.py` has `PenaltyTerm`. It is the term of those three, and the base class of all others.
- `traits.py` has the records in which a term describes itself and its Hessian to a solver.
- `general.py` has what the terms other than the elastic net share.
- `columns.py` says how the columns of a table map to features.
- `grouping.py` turns the user's group labels into a group number for each feature.

The other files each hold one kind of penalty:

- `group.py`: `GroupLasso`.
- `concave.py`: `MCP` and `SCAD`.
- `quadratic.py`: `Quadratic`, which is b'P b / 2 for a given matrix P.
- `custom.py`: `Penalty`, which is built from the user's own functions.
- `banded.py`: `Banded`, a ridge with a lam for each group of features.
"""

from jaxreg.objective.penalties.banded import Banded
from jaxreg.objective.penalties.base import L1, L2, BasePenalty, ElasticNet
from jaxreg.objective.penalties.concave import MCP, SCAD
from jaxreg.objective.penalties.custom import Penalty
from jaxreg.objective.penalties.elastic import PenaltyTerm
from jaxreg.objective.penalties.group import GroupLasso
from jaxreg.objective.penalties.quadratic import Quadratic

__all__ = [
    "L1", "L2", "MCP", "SCAD", "Banded", "BasePenalty", "ElasticNet", "GroupLasso", "Penalty",
    "PenaltyTerm", "Quadratic", "as_penalty", "penalty_name",
]  # fmt: skip

_CLASS_BY_NAME: dict[str, type[BasePenalty]] = {
    "l2": L2,
    "l1": L1,
    "elasticnet": ElasticNet,
    "group": GroupLasso,
    "banded": Banded,
    "mcp": MCP,
    "scad": SCAD,
}
_ALIASES = {"ridge": "l2", "lasso": "l1", "grouplasso": "group"}


def penalty_name(name: str) -> str:
    """Return the standard spelling of a penalty's name, such as "group" for "Group_Lasso"."""
    name = name.lower()
    for separator in "_- ":
        name = name.replace(separator, "")
    return _ALIASES.get(name, name)


def as_penalty(penalty: str | BasePenalty) -> BasePenalty:
    """Return the penalty that a name stands for, with default arguments. An object is unchanged."""
    if isinstance(penalty, BasePenalty):
        return penalty
    if not isinstance(penalty, str) or penalty_name(penalty) not in _CLASS_BY_NAME:
        raise ValueError(
            f"Unknown penalty {penalty!r}. Use 'l2' (or 'ridge'), 'l1' (or 'lasso'), "
            "'elasticnet', 'group', 'banded', 'mcp', 'scad', or an object such as "
            "ElasticNet(l1_ratio). Only fit_cv takes a list of penalties."
        )
    penalty_class = _CLASS_BY_NAME[penalty_name(penalty)]
    return penalty_class()
