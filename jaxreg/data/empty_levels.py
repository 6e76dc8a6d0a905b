"""Find the levels of a category that have no events, or no rows of one of two classes.

Such a level is called empty here. Under a log or logit link, its coefficient tends to infinity as
lam falls. A label that was not seen in training is predicted with the average effect of the known
levels, and one empty level would dominate that average. So `workflows/reading.py` calls `marked` to
record the empty levels in the schema. The levels of a multinomial model are not marked.
"""

from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from jaxreg.data import cluster
from jaxreg.data.encoding import Encoding
from jaxreg.data.inputs import Batch, Features
from jaxreg.data.sources import Source
from jaxreg.tables.schema import Column, Schema


def marked(encoding: Encoding, source: Source, table: Features, mesh: Mesh | None) -> Encoding:
    """Return the encoding with the empty levels noted in its schema. `table` is X as given."""
    schema = encoding.schema
    # A family has a `ratio_name` if its coefficients are logs of ratios, as under a log link.
    if schema is None or encoding.family.ratio_name is None or not schema.categories:
        return encoding

    totals = _level_totals(encoding, schema, source, table)
    columns = []
    for column in schema.columns:
        if column.name in totals:
            column = _with_empty_levels(column, cluster.total(mesh, totals[column.name]))
        columns.append(column)
    return replace(encoding, schema=replace(schema, columns=columns))


def _level_totals(
    encoding: Encoding, schema: Schema, source: Source, table: Features
) -> dict[str, np.ndarray]:
    """Return a table of shape (levels, 1 + outcomes) for each category, from one pass.

    Its first column is each level's total weight. The others count its rows with each outcome.
    """
    totals: dict[str, np.ndarray] = {}
    for batch in source.batches():
        values = np.c_[batch.weights, _outcomes(batch, encoding)].astype(float)
        batch_totals = schema.level_totals(values, batch.X, table, batch.position)
        for name, part in batch_totals.items():
            totals[name] = totals.get(name, 0) + part
    return totals


def _outcomes(batch: Batch, encoding: Encoding) -> np.ndarray:
    """Return a mask of shape (rows, outcomes) that says which outcomes each row has.

    An outcome is a class, an event or a count above 0. A proportion has both of its classes.
    """
    y = np.asarray(encoding.family.solver_y(batch.y))
    if encoding.family.name == "binomial":
        return np.c_[y > 0, y < 1]
    return y > 0


def _with_empty_levels(column: Column, totals: np.ndarray) -> Column:
    """Return the column with its empty levels, and their share of the weight, filled in."""
    weights = totals[:, 0]
    is_empty = (totals[:, 1:] == 0).any(1)
    if is_empty.all():  # There is then no better average than that of all the levels.
        return column

    # The base level's weight is found by subtraction, so rounding can make it negative.
    empty_weight = weights[is_empty].sum().clip(0)
    return replace(
        column,
        empty_levels=np.flatnonzero(is_empty).tolist() or None,
        empty_share=float(empty_weight / weights.sum()),
    )
