"""Attaches remarks to equations, as the names of scopes, for `explain` to print."""

import re
from typing import Any


def noted(remark: str) -> str:
    return f"cubek<{remark}>"


def in_scope(equation: Any, name: str) -> Any:
    """Returns the equation as if it had been traced inside one more `jax.named_scope`."""
    info = equation.source_info
    return equation.replace(source_info=info.replace(name_stack=info.name_stack.extend(name)))


def notes_on(equation: Any) -> list[str]:
    return re.findall(r"cubek<(.*?)>", str(equation.source_info.name_stack))
