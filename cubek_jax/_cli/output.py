"""Prints the commands' output, and defines the error that ends a command with a message."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console, RenderableType


class UsageError(Exception):
    """The command cannot do what was asked. Its message is printed, and the exit code is 2."""


def say(*parts: RenderableType, is_red: bool = False, stderr: bool = False) -> None:
    """Prints without markup, which a shape such as bf16[8] looks like, and keeps lines whole."""
    width = None if Console(stderr=stderr).is_terminal else 200
    console = Console(stderr=stderr, markup=False, highlight=False, width=width)
    console.print(*parts, style="red" if is_red else None, soft_wrap=True)


@contextlib.contextmanager
def saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{path} cannot be written: {error.strerror}") from None
