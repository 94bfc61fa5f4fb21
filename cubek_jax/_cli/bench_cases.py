"""What `bench` times. A new operation adds its cases here."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp

import cubek_jax as ck
from cubek_jax import _compat
from cubek_jax._cli import attention_shapes, transformer_block
from cubek_jax._cli.model_shapes import MODEL_SHAPES
from cubek_jax._cli.namesakes import namesake

OURS = "ours"
PEERS = XLA, CUDNN, MOSAIC, TOKAMAX = "xla", "cudnn", "jax mosaic", "tokamax"
MODEL_PREFIX = "matmul of "
STEP_SUFFIX = ", with gradients"

# XLA is otherwise free to pick its Triton matmul, as it is in a user's program.
_CUBLAS = {"xla_gpu_enable_triton_gemm": False}

type Function = Callable[..., Any]


@dataclass(frozen=True)
class BenchCase:
    """A contender may have several tunings; its fastest counts.

    A case with `flops` is held against the matmul ceiling, and any other against the copy's.
    """

    name: str
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    contenders: Mapping[str, Sequence[Function]]
    flops: int | None = None
    compiler_options: dict[str, Any] = field(default_factory=dict)
    nbytes: int | None = None  # What must move, if that is less than the inputs and the result.
    reports_memory: bool = False


type Cases = Callable[[int], Sequence[BenchCase]]  # For a count of SMs.


def cases_and_ceilings(sm_count: int) -> list[BenchCase]:
    return [*ceilings(), *bench_cases(sm_count)]


def case_named(cases: Cases, sm_count: int, name: str) -> BenchCase:
    """A case cannot be pickled, so a worker is sent its name."""
    return next(case for case in cases(sm_count) if case.name == name)


def has_mosaic_peer() -> bool:
    return importlib.util.find_spec("absl") is not None


def ceilings() -> tuple[BenchCase, BenchCase]:
    """cuBLAS at its best, and a copy. The copy negates, or XLA would not run a kernel at all."""
    square, flat = _array(8192, 8192), _array(2**28, dtype="float32")
    return (
        BenchCase("matmul ceiling", (square, square), {XLA: [jnp.matmul]}, 2 * 8192**3, _CUBLAS),
        BenchCase("copy ceiling", (flat,), {XLA: [jnp.negative]}),
    )


def bench_cases(sm_count: int) -> list[BenchCase]:
    return [
        *_matmuls(sm_count),
        *_model_matmuls(),
        *_linears(),
        *_masked_scales(),
        *_reductions(),
        *_softmaxes(),
        *_attentions(),
        _training_step(),
    ]


def _array(*shape: int, dtype: str = "bfloat16") -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _label(x: jax.ShapeDtypeStruct) -> str:
    return f"{x.dtype.name.replace('float', 'f')} {'x'.join(map(str, x.shape))}"


def _gradients(matmul: Function, a: jax.Array, b: jax.Array, cotangent: jax.Array) -> Any:
    return jax.vjp(matmul, a, b)[1](cotangent)


def _matmuls(sm_count: int) -> Iterator[BenchCase]:
    peer = functools.partial(_compat.hopper_matmul_peer, sm_count=sm_count)
    tunings = [
        functools.partial(peer, warpgroups_along=warpgroups, cluster_along=cluster)
        for warpgroups, cluster in (("N", "M"), ("M", "N"), ("N", None))
    ]
    for batch, m, n, k, dtype in [
        ((), 4096, 4096, 4096, "bfloat16"),
        ((), 8192, 8192, 8192, "bfloat16"),
        ((), 4096, 4096, 4096, "float16"),
        ((), 8192, 2304, 768, "bfloat16"),  # GPT-2's projection to q, k and v
        ((96,), 1024, 1024, 64, "bfloat16"),  # its scores
        ((96,), 1024, 64, 1024, "bfloat16"),  # and its weighted values
    ]:
        a, b, out = (_array(*batch, *shape, dtype=dtype) for shape in ((m, k), (k, n), (m, n)))
        name, flops = f"matmul {_label(out)}, k={k}", 2 * out.size * k
        mosaic = {MOSAIC: tunings} if has_mosaic_peer() and not batch else {}
        contenders: dict[str, Any] = {OURS: [ck.matmul], XLA: [jnp.matmul], **mosaic}
        yield BenchCase(name, (a, b), contenders, flops, _CUBLAS)
        if dtype == "bfloat16" and k < 8192 and not batch:
            ours, xla = (functools.partial(_gradients, f) for f in (ck.matmul, jnp.matmul))
            yield BenchCase(
                f"{name}, gradients", (a, b, out), {OURS: [ours], XLA: [xla]}, 2 * flops, _CUBLAS
            )


def _model_matmuls() -> Iterator[BenchCase]:
    for shape in MODEL_SHAPES:
        contenders = {OURS: [shape.through(ck.einsum)], XLA: [shape.through(jnp.einsum)]}
        flops = None if shape.is_memory_bound else shape.flops
        yield BenchCase(MODEL_PREFIX + shape.name, shape.inputs, contenders, flops)


def _linear_in_xla(x: jax.Array, w: jax.Array, bias: jax.Array, *, activation: str) -> jax.Array:
    return getattr(jax.nn, activation)(x @ w + bias)


def _linears() -> Iterator[BenchCase]:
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
            f"linear {_label(_array(m, n))}, k={k}, {activation}",
            (_array(m, k), _array(k, n), _array(n)),
            {OURS: [ours], XLA: [xla]},
            2 * m * n * k,
        )


def _causal_in_xla(x: jax.Array) -> jax.Array:
    return _masked_in_xla(x, jnp.tri(x.shape[-1], dtype=bool))


def _masked_in_xla(x: jax.Array, keep: jax.Array) -> jax.Array:
    return jnp.where(keep, x * 0.125, -jnp.inf)


def _masked_scales() -> Iterator[BenchCase]:
    scores = _array(8, 12, 1024, 1024)
    for x in scores, _array(8, 12, 1024, 1024, dtype="float32"), _array(256, 12, 197, 197):
        yield BenchCase(
            f"scale_and_mask {_label(x)}, causal",
            (x,),
            {
                OURS: [lambda x: ck.scale_and_mask(x, 0.125, ck.masks.Causal())],
                XLA: [_causal_in_xla],
            },
        )
    yield BenchCase(
        f"scale_and_mask {_label(scores)}, padding",
        (scores, _array(8, 1, 1, 1024, dtype="bool")),
        {OURS: [lambda x, keep: ck.scale_and_mask(x, 0.125, keep)], XLA: [_masked_in_xla]},
    )


def _reduction(op: str, x: jax.ShapeDtypeStruct, axis: int | None) -> BenchCase:
    ours, xla = (functools.partial(f, axis=axis) for f in (getattr(ck, op), namesake(op)))
    return BenchCase(f"{op} {_label(x)}, axis={axis}", (x,), {OURS: [ours], XLA: [xla]})


def _rows(length: int, dtype: str) -> jax.ShapeDtypeStruct:
    return _array(2**27 // length, length, dtype=dtype)


def _reductions() -> Iterator[BenchCase]:
    for dtype in "bfloat16", "float32":
        for length in 64, 1024, 16384, 262144:
            yield _reduction("sum", _rows(length, dtype), 1)
        yield _reduction("sum", _array(32768, 4096, dtype=dtype), 0)
    yield _reduction("sum", _array(32768, 4096, dtype="float32"), None)
    yield _reduction("mean", _array(131072, 768), 1)
    yield _reduction("max", _array(4096, 50257), 1)
    yield _reduction("max_abs", _array(32768, 4096), 1)
    yield _reduction("min", _array(2**24, 7, dtype="float32"), 1)
    yield _reduction("argmax", _array(1, 151936, dtype="float32"), 1)
    yield _reduction("argmax", _array(32768, 4096), 0)
    yield _reduction("logsumexp", _array(4096, 50257), 1)
    for axis in 1, 2:
        picked = _reduction("sum", _array(32, 512, 4095, dtype="float32"), axis)
        yield picked
        for entry in ck.reduce_strategies():
            ours = functools.partial(ck.sum, axis=axis, strategy=entry.strategy)
            contenders: dict[str, Any] = {**picked.contenders, OURS: [ours]}
            yield replace(picked, name=f"{picked.name}, {entry.id}", contenders=contenders)


def _softmaxes() -> Iterator[BenchCase]:
    for dtype in "bfloat16", "float32":
        for length in 64, 1024, 16384, 65536, 262144:
            yield _reduction("softmax", _rows(length, dtype), 1)
    yield _reduction("softmax", _array(32, 512, 4095, dtype="float32"), 2)
    yield _reduction("softmax", _array(32768, 4096), 0)
    yield _reduction("softmax", _array(1, 151936, dtype="float32"), 1)
    for op, x in ("softmax", _rows(4096, "bfloat16")), ("log_softmax", _array(4096, 50257)):
        ours, xla = (functools.partial(_with_gradients, f) for f in (getattr(ck, op), namesake(op)))
        yield BenchCase(f"{op} {_label(x)}, with its gradient", (x, x), {OURS: [ours], XLA: [xla]})


def _with_gradients(function: Function, cotangent: jax.Array, *inputs: jax.Array) -> Any:
    result, pullback = jax.vjp(function, *inputs)
    return result, pullback(cotangent)


def _on_bits_as_f16(function: Function, *inputs: jax.Array) -> Any:
    """For a peer that takes only f16. Reading the same bits that way costs nothing."""
    return function(*(jax.lax.bitcast_convert_type(x, jnp.float16) for x in inputs))


def _attentions() -> Iterator[BenchCase]:
    for shape in attention_shapes.TIMED:
        forward = {OURS: [shape.ours], **{name: [shape.through_jax(name)] for name in (XLA, CUDNN)}}
        if importlib.util.find_spec("tokamax"):
            forward[TOKAMAX] = [shape.through_tokamax]
        if shape.keys:
            yield BenchCase(shape.name, shape.inputs, forward, nbytes=shape.filled_bytes)
            continue
        step = {name: [functools.partial(_with_gradients, f)] for name, (f,) in forward.items()}
        if has_mosaic_peer() and not (shape.window or shape.documents or shape.has_bias):
            peer = functools.partial(
                _compat.hopper_attention_peer,
                is_causal=shape.is_causal,
                block_keys=128 if shape.dim <= 128 else 64,
            )
            forward[MOSAIC] = [functools.partial(_on_bits_as_f16, peer)]
            if not shape.is_causal and shape.dim <= 128:  # Its backward pass takes no others.
                peer = functools.partial(_with_gradients, peer)
                step[MOSAIC] = [functools.partial(_on_bits_as_f16, peer)]
        yield BenchCase(shape.name, shape.inputs, forward, shape.flops)
        inputs = shape.inputs[0], *shape.inputs
        yield BenchCase(shape.name + STEP_SUFFIX, inputs, step, shape.flops * 7 // 2)


def _training_step() -> BenchCase:
    step = transformer_block.training_step
    contenders = {OURS: [step(ck.dot_product_attention, ck.with_kernels)]}
    for name in XLA, CUDNN:
        attend: Any = functools.partial(jax.nn.dot_product_attention, implementation=name)
        contenders[name] = [step(attend)]
    return BenchCase(
        transformer_block.NAME,
        transformer_block.INPUTS,
        contenders,
        transformer_block.FLOPS,
        reports_memory=True,
    )
