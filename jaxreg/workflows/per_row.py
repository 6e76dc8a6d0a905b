"""A fit's arguments that have a value for each row: found by name, and joined to the rows."""

from dataclasses import replace

import numpy as np

from jaxreg.objective.families import BaseFamily
from jaxreg.tables.text import listing
from jaxreg.workflows.data import by_name, exposure, inputs, sources, strata
from jaxreg.workflows.data.inputs import Features, PerRow, Targets
from jaxreg.workflows.data.sources import Source
from jaxreg.workflows.prepared import Options, PreparedFit
from jaxreg.workflows.results.outcomes import warn


def arguments(options: Options) -> dict[str, PerRow]:
    """The arguments beside y that have a value for each row, or name a column."""
    names = "weights", "offset", "groups", "exposure", "strata", "entry"
    return {name: getattr(options, name) for name in names}


def with_own_columns_named(X: Features, options: Options) -> Options:
    """So that `exposure=frame.years` leaves years out of the features, as its name would."""
    return replace(
        options,
        exposure=by_name.name_or_values(X, options.exposure),
        strata=by_name.name_or_values(X, options.strata),
        entry=by_name.name_or_values(X, options.entry),
    )


def by_value(X: Features, y: Targets, options: Options) -> tuple[Features, Targets, Options]:
    """With the columns that are named taken out of X."""
    rest, [y, *values] = by_name.split_off(X, y, *arguments(options).values())
    return rest, y, replace(options, **dict(zip(arguments(options), values, strict=True)))  # type: ignore[arg-type]


def whole_offset(X: Features, options: Options, family: BaseFamily) -> PerRow:
    if options.exposure is None:
        return options.offset
    exposure.check_family(family)
    if (m := sources.count_rows(X)) is None:
        raise ValueError("A Stream yields its own offset. Yield the log of the exposure there.")
    values = exposure.of_outcomes(options.exposure, inputs.as_weights(options.weights, m) > 0)
    offset = None if options.offset is None else inputs.numbers("offset", options.offset)
    return exposure.added(values, offset)


def with_periods(source: Source, m: int, options: Options) -> tuple[Source, list[str] | None]:
    """Cox's rows with their strata and entries, and the strata's names."""
    batch, stratum, names = source.resident, None, None
    assert batch is not None
    if options.strata is not None:
        labels = strata.labels_of(options.strata, m, batch.position)
        names = strata.names_of(labels)
        stratum = strata.numbered(labels, names, batch.position)
    y = strata.joined(batch.y, stratum, options.entry, m, batch.position)
    return Source.of(batch._replace(y=y)), names


def without_columns_never_compared(fit: PreparedFit) -> PreparedFit:
    assert fit.source.resident is not None
    fit.never_compared = strata.never_compared(fit.source.resident)
    if names := [fit.encoding.names[j] for j in np.flatnonzero(fit.never_compared & (fit.sd > 0))]:
        warn(
            f"The column(s) {listing(names, 8)} never differ among rows at risk together, as when "
            "they follow from the stratum or the time. They have no estimate, and are held at 0.",
            UserWarning,
        )
    return fit
