"""Read a Cox model's strata and entry times, and store them as two more columns of y.

Each stratum has its own baseline hazard. A row is at risk within its stratum, after its entry and
up to its time. With either argument, y grows from the columns (time, event) to

    (stratum number, entry, time, event),

so that whatever selects rows for a fold or a draw takes their strata and entries along.
`constant_in_risk_sets` finds the features that such a model cannot estimate.

Below, `rows` is the number of rows in X as given, and `position` lists those of positive weight.
"""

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

# Matches a date, with or without a time of day, as Python prints it.
_DATE = re.compile(r"\d{4}-\d\d-\d\d( \d\d:\d\d:\d\d(\.\d+)?)?")
_NANOSECONDS_PER_MICROSECOND = 1000
# A message lists up to this many of the known strata, to stay readable.
_MAX_STRATA_SHOWN = 8


def check_family(family: BaseFamily, strata: PerRow, entry: PerRow) -> None:
    """Refuse strata or entry times for a family that is not a survival model."""
    for name, given in (("strata", strata), ("entry", entry)):
        if given is not None and not family.is_survival:
            cure = wording.either("Pass family='cox'.", "Pass --event, with the time as --target.")
            raise ValueError(
                f"{wording.option(name)} is for the cox family, and this is {family.name}. {cure}"
            )


def with_strata_and_entries(
    source: Source, rows: int, strata: PerRow, entry: PerRow
) -> tuple[Source, list[str] | None]:
    """Return the training rows with their strata and entries in y, and the names of the strata.

    The rows must be in memory. The names are None if there are no strata.
    """
    batch = source.resident
    assert batch is not None

    names = None
    stratum = None
    if strata is not None:
        labels = labels_of(strata, rows, batch.position)
        names = sorted(set(labels))
        refuse_lookalikes("strata", names)
        stratum = stratum_numbers(labels, names, batch.position)

    y = extend_y(batch.y, stratum, entry, rows, batch.position)
    return Source.of(batch._replace(y=y)), names


def extend_y(
    y: np.ndarray, stratum: np.ndarray | None, entry: PerRow, rows: int, position: np.ndarray
) -> np.ndarray:
    """Return y with a column of strata and one of entries in front, unless both are None.

    y and `stratum` cover only the rows at `position`. `entry` is the argument as it was given.
    """
    if stratum is None and entry is None:
        return y
    extended = np.zeros((len(y), 4), y.dtype)
    extended[:, 0] = 0 if stratum is None else stratum
    extended[:, 1] = FROM_THE_START if entry is None else _entry_times(entry, y, rows, position)
    extended[:, 2:] = y
    return extended


def labels_of(strata: PerRow, rows: int, position: np.ndarray) -> np.ndarray:
    """Return the stratum of each row at `position`, as text."""
    values = _values_at("strata", strata, rows, position)
    if values.dtype == "datetime64[ns]":  # `tolist` would turn these into integers.
        values = values.astype("datetime64[us]")

    labels = values.tolist()
    text_of = {label: code_of(label_of(label)) for label in set(labels)}
    return np.array([text_of[label] for label in labels], object)


def stratum_numbers(labels: np.ndarray, names: list[str], position: np.ndarray) -> np.ndarray:
    """Return the index in `names` of each row's label, ignoring letter case and spacing."""
    index_of_key = {_matching_key(name): index for index, name in enumerate(names)}
    index_of_label = {label: index_of_key.get(_matching_key(label), -1) for label in set(labels)}
    stratum = np.array([index_of_label[label] for label in labels], int)

    is_unknown = stratum < 0
    if is_unknown.any():
        row = is_unknown.argmax()
        raise ValueError(
            f"The stratum {labels[row]!r} at {wording.row(position[row])} was not seen in "
            "training, so it has no baseline hazard. The model's strata are "
            f"{listing(names, _MAX_STRATA_SHOWN)}."
        )
    return stratum


def _matching_key(label: str) -> str:
    """Return a key that is equal for labels that look alike, and for one date in any unit.

    A date's key is its count of nanoseconds, because some saved models (version 3 of the file
    format) name such a stratum by that count.
    """
    if not _DATE.fullmatch(label):
        return appearance(label)
    try:
        microseconds = int(np.datetime64(label, "us").astype(np.int64))
    except ValueError:  # It is a code that only looks like a date, such as 2020-45-01.
        return label
    return str(_NANOSECONDS_PER_MICROSECOND * microseconds)


def _values_at(name: str, given: PerRow, rows: int, position: np.ndarray) -> np.ndarray:
    """Return the values of the argument `name` at `position`, and refuse missing ones."""
    shape = np.shape(given)  # type: ignore[arg-type]
    if shape != (rows,):
        raise ValueError(
            f"{name} must be one column of a frame, or have a value for each of the {rows} rows; "
            f"got shape {shape}. To cross two kinds of strata, join their labels."
        )
    values = targets.as_target(given, rows)[position]
    targets.check_present(values, position, name)
    return values


def _entry_times(entry: PerRow, y: np.ndarray, rows: int, position: np.ndarray) -> np.ndarray:
    """Return the checked entry times of the rows at `position`, whose (time, event) are in y."""
    given = _values_at("entry", entry, rows, position)
    entries = inputs.numbers("entry", survival.as_times("entry", given)).astype(y.dtype)
    is_valid = (entries >= 0) & (entries < np.inf)
    rule = "An entry time must be 0 or more, on the same scale as the times."
    inputs.refuse_marked("entry", entries, ~is_valid, rule, position)

    # Ranks are compared, so that times which differ only by rounding count as equal. A censored
    # row may enter at its own time, and is then never at risk. An event must come after its entry.
    times = y[:, 0]
    has_event = y[:, 1] == 1
    entry_rank, time_rank = time_ranks(np.r_[entries, times]).reshape(2, -1)
    enters_too_late = np.where(has_event, entry_rank >= time_rank, entry_rank > time_rank)
    if enters_too_late.any():
        row = enters_too_late.argmax()
        raise ValueError(
            f"At {wording.row(position[row])} the entry, {entries[row]:g}, is not before the time, "
            f"{times[row]:g}. A row is at risk after its entry and up to its time. Correct it."
        )
    return entries


def constant_in_risk_sets(batch: Batch) -> np.ndarray:
    """Return a mask of the features that are constant within every risk set.

    The partial likelihood compares only rows that are at risk together, so it says nothing about
    such a feature. One that follows from the stratum is an example.
    """
    # Number the event times. `periods` lays the strata end to end on one axis, so each row is at
    # risk for a run of events, from `start` up to but not including `stop`.
    entry, time = periods(batch.y)
    event_times = np.unique(time[batch.y[:, -1] == 1])
    start = event_times.searchsorted(entry, "right")
    stop = event_times.searchsorted(time, "right")

    rows = np.flatnonzero(start < stop)
    rows = rows[start[rows].argsort()]

    # In this order, a row shares a risk set with an earlier row if it starts before the latest stop
    # so far. Such rows form chains, and a feature is constant along a chain if neighbours agree.
    latest_stop = np.maximum.accumulate(stop[rows])
    continues_chain = start[rows[1:]] < latest_stop[:-1]
    later = rows[1:][continues_chain]
    earlier = rows[:-1][continues_chain]
    differences = (batch.X[later] != batch.X[earlier]).sum(0)
    return np.asarray(differences).ravel() == 0
