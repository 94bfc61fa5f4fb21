"""Mosaic's own `mma` and `cp.async` are tested on hardware, so they settle what those mean."""

import functools

import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

import cubek_jax as ck
from cubek_jax._compat import pallas
from support import BF16, E4M3, E5M2, F16, F32, assert_close, like, normal, wide

pytestmark = pytest.mark.compiles

LANE = plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Lane)
SWIZZLED = plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128)
IN_BOUNDS = functools.partial(plgpu.BlockSpec, oob_fill_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def from_device_memory(a, b):
    out = like(len(a), len(b), dtype="int32" if jnp.issubdtype(a.dtype, jnp.integer) else F32)

    def body(a, b, result):
        left = plgpu.load(a, layout=plgpu.Layout.MMA_LHS(a.dtype), optimized=False)
        right = plgpu.load(
            b.transpose((1, 0)), layout=plgpu.Layout.MMA_RHS(a.dtype), optimized=False
        )
        ones = plgpu.layout_cast(jnp.ones_like(out), plgpu.Layout.MMA_ACC(a.dtype))
        pallas.store(result, plgpu.mma(ones, left, right))

    return plgpu.kernel(body, out_type=out, compiler_params=LANE)(a, b)


@pytest.mark.parametrize("dtype", [BF16, F16, "int8", "uint8", E4M3, E5M2])
def test_each_dtype(dtype):
    a, b = (abs(3 * normal(n, 64)).astype(dtype) for n in (64, 16))
    got = ck.testing.emulate(from_device_memory, a, b, device="l4")
    np.testing.assert_allclose(got, 1 + wide(a) @ wide(b).T, rtol=2**-20)


def pipelined(a, b, *, steps=5):
    """Before Hopper, `emit_pipeline` copies with `cp.async`."""
    layouts = plgpu.Layout.MMA_LHS(a.dtype), plgpu.Layout.MMA_RHS(a.dtype)
    out = like(64, 64, dtype=F32)

    def step(_, a, b, total):
        return plgpu.mma(
            total, *(plgpu.load(x, layout=y) for x, y in zip((a, b), layouts, strict=True))
        )

    def body(a, b, result):
        places = (lambda k: (0, k)), (lambda k: (k, 0))
        specs = [IN_BOUNDS((64, 64), place, transforms=SWIZZLED) for place in places]
        zeros = plgpu.layout_cast(jnp.zeros_like(out), plgpu.Layout.MMA_ACC(a.dtype))
        loop = plgpu.emit_pipeline(
            step, grid=(steps,), in_specs=specs, max_concurrent_steps=2, init_carry=zeros
        )
        pallas.store(result, loop(a, b))

    return plgpu.kernel(body, out_type=out, compiler_params=LANE)(a, b)


@pytest.mark.parametrize("seed", [0, 1])
def test_a_pipelined_matmul(seed):
    a, b = normal(64, 320), normal(320, 64)
    assert_close(ck.testing.emulate(pipelined, a, b, device="a100", seed=seed), wide(a) @ wide(b))


@pytest.mark.parametrize(
    ("depth", "report"), [(264, "out-of-bounds"), (322, "misaligned")], ids=["edge", "odd rows"]
)
def test_mosaics_copy_checks_neither_bounds_nor_alignment(depth, report):
    with pytest.raises(Exception, match=report):
        ck.testing.emulate(pipelined, normal(64, depth), normal(depth, 64), device="a100")


def test_mosaics_untiled_copy_ignores_the_stride_of_a_window():
    """The emulator gives what a GPU would. If this fails, Mosaic has mended it."""

    def body(x, out):
        def step(_, smem):
            out[...] = smem[...]

        plgpu.emit_pipeline(step, grid=(1,), in_specs=[IN_BOUNDS((16, 64), lambda _: (0, 0))])(x)

    x, kernel = normal(16, 128), plgpu.kernel(body, out_type=like(16, 64), compiler_params=LANE)
    got = ck.testing.emulate(kernel, x, device="a100")
    np.testing.assert_array_equal(got, x.reshape(-1, 64)[:16])
