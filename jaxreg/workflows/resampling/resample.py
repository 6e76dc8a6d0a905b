"""`resample`: read the data, fit all the rows, refit each draw, and report those that failed."""

from collections import Counter
from collections.abc import Callable
from numbers import Integral

import numpy as np
from jax.sharding import Mesh
from numpy.typing import DTypeLike

from jaxreg.data import cluster, inputs, placement
from jaxreg.data.dataset import Dataset
from jaxreg.data.devices import DeviceChoice
from jaxreg.data.inputs import Features, PerRow, Targets
from jaxreg.data.sources import Source, Stream
from jaxreg.data.weighting import require_kind
from jaxreg.notices import warn
from jaxreg.objective.families import BaseFamily
from jaxreg.objective.families.cox import strata_and_entries
from jaxreg.objective.penalties import BasePenalty
from jaxreg.objective.penalties.general import with_their_groups
from jaxreg.objective.status import SEPARABLE, Status
from jaxreg.parameters import documented
from jaxreg.paths.fits import Fits
from jaxreg.paths.progress import uncounted
from jaxreg.tables.text import listing
from jaxreg.workflows.banded.spec import at_given_lam
from jaxreg.workflows.options import Options
from jaxreg.workflows.reading import read
from jaxreg.workflows.reporting import as_model, as_path
from jaxreg.workflows.resampling import limits, permuting, reweighting
from jaxreg.workflows.resampling.draws import DrawFitter
from jaxreg.workflows.resampling.result import Resamples
from jaxreg.workflows.resampling.scheme import METHODS, Scheme
from jaxreg.workflows.solved import Solved, at_one_lam
from jaxreg.workflows.spec import Spec

# NumPy's draws without replacement need the frequency weights to add up to less than this.
_MAX_REPEATS = 10**9
_CAUSES = {
    SEPARABLE: "separable",
    Status.ILL_POSED: "with collinear columns",
    Status.MAX_STEPS: "not converged",
    Status.DIVERGED: "not finite",
    Status.INVALID_INPUT: "with no fit",
}


@documented(
    method="'bootstrap' draws as many rows as the data have, with replacement. 'subsample' draws "
    "half of the rows without replacement, and fits them at half the lam. 'permute' shuffles y.",
    draws="The number of refits.",
    groups="A label for each row, or a column's name. Rows that share a label are drawn together. "
    "A permutation shuffles y only within each group. With no groups, it does so within each "
    "stratum of a Cox model.",
)
def resample(
    X: Features,
    y: Targets = None,
    lam: float = 1.0,
    *,
    method: str = "bootstrap",
    draws: int = 200,
    groups: PerRow = None,
    seed: int = 0,
    formula: str | None = None,
    standardize: bool | None = None,
    family: str | BaseFamily = "gaussian",
    penalty: str | BasePenalty = "l2",
    weights: PerRow = None,
    weight_kind: str | None = None,
    offset: PerRow = None,
    exposure: PerRow = None,
    strata: PerRow = None,
    entry: PerRow = None,
    intercept: bool = True,
    dtype: DTypeLike | None = None,
    device: DeviceChoice = None,
    mesh: Mesh | None = None,
    tol: float | None = None,
    max_steps: int | None = None,
) -> Resamples:
    """Refit a model at one lam to many random draws of the rows, and return the refits.

    Each refit equals `fit` on its own rows, except that Huber's delta and what a formula learns,
    such as its knots, stay those of all the rows. A subsample's lam is multiplied by its share of
    the total weight, which is about half.

    The result gives confidence limits, how often each feature is selected, or a permutation test.
    The reference lists its methods under `refits`.

    >>> X = np.random.default_rng(0).normal(size=(50, 2))
    >>> resample(X, 3 * X[:, 0], lam=10, penalty="l1").selected.tolist()
    [1.0, 0.0]
    """
    options = Options.of(locals())
    _check_arguments(X, method, draws, seed, mesh)
    if isinstance(X, np.memmap):  # The fit calls would stream it, and draws need it in memory.
        X = np.asarray(X)

    with read(X, y, lam, options, many=False) as (data, spec, lams, bar), uncounted() as count:
        assert lams is not None
        spec, lams = at_given_lam(data, spec, lams[0])
        if lams.ndim > 1 or spec.differs_by_target:
            raise ValueError("resample takes the same lam for all targets. Resample each in turn.")
        shape = (draws, data.targets * spec.family.n_outputs, data.features + 1)
        inputs.check_room(shape, itemsize=8, copies=3, way_out="Use fewer draws.")
        bar.total = draws

        if method == "permute":
            data = _with_rows_repeated(data)
        scheme = _scheme(data, method, seed)
        return _resampled(at_one_lam(data, spec, lams), scheme, draws, count)


def _check_arguments(X: Features, method: str, draws: int, seed: int, mesh: Mesh | None) -> None:
    if method not in METHODS:
        raise ValueError(f"method must be 'bootstrap', 'subsample' or 'permute'; got {method!r}.")
    for name, value, least in (("draws", draws, 1), ("seed", seed, 0)):
        if not isinstance(value, Integral) or value < least:
            raise ValueError(f"{name} must be a whole number, {least} or more; got {value!r}.")
    if isinstance(X, Stream) or cluster.spans_processes(placement.as_mesh(mesh, X)):
        raise ValueError(
            "resample needs all the rows in one process, so it takes no Stream and no mesh across "
            "machines. Pass an array, a frame or a sparse matrix."
        )


def _repeats(data: Dataset) -> np.ndarray | None:
    """Return the weights as integers, if they count repeated rows and are not all 1."""
    weighting = require_kind(data.weighting)
    if not weighting.repeats_rows or (data.source.weights == 1).all():
        return None
    if weighting.sums.fractional_weights or weighting.sums.total >= _MAX_REPEATS:
        raise ValueError(
            "To be resampled, frequency weights must be whole numbers that add up to under "
            f"{_MAX_REPEATS:,}. Correct them, or pass another weight_kind."
        )
    return data.source.weights.astype(np.int64)


def _with_rows_repeated(data: Dataset) -> Dataset:
    """A permutation gives each repeat of a row another y, so each repeat must be a row."""
    repeats = _repeats(data)
    if repeats is None:
        return data
    inputs.check_room(
        (int(repeats.sum()), data.features), itemsize=8, copies=4, way_out="Use method='bootstrap'."
    )
    assert data.source.resident is not None
    rows = data.source.resident.pick(np.arange(len(repeats)).repeat(repeats))
    return data.with_rows(Source.of(rows._replace(weights=np.ones_like(rows.weights))))


def _scheme(data: Dataset, method: str, seed: int) -> Scheme:
    """Return the rule for which rows each draw holds: by row, by repeat or by group."""
    rows = data.source.resident
    assert rows is not None
    if len(rows.y) < 2:
        raise ValueError("resample needs 2 rows or more; there is 1 sample.")

    group = None if data.groups is None else data.groups.of(rows)
    if method == "permute" and group is None and data.roles.stratum_names is not None:
        group = strata_and_entries(rows.y)[0].astype(int)
    if method == "permute" and group is not None and group.max() + 1 == len(rows.y):
        within = "strata" if data.groups is None else "groups"
        raise ValueError(f"y is shuffled within {within}, and each has one row. Leave them out.")

    repeats = _repeats(data) if group is None else None
    return Scheme(
        method=method, seed=int(seed), position=rows.position, group=group, repeats=repeats
    )


def _resampled(full: Solved, scheme: Scheme, draws: int, count: Callable[[int], None]) -> Resamples:
    """Refit each draw. `count` is told how many have just been fitted."""
    data = full.data
    model = as_model(full)
    fitter = DrawFitter(full)
    refits = permuting.refits if scheme.method == "permute" else reweighting.refits

    fits = fitter.failed(draws)
    done = 0
    for part in refits(fitter, scheme, draws):
        size = len(part.code)
        fits.put(np.arange(done, done + size), part)
        done += size
        count(size)
    _warn_of_failures(fits, fitter.causes)

    unidentified = np.zeros((draws, data.features), bool)
    if scheme.method != "permute":
        unidentified = reweighting.unidentified(full, scheme, fits)
    _warn_of_unidentified(unidentified, data.encoding.names)

    path = as_path(data, full.spec, fits, full.lam.repeat(draws))
    return Resamples(
        theta=path.theta,
        status=path.status,
        model=model,
        _scheme=scheme,
        _units=_selection_units(data, full.spec),
        _unidentified=unidentified,
        _limits=limits.of_draws(full, scheme, some_failed=bool(fits.code.any())),
    )


def _warn_of_failures(fits: Fits, causes: list[str]) -> None:
    codes = fits.code.max(1)
    failed = codes[codes > 0].tolist()
    if not failed:
        return
    counts = ", ".join(f"{count:,} {_CAUSES[code]}" for code, count in Counter(failed).items())
    example = f"In one: {causes[0]}. " if causes else ""
    warn(
        f"{len(failed):,} of {len(codes):,} draws failed ({counts}). They are left out of the "
        f"summaries; .status says which. {example}Raise lam, or merge rare classes and categories."
    )


def _warn_of_unidentified(unidentified: np.ndarray, names: list[str]) -> None:
    if not unidentified.any():
        return
    columns = listing([names[j] for j in np.flatnonzero(unidentified.any(0))], 8)
    warn(
        f"In {np.count_nonzero(unidentified.any(1)):,} of {len(unidentified):,} draws, some of the "
        f"unpenalized column(s) {columns} are constant, and so have no estimate. Their "
        "summaries use the other draws. Penalize them, or merge rare categories."
    )


def _selection_units(data: Dataset, spec: Spec) -> dict[str, np.ndarray]:
    """Return by name the sets of features that are selected together.

    A term of a table is one set if a group penalty takes it whole. Any other feature is by itself.
    """
    schema = data.encoding.schema
    names = data.encoding.names
    terms = {} if schema is None or spec.penalty.traits.elastic else schema.features
    units = {}
    is_alone = np.ones(len(names), bool)
    for term, features in terms.items():
        is_first = np.isin(np.arange(len(names)), features[:1])
        if len(features) and with_their_groups(spec.penalty, is_first)[features].all():
            units[term] = features
            is_alone[features] = False
    return units | {names[j]: np.array([j]) for j in np.flatnonzero(is_alone)}
