"""y as the numbers that a family expects: labels of any type become classes."""

import numpy as np

from jaxreg.data import survival
from jaxreg.data.inputs import check_room, complain, numbers
from jaxreg.linalg.arrays import refuse_jax_sparse
from jaxreg.objective.families import BaseFamily, Binomial, Multinomial
from jaxreg.tables.frames import is_gap
from jaxreg.tables.labels import refuse_lookalikes
from jaxreg.wording import argument, either, option

_MOST_CLASSES = 1000


def has_classes(family: str | BaseFamily) -> bool:
    return isinstance(family, Binomial | Multinomial) or family in ("binomial", "multinomial")


def as_target(y: object, m: int) -> np.ndarray:
    refuse_jax_sparse("y", y)
    if y is None:
        raise ValueError("y is missing. Pass the target, or a Stream that yields it with X.")
    if isinstance(y, str):
        raise ValueError(f"y is the name {y!r}, but X is not a data frame. Pass the values.")
    if isinstance(y, np.ma.MaskedArray):
        y = np.ma.filled(y.astype(object), np.nan)
    # NumPy would spell a NaN among strings as the label "nan".
    gappy = isinstance(y, list | tuple) and any(v != v for v in y if isinstance(v, float))
    y = np.asarray(y, object if gappy else None)
    y = survival.from_records(y) if y.dtype.names else y
    if y.ndim not in (1, 2) or len(y) != m or 0 in y.shape[1:]:
        raise ValueError(f"y must have shape ({m},) or ({m}, targets) to match X; got {y.shape}.")
    return y


def check_present(y: np.ndarray, position: np.ndarray, name: str = "y") -> None:
    if y.dtype.kind in "fO":
        missing = ~np.isfinite(y) if y.dtype.kind == "f" else np.vectorize(is_gap, [bool])(y)
        complain(name, y, missing, "It cannot be missing or infinite: drop the row.", position)


def distinct(parts: list[np.ndarray]) -> np.ndarray:
    """The sorted labels in `parts`. Past the limit on classes, enough of them to tell why."""
    try:
        found = [np.unique(part) for part in parts if part.size]
        labels = np.unique(np.concatenate(found or [np.array([])]))
    except TypeError as error:
        raise ValueError("y mixes labels of different types. Make them all text.") from error
    if labels.dtype == object:
        labels = np.array(labels.tolist())
    return np.concatenate([labels[:_MOST_CLASSES], labels[_MOST_CLASSES:][-1:]])


def choose_classes(
    family: str | BaseFamily, labels: np.ndarray, columns: tuple[int, ...]
) -> tuple[BaseFamily, np.ndarray]:
    """The family and its classes, for the labels found in a y with the trailing shape `columns`."""
    shown = ", ".join(map(repr, labels[:5].tolist())) + ", ..." * (len(labels) > 5)
    y = argument("y")
    numeric = labels.dtype.kind in "iuf"
    refuse_lookalikes(y, labels.tolist())
    fractional = numeric and (labels % 1 != 0).any()
    if family == "binomial" or isinstance(family, Binomial):
        if fractional and labels[0] >= 0 and labels[-1] <= 1:
            return Binomial(), np.array([0, 1])  # proportions
        if len(labels) > 2 and columns == (2,) and numeric:
            raise ValueError(
                "y has two columns of counts. For successes and failures, pass the proportions, "
                "y = successes / (successes + failures), with weights=successes + failures."
            )
        if len(labels) > 2:
            raise ValueError(
                f"The binomial family needs two classes, or proportions from 0 to 1, but {y} holds "
                f"{shown}. Correct the labels that are out of range, or use "
                f"{option('family', 'multinomial')}."
            )
    elif columns not in ((), (1,)):
        raise ValueError("The multinomial family needs a 1-D y with one label for each row.")
    elif fractional or len(labels) > _MOST_CLASSES:
        raise ValueError(
            f"{y} looks continuous ({shown}); the multinomial family takes up to {_MOST_CLASSES} "
            f"classes, as whole numbers or text. Use {option('family', 'gaussian')} for a quantity."
        )
    if len(labels) < 2:
        raise ValueError(
            f"{y} holds only one class ({shown}). A classifier needs rows of two or more."
        )
    if isinstance(family, Multinomial) and family.classes != len(labels):
        raise ValueError(
            f"{family} does not match the {len(labels)} classes in y ({shown}). "
            "Pass family='multinomial' to have them counted."
        )
    binomial = family == "binomial" or isinstance(family, Binomial)
    return Binomial() if binomial else Multinomial(len(labels)), labels


def encode(
    y: np.ndarray, family: BaseFamily, classes: np.ndarray | None, position: np.ndarray
) -> np.ndarray:
    """(m, targets) numbers, or (m, classes) indicators."""
    if classes is not None and family.n_outputs > 1:
        way_out = f"Merge rare classes, or pass {either('a Stream', '--stream')}."
        check_room((len(y), len(classes)), 8, 4, way_out=way_out)
        return (y.reshape(-1, 1) == classes).astype(float)
    if classes is not None and classes.tolist() != [0, 1]:
        y = y == classes[1]
    if family.is_survival:
        y = survival.as_numbers(y)
    y = numbers("y", y).reshape(len(y), int(np.prod(y.shape[1:])))
    needs = f"needs {argument('y')} to be {family.domain}"
    rule = f"The {family.name} family {needs}; this is out of range."
    complain("y", y, ~np.asarray(family.allows(y)), rule, position)
    return y
