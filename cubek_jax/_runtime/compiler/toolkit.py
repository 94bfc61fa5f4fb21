"""Finds the CUDA toolkit's programs, and detects the releases that miscompile kernels."""

import functools
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from cubek_jax._compat.compiling import newest_ptx

_PTX_OF_12_8, _PTX_OF_12_9 = 87, 88
_BUILD_OF_12_9_1 = 86  # Its ptxas says 12.9.86, and that of CUDA 12.9.0 says 12.9.41.


def programs(name: str) -> list[Path]:
    """Lists the copies of a program, best first. JAX's own search can miss those outside pip."""
    on_path = shutil.which(name)
    roots = [
        os.environ.get("MOSAIC_GPU_CUDA_ROOT"),
        os.environ.get("CUDA_ROOT"),
        on_path and Path(on_path).resolve().parents[1],
        "/usr/local/cuda",
        *(Path(folder, "nvidia", x) for x in ("cu13", "cuda_nvcc") for folder in sys.path),
    ]
    paths = (Path(root, "bin", name).resolve() for root in roots if root)
    return [path for path in dict.fromkeys(paths) if path.exists()]


@functools.cache  # Mosaic keeps its first choice of assembler too.
def why_miscompiling() -> str | None:
    """Says why the installed assembler cannot be trusted, or returns None if it can.

    JAX refuses its own causal attention from CUDA 12.8.0 to 12.9.0, and does not say more.
    So no kernel of ours is known to be safe there.
    """
    if (ptx := newest_ptx()) == _PTX_OF_12_8:
        found = "that of CUDA 12.8"
    elif ptx != _PTX_OF_12_9 or not (found := _from_12_9_0()):
        return None
    return (
        f"ptxas from CUDA 12.8 to 12.9.0 miscompiles Mosaic GPU kernels, and JAX finds {found}; "
        'run `pip install -U "jax[cuda13]"`, or install CUDA 12.9.1 or later in its place '
        "(a ptxas on PATH goes before pip's)"
    )


def _from_12_9_0() -> str:
    """Names each ptxas from CUDA 12.9.0. Mosaic does not say which it uses, so all are checked."""
    versions = {
        str(path): subprocess.run([path, "--version"], capture_output=True, text=True).stdout
        for path in programs("ptxas")
    }
    libraries = importlib.metadata.distributions(name="nvidia-nvjitlink-cu12")  # It holds a ptxas.
    versions |= {library.name: library.version for library in libraries}
    builds = {where: re.search(r"12\.9\.(\d+)", text) for where, text in versions.items()}
    return " and ".join(
        f"{build[0]} in {where}"
        for where, build in builds.items()
        if build and int(build[1]) < _BUILD_OF_12_9_1
    )
