"""Lets an executor put functions of its own in the place of hardware instructions."""

import contextvars
import functools
from collections.abc import Callable, Mapping
from typing import Any

stand_ins: contextvars.ContextVar[Mapping[Any, Any]] = contextvars.ContextVar("stand_ins")


def replaceable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that needs an entry in `_backends/stand_ins.py`, such as inline PTX."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        return stand_ins.get({}).get(call, function)(*arguments, **options)

    return call
