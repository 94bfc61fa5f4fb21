"""Compiles a case for a mesh of GPUs that need not be present."""

import math
from typing import Any

import jax
import numpy as np

from cubek_jax._arch import Device
from cubek_jax._cli.cases.case import BenchCase
from cubek_jax._compat.lowering import without_compilation_cache
from cubek_jax._runtime.compiler import absent_gpu


def compiled(case: BenchCase, contender: str, device: Device) -> Any:
    """Returns the program of each GPU.

    Unlike `compile_for`, this assembles the kernels in this process, because over an Auto axis XLA
    asks for them only as it compiles.
    """
    assert case.axis_type
    assert case.sharded
    sizes, (function,) = case.sharded.mesh, case.contenders[contender]
    gpus = np.reshape(absent_gpu.devices(device.name, math.prod(sizes.values())), [*sizes.values()])
    mesh = jax.sharding.Mesh(gpus, tuple(sizes), (case.axis_type,) * len(sizes))
    pairs = zip(case.inputs, case.sharded.specs, strict=True)
    inputs = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in pairs]
    with jax.set_mesh(mesh), without_compilation_cache():
        lowered = jax.jit(function, out_shardings=case.sharded.result_specs).lower(*inputs)
        return lowered.compile(case.compiler_options)
