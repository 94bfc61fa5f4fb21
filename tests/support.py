import re

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32

# Twice what one rounding costs at 16 bits. f32 has room for the order of summation.
TOLERANCE = {"bfloat16": 2**-7, "float16": 2**-10, "float32": 2**-17}


def like(*shape, dtype=BF16):
    return jax.ShapeDtypeStruct(shape, dtype)


def normal(*shape, dtype=BF16, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_close(got, want, roundings=1):
    """`want` is float64. An element may err by a share of its own size plus the typical size."""
    want = np.asarray(want)
    assert got.shape == want.shape
    finite = want[np.isfinite(want)]
    typical = np.sqrt(np.mean(finite**2)) if finite.size else 0
    tolerance = TOLERANCE[got.dtype.name] * roundings
    np.testing.assert_allclose(wide(got), want, rtol=tolerance, atol=tolerance * typical / 4)


def in_float64(function, *args):
    """Plain JAX on widened arguments: the truth for derivatives."""
    with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
        widened = jax.tree.map(lambda x: x if x.dtype == bool else wide(x), args)
        return jax.tree.map(np.asarray, function(*widened))


def assert_matches(ours, theirs, *args, roundings=1):
    pairs = zip(*map(jax.tree.leaves, (ours(*args), in_float64(theirs, *args))), strict=True)
    for got, want in pairs:
        assert_close(got, want, roundings)


def forced_matmul(tile_n, partition=(1, 1, 4), stage=(1, 1, 1), **fields):
    tiling = ck.TilingScheme(tile=(64, tile_n, 16), partition=partition, stage=stage)
    return ck.Forced(ck.MatmulBlueprint(tiling=tiling, **fields))


def only_plan(function, *args, **options):
    (plan,) = ck.explain(function, *args, **options).plans
    return plan


def xla_copies(report):
    return re.findall(r" (pad|copy|transpose|slice|broadcast)\(", report.hlo)


def assert_healthy(report):
    """No spills, no serialised wgmma, and no ignored register budget."""
    assert report.kernels
    for kernel in report.kernels:
        assert kernel.spill_bytes == 0
        assert not re.search(r"\bSTL\b", kernel.machine_code)
        assert not re.search("serialized|setmaxnreg.*ignored", kernel.compiler_log)
