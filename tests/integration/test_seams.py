"""The parts that docs/architecture.md calls replaceable can be replaced."""

import dataclasses
import functools
import subprocess
import sys

import jax
import pytest

import cubek_jax as ck
from cubek_jax import _explain
from cubek_jax._arch import H100
from cubek_jax._backends.sm90.matmul import mainloop
from cubek_jax._core import Signature
from cubek_jax._kernels.gemm.epilogue import Epilogue
from cubek_jax._kernels.gemm.scheduler import PersistentScheduler
from cubek_jax._ops.matmul.primitive import linear_p
from cubek_jax._ops.matmul.tiled import parts
from cubek_jax._runtime.define import call
from cubek_jax._runtime.target import Target
from support import BF16, REGISTER, WGMMA, assert_close, forced_matmul, like, normal, wide


@dataclasses.dataclass(frozen=True)
class ShiftAndScale(Epilogue):
    name = "shift and scale"

    def addend(self, shift, scale):
        return shift

    def apply(self, total, shift, scale):
        return total * scale


@pytest.mark.parametrize(
    ("m", "hints", "depth_is_one"),
    [
        (72, {"tile_matmul": WGMMA, "splits": 1}, False),
        (72, {"tile_matmul": WGMMA, "splits": 2}, False),
        (72, {"tile_matmul": REGISTER, "splits": 1}, False),
        (1, {"tile_matmul": REGISTER, "splits": 1}, True),
    ],
)
def test_every_matmul_kernel_takes_a_new_epilogue(m, hints, depth_is_one, either_way):
    def fused(*operands):
        return call(
            linear_p,
            *operands,
            signature=Signature(("mk", "kn", "n", "n"), "mn"),
            out_dtype=BF16,
            strategy=ck.Inferred(ck.MatmulHints(**hints)),
            precision=(jax.lax.Precision.DEFAULT,) * 2,
            epilogue=ShiftAndScale(),
            product_dtype="bfloat16",
        )

    operands = normal(m, 128), normal(128, 80), normal(80), normal(80, seed=1)
    a, b, shift, scale = map(wide, operands)
    assert_close(jax.jit(fused)(*operands), (a @ b + shift) * scale)
    with ck.implementation("kernel"):
        (plan,) = ck.explain(fused, *operands).plans
    assert (plan.blueprint.pipeline_depth == 1) == depth_is_one


class FirstStepOnly(PersistentScheduler):
    """One block takes every tile, and only the first step of each."""

    @property
    def clusters(self):
        return 1

    def work_tile(self, number, steps_before):
        tile = super().work_tile(number, steps_before)
        return tile._replace(k_steps=1)


class Negating(mainloop.WgmmaMainloop):
    def multiply(self, tile, place):
        return [-x for x in super().multiply(tile, place)]


@pytest.mark.emulator
def test_the_scheduler_and_the_main_loop_are_replaceable(monkeypatch):
    monkeypatch.setattr(parts, "PersistentScheduler", FirstStepOnly)
    monkeypatch.setattr(mainloop, "WgmmaMainloop", Negating)
    a, b = normal(136, 192), normal(192, 88)  # No other test builds this kernel, and so caches it.
    got = ck.matmul(a, b, strategy=forced_matmul(64))
    assert_close(got, -wide(a[:, :64]) @ wide(b[:64]))


def plans_on(arch, function, *operands):
    target = Target(dataclasses.replace(H100, arch=arch))
    return [each.plan for each in _explain.calls_of(function, operands, target)]


@pytest.mark.parametrize(
    ("function", "operands"),
    [(ck.matmul, [like(4096, 4096)] * 2), (ck.dot_product_attention, [like(4, 4096, 16, 128)] * 3)],
)
def test_limits_come_from_the_devices_architecture(function, operands):
    small = dataclasses.replace(H100.arch, shared_memory_bytes=99 * 1024)
    (usual,), (plan,) = (plans_on(arch, function, *operands) for arch in (H100.arch, small))
    assert plan.blueprint not in (None, usual.blueprint)
    forced = functools.partial(function, strategy=ck.Forced(usual.blueprint))
    with ck.implementation("kernel"), pytest.raises(ck.InvalidBlueprintError, match="101376"):
        plans_on(small, forced, *operands)


WITH_MODULES_BROKEN = """
import sys

import jax.extend  # It imports a little of Pallas itself.

for name in {broken}:
    sys.modules[name] = None  # Importing it now raises.

import jax.numpy as jnp

import cubek_jax as ck

def loss(x):
    heads = ck.dot_product_attention(x, x, x, is_causal=True)[:, 0]
    return ck.sum(ck.scale_and_mask(ck.softmax(ck.linear(heads, heads, heads[0])), 2.0))

x = jnp.ones((8, 1, 8), jnp.bfloat16)
assert jax.value_and_grad(loss)(x)[0] == 16
with ck.implementation("kernel"):
    assert all(plan.blueprint for plan in ck.explain(loss, x).plans)
"""
INTERPRETER = "jax._src.pallas.mosaic_gpu.interpret.gpu_callbacks", "cubek_jax._compat.interpreter"
PALLAS = "jax.experimental.pallas", "jax.experimental.mosaic", "cubek_jax._compat.emulation"


def run(program):
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_plain_xla_needs_neither_pallas_nor_the_interpreter():
    run(WITH_MODULES_BROKEN.format(broken=(*INTERPRETER, *PALLAS)))


def test_kernels_build_without_the_interpreter_or_the_emulator():
    export = """
with ck.implementation("kernel"):
    assert "mosaic_gpu" in jax.export.export(jax.jit(loss), platforms=["cuda"])(x).mlir_module()
"""
    run(WITH_MODULES_BROKEN.format(broken=(INTERPRETER[1], PALLAS[2])) + export)
