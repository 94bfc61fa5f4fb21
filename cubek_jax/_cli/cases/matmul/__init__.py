"""Matmul's cases in `check` and `bench`."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax._cli.cases.case import (
    BF16,
    CUBLAS,
    F16,
    F32,
    MMA_HINT,
    MODEL_PREFIX,
    MOSAIC,
    OURS,
    XLA,
    BenchCase,
    CheckCase,
    Function,
    array,
    case_name,
    has_mosaic_peer,
    label,
    on_mma,
)
from cubek_jax._cli.cases.matmul.shapes import MODEL_SHAPES
from cubek_jax._compat.peers import hopper_matmul_peer

E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
_TF32_TOLERANCE = 2**-8  # Tensor cores cut each operand to 11 bits.


def checks() -> list[CheckCase]:
    return [*_matmuls(), *_contractions(), *_linears(), *_neighbours(), *_hinted()]


def benchmarks(sm_count: int) -> list[BenchCase]:
    return [*_timed_matmuls(sm_count), *_model_matmuls(), *_timed_linears(), *_timed_on_mma()]


def _matmul(
    a: tuple[int, ...],
    b: tuple[int, ...],
    dtype: str = BF16,
    *,
    note: str = "",
    blueprint: ck.MatmulBlueprint | None = None,
    needs_gpu: bool = False,
) -> CheckCase:
    inputs = jax.ShapeDtypeStruct(a, dtype), jax.ShapeDtypeStruct(b, dtype)
    ours = functools.partial(
        ck.matmul, strategy=ck.BlueprintStrategy.maybe_forced_default(blueprint)
    )
    name = case_name("matmul", *inputs, note=note)
    return CheckCase(name, ours, jnp.matmul, inputs, needs_gpu, needs_hopper=bool(blueprint))


def _matmuls() -> Iterator[CheckCase]:
    yield _matmul((256, 192), (192, 320))
    yield _matmul((77, 130), (130, 5), F16)
    yield _matmul((2, 1, 72, 96), (3, 96, 160))
    yield _matmul((200,), (200, 64))
    for note, tile_n, partition, stage, cluster in [
        ("multicast right", 256, (1, 1, 4), (2, 1, 1), (2, 1)),
        ("multicast left", 64, (2, 1, 2), (1, 2, 1), (1, 2)),
        ("two tiles a worker", 48, (1, 2, 1), (1, 1, 1), (1, 1)),
    ]:
        tiling = ck.TilingScheme(tile=(64, tile_n, 16), partition=partition, stage=stage)
        blueprint = ck.MatmulBlueprint(tiling=tiling, cluster=cluster, pipeline_depth=3)
        yield _matmul((264, 256), (256, 320), note=note, blueprint=blueprint)
        yield _matmul((4104, 832), (832, 4160), note=note, blueprint=blueprint, needs_gpu=True)
    tiling = ck.TilingScheme(tile=(64, 64, 16), partition=(1, 1, 4), stage=(1, 1, 1))
    blueprint = ck.MatmulBlueprint(tiling=tiling, ping_pong=True, in_place=True, tail_splits=2)
    yield _matmul((2880, 128), (128, 131), note="every schedule", blueprint=blueprint)
    yield _matmul((1152, 14336), (14336, 4096), needs_gpu=True)
    yield _matmul((8192, 768), (768, 2304), needs_gpu=True)
    yield _matmul((4096, 4096), (4096, 4096), needs_gpu=True)
    yield _matmul((4096, 4096), (4096, 4096), F16, needs_gpu=True)
    yield _matmul((197, 768), (768, 50257), needs_gpu=True)
    yield _matmul((96, 1024, 64), (96, 64, 1024), needs_gpu=True)
    yield _matmul((70_000, 8, 16), (70_000, 16, 8), needs_gpu=True)


def _einsum(
    subscripts: str,
    a: tuple[int, ...],
    b: tuple[int, ...],
    dtypes: tuple[str, str],
    *,
    needs_gpu: bool = False,
    precision: str | None = None,
    **hints: Any,
) -> CheckCase:
    inputs = tuple(map(jax.ShapeDtypeStruct, (a, b), dtypes))
    out_dtype = {"int8": "int32", E4M3: BF16}.get(dtypes[0], dtypes[0])
    strategy = ck.Inferred(ck.MatmulHints(**hints))
    ours = functools.partial(
        ck.einsum,
        subscripts,
        precision=precision,
        preferred_element_type=out_dtype,
        strategy=strategy,
    )
    return CheckCase(
        case_name("einsum", *inputs, note=f"{subscripts}{strategy} {precision or ''}"),
        ours,
        functools.partial(jnp.einsum, subscripts),
        inputs,
        needs_gpu,
        needs_hopper=hints.get("tile", [0])[0] == 64,
        has_gradients=dtypes[0] in (BF16, F16, F32),
        tolerance=_TF32_TOLERANCE if out_dtype == F32 and not precision else None,
    )


def _contractions() -> Iterator[CheckCase]:
    exact = functools.partial(_einsum, dtypes=(F32, F32), precision="highest")
    for needs_gpu, m, n, k in (False, 72, 96, 160), (True, 2056, 2112, 1056):
        for dtypes in (F32, F32), ("int8", "int8"), (E4M3, E5M2), ("int32", "int32"):
            yield _einsum("mk,nk->mn", (m, k), (n, k), dtypes, needs_gpu=needs_gpu)
        yield exact("mk,kn->mn", (m, k), (k, n), needs_gpu=needs_gpu)
        yield _einsum(
            "km,kn->mn", (4 * k, m), (4 * k, n), (BF16, BF16), needs_gpu=needs_gpu, splits=3
        )
    for needs_gpu, count in (False, 1000), (True, 1_000_000):
        yield exact("mk,kn->mn", (count, 3), (3, 3), needs_gpu=needs_gpu)
        yield exact("bmk,bkn->bmn", (count // 8, 4, 4), (count // 8, 4, 4), needs_gpu=needs_gpu)
    # Each matrix ends inside a block whose rows are contiguous in the result.
    yield exact("bmk,bkn->bmn", (96, 197, 197), (96, 197, 64), needs_gpu=True, tile=(4, 4, 4))
    yield _einsum(
        "bmk,bnk->bmn", (96, 200, 64), (96, 8, 64), (BF16, BF16), needs_gpu=True, tile=(64, 24, 16)
    )
    for m in 1, 8, 33:
        yield _einsum("mk,kn->mn", (m, 4096), (4096, 4096), (BF16, BF16), needs_gpu=True)
    yield _einsum("mk,nk->mn", (8, 768), (50257, 768), (BF16, BF16), needs_gpu=True)
    yield _einsum("bthd,bshd->bhts", (4, 197, 12, 64), (4, 197, 12, 64), (F16, F16), needs_gpu=True)
    yield exact("mk,k->m", (4100, 4100), (4100,), needs_gpu=True)


def _linear(m: int, n: int, k: int, dtype: str, activation: Any, *, needs_gpu: bool) -> CheckCase:
    inputs = tuple(jax.ShapeDtypeStruct(shape, dtype) for shape in ((m, k), (k, n), (n,)))

    ours = functools.partial(ck.linear, activation=activation, precision="highest")

    def reference(x: jax.Array, weight: jax.Array, bias: jax.Array) -> jax.Array:
        return getattr(jax.nn, activation)(x @ weight + bias)

    return CheckCase(
        case_name("linear", *inputs, note=activation), ours, reference, inputs, needs_gpu
    )


def _linears() -> Iterator[CheckCase]:
    yield _linear(72, 200, 48, BF16, "gelu", needs_gpu=False)
    yield _linear(40, 36, 24, F32, "silu", needs_gpu=False)
    yield _linear(2, 96, 80, F16, "relu", needs_gpu=False)
    yield _linear(4104, 3080, 64, BF16, "gelu", needs_gpu=True)


def _neighbours() -> Iterator[CheckCase]:
    def layer(x: jax.Array, weight: jax.Array, residual: jax.Array) -> jax.Array:
        """The transpose, the slice and the cast are read in place, and the rest is an epilogue."""
        part = weight[len(weight) // 2 :].astype(x.dtype).T
        wide = jnp.promote_types(x.dtype, F32)
        return (jnp.matmul(x, part, preferred_element_type=wide) / 2 + residual).astype(x.dtype)

    for needs_gpu, m, n, k in (False, 72, 128, 128), (True, 4104, 2048, 1024):
        inputs = array(m, k), array(2 * n, k, dtype="int8"), array(m, n)
        name = case_name("matmul", *inputs, note="among its neighbours")
        yield CheckCase(name, ck.with_kernels(layer), layer, inputs, needs_gpu, has_gradients=False)


def _hinted() -> Iterator[CheckCase]:
    def hinted(*arguments: Any, needs_gpu: bool = True, **hints: Any) -> CheckCase:
        hints |= {"tile_matmul": ck.TileMatmulKind.MMA}
        return replace(_einsum(*arguments, needs_gpu=needs_gpu, **hints), needs_hopper=True)

    yield hinted("mk,kn->mn", (136, 200), (200, 131), (BF16, BF16), needs_gpu=False)
    yield hinted("mk,kn->mn", (4104, 4096), (4096, 4160), (BF16, BF16))
    yield hinted("mk,kn->mn", (8, 4096), (4096, 4096), (F16, F16))
    yield hinted("km,kn->mn", (4224, 2056), (4224, 2112), (BF16, BF16), splits=3)
    for dtypes in (F32, F32), ("int8", "int8"), (E4M3, E5M2):
        yield hinted("mk,nk->mn", (2056, 1056), (2112, 1056), dtypes)
    case = _linear(4104, 3080, 64, BF16, "gelu", needs_gpu=True)
    yield on_mma(replace(case, ours=functools.partial(case.ours, strategy=MMA_HINT)))


def _gradients(matmul: Function, a: jax.Array, b: jax.Array, cotangent: jax.Array) -> Any:
    return jax.vjp(matmul, a, b)[1](cotangent)


def _timed_matmuls(sm_count: int) -> Iterator[BenchCase]:
    peer = functools.partial(hopper_matmul_peer, sm_count=sm_count)
    tunings = [
        functools.partial(peer, warpgroups_along=warpgroups, cluster_along=cluster)
        for warpgroups, cluster in (("N", "M"), ("M", "N"), ("N", None))
    ]
    for batch, m, n, k, dtype in [
        ((), 4096, 4096, 4096, "bfloat16"),
        ((), 8192, 8192, 8192, "bfloat16"),
        ((), 4096, 4096, 4096, "float16"),
        ((), 8192, 2304, 768, "bfloat16"),  # GPT-2's projection to q, k and v
        ((), 1280, 4096, 14336, "bfloat16"),  # A last wave that is mostly empty
        ((96,), 1024, 1024, 64, "bfloat16"),  # its scores
        ((96,), 1024, 64, 1024, "bfloat16"),  # and its weighted values
    ]:
        a, b, out = (array(*batch, *shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
        name, flops = f"matmul {label(out)}, k={k}", 2 * out.size * k
        mosaic = {MOSAIC: tunings} if has_mosaic_peer() and not batch else {}
        contenders: dict[str, Any] = {OURS: [ck.matmul], XLA: [jnp.matmul], **mosaic}
        yield BenchCase(name, (a, b), contenders, flops, CUBLAS)
        if dtype == "bfloat16" and k < 8192 and not batch:
            ours, xla = (functools.partial(_gradients, f) for f in (ck.matmul, jnp.matmul))
            yield BenchCase(
                f"{name}, gradients", (a, b, out), {OURS: [ours], XLA: [xla]}, 2 * flops, CUBLAS
            )


def _model_matmuls() -> Iterator[BenchCase]:
    for shape in MODEL_SHAPES:
        contenders = {OURS: [shape.through(ck.einsum)], XLA: [shape.through(jnp.einsum)]}
        flops = None if shape.is_memory_bound else shape.flops
        yield BenchCase(MODEL_PREFIX + shape.name, shape.inputs, contenders, flops)


def _timed_on_mma() -> Iterator[BenchCase]:
    hinted = functools.partial(ck.einsum, strategy=MMA_HINT)
    names = "Llama 3 8B, q", "Llama 3 8B, up, dw", "Llama 3 8B, up, int8", "BERT-large, up, TF32"
    for shape in (x for x in MODEL_SHAPES if x.name in names):
        contenders = {OURS: [shape.through(hinted)], XLA: [shape.through(jnp.einsum)]}
        name = MODEL_PREFIX + shape.name
        yield on_mma(BenchCase(name, shape.inputs, contenders, shape.flops, CUBLAS))


def _linear_in_xla(x: jax.Array, w: jax.Array, bias: jax.Array, *, activation: str) -> jax.Array:
    return getattr(jax.nn, activation)(x @ w + bias)


def _timed_linears() -> Iterator[BenchCase]:
    for m, n, k, activation in [
        (8192, 3072, 768, "gelu"),
        (8192, 4096, 1024, "silu"),
        (65536, 1024, 256, "relu"),
    ]:
        ours, xla = (
            functools.partial(linear, activation=activation)  # type: ignore[arg-type]
            for linear in (ck.linear, _linear_in_xla)
        )
        yield BenchCase(
            f"linear {label(array(m, n))}, k={k}, {activation}",
            (array(m, k), array(k, n), array(n)),
            {OURS: [ours], XLA: [xla]},
            2 * m * n * k,
        )
