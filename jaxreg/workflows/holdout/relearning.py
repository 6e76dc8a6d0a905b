"""Rebuild a formula's features for one fold, from that fold's training rows alone.

Some features depend on the rows that they were learned from: a spline through its knots, a centred
column through its mean, and a column with missing values through the mean that fills them. A fold's
fit must equal a fit to its training rows, with nothing leaked from the held-out rows. So
`fold_rows.py` calls `relearned` to learn those values again, and to encode all the rows with them.
"""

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
    """Return whether the dataset has a formula whose features depend on the training rows."""
    schema = data.encoding.schema
    if not isinstance(schema, FormulaSchema):
        return False

    # Each transform, such as a spline, keeps what it has learned as its state.
    states = unpacked(schema.evaluator.transforms)
    assert isinstance(states, dict)
    return any(states.values()) or any(_has_filled_values(column) for column in schema.columns)


def relearned(data: Dataset, train: Source, test: Source) -> tuple[Source, Source]:
    """Return a fold's two sides, with features that are learned from its training rows.

    Both sides hold all the rows and differ only in their weights, so they share the new X.
    """
    schema = data.encoding.schema
    frame = data.given.X
    batch = train.resident
    assert isinstance(schema, FormulaSchema) and is_frame(frame) and batch is not None

    # The frame still has the rows that the user gave a weight of 0, and the batch does not.
    training_weights = np.zeros(frame.shape[0])
    training_weights[batch.position] = batch.weights
    is_in_batch = np.zeros(frame.shape[0], bool)
    is_in_batch[batch.position] = True

    fold_schema = _relearn_schema(schema, frame, training_weights)
    X, _ = fold_schema.encode(frame, is_in_batch)
    X = X[batch.position]
    X = _with_all_features(X, fold_schema.names, schema.names)

    train = Source.of(batch._replace(X=X.astype(data.encoding.dtype, copy=False)))
    if isinstance(batch.X, jax.Array):
        train = placement.send_to_device(train)
    return train, train.map(lambda rows: rows._replace(weights=test.weights))


def _relearn_schema(schema: FormulaSchema, frame: Frame, weights: np.ndarray) -> FormulaSchema:
    """Return the schema as it is learned from the rows of positive weight.

    The levels of the categories are not learned again, so that each level keeps its feature.
    """
    columns = [_with_refitted_fill(column, frame, weights) for column in schema.columns]

    # An evaluator whose transforms have no state learns it from the first rows that it sees.
    untrained = replace(schema.evaluator, transforms=packed({}))
    training_rows, _ = FormulaSchema(columns, untrained, {}).prepared_columns(
        frame, weights > 0, None
    )
    learned = untrained.of(training_rows)

    trained = replace(untrained, transforms=learned.transforms)
    return FormulaSchema(columns, trained, learned.made)


def _has_filled_values(column: Column) -> bool:
    """Return whether a column is numeric and has missing values, which its mean fills in."""
    return column.levels is None and column.missing > 0


def _with_refitted_fill(column: Column, frame: Frame, weights: np.ndarray) -> Column:
    """Return the column with its missing values to be filled by the mean under these weights."""
    if not _has_filled_values(column):
        return column

    values = as_numbers(series_of(frame)[column.name])
    is_observed = np.isfinite(values) & (weights > 0)
    if not is_observed.any():  # The column is then constant in these rows, whatever fills it.
        return column
    mean = np.average(values[is_observed], weights=weights[is_observed])
    return replace(column, fill=float(mean))


def _with_all_features(
    X: np.ndarray | sparse.csr_array, names: list[str], all_names: list[str]
) -> np.ndarray | sparse.csr_array:
    """Return X with the features `all_names`, and with zeros for those that are not in `names`.

    A fold can lack some: a monotone curve has fewer features on fewer distinct values.
    """
    if names == all_names:
        return X
    indices = [all_names.index(name) for name in names]
    # Rows of the identity move each column to its place, whether X is dense or sparse.
    embedding = sparse.eye_array(len(all_names), format="csr")[indices]
    return X @ embedding
