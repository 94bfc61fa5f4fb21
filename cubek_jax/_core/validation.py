"""These functions check blueprints and hints. Each error names the field, value and limit."""

import operator
from collections.abc import Callable, Collection
from typing import Any, NoReturn

import numpy as np

from cubek_jax._core.ranking import survey
from cubek_jax.errors import InvalidBlueprintError


def refuse(field: str, value: object, limit: str) -> NoReturn:
    survey().refusals.append(message := f"{field}={value!r}: {limit}")
    raise InvalidBlueprintError(message)


def require(holds: bool, field: str, value: object, limit: str) -> None:
    if not holds:
        refuse(field, value, limit)


def require_one_of(field: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        refuse(field, value, f"it must be one of {', '.join(map(repr, allowed))}")


def is_legal(validate: Callable[..., object], *arguments: Any) -> bool:
    try:
        validate(*arguments)
    except InvalidBlueprintError:
        return False
    return True


def is_count(value: Any) -> bool:
    return (type(value) is int or isinstance(value, np.integer)) and int(value) >= 1


def set_count(owner: object, field: str, *, optional: bool = False) -> None:
    """Checks that a frozen dataclass's field is a positive integer, and makes it a plain int."""
    value = getattr(owner, field)
    if not (optional and value is None):
        require(is_count(value), field, value, "it must be a positive integer")
        object.__setattr__(owner, field, operator.index(value))


def counts(field: str, value: Any, axes: str, *, optional: bool = False) -> tuple[Any, ...]:
    """Checks that `value` has one positive int (or None, if `optional`) for each of `axes`."""
    if isinstance(value, tuple | list) and len(value) == len(axes):
        parts = [
            part and operator.index(part)
            for part in value
            if is_count(part) or (optional and part is None)
        ]
        if len(parts) == len(axes):
            return tuple(parts)
    refuse(
        field,
        value,
        f"it must be ({', '.join(axes)}), each a positive integer{' or None' * optional}",
    )
