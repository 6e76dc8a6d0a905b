"""Check y, and convert it to the numbers that its family expects.

    family       y as given                          y encoded, with m rows
    binomial     two labels of any type              (m, targets): 1 for the label that sorts last
                 or proportions                      (m, targets): unchanged
    multinomial  labels of any type                  (m, classes): one-hot
    cox          times and events (`survival.py`)    (m, 2)
    any other    numbers                             (m, targets)

`encoding.py` takes y through three steps. `as_target` and `check_target_present` check each batch.
For a classifier, `distinct_labels` and `choose_classes` find the classes. Then `encode` converts y.
"""

from collections.abc import Sequence

import numpy as np

from jaxreg.data import survival
from jaxreg.data.inputs import check_room, numbers, printable, refuse_marked
from jaxreg.linalg.arrays import refuse_jax_sparse
from jaxreg.objective.families import BaseFamily, Binomial, Multinomial
from jaxreg.tables.frames import is_gap
from jaxreg.tables.labels import refuse_lookalikes
from jaxreg.wording import argument, either, option, row

# A y with more distinct labels than this is taken to be a quantity that was passed by mistake. The
# number is a tuning choice.
_MAX_CLASSES = 1000
# A message lists up to this many labels, to stay readable.
_MAX_LABELS_SHOWN = 5
# A multinomial fit is allowed room for this many arrays of the shape (rows, classes).
_COPIES_OF_ONE_HOT = 4

_MISSING_TARGET_RULE = "A target cannot be missing or infinite, so drop that row."


def as_target(y: object, m: int) -> np.ndarray:
    """Return y as an array of shape (m,) or (m, targets). Labels are not converted yet."""
    refuse_jax_sparse("y", y)
    if y is None:
        raise ValueError("y is missing. Pass the target, or a Stream that yields it with X.")
    if isinstance(y, str):
        raise ValueError(f"y is the name {y!r}, but X is not a data frame. Pass the values.")

    if isinstance(y, np.ma.MaskedArray):
        y = np.ma.filled(y.astype(object), np.nan)
    # Unless it is asked for objects, NumPy turns a NaN in a list of text into the label "nan".
    y = np.asarray(y, object if _is_list_with_nan(y) else None)
    if y.dtype.names:
        y = survival.from_records(y)

    if y.ndim not in (1, 2) or len(y) != m or 0 in y.shape[1:]:
        raise ValueError(f"y must have shape ({m},) or ({m}, targets) to match X; got {y.shape}.")
    return y


def _is_list_with_nan(y: object) -> bool:
    if not isinstance(y, list | tuple):
        return False
    return any(value != value for value in y if isinstance(value, float))


def check_present(y: np.ndarray, position: np.ndarray, name: str = "y") -> None:
    """Refuse a missing or infinite value in y, or in another per-row argument called `name`."""
    rule = _MISSING_TARGET_RULE
    if name != "y":
        rule = "This value cannot be missing or infinite, so drop that row."
    refuse_marked(name, y, _is_missing(y), rule, position)


def check_target_present(y: np.ndarray, position: np.ndarray, names: Sequence[str]) -> None:
    """Refuse a missing or infinite value in y, and name its column if `names` has one for each."""
    columns = y[:, None] if y.ndim == 1 else y
    if len(names) != columns.shape[1]:
        check_present(y, position)
        return
    for name, values in zip(names, columns.T, strict=True):
        check_column_present(values, position, name)


def check_column_present(values: np.ndarray, position: np.ndarray, column: str) -> None:
    """Refuse a missing or infinite value in the column of a frame that holds a target."""
    is_missing = _is_missing(values)
    if is_missing.any():
        first = int(is_missing.argmax())
        raise ValueError(
            f"The target {column!r} is {printable(values[first])} at {row(position[first])}. "
            f"{_MISSING_TARGET_RULE}"
        )


def _is_missing(values: np.ndarray) -> np.ndarray:
    """Return a mask of the missing values, which among floats include the infinities."""
    if values.dtype.kind == "f":
        return ~np.isfinite(values)
    if values.dtype.kind == "O":
        return np.vectorize(is_gap, [bool])(values)
    return np.zeros(values.shape, bool)


def has_classes(family: str | BaseFamily) -> bool:
    """Return whether a family, or its name, is that of a classifier."""
    return _is_binomial(family) or isinstance(family, Multinomial) or family == "multinomial"


def _is_binomial(family: str | BaseFamily) -> bool:
    return isinstance(family, Binomial) or family == "binomial"


def distinct_labels(parts: list[np.ndarray]) -> np.ndarray:
    """Return the sorted, distinct labels in all the parts.

    Past the limit on classes, only the largest further label is kept. That bounds the memory, and
    still shows the range of the labels and that there are too many.
    """
    try:
        labels_by_part = [np.unique(part) for part in parts if part.size]
        labels = np.unique(np.concatenate(labels_by_part or [np.array([])]))
    except TypeError as error:
        raise ValueError("y mixes labels of different types. Make them all text.") from error
    if labels.dtype == object:  # Let NumPy find a dtype for them, of numbers or of text.
        labels = np.array(labels.tolist())

    beyond_limit = labels[_MAX_CLASSES:]
    return np.concatenate([labels[:_MAX_CLASSES], beyond_limit[-1:]])


def choose_classes(
    family: str | BaseFamily, labels: np.ndarray, columns: tuple[int, ...]
) -> tuple[BaseFamily, np.ndarray]:
    """Return a classifier's family and its classes, or refuse labels that do not suit it.

    `labels` comes from `distinct_labels`, and `columns` is the shape of y after its first axis.
    """
    refuse_lookalikes(argument("y"), labels.tolist())
    if _is_binomial(family):
        return Binomial(), _binomial_classes(labels, columns)

    _check_multinomial_labels(labels, columns)
    if isinstance(family, Multinomial) and family.classes != len(labels):
        raise ValueError(
            f"{family} does not match the {len(labels)} classes in y ({_preview(labels)}). "
            "Pass family='multinomial' to have them counted."
        )
    return Multinomial(len(labels)), labels


def _binomial_classes(labels: np.ndarray, columns: tuple[int, ...]) -> np.ndarray:
    """Return the two classes of a binomial y. For proportions they are 0 and 1."""
    if _has_fractions(labels) and labels[0] >= 0 and labels[-1] <= 1:
        return np.array([0, 1])

    if len(labels) > 2 and columns == (2,) and _is_numeric(labels):
        raise ValueError(
            "y has two columns of counts. For successes and failures, pass the proportions, "
            "y = successes / (successes + failures), with weights=successes + failures."
        )
    if len(labels) > 2:
        raise ValueError(
            "The binomial family needs two classes, or proportions from 0 to 1, but "
            f"{argument('y')} holds {_preview(labels)}. Correct the labels that are out of range, "
            f"or use {option('family', 'multinomial')}."
        )
    _check_several_classes(labels)
    return labels


def _check_multinomial_labels(labels: np.ndarray, columns: tuple[int, ...]) -> None:
    if columns not in ((), (1,)):
        raise ValueError("The multinomial family needs a 1-D y with one label for each row.")
    if _has_fractions(labels) or len(labels) > _MAX_CLASSES:
        raise ValueError(
            f"{argument('y')} looks continuous ({_preview(labels)}); the multinomial family takes "
            f"up to {_MAX_CLASSES} classes, as whole numbers or text. "
            f"Use {option('family', 'gaussian')} for a quantity."
        )
    _check_several_classes(labels)


def _check_several_classes(labels: np.ndarray) -> None:
    if len(labels) < 2:
        raise ValueError(
            f"{argument('y')} holds only one class ({_preview(labels)}). A classifier needs rows "
            "of two or more classes."
        )


def _is_numeric(labels: np.ndarray) -> bool:
    return labels.dtype.kind in "iuf"


def _has_fractions(labels: np.ndarray) -> bool:
    return _is_numeric(labels) and bool((labels % 1 != 0).any())


def _preview(labels: np.ndarray) -> str:
    """Return the first few labels as text for a message."""
    shown = [repr(label) for label in labels[:_MAX_LABELS_SHOWN].tolist()]
    if len(labels) > _MAX_LABELS_SHOWN:
        shown.append("...")
    return ", ".join(shown)


def encode(
    y: np.ndarray,
    family: BaseFamily,
    classes: np.ndarray | None,
    position: np.ndarray,
    names: Sequence[str] = (),
) -> np.ndarray:
    """Return y as floats with two axes, after checking that it is in the family's range."""
    if classes is not None and family.n_outputs > 1:
        return _one_hot(y, classes)
    # With the classes 0 and 1, y is numeric already, and may hold proportions.
    if classes is not None and classes.tolist() != [0, 1]:
        y = y == classes[1]
    if family.is_survival:
        event_name = names[1] if len(names) == 2 else None
        y = survival.as_numbers(y, event_name)

    # The width is spelled out because reshape cannot infer it when there are no rows.
    width = int(np.prod(y.shape[1:]))
    y = numbers("y", y).reshape(len(y), width)

    is_allowed = np.asarray(family.allows(y))
    rule = (
        f"The {family.name} family needs {argument('y')} to be {family.domain}; this is out of "
        "range."
    )
    refuse_marked("y", y, ~is_allowed, rule, position)
    return y


def _one_hot(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    way_out = f"Merge rare classes, or pass {either('a Stream', '--stream')}."
    check_room((len(y), len(classes)), itemsize=8, copies=_COPIES_OF_ONE_HOT, way_out=way_out)
    return (y.reshape(-1, 1) == classes).astype(float)
