"""Check that the contents of a model file make a consistent model.

A damaged or edited file should fail as it is loaded, and not later with a wrong prediction.
`storage.py` calls `check_header`, builds a `Context` from the header, and then calls `check_model`.
Each fault is raised as a ValueError whose text is a clause, such as "it lacks the array sd".
`archive.reading` puts that clause into the message that the user sees.
"""

from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.inference.conformal import TAILS
from jaxreg.model import header_schema
from jaxreg.model.archive import Contents, Header
from jaxreg.model.context import Context
from jaxreg.model.header_schema import shown
from jaxreg.objective.status import Status
from jaxreg.tables.schema import Column

Shape: TypeAlias = tuple[int | None, ...]  # None stands for any length above 0.

_ALWAYS_REQUIRED = ("theta", "lam", "residual", "sd")
_REQUIRED_WITH_CV = ("cv.lams", "cv.mean", "cv.se", "cv.lam_min", "cv.lam_1se")
# A file that has one array of a group must have the whole group.
_ALL_OR_NONE = (
    ("path.theta", "path.lams", "path.status", "path.residual"),
    ("fit.held_out", "fit.held_out_sd"),
    ("fit.solution", "fit.solution_covariance", "fit.undecided", "fit.undecided_tolerance"),
)
# A file that has any of these must have "fit.covariance" too.
_NEED_COVARIANCE = ("fit.unpenalized", "fit.solution", "fit.scale")
_NOT_NEGATIVE = ("lam", "sd", "cv.lams", "cv.lam_min", "cv.lam_1se", "path.lams", "cv.blend")

# The fields of an `Assessment` that hold one number for each target.
_ONE_PER_TARGET = (
    "deviance", "df", "aic", "bic", "r_squared", "residual_sd", "dof", "scale", "held_out_sd",
    "eta_variance", "undecided_tolerance",
)  # fmt: skip

# The values of NumPy's `dtype.kind` that these arrays may have. All others hold floats ("f").
_DTYPE_KINDS = {"classes": "biufUSMmO", "cv.penalty": "iu", "path.status": "iu"}


def _require(condition: bool | np.bool_, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def check_header(header: Header) -> None:
    """Check the types in the header, and what a `Context` cannot be built without."""
    header_schema.check(header, header_schema.Document, "model.json")
    _require(header["status"] in Status.__members__, "its status is unknown")

    if "formula" in header:
        _require(all(header["formula"]["terms"]), "a term of its formula is empty")

    names = [column["name"] for column in header["schema"] or []]
    _require(len(set(names)) == len(names), "it repeats a column")


def check_model(contents: Contents, context: Context) -> None:
    """Check the arrays and the columns against the context that was read from the same file."""
    header, arrays = contents
    _check_array_names(header, arrays)
    _check_types_and_shapes(arrays, context)
    _check_values(header, arrays)
    _check_family(context)

    if "fit.baseline" in arrays:
        _check_baseline(arrays["fit.baseline"], context)
    if context.schema is not None:
        for column in context.schema.columns:
            _check_column(column)


def _check_array_names(header: Header, arrays: dict[str, np.ndarray]) -> None:
    """Check that no required array is absent, and that none is out of place."""
    has_cv = header["cv"] is not None
    required = list(_ALWAYS_REQUIRED)
    if has_cv:
        required.extend(_REQUIRED_WITH_CV)
    for names in _ALL_OR_NONE:
        if any(name in arrays for name in names):
            required.extend(names)
    if any(name in arrays for name in _NEED_COVARIANCE):
        required.append("fit.covariance")

    for name in required:
        _require(name in arrays, f"it lacks the array {name}")
    for name in arrays:
        if name.startswith(("cv.", "path.")):
            _require(has_cv, f"it has the array {shown(name)}, but no cross-validation")


class _Sizes(NamedTuple):
    """The sizes from which every array's shape follows. An axis that is absent has the shape ()."""

    features: int
    outputs: Shape  # theta's axis of targets or classes.
    classes: int  # It is 1 except for the multinomial family.
    groups: Shape  # The axis of groups under `Banded`.
    lams: int | None  # How many lams cross-validation tried, if there was one.
    per_target: bool  # Whether cross-validation chose a lam for each target.


def _sizes_of(arrays: dict[str, np.ndarray], context: Context) -> _Sizes:
    family = context.family
    outputs: Shape
    if family.n_outputs > 1:
        outputs = (family.n_outputs,)
    elif family.y_columns:
        # The columns of y, such as Cox's time and event, make up a single target.
        outputs = ()
    else:
        outputs = arrays["theta"].shape[1:2]

    band_names = context.notes.band_names
    scores = np.atleast_1d(arrays["cv.mean"]) if "cv.mean" in arrays else None
    return _Sizes(
        features=len(context.names),
        outputs=outputs,
        classes=family.n_outputs,
        groups=() if band_names is None else (len(band_names),),
        lams=None if scores is None else len(scores),
        per_target=scores is not None and scores.ndim > 1,
    )


def _allowed_shapes(sizes: _Sizes) -> dict[str, list[Shape]]:
    """Return every array that a file may have, with the shapes that it may take."""
    lams = sizes.lams
    groups = sizes.groups
    targets = sizes.outputs if sizes.classes == 1 else ()
    theta = (sizes.features + 1, *sizes.outputs)
    flat_theta = sizes.classes * (sizes.features + 1)  # One target's coefficients, class by class.
    choices = targets if sizes.per_target else ()  # The targets that each chose their own lam.
    chosen_lam = (*groups, *choices)

    shapes: dict[str, list[Shape]] = {f"fit.{name}": [targets] for name in _ONE_PER_TARGET}
    return shapes | {
        "theta": [theta],
        "lam": [chosen_lam] if lams else [groups, (*groups, *targets)],
        "residual": [()],
        "sd": [(sizes.features,)],
        "mean": [(sizes.features,)],
        "classes": [(max(sizes.classes, 2),)],
        "fit.group_df": [(*targets, *groups)] if groups else [],
        "fit.covariance": [(*targets, flat_theta, flat_theta)],
        "fit.unpenalized": [(*targets, flat_theta)],
        "fit.solution": [(*targets, flat_theta)],
        "fit.solution_covariance": [(*targets, flat_theta, flat_theta)],
        "fit.undecided": [(*targets, None, flat_theta)],
        "fit.held_out": [(*targets, 2, len(TAILS))],  # The lower and the upper quantiles.
        "fit.fold_theta": [(*targets, flat_theta)],
        "fit.baseline": [(3, None)],  # The stratum, time and log hazard of each step.
        "cv.lams": [(lams, *chosen_lam) if groups else (lams,)],
        "cv.mean": [(lams, *choices)],
        "cv.se": [(lams, *choices)],
        "cv.lam_min": [chosen_lam],
        "cv.lam_1se": [chosen_lam],
        "cv.penalty": [(), choices],
        "cv.by_penalty": [(None,), (None, *choices)],
        "cv.blend": [()],
        "cv.scores": [(None, lams, *choices)],
        "cv.predictions": [(None, *sizes.outputs)],
        "path.theta": [(lams, *theta)],
        "path.lams": [(lams,)],
        "path.status": [(lams,)],
        "path.residual": [(lams,)],
        "path.dispersion": [(lams,)],
    }


def _has_shape(array: np.ndarray, shape: Shape) -> bool:
    if array.ndim != len(shape):
        return False
    pairs = zip(array.shape, shape, strict=True)
    return all(length > 0 if wanted is None else length == wanted for length, wanted in pairs)


def _check_types_and_shapes(arrays: dict[str, np.ndarray], context: Context) -> None:
    allowed = _allowed_shapes(_sizes_of(arrays, context))
    for name, array in arrays.items():
        _require(name in allowed, f"it has the unknown array {shown(name)}")
        _require(array.dtype.kind in _DTYPE_KINDS.get(name, "f"), f"{name} holds {array.dtype}")
        matches = any(_has_shape(array, shape) for shape in allowed[name])
        _require(matches, f"{name} has the shape {array.shape}, which does not match the rest")


def _check_values(header: Header, arrays: dict[str, np.ndarray]) -> None:
    """Check the arrays that must be finite, not negative, or within some other range."""
    # NaN is allowed in standard errors, in scores, and in the theta of a fit that failed.
    must_be_finite = {"mean", *_NOT_NEGATIVE}
    if header["status"] == Status.CONVERGED.name:
        must_be_finite.add("theta")

    for name in arrays.keys() & must_be_finite:
        _require(np.isfinite(arrays[name]).all(), f"{name} is not finite")
    for name in arrays.keys() & _NOT_NEGATIVE:
        _require((arrays[name] >= 0).all(), f"{name} is negative")
    if "path.status" in arrays:
        _require(np.isin(arrays["path.status"], list(Status)).all(), "a status is unknown")
    if "path.dispersion" in arrays:
        _require((arrays["path.dispersion"] > 0).all(), "a dispersion is not above 0")


def _check_family(context: Context) -> None:
    """Check that exactly the classifiers have classes, and that only Cox's model has an event."""
    is_classifier = context.family.name in ("binomial", "multinomial")
    has_classes = context.classes is not None
    _require(is_classifier == has_classes, "its classes do not match its family")

    if context.roles.event or context.roles.event_value:
        _require(context.family.is_survival, "its family has no event")


def _check_baseline(steps: np.ndarray, context: Context) -> None:
    """Check that each stratum has steps of the baseline hazard, sorted by stratum and by time."""
    stratum, time, _ = steps
    names = context.roles.stratum_names
    stratum_count = len(names) if names else 1

    is_sorted = np.array_equal(np.lexsort((time, stratum)), np.arange(len(time)))
    has_all_strata = np.array_equal(np.unique(stratum), np.arange(stratum_count))
    is_valid = is_sorted and has_all_strata and np.isfinite(time).all()
    _require(is_valid, "the baseline hazard does not match the strata")


def _check_column(column: Column) -> None:
    """Check that the fields of a column's record agree with its kind and with each other."""
    subject = f"the column {shown(column.name)}"
    is_category = column.kind == "category"
    _require(column.kind in ("number", "date", "category"), f"{subject} is of an unknown kind")
    _require(bool(column.levels) == is_category, f"{subject} has the wrong levels")
    _require(column.span is None or len(column.span) == 2, f"{subject} has no span")
    _require(column.values != [] and column.levels != [], f"{subject} has no values")
    _require(0 <= column.empty_share <= 1, f"{subject} has a share out of range")
    if column.levels is None:
        return

    # The typical level and the empty levels are indices into `levels`. Not all may be empty.
    indices = set(range(len(column.levels)))
    _require(len(set(column.levels)) == len(indices), f"{subject} repeats a level")
    _require(column.typical is None or column.typical in indices, f"{subject} has no typical level")
    _require(set(column.empty_levels or []) < indices, f"{subject} has the wrong empty levels")
