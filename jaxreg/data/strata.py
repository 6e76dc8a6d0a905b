"""Cox's strata and late entries, which travel with y as two more columns before its own."""

import re

import numpy as np

from jaxreg import wording
from jaxreg.data import inputs, survival, targets
from jaxreg.data.inputs import Batch, PerRow
from jaxreg.data.sources import Source
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.cox import FROM_THE_START, periods, time_ranks
from jaxreg.tables.labels import appearance, code_of, label_of, refuse_lookalikes
from jaxreg.tables.text import listing

_DATE = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?")  # as Python prints one


def check_family(family: BaseFamily, strata: PerRow, entry: PerRow) -> None:
    for name, given in (("strata", strata), ("entry", entry)):
        if given is not None and not family.is_survival:
            raise ValueError(
                f"{wording.option(name)} is for the cox family, and this is {family.name}. "
                + wording.either("Pass family='cox'.", "Pass --event, with the time as --target.")
            )


def _in_use(name: str, given: PerRow, rows: int, position: np.ndarray) -> np.ndarray:
    if np.shape(given) != (rows,):  # type: ignore[arg-type]
        raise ValueError(
            f"{name} must be one column of a frame, or have a value for each of the {rows} rows; "
            f"got shape {np.shape(given)}. To cross two kinds of strata, join their labels."  # type: ignore[arg-type]
        )
    values = targets.as_target(given, rows)[position]
    targets.check_present(values, position, name)
    return values


def labels_of(strata: PerRow, rows: int, position: np.ndarray) -> np.ndarray:
    """As text, for the rows at those positions."""
    array = _in_use("strata", strata, rows, position)
    if array.dtype == "datetime64[ns]":  # these would be listed as whole numbers
        array = array.astype("datetime64[us]")
    values = array.tolist()
    spelled = {value: code_of(label_of(value)) for value in set(values)}
    return np.array([spelled[value] for value in values], object)


def _key(label: str) -> str:
    """The same for labels that look alike, and for one date in any unit.

    A date's key is its count of nanoseconds, which is how format 3 named some such strata.
    """
    if not _DATE.fullmatch(label):
        return appearance(label)
    try:
        return str(1000 * int(np.datetime64(label, "us").astype(np.int64)))
    except ValueError:  # it is a code, such as 2020-45-01
        return label


def names_of(labels: np.ndarray) -> list[str]:
    names = sorted(set(labels))
    refuse_lookalikes("strata", names)
    return names


def numbered(labels: np.ndarray, names: list[str], position: np.ndarray) -> np.ndarray:
    """Each row's place among the names, which it matches by its looks."""
    known = {_key(name): at for at, name in enumerate(names)}
    places = {label: known.get(_key(label), -1) for label in set(labels)}
    found = np.array([places[label] for label in labels], int)
    for row in np.flatnonzero(found < 0)[:1]:
        raise ValueError(
            f"The stratum {labels[row]!r} at {wording.row(position[row])} was not seen in "
            f"training, so it has no baseline hazard. There are {listing(names, 8)}."
        )
    return found


def _entries(entry: PerRow, y: np.ndarray, rows: int, position: np.ndarray) -> np.ndarray:
    values = survival.as_times("entry", _in_use("entry", entry, rows, position))
    values = inputs.numbers("entry", values).astype(y.dtype)
    rule = "It must be 0 or more, on the scale of the times."
    inputs.complain("entry", values, ~((values >= 0) & (values < np.inf)), rule, position)
    start, end = time_ranks(np.r_[values, y[:, 0]]).reshape(2, -1)
    for row in np.flatnonzero(start + y[:, 1] > end)[:1]:
        raise ValueError(
            f"At {wording.row(position[row])} the entry, {values[row]:g}, is not before the time, "
            f"{y[row, 0]:g}. A row is at risk after its entry and up to its time. Correct it."
        )
    return values


def joined(
    y: np.ndarray, stratum: np.ndarray | None, entry: PerRow, rows: int, position: np.ndarray
) -> np.ndarray:
    """y holds the times and events of the rows at those positions."""
    if stratum is None and entry is None:
        return y
    whole = np.zeros((len(y), 4), y.dtype)
    whole[:, 0] = 0 if stratum is None else stratum
    whole[:, 1] = FROM_THE_START if entry is None else _entries(entry, y, rows, position)
    whole[:, 2:] = y
    return whole


def with_periods(
    source: Source, rows: int, strata: PerRow, entry: PerRow
) -> tuple[Source, list[str] | None]:
    """Return the training rows with their strata and entries in y, and the names of the strata."""
    batch = source.resident
    assert batch is not None
    names = None
    stratum = None
    if strata is not None:
        labels = labels_of(strata, rows, batch.position)
        names = names_of(labels)
        stratum = numbered(labels, names, batch.position)
    y = joined(batch.y, stratum, entry, rows, batch.position)
    return Source.of(batch._replace(y=y)), names


def never_compared(batch: Batch) -> np.ndarray:
    """For each column, whether it is the same throughout each risk set, and so has no estimate."""
    entry, time = periods(batch.y)
    events = np.unique(time[batch.y[:, -1] == 1])
    start, stop = (events.searchsorted(each, "right") for each in (entry, time))
    rows = np.flatnonzero(start < stop)
    rows = rows[start[rows].argsort()]
    # In this order, a row that starts before all the earlier ones have stopped meets one of them.
    meets = start[rows[1:]] < np.maximum.accumulate(stop[rows])[:-1]
    differences = (batch.X[rows[1:][meets]] != batch.X[rows[:-1][meets]]).sum(0)
    return np.asarray(differences).ravel() == 0
