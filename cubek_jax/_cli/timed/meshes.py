"""Compiles a case for a mesh of GPUs that need not be present."""

import jax

from cubek_jax._arch import Device
from cubek_jax._cli.cases.case import MESH_SIZE, BenchCase
from cubek_jax._compat.lowering import without_compilation_cache
from cubek_jax._runtime.compiler import absent_gpu


def hlo_of(case: BenchCase, contender: str, device: Device) -> str:
    """Returns the program of each GPU. Every input that starts with the batch is split along it.

    Unlike `compile_for`, this assembles the kernels in this process, because over an Auto axis XLA
    asks for them only as it compiles.
    """
    assert case.axis_type is not None
    mesh = jax.sharding.Mesh(absent_gpu.devices(device.name, MESH_SIZE), "x", (case.axis_type,))
    batch, (function,) = case.inputs[0].shape[:1], case.contenders[contender]
    inputs = [
        x.update(sharding=jax.NamedSharding(mesh, jax.P("x") if x.shape[:1] == batch else jax.P()))
        for x in case.inputs
    ]
    with jax.set_mesh(mesh), without_compilation_cache():
        return jax.jit(function).lower(*inputs).compile(case.compiler_options).as_text() or ""
