"""Lets an executor put functions of its own in the place of hardware instructions."""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

_stand_ins: contextvars.ContextVar[Mapping[Any, Any]] = contextvars.ContextVar("stand_ins")


def replaceable[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Marks a function that needs an entry in `_backends/stand_ins.py`, such as inline PTX."""

    @functools.wraps(function)
    def call(*arguments: P.args, **options: P.kwargs) -> R:
        return _stand_ins.get({}).get(call, function)(*arguments, **options)

    return call


@contextlib.contextmanager
def replacing(stand_ins: Mapping[Any, Any]) -> Iterator[None]:
    token = _stand_ins.set(stand_ins)
    try:
        yield
    finally:
        _stand_ins.reset(token)
