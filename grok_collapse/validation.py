"""Check decoded data against a TypedDict, so that a bad file fails where its name is known."""

import functools
import math
import typing
from pathlib import Path
from types import NoneType
from typing import Any, TypeAliasType, cast

from .storage import CorruptFileError


def validate_record[T](content: object, schema: type[T], path: Path) -> T:
    """Return `content` as a `schema`. Keys that the schema does not list are kept unchecked."""
    return cast(T, validate_value(content, schema, "", path))


def validate_value(value: Any, annotation: Any, key: str, path: Path) -> object:
    """Return `value`, which is at `key` in the file, if it has the type `annotation`."""
    alternatives = get_alternatives(annotation)
    if value is None and NoneType not in alternatives and float in alternatives:
        return math.nan  # strict JSON stores a non-finite number as null
    for runtime_type, alternative in alternatives.items():
        if isinstance(value, runtime_type):
            return validate_items(value, alternative, key, path)
    expected = " or ".join(runtime_type.__name__ for runtime_type in alternatives)
    message = f"{path} is corrupt: {key} has type {type(value).__name__}, expected {expected}"
    raise CorruptFileError(message.replace("NoneType", "null"))


def validate_items(value: Any, annotation: Any, key: str, path: Path) -> object:
    """Validate the items of a container. Any other value is returned as it is."""
    prefix = f"{key}." if key else ""
    arguments = typing.get_args(annotation)
    if typing.is_typeddict(annotation):
        for name, field_type in get_field_types(annotation).items():
            if name in value:
                value[name] = validate_value(value[name], field_type, prefix + name, path)
            elif name in annotation.__required_keys__:
                expected = next(iter(get_alternatives(field_type))).__name__
                raise CorruptFileError(
                    f"{path} is corrupt: {prefix}{name} is missing, expected {expected}"
                )
    elif isinstance(value, dict) and arguments:
        for name, item in value.items():
            value[name] = validate_value(item, arguments[1], f"{prefix}{name}", path)
    elif isinstance(value, list) and arguments:
        scalar_types = get_alternatives(arguments[0]).keys() - {dict, list}
        if not set(map(type, value)) <= scalar_types:  # a log column passes without the loop
            for index, item in enumerate(value):
                value[index] = validate_value(item, arguments[0], f"{key}[{index}]", path)
    return value


@functools.cache
def get_field_types(schema: type) -> dict[str, object]:
    return typing.get_type_hints(schema)


@functools.cache
def get_alternatives(annotation: Any) -> dict[type, object]:
    """Map each runtime type that `annotation` allows to its annotation: list -> list[int]."""
    if isinstance(annotation, TypeAliasType):
        return get_alternatives(annotation.__value__)
    if typing.get_origin(annotation) is typing.Union:
        return {**get_alternatives(member) for member in typing.get_args(annotation)}
    if annotation is Any:
        return {object: object}
    if annotation is float:
        return {float: float, int: int}
    if typing.is_typeddict(annotation):
        return {dict: annotation}
    return {typing.get_origin(annotation) or annotation: annotation}
