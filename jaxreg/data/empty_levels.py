"""The levels of a category that have no events, or no rows of some class.

Under a log or logit link, the coefficient of such a level runs away as lam falls. The schema
marks them, so that they do not drag down the average level that an unseen label gets.
"""

from dataclasses import replace

import numpy as np
from jax.sharding import Mesh

from jaxreg.data import cluster
from jaxreg.data.encoding import Encoding
from jaxreg.data.inputs import Batch, Features
from jaxreg.data.sources import Source


def _outcomes(batch: Batch, encoding: Encoding) -> np.ndarray:
    """For each row, a 1 in the column of each outcome that it shows."""
    y = np.asarray(encoding.family.fitted_part(batch.y))
    if encoding.family.name == "binomial":
        return np.c_[y > 0, y < 1]
    return y > 0


def marked(encoding: Encoding, source: Source, table: Features, mesh: Mesh | None) -> Encoding:
    """The encoding, with the empty levels noted in its schema. `table` is X as it was given."""
    schema = encoding.schema
    if schema is None or encoding.family.ratio_name is None or not schema.categories:
        return encoding
    totals: dict[str, np.ndarray] = {}
    for batch in source.batches():
        values = np.c_[batch.weights, _outcomes(batch, encoding)].astype(float)
        for name, part in schema.level_totals(values, batch.X, table, batch.position).items():
            totals[name] = totals.get(name, 0) + part
    columns = []
    for column in schema.columns:
        if column.name in totals:
            total = cluster.total(mesh, totals[column.name])
            weights = total[:, 0]
            empty = (total[:, 1:] == 0).any(1)
            # If every level is empty, there is no better average than that of them all.
            if not empty.all():
                share = float(weights[empty].sum().clip(0) / weights.sum())
                places = np.flatnonzero(empty).tolist()
                column = replace(column, empty_levels=places or None, empty_share=share)
        columns.append(column)
    return replace(encoding, schema=replace(schema, columns=columns))
