"""Exporting kernels from a machine with no GPU, and caching them across processes."""

import contextlib
import os
import re
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import P

import cubek_jax as ck
from cubek_jax._kernels.common import launch
from cubek_jax._runtime.compiler import absent_gpu
from cubek_jax._runtime.lowering import warn_once
from integration.sharding_cases import AUTO, BOTH, EXPLICIT, mesh_of
from support import F32, assert_close, like

WAYS = "one device", "explicit", "shard_map"


def layer(x):
    q = ck.einsum("bthd,bshd->bths", x, x)
    return ck.dot_product_attention(q, q, q, is_causal=True)


@contextlib.contextmanager
def program(way, devices, function=layer):
    """A jitted function and its argument, with any mesh in force."""
    if way == "one device":
        sharding = jax.sharding.make_single_device_sharding(devices[0])
        yield jax.jit(function), like(4, 64, 2, 64).update(sharding=sharding)
        return
    mesh = mesh_of(devices, EXPLICIT if way == "explicit" else AUTO)
    if way == "shard_map":
        function = jax.shard_map(function, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH))
    with jax.set_mesh(mesh):
        yield (
            jax.jit(function),
            like(4, 64, 2, 64).update(sharding=jax.NamedSharding(mesh, P(BOTH))),
        )


def python(source, *arguments):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", source, *map(str, arguments)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_exports_hold_the_kernels_and_load_without_this_library(tmp_path):
    for way in WAYS:
        with program(way, jax.devices("cpu")) as (function, x), ck.implementation("kernel"):
            (tmp_path / way).write_bytes(
                jax.export.export(function, platforms=["cuda"])(x).serialize()
            )
    loader = """
import pathlib, sys, jax
for path in sys.argv[1:]:
    exported = jax.export.deserialize(pathlib.Path(path).read_bytes())
    print(exported.nr_devices, exported.mlir_module().count("@mosaic_gpu"))
assert "cubek_jax" not in sys.modules
"""
    assert python(loader, *(tmp_path / way for way in WAYS)).splitlines() == ["1 2", "4 2", "4 2"]


def test_symbolic_shapes_go_to_xla_with_a_reason():
    warn_once.cache_clear()
    x = like(*jax.export.symbolic_shape("b, 64, 2, 64"))
    with pytest.warns(ck.FallbackWarning, match="symbolic"):
        exported = jax.export.export(jax.jit(layer), platforms=["cpu", "cuda"])(x)
    assert "mosaic" not in exported.mlir_module()
    assert_close(exported.call(np.ones((3, 64, 2, 64), x.dtype)), np.full((3, 64, 2, 64), 64))


def test_an_export_over_auto_axes_says_what_would_work():
    with (
        program("auto", jax.devices("cpu")) as (function, x),
        ck.implementation("kernel"),
        pytest.raises(ck.KernelUnavailableError, match=r"export.*Explicit"),
    ):
        jax.export.export(function, platforms=["cuda"])(x)


@pytest.mark.compiles
def test_a_second_process_has_the_same_cache_keys():
    """A compile-only client cannot store an executable, so the keys stand for the hits."""
    source = """
import jax, numpy as np, cubek_jax as ck
from integration import test_export
from jax._src import cache_key, compiler
from cubek_jax._runtime.compiler import absent_gpu
gpus = absent_gpu.devices("h100", 4)
for way in test_export.WAYS:
    with test_export.program(way, gpus) as (function, x):
        module = function.lower(x).compiler_ir()
    assert "mosaic_gpu" in str(module)
    options = compiler.get_compile_options(1, 4)
    print(cache_key.get(module, np.array(gpus), options, gpus[0].client))
"""
    first = python(source)
    assert len(set(first.split())) == len(WAYS)
    assert python("import jax.numpy as np; np.ones(3)\n" + source) == first


@pytest.mark.compiles
@pytest.mark.parametrize("way", WAYS)
def test_equal_layers_lower_each_kernel_once_under_a_readable_name(way, monkeypatch):
    names, real = [], launch.launch
    monkeypatch.setattr(launch, "launch", lambda *a, **k: names.append(k["name"]) or real(*a, **k))

    def layers(x):
        for _ in range(32):
            x = ck.dot_product_attention(x, x, x)
        return x

    gradient = jax.grad(lambda x: layers(x).astype(F32).sum())
    with program(way, absent_gpu.devices("h100", 4), gradient) as (function, x):
        text = function.lower(x).as_text()
    assert sorted(names) == ["cubek_attention", *["cubek_attention_gradient"] * 2]
    assert len(re.findall("custom_call @mosaic_gpu", text)) >= 3
