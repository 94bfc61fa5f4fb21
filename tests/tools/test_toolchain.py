"""The compiler must never use a faulty ptxas, or serve two architectures in one process."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import cubek_jax as ck
from cubek_jax._cli import check
from cubek_jax._compat.compiling import newest_ptx
from cubek_jax._runtime.compiler import absent_gpu, one_architecture, toolkit
from cubek_jax._runtime.lowering import warn_once
from cubek_jax._runtime.target import require_gpu
from integration.test_devices import live, lowered_for
from support import like
from tools import pretend_gpu

X = like(8, 128)


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Gives Mosaic an assembler that takes so new a PTX, and the machine a ptxas of a version."""

    def install(ptx, version):
        (program := tmp_path / "bin" / "ptxas").parent.mkdir()
        program.write_text(f"#!/bin/sh\necho Cuda compilation tools, V{version}\n")
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{program.parent}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(toolkit, "newest_ptx", lambda: ptx)
        toolkit.why_miscompiling.cache_clear()
        warn_once.cache_clear()

    yield install
    toolkit.why_miscompiling.cache_clear()
    jax.clear_caches()


@pytest.mark.parametrize(
    ("ptx", "version", "is_refused"),
    [
        (85, "12.6.85", False),
        (87, "12.8.93", True),
        (88, "12.9.41", True),
        (88, "12.9.86", False),
        (90, "12.8.93", False),  # Mosaic has taken another assembler.
    ],
)
def test_the_releases_that_miscompile(install, ptx, version, is_refused):
    install(ptx, version)
    assert bool(toolkit.why_miscompiling()) == is_refused


def test_the_linker_library_holds_a_ptxas_too(install, tmp_path, monkeypatch):
    install(88, "12.9.86")
    (folder := tmp_path / "nvidia_nvjitlink_cu12-12.9.41.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: nvidia-nvjitlink-cu12\nVersion: 12.9.41\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "12.9.41 in nvidia-nvjitlink-cu12" in toolkit.why_miscompiling()


@pytest.mark.compiles
def test_an_ordinary_call_falls_back_or_raises(install):
    assert newest_ptx() >= 85
    (gpu,) = absent_gpu.devices("h100", 1)
    install(88, "12.9.41")
    reason = r"miscompiles.*12\.9\.41 in .*bin/ptxas.*pip install"
    with pytest.warns(ck.FallbackWarning, match=reason):
        assert "mosaic" not in lowered_for(gpu, lambda x: ck.softmax(x), X)
    with ck.implementation("kernel"), pytest.raises(ck.KernelUnavailableError, match=reason):
        lowered_for(gpu, lambda x: ck.softmax(x), X)
    assert "miscompiles" in ck.explain(ck.softmax, X, device=gpu).plans[0].reason


def test_the_commands_and_autotune_refuse_it(install):
    with pretend_gpu.installed():
        install(87, "12.8.93")
        for refuses in require_gpu, lambda: check._where_kernels_run(None):
            with pytest.raises(RuntimeError, match=r"finds that of CUDA 12\.8"):
                refuses()
        with pytest.warns(UserWarning, match="miscompiles.*nothing was tuned"):
            assert not ck.autotune(ck.sum, X)


_TWO_ARCHITECTURES = """
import jax, pytest, cubek_jax as ck
from cubek_jax._runtime.compiler import absent_gpu

def lowered(function, name, count=1):
    mesh = jax.sharding.Mesh(absent_gpu.devices(name, count), "x")
    x = jax.ShapeDtypeStruct((8, 128), "float32", sharding=jax.NamedSharding(mesh, jax.P("x")))
    with ck.implementation("kernel"):
        return jax.jit(function).lower(x)

older, newer, shards = (lowered(ck.softmax, *x) for x in (["a100"], ["h100"], ["a100", 2]))
lowered(jax.numpy.negative, "a100").compile()  # It has no kernel, and decides nothing.
newer.compile()
lowered(ck.softmax, "h200").compile()
for each in older, shards:
    with pytest.raises(ck.KernelUnavailableError, match="for the A100 .* for the H100"):
        each.compile()
lowered(jax.numpy.exp, "a100").compile()
"""


@pytest.mark.compiles
@pytest.mark.slow
def test_a_second_architecture_is_refused_where_mosaic_would_assemble_for_the_first():
    environment = os.environ | {
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "PYTHONPATH": str(Path(ck.__file__).parents[1]),
    }
    program = [sys.executable, "-c", _TWO_ARCHITECTURES]
    done = subprocess.run(program, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.compiles
def test_a_local_gpu_keeps_its_architecture(monkeypatch):
    sharding = jax.sharding.make_single_device_sharding(absent_gpu.devices("h100", 1)[0])
    with ck.implementation("kernel"):
        lowered = jax.jit(lambda x: ck.sum(x)).lower(X.update(sharding=sharding))
    monkeypatch.setattr(one_architecture, "_first", None)
    monkeypatch.setattr(jax, "local_devices", lambda: [live("NVIDIA L4", "8.9")])
    with (
        jax._src.config.enable_compilation_cache(False),
        pytest.raises(ck.KernelUnavailableError, match=r"for the H100 .* for the L4"),
    ):
        lowered.compile()
