"""What the JSON header of a model file may hold, and a check of JSON against type annotations.

The annotations of `Document` are the schema. They include the dataclasses `Column`, `Roles` and
`Notes`, so a field that is added to one of those is checked with no change here.
`file_schema.check_header` is the caller.
"""

import math
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import (
    Literal,
    NotRequired,
    TypedDict,
    Union,
    get_args,
    get_origin,
    get_type_hints,
    is_typeddict,
)

from jaxreg.data.roles import Roles
from jaxreg.model.context import Notes
from jaxreg.tables.schema import Column

# A table may have thousands of columns, and annotations are slow to read.
_annotations_of = cache(get_type_hints)


class CrossValidationRecord(TypedDict):
    """The fields of a `CrossValidation` that are text. The rest are not in the header."""

    metric: str
    method: str


class FormulaRecord(TypedDict):
    """What `FormulaSchema.record` returns."""

    text: str
    terms: list[list[list[str]]]  # Each term's factors, as [text, kind].
    features: dict[str, list[str]]
    transforms: dict[str, object]
    levels: dict[str, object]
    all_levels: NotRequired[bool]  # Whether a category keeps its first level.
    mended: NotRequired[bool]  # Whether `rewriting.as_meant` applies. Formats 1 and 2 lack it.


class Document(TypedDict):
    """The whole header. docs/model-file.md says what each key means."""

    format: Literal["jaxreg"]
    version: int
    family: str
    parameters: dict[str, float | str]
    penalty: str
    standardize: bool | None
    rows: int
    status: str
    schema: list[Column] | None
    roles: Roles
    notes: Notes
    cv: CrossValidationRecord | None
    errors: NotRequired[str | None]  # The kind of covariance, in words.
    formula: NotRequired[FormulaRecord]
    arrays: list[str]


def shown(value: object) -> str:
    """Return a value from a file as a message may quote it: short, and with no control codes."""
    return f"{value!a:.40}"


def check(value: object, annotation: object, location: str) -> None:
    """Raise a ValueError that names the first place where the JSON differs from the annotation.

    `location` is the path to the value, such as "model.json.schema[2]".
    """
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    is_record = is_dataclass(annotation) or is_typeddict(annotation)

    if origin in (Union, UnionType):
        _check_union(value, arguments, location)
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            check(item, arguments[0], f"{location}[{index}]")
    elif origin is dict and isinstance(value, dict):
        for key, item in value.items():
            check(item, arguments[1], f"{location}[{shown(key)}]")
    elif is_record and isinstance(value, dict):
        assert isinstance(annotation, type)
        _check_record(value, annotation, location)
    elif not _matches_scalar(value, annotation):
        raise ValueError(f"{location} holds {shown(value)}")


def _matches_scalar(value: object, annotation: object) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if annotation is float:
        return isinstance(value, int | float) and math.isfinite(value)
    if annotation is int:
        # Every integer in a header is a count or an index. `isinstance` would let a bool pass.
        return type(value) is int and value >= 0
    return annotation is object or type(value) is annotation


def _check_union(value: object, alternatives: tuple[object, ...], location: str) -> None:
    """Raise the first alternative's error, unless the value matches some alternative."""
    errors = []
    for alternative in alternatives:
        try:
            check(value, alternative, location)
        except ValueError as error:
            errors.append(error)
        else:
            return
    raise errors[0]


def _check_record(value: dict[str, object], record: type, location: str) -> None:
    """Check a JSON object against a dataclass or a `TypedDict`."""
    missing = _required_keys(record) - value.keys()
    if missing:
        raise ValueError(f"{location} lacks {min(missing)!a}")

    annotations = _annotations_of(record)
    for key, item in value.items():
        if key not in annotations:
            raise ValueError(f"{location} has the unknown key {shown(key)}")
        check(item, annotations[key], f"{location}.{key}")


def _required_keys(record: type) -> set[str]:
    if not is_dataclass(record):
        return set(record.__required_keys__)  # type: ignore[attr-defined]
    return {
        field.name
        for field in fields(record)
        if field.default is MISSING and field.default_factory is MISSING
    }
