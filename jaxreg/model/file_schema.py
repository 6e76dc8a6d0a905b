"""The check of a model file at load: its document's types, and each array's type and shape."""

from typing import NamedTuple, TypeAlias

import numpy as np

from jaxreg.inference.conformal import TAILS
from jaxreg.model import header_schema
from jaxreg.model.archive import Contents, Header
from jaxreg.model.context import Context
from jaxreg.objective.status import Status
from jaxreg.tables.schema import Column

Shape: TypeAlias = tuple[int | None, ...]  # None is any length above 0

_REQUIRED = ("theta", "lam", "residual", "sd")
_FOR_CROSS_VALIDATION = ("cv.lams", "cv.mean", "cv.se", "cv.lam_min", "cv.lam_1se")
# A file has all the arrays of such a set, or none.
_SETS = (
    ("path.theta", "path.lams", "path.status", "path.residual"),
    ("fit.held_out", "fit.held_out_sd"),
    ("fit.solution", "fit.solution_covariance", "fit.undecided", "fit.undecided_tolerance"),
)
_FOR_EACH_TARGET = (
    "deviance", "df", "aic", "bic", "r_squared", "residual_sd", "dof", "scale", "held_out_sd",
    "eta_variance", "undecided_tolerance",
)  # fmt: skip
_NOT_NEGATIVE = ("lam", "sd", "cv.lams", "cv.lam_min", "cv.lam_1se", "path.lams", "cv.blend")
# NumPy's codes for the types of the arrays that hold no floats.
_KINDS = {"classes": "biufUSMmO", "cv.penalty": "iu", "path.status": "iu"}


class _Sizes(NamedTuple):
    features: int
    columns: Shape  # theta's trailing shape, of targets or classes
    classes: int  # 1 but for the multinomial family
    bands: Shape  # the number of groups under `Banded`
    lams: int | None  # of cross-validation
    per_target: bool  # whether cross-validation chose for each target

    @property
    def targets(self) -> Shape:
        return self.columns if self.classes == 1 else ()


def _shapes(sizes: _Sizes) -> dict[str, list[Shape]]:
    """Every array that a file may have, with the shapes that it may take."""
    targets, lams = sizes.targets, sizes.lams
    theta = (sizes.features + 1, *sizes.columns)
    flat = sizes.classes * (sizes.features + 1)
    chosen = targets if sizes.per_target else ()
    lam = (*sizes.bands, *chosen)
    return {f"fit.{name}": [targets] for name in _FOR_EACH_TARGET} | {
        "theta": [theta],
        "lam": [lam] if lams else [sizes.bands, (*sizes.bands, *targets)],
        "residual": [()],
        "sd": [(sizes.features,)],
        "mean": [(sizes.features,)],
        "classes": [(max(sizes.classes, 2),)],
        "fit.group_df": [(*targets, *sizes.bands)] if sizes.bands else [],
        "fit.covariance": [(*targets, flat, flat)],
        "fit.unpenalized": [(*targets, flat)],
        "fit.solution": [(*targets, flat)],
        "fit.solution_covariance": [(*targets, flat, flat)],
        "fit.undecided": [(*targets, None, flat)],
        "fit.held_out": [(*targets, 2, len(TAILS))],
        "fit.fold_theta": [(*targets, flat)],
        "fit.baseline": [(3, None)],
        "cv.lams": [(lams, *lam) if sizes.bands else (lams,)],
        "cv.mean": [(lams, *chosen)],
        "cv.se": [(lams, *chosen)],
        "cv.lam_min": [lam],
        "cv.lam_1se": [lam],
        "cv.penalty": [(), chosen],
        "cv.by_penalty": [(None,), (None, *chosen)],
        "cv.blend": [()],
        "cv.scores": [(None, lams, *chosen)],
        "cv.predictions": [(None, *sizes.columns)],
        "path.theta": [(lams, *theta)],
        "path.lams": [(lams,)],
        "path.status": [(lams,)],
        "path.residual": [(lams,)],
        "path.dispersion": [(lams,)],
    }


def _sizes(arrays: dict[str, np.ndarray], context: Context) -> _Sizes:
    family, band_names = context.family, context.notes.band_names
    columns: Shape = arrays["theta"].shape[1:2]
    if family.n_outputs > 1 or family.y_columns:
        columns = (family.n_outputs,) if family.n_outputs > 1 else ()
    scores = np.atleast_1d(arrays["cv.mean"]) if "cv.mean" in arrays else None
    return _Sizes(
        features=len(context.names),
        columns=columns,
        classes=family.n_outputs,
        bands=() if band_names is None else (len(band_names),),
        lams=None if scores is None else len(scores),
        per_target=scores is not None and scores.ndim > 1,
    )


def _require(holds: bool | np.bool_, fault: str) -> None:
    if not holds:
        raise ValueError(fault)


def _has_shape(array: np.ndarray, shape: Shape) -> bool:
    if array.ndim != len(shape):
        return False
    pairs = zip(array.shape, shape, strict=True)
    return all(length > 0 if wanted is None else length == wanted for length, wanted in pairs)


def _check_names(header: Header, arrays: dict[str, np.ndarray]) -> None:
    required = [*_REQUIRED, *(_FOR_CROSS_VALIDATION if header["cv"] else ())]
    for names in _SETS:
        required += names if arrays.keys() & names else ()
    if arrays.keys() & {"fit.unpenalized", "fit.solution", "fit.scale"}:
        required.append("fit.covariance")
    for name in required:
        _require(name in arrays, f"it lacks the array {name}")
    for name in arrays:
        in_place = header["cv"] or not name.startswith(("cv.", "path."))
        _require(bool(in_place), f"it has the array {name!a:.40}, but no cross-validation")


def _check_values(header: Header, arrays: dict[str, np.ndarray]) -> None:
    """A fit that failed may hold NaN, as may its errors and scores."""
    converged = header["status"] == Status.CONVERGED.name
    for name in arrays.keys() & {"mean", *_NOT_NEGATIVE, *(["theta"] if converged else [])}:
        _require(np.isfinite(arrays[name]).all(), f"{name} is not finite")
    for name in arrays.keys() & _NOT_NEGATIVE:
        _require((arrays[name] >= 0).all(), f"{name} is negative")
    if "path.status" in arrays:
        _require(np.isin(arrays["path.status"], list(Status)).all(), "a status is unknown")
    if "path.dispersion" in arrays:
        _require((arrays["path.dispersion"] > 0).all(), "a dispersion is not above 0")


def _check_baseline(steps: np.ndarray, context: Context) -> None:
    """Each stratum has steps, in order of time."""
    stratum, time, _ = steps
    strata = np.arange(len(context.roles.stratum_names or [None]))
    in_order = np.array_equal(np.lexsort((time, stratum)), np.arange(len(time)))
    complete = np.array_equal(np.unique(stratum), strata) and np.isfinite(time).all()
    _require(in_order and complete, "the baseline hazard does not match the strata")


def _check_column(column: Column) -> None:
    place = f"the column {column.name!a:.40}"
    _require(column.kind in ("number", "date", "category"), f"{place} is of an unknown kind")
    _require(bool(column.levels) == (column.kind == "category"), f"{place} has the wrong levels")
    _require(column.span is None or len(column.span) == 2, f"{place} has no span")
    _require(column.values != [] and column.levels != [], f"{place} has no values")
    _require(0 <= column.empty_share <= 1, f"{place} has a share out of range")
    if column.levels is None:
        return
    places = range(len(column.levels))
    _require(len(set(column.levels)) == len(places), f"{place} repeats a level")
    _require(column.typical is None or column.typical in places, f"{place} has no typical level")
    _require(set(column.empty_levels or []) < set(places), f"{place} has the wrong empty levels")


def check_document(header: Header) -> None:
    header_schema.check(header, header_schema.Document, "model.json")
    _require(header["status"] in Status.__members__, "its status is unknown")
    for term in header.get("formula", {}).get("terms", []):
        _require(bool(term), "a term of its formula is empty")
    names = [column["name"] for column in header["schema"] or []]
    _require(len(set(names)) == len(names), "it repeats a column")


def check_model(contents: Contents, context: Context) -> None:
    """That the arrays are those of a model with this context, which was read from the file."""
    header, arrays = contents
    _check_names(header, arrays)
    shapes = _shapes(_sizes(arrays, context))
    for name, array in arrays.items():
        _require(name in shapes, f"it has the unknown array {name!a:.40}")
        _require(array.dtype.kind in _KINDS.get(name, "f"), f"{name} holds {array.dtype}")
        fits = any(_has_shape(array, shape) for shape in shapes[name])
        _require(fits, f"{name} has the shape {array.shape}, which does not match the rest")
    _check_values(header, arrays)
    has_classes = context.family.name in ("binomial", "multinomial")
    _require(has_classes == (context.classes is not None), "its classes do not match its family")
    has_event = context.roles.event or context.roles.event_value
    _require(context.family.is_survival or not has_event, "its family has no event")
    if "fit.baseline" in arrays:
        _check_baseline(arrays["fit.baseline"], context)
    for column in context.schema.columns if context.schema else []:
        _check_column(column)
