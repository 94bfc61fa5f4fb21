"""Every operation at real models' sizes, under transforms and meshes, for each GPU.

Toy sizes skip the loops over chunks and fit in any shared memory. Nothing here runs.
"""

import contextlib
import math

import jax
import numpy as np
import pytest

import cubek_jax as ck
from cubek_jax._arch import device_named
from cubek_jax._runtime.compiler import absent_gpu
from properties.real_calls import DEVICES, LAYERS, MESHES, drawn

pytestmark = pytest.mark.filterwarnings("error::cubek_jax.FallbackWarning")

ROUND = len(LAYERS) * len(MESHES)  # So many seeds take each operation to each kind of mesh.


def seeds(first_round, rounds):
    return pytest.mark.parametrize(
        "seed", range(first_round * ROUND, (first_round + rounds) * ROUND)
    )


@contextlib.contextmanager
def placed(call, devices):
    """The call's function and arguments, on these devices."""
    print(call.name, call.transforms, call.mesh, call.device)
    if not call.mesh:
        function, arrays = call.program()
        sharding = jax.sharding.make_single_device_sharding(devices[0])
        yield function, [x.update(sharding=sharding) for x in arrays]
        return
    kind = jax.sharding.AxisType.Auto if call.mesh == "auto" else jax.sharding.AxisType.Explicit
    with jax.set_mesh(mesh := jax.sharding.Mesh(np.array(devices[:DEVICES]), "x", (kind,))):
        yield call.program(mesh)


@pytest.mark.sampled
@seeds(0, 4)
def test_it_is_planned_for_its_gpu_and_lowered_for_a_cpu(seed):
    call = drawn(seed)
    with placed(call, jax.devices("cpu")) as (function, arrays):
        plans = ck.explain(function, *arrays, device=call.device).plans
        assert "mosaic_gpu" not in jax.jit(function).lower(*arrays).as_text()
    assert plans
    for plan in plans:
        assert not plan._is_fallback, plan.reason
        assert plan.blueprint is None or 0 < plan.estimated_seconds < math.inf


@pytest.mark.compiles
@seeds(12, 1)
def test_its_kernels_are_lowered(seed):
    call = drawn(seed)
    with (
        placed(call, absent_gpu.devices(call.device, DEVICES)) as (function, arrays),
        ck.implementation("kernel", device=call.device),
    ):
        plans = ck.explain(function, *arrays, device=call.device).plans
        lowered = jax.jit(function).lower(*arrays)
        # XLA asks for the shards of Auto axes as it compiles. One process compiles for one GPU.
        is_deferred = call.mesh == "auto"
        text = (lowered.compile() if is_deferred and call.device == "h100" else lowered).as_text()
    has_kernels = any(plan.blueprint for plan in plans)
    assert ("mosaic_gpu" in text or "CustomSPMDPartitioning" in text) == has_kernels


@pytest.mark.compiles
@pytest.mark.parametrize("seed", range(15 * ROUND, 15 * ROUND + 2 * len(LAYERS)))
def test_it_compiles_within_the_gpus_shared_memory(seed):
    call = drawn(seed)
    print(call.name, call.transforms, call.device)
    function, arrays = call.program()
    with ck.implementation("kernel", device=call.device):
        plans = ck.explain(function, *arrays).plans
        report = ck.testing.compile_for(function, *arrays)
    assert bool(report.kernels) == any(plan.blueprint for plan in plans)
    for kernel in report.kernels:
        assert kernel.shared_memory_bytes <= device_named(call.device).arch.shared_memory_bytes
