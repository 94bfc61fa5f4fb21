"""Listens to a selector: every blueprint that it scores, and why it refuses others."""

import contextlib
import contextvars
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Survey:
    scored: list[Any] = field(default_factory=list)
    refusals: list[str] = field(default_factory=list)


_current: contextvars.ContextVar[Survey | None] = contextvars.ContextVar("survey", default=None)


@contextlib.contextmanager
def listening() -> Iterator[Survey]:
    token = _current.set(survey := Survey())
    try:
        yield survey
    finally:
        _current.reset(token)


def current() -> Survey:
    """One that nobody reads, unless somebody is listening."""
    return _current.get() or Survey()
