"""Validation of options and serialized state against type annotations, with pydantic.

Declare a range as `Annotated[int, Interval(ge=1, le=10)]`. pydantic is imported lazily, so default
options cost no import time. Kernel cache keys hash this file: it imports nothing else in `data`.
"""

import json
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import cache
from typing import Annotated, Any, get_type_hints

from annotated_types import Interval

from bayestrees.errors import InputError

FiniteFloat = Annotated[float, Interval(ge=-sys.float_info.max, le=sys.float_info.max)]
_get_type_hints = cache(get_type_hints)


def validate_option(annotation: Any, value: Any, name: str) -> Any:
    """Validate the option `name` against `annotation`, and return it as a built-in Python value."""
    from pydantic import ValidationError

    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        return _get_adapter(annotation).validate_python(value, strict=True)
    except ValidationError as error:
        expected = " or ".join(dict.fromkeys(detail["msg"] for detail in error.errors()))
        expected = expected.replace("or Input should be", "or").replace("Input should", "must")
        separator = " " if expected.startswith("must") else ": "
        raise InputError(f"`{name}`{separator}{expected}; got {value!r:.60}.") from None


def validate_fields(options: Any) -> None:
    """Apply `validate_option` to a dataclass's non-default fields; call it in `__post_init__`."""
    for field in fields(options):
        if (value := getattr(options, field.name)) is not field.default:
            annotation = _get_type_hints(options.__class__, include_extras=True)[field.name]
            object.__setattr__(options, field.name, validate_option(annotation, value, field.name))


def declare_keys[T](keys: str) -> Callable[[type[T]], type[T]]:
    """Assign space-separated `keys` to a dataclass's fields, in order, for writing and reading.

    Never change a key: model files hold them, and a gate's fingerprint, by which case stores look
    up alarms, hashes them.
    """

    def attach_keys(cls: Any) -> Any:
        names = [field.name for field in fields(cls)]
        cls._stored_keys = dict(zip(names, keys.split(), strict=True))
        cls.__pydantic_config__ = {"alias_generator": cls._stored_keys.get}
        return cls

    return attach_keys


def to_json_value(value: Any) -> Any:
    """Convert nested dataclasses to dicts under their stored keys."""
    if is_dataclass(value):
        keys = vars(type(value))["_stored_keys"]
        return {key: to_json_value(getattr(value, name)) for name, key in keys.items()}
    return list(map(to_json_value, value)) if isinstance(value, tuple) else value


def deserialize_value(annotation: Any, serialized: Any, description: str) -> Any:
    """Convert JSON values to `annotation`. A ValueError in `__post_init__` is reported too."""
    from pydantic import ValidationError

    try:
        return _get_adapter(annotation).validate_json(json.dumps(serialized), strict=True)
    except ValidationError as error:
        detail = error.errors()[0]
        location = "".join(f"{key}: " for key in detail["loc"])
        message = detail["msg"].removeprefix("Value error, ").rstrip(".")
        raise InputError(f"The saved {description} is damaged ({location}{message}).") from None


@cache
def _get_adapter(annotation: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(annotation)
