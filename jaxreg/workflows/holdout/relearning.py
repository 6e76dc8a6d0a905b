"""A formula's features, as a fit to some of the rows would make them."""

from dataclasses import replace

import jax
import numpy as np
from scipy import sparse

from jaxreg.data import placement
from jaxreg.data.dataset import Dataset
from jaxreg.data.sources import Source
from jaxreg.tables.formulas.schema import FormulaSchema
from jaxreg.tables.formulas.state import packed, unpacked
from jaxreg.tables.frames import Frame, as_numbers, is_frame, series_of
from jaxreg.tables.schema import Column


def learns_from_rows(data: Dataset) -> bool:
    """Whether the dataset's formula has knots, centres or filled gaps, which depend on the rows."""
    schema = data.encoding.schema
    if not isinstance(schema, FormulaSchema):
        return False
    states = unpacked(schema.evaluator.transforms)
    assert isinstance(states, dict)
    return any(states.values()) or any(map(_has_filled_gaps, schema.columns))


def _has_filled_gaps(column: Column) -> bool:
    return column.levels is None and column.missing > 0


def _with_own_fill(column: Column, frame: Frame, weights: np.ndarray) -> Column:
    if not _has_filled_gaps(column):
        return column
    values = as_numbers(series_of(frame)[column.name])
    known = np.isfinite(values) & (weights > 0)
    if not known.any():  # The column is then constant in these rows, whatever fills it.
        return column
    return replace(column, fill=float(np.average(values[known], weights=weights[known])))


def _learned(schema: FormulaSchema, frame: Frame, weights: np.ndarray) -> FormulaSchema:
    """From the rows that have weight. The levels stay, so that each keeps its feature."""
    columns = [_with_own_fill(column, frame, weights) for column in schema.columns]
    blank = replace(schema.evaluator, transforms=packed({}))
    cleaned, _ = FormulaSchema(columns, blank, {})._cleaned(frame, weights > 0, None)
    found = blank.of(cleaned)
    return FormulaSchema(columns, replace(blank, transforms=found.transforms), found.made)


def _in_places(
    X: np.ndarray | sparse.csr_array, own: list[str], names: list[str]
) -> np.ndarray | sparse.csr_array:
    """With zeros for the features that X lacks. A monotone curve has fewer on fewer values."""
    if own == names:
        return X
    places = [names.index(name) for name in own]
    return X @ sparse.eye_array(len(names), format="csr")[places]


def relearned(data: Dataset, train: Source, test: Source) -> tuple[Source, Source]:
    """Both with the features that the formula makes when it learns from the training rows."""
    schema = data.encoding.schema
    frame = data.given.X
    batch = train.resident
    assert isinstance(schema, FormulaSchema) and is_frame(frame) and batch is not None
    weights = np.zeros(frame.shape[0])
    weights[batch.position] = batch.weights
    own = _learned(schema, frame, weights)

    used = np.zeros(frame.shape[0], bool)
    used[batch.position] = True
    X = _in_places(own.encode(frame, used)[0][batch.position], own.names, schema.names)
    train = Source.of(batch._replace(X=X.astype(data.encoding.dtype, copy=False)))
    if isinstance(batch.X, jax.Array):
        train = placement.sent(train)
    return train, train.map(lambda rows: rows._replace(weights=test.weights))
