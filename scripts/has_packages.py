"""`has_packages.py GROUP BACKEND` exits with 0 if this Python has what that group needs."""

import os
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

SUPPORTED_JAX = (0, 11, 2), (0, 13)


def main(group: str, backend: str) -> bool:
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    needed = project["dependencies"] + project["optional-dependencies"].get(group, [])
    names = {re.split(r"[^\w-]", requirement)[0] for requirement in needed}
    installed = {(each.name or "").lower().replace("_", "-") for each in metadata.distributions()}
    # Without the compiler some parts are skipped, but a GPU that JAX cannot see would be wasted.
    if backend == "cuda" and not any(re.fullmatch(r"jax-cuda\d+-plugin", n) for n in installed):
        return False
    if not names <= installed:
        return False
    version = metadata.version("jax")
    numbers = tuple(map(int, re.findall(r"\d+", version)[:3]))
    oldest, limit = SUPPORTED_JAX
    return oldest <= numbers < limit and os.environ.get("JAX_VERSION", version) == version


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]))
