"""The families: each is the loss of one row, as a function of the linear predictor eta.

Read `base.py` first. It has the interface, and says which methods a new family must write.

| File | Families | y |
|---|---|---|
| `location.py` | `Gaussian`, `Huber` | any number |
| `classes.py` | `Binomial`, `Multinomial` | a class, or proportions |
| `tweedie.py` | `Tweedie`, which includes Poisson and gamma | a count or an amount |
| `negative_binomial.py` | `NegativeBinomial` | an overdispersed count |
| `cox.py` | `Cox` | a time and an event |
| `custom.py` | `Family` | whatever the user's own loss takes |

Cox's loss is not a sum of independent rows, and needs three more files. `risk_sets.py` has the loss
and its derivatives, `risk_sums.py` the sums over risk sets, and `efron.py` the correction for ties.

`guarded.py` wraps any family, so that rows of weight 0 cannot overflow.

This file turns names, such as "poisson", into families.
"""

from collections.abc import Mapping

from jaxreg.objective.families.base import BaseFamily
from jaxreg.objective.families.classes import Binomial, Multinomial
from jaxreg.objective.families.cox import Cox
from jaxreg.objective.families.custom import Family
from jaxreg.objective.families.location import Gaussian, Huber
from jaxreg.objective.families.negative_binomial import NegativeBinomial
from jaxreg.objective.families.tweedie import Tweedie

__all__ = [
    "BaseFamily", "Binomial", "Cox", "Family", "Gaussian", "Huber", "Multinomial",
    "NegativeBinomial", "Tweedie", "as_family", "family_name", "from_record",
]  # fmt: skip

# The families that a model can have. Pickles and `from_record` find a class in this list.
CLASSES: tuple[type[BaseFamily], ...] = (
    Gaussian,
    Huber,
    Binomial,
    Multinomial,
    Tweedie,
    NegativeBinomial,
    Cox,
    Family,
)

# The families that a name alone describes. Tweedie(1) is "poisson", and Tweedie(2) is "gamma".
_BY_NAME = {
    family.name: family
    for family in (Gaussian(), Binomial(), Tweedie(1), Tweedie(2), NegativeBinomial(), Cox())
}
_ALIASES = {
    "linear": "gaussian",
    "normal": "gaussian",
    "logistic": "binomial",
    "negbin": "negative_binomial",
    "negativebinomial": "negative_binomial",
}


def family_name(family: str | BaseFamily) -> str | BaseFamily:
    """Return a name in its standard spelling. Anything but a string is returned unchanged."""
    if not isinstance(family, str):
        return family
    name = family.lower().replace("-", "_").replace(" ", "_")
    return _ALIASES.get(name, name)


def as_family(family: str | BaseFamily, classes: int | None = None) -> BaseFamily:
    """Return the family that a `family=` argument means. "multinomial" also needs `classes`."""
    family = family_name(family)
    if isinstance(family, BaseFamily):
        return family

    if family == "multinomial":
        if classes is None:
            raise ValueError(
                "The number of classes cannot be read from traced labels. "
                "Pass family=Multinomial(classes)."
            )
        return Multinomial(classes)

    if not isinstance(family, str) or family not in _BY_NAME:
        raise ValueError(
            f"Unknown family {family!r}. Use 'gaussian', 'binomial', 'poisson', 'gamma', "
            "'multinomial', 'negative_binomial', 'cox', Tweedie(power), Huber(delta) or "
            "Family(loss). "
            "'ridge' and 'lasso' are values of penalty=."
        )
    return _BY_NAME[family]


def from_record(name: str, parameters: Mapping[str, object]) -> BaseFamily:
    """Return the family that a model file describes by its `name` and its `to_record()`."""
    class_name = name.replace("_", "")
    for kind in CLASSES:
        if kind is not Family and kind.__name__.lower() == class_name:
            return kind(**parameters)
    # "poisson" and "gamma" have no class of their own.
    return as_family(name)
