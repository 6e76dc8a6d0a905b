"""What the JSON document of a model file may hold. The type annotations here are the schema."""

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
from jaxreg.model.notes import Notes
from jaxreg.tables.schema import Column


class CrossValidationRecord(TypedDict):
    metric: str
    method: str


class FormulaRecord(TypedDict):
    text: str
    terms: list[list[list[str]]]
    features: dict[str, list[str]]
    transforms: dict[str, object]
    levels: dict[str, object]
    all_levels: NotRequired[bool]
    mended: NotRequired[bool]


class Document(TypedDict):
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
    errors: NotRequired[str | None]
    formula: NotRequired[FormulaRecord]
    arrays: list[str]


def check(value: object, annotation: object, place: str) -> None:
    """Raise a ValueError that names the first place where JSON differs from the annotation."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType):
        _check_union(value, arguments, place)
    elif origin is list and isinstance(value, list):
        for index, item in enumerate(value):
            check(item, arguments[0], f"{place}[{index}]")
    elif origin is dict and isinstance(value, dict):
        for key, item in value.items():
            check(item, arguments[1], f"{place}[{key!a:.40}]")
    elif _is_record(annotation) and isinstance(value, dict):
        assert isinstance(annotation, type)
        _check_record(value, annotation, place)
    elif not _is_plain_value(value, annotation):
        raise ValueError(f"{place} holds {value!a:.40}")


def _is_record(annotation: object) -> bool:
    return is_dataclass(annotation) or is_typeddict(annotation)


def _is_plain_value(value: object, annotation: object) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    if annotation is float:
        return isinstance(value, int | float) and math.isfinite(value)
    if annotation is int:  # each is a count or a place
        return type(value) is int and value >= 0
    return annotation is object or type(value) is annotation


def _check_union(value: object, alternatives: tuple[object, ...], place: str) -> None:
    """The first alternative's error is the one that is raised."""
    errors = []
    for alternative in alternatives:
        try:
            return check(value, alternative, place)
        except ValueError as error:
            errors.append(error)
    raise errors[0]


def _required_keys(record: type) -> set[str]:
    if is_dataclass(record):
        return {f.name for f in fields(record) if f.default is f.default_factory is MISSING}
    return set(record.__required_keys__)  # type: ignore[attr-defined]


def _check_record(value: dict[str, object], record: type, place: str) -> None:
    annotations = _annotations(record)
    for key in sorted(_required_keys(record) - value.keys()):
        raise ValueError(f"{place} lacks {key!a}")
    for key, item in value.items():
        if key not in annotations:
            raise ValueError(f"{place} has the unknown key {key!a:.40}")
        check(item, annotations[key], f"{place}.{key}")


# A table may have thousands of columns, and annotations are slow to read.
_annotations = cache(get_type_hints)
