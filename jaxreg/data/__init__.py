"""Turn the data that a user passes into checked numbers, and put those where they will be fitted.

This package serves the calls in `workflows/`, and a fitted `Model` when it reads new rows. Whatever
form X has, it takes one path, which `workflows/reading.py` starts:

    X as given  An array, a data frame, a sparse matrix, a memory map or a `Stream`.
      |
    Raw         Some rows of X with their y, weights and offset. The shapes are checked, but a
      |         frame is still a frame, and labels are still labels. (`encoding.py`)
    Batch       The same rows as numbers, less those of weight 0. An `Encoding`, which is learned
      |         from the `Raw`s, converts them. (`inputs.py`)
    Source      All the batches, to be read any number of times. Data in memory are one batch,
      |         and a stream is read and encoded again on each pass. (`sources.py`)
    Dataset     A source with its encoding, its plan, and cached statistics such as the column
      |         means. The workflows pass this around. (`dataset.py`)
    Design      The rows as the solvers read them: on the host (in NumPy), on JAX devices, or a
                block at a time. `placement.py` builds it, from the classes in `jaxreg.design`.

Four words recur. A *column* belongs to the user's table, and a *feature* to the numeric matrix, so
one categorical column becomes several features. A row's *position* is its number in X as given. It
stays with the row when others are dropped, so that folds, groups and messages can refer to it.
The *plan* (`paths/plan.py`) says where a fit runs, and by what method.

The other modules each serve one part of that path:

- Arguments that refer to a frame. `by_name.py` looks up columns by name, `by_formula.py` reads a
  formula, and `roles.py` records which column was the target, the weights and so on.
- The target. `targets.py` turns labels into numbers. For a Cox model, `survival.py` reads times and
  events, and `strata.py` adds strata and entry times.
- Other values for each row: `weighting.py`, `exposure.py` and `groups.py`.
- What the encoded rows reveal. `summary_checks.py` refuses data that have no finite fit, and
  `empty_levels.py` marks the levels of a category that lack an outcome.
- Where the work runs. `devices.py` checks the `device` argument, and `cluster.py` communicates
  between the processes of a fit that spans machines.
"""
