"""Attaches remarks to equations, as the names of scopes, for `explain` to print."""

import re
from typing import Any


def noted(remark: str) -> str:
    return f"cubek<{remark}>"


def notes_on(equation: Any) -> list[str]:
    return re.findall(r"cubek<(.*?)>", str(equation.source_info.name_stack))
