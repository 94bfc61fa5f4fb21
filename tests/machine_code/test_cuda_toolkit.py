"""`compile_for` finds nvdisasm where JAX does not look."""

import os
import shutil
import sys
from pathlib import Path

import jax
import pytest
from jax._src.config import enable_compilation_cache

import cubek_jax as ck

pytestmark = pytest.mark.compiles


@pytest.fixture
def toolkit(tmp_path, monkeypatch):
    """A toolkit whose nvdisasm leaves a mark, with JAX as it is when pip has not installed nvcc."""
    places = [os.environ["MOSAIC_GPU_CUDA_ROOT"], *(f"{x}/nvidia/cu13" for x in sys.path)]
    path = os.pathsep.join([*(f"{x}/bin" for x in places), os.environ["PATH"]])
    real = shutil.which("nvdisasm", path=path)
    tool = Path(tmp_path, "bin", "nvdisasm")
    tool.parent.mkdir()
    tool.write_text(f'#!/bin/sh\n: > "{tmp_path}/used"\nexec "{real}" "$@"\n')
    tool.chmod(0o755)
    monkeypatch.setenv("MOSAIC_GPU_CUDA_ROOT", "None")
    monkeypatch.delenv("CUDA_ROOT", raising=False)
    return tmp_path


@pytest.mark.parametrize("variable", ["PATH", "CUDA_ROOT"])
def test_the_toolkit_serves_without_pips_nvcc(toolkit, monkeypatch, variable):
    value = f"{toolkit}/bin{os.pathsep}{os.environ['PATH']}" if variable == "PATH" else str(toolkit)
    monkeypatch.setenv(variable, value)
    with enable_compilation_cache(False):
        report = ck.testing.compile_for(ck.softmax, jax.ShapeDtypeStruct((8,), "float32"))
    assert "EXIT" in report.kernels[0].machine_code
    assert (toolkit / "used").exists()
