"""Losses as functions of the linear predictor eta, and the names that stand for them."""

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

# Every family. Model files and pickles can hold each of these.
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

_NAMED = {
    family.name: family
    for family in (Gaussian(), Binomial(), Tweedie(1), Tweedie(2), NegativeBinomial(), Cox())
}
_ALSO_CALLED = {
    "linear": "gaussian",
    "normal": "gaussian",
    "logistic": "binomial",
    "negbin": "negative_binomial",
    "negativebinomial": "negative_binomial",
}


def family_name(family: str | BaseFamily) -> str | BaseFamily:
    """A name in its usual spelling. Anything else is left as it is."""
    if not isinstance(family, str):
        return family
    name = family.lower().replace("-", "_").replace(" ", "_")
    return _ALSO_CALLED.get(name, name)


def as_family(family: str | BaseFamily, classes: int | None = None) -> BaseFamily:
    """The family that a name stands for. "multinomial" needs the number of classes."""
    if isinstance(family := family_name(family), BaseFamily):
        return family
    if family == "multinomial":
        if classes is None:
            raise ValueError(
                "The number of classes cannot be read from traced labels. "
                "Pass family=Multinomial(classes)."
            )
        return Multinomial(classes)
    if not isinstance(family, str) or family not in _NAMED:
        raise ValueError(
            f"Unknown family {family!r}. Use 'gaussian', 'binomial', 'poisson', 'gamma', "
            "'multinomial', 'negative_binomial', 'cox', Tweedie(power), Huber(delta) or "
            "Family(loss). "
            "'ridge' and 'lasso' are values of penalty=."
        )
    return _NAMED[family]


def from_record(name: str, parameters: Mapping[str, object]) -> BaseFamily:
    """Return the family that a model file describes by its `name` and its `to_record()`."""
    for kind in CLASSES:
        if kind is not Family and kind.__name__.lower() == name.replace("_", ""):
            return kind(**parameters)
    return as_family(name)
