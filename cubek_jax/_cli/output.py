"""Where the commands print."""

from rich.console import Console

USAGE_ERROR = 2


def console(*, stderr: bool = False) -> Console:
    """Markup is off, since shapes such as bf16[8] look like it. A pipe gets long lines whole."""
    width = None if Console(stderr=stderr).is_terminal else 200
    return Console(stderr=stderr, markup=False, highlight=False, width=width)


def refuse(message: str) -> int:
    console(stderr=True).print(message, style="red", soft_wrap=True)
    return USAGE_ERROR
