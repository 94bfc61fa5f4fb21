"""These functions check blueprints and hints. Each error names the field, value and limit."""

import dataclasses
import enum
import operator
from collections.abc import Callable, Collection
from typing import Any, Literal, get_args, get_origin

import numpy as np

from cubek_jax._core.ranking import Survey, listener
from cubek_jax.errors import InvalidBlueprintError


def require(holds: bool, field: str, value: object, limit: str) -> None:
    if not holds:
        listener.get(Survey()).refusals.append(message := f"{field}={value!r}: {limit}")
        raise InvalidBlueprintError(message)


def require_one_of(field: str, value: object, allowed: Collection[object]) -> None:
    require(value in allowed, field, value, f"it must be one of {', '.join(map(repr, allowed))}")


def is_legal(validate: Callable[..., object], *arguments: Any) -> bool:
    try:
        validate(*arguments)
    except InvalidBlueprintError:
        return False
    return True


def is_count(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and int(value) >= 1


class Checked:
    """This dataclass base checks each field annotated as an int, bool, enum or `Literal`."""

    def __post_init__(self: Any) -> None:
        for field in dataclasses.fields(self):
            name, value, kinds = field.name, getattr(self, field.name), get_args(field.type)
            kind, *none = (kinds[0], None) if type(None) in kinds else (field.type,)
            if none and value is None:
                continue
            if kind is int:
                require(is_count(value), name, value, "it must be a positive integer")
                object.__setattr__(self, name, operator.index(value))
            elif kind is bool:
                choices = "True, False or None" if none else "True or False"
                require(isinstance(value, bool), name, value, f"it must be {choices}")
            elif isinstance(kind, enum.EnumType) or get_origin(kind) is Literal:
                require_one_of(name, value, (*(get_args(kind) or kind), *none))


def counts(field: str, value: Any, axes: str, *, optional: bool = False) -> tuple[Any, ...]:
    """Checks that `value` has one positive int (or None, if `optional`) for each of `axes`."""
    limit = f"it must be ({', '.join(axes)}), each a positive integer{' or None' * optional}"
    require(isinstance(value, tuple | list) and len(value) == len(axes), field, value, limit)
    require(all(is_count(x) or (optional and x is None) for x in value), field, value, limit)
    return tuple(x and operator.index(x) for x in value)
