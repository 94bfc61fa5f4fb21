"""Times single operations with the code that surrounds them in a model, which we may fuse."""

import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

import cubek_jax as ck
from cubek_jax._cli.cases import case
from cubek_jax._cli.cases.case import BF16, CUDNN, F32, OURS, BenchCase, Function, array, calling
from cubek_jax._cli.cases.plain import JAX, jax_with

MOST_TRAFFIC = 1.1
_FP8 = "float8_e4m3fn"
_TOKENS, _WIDTH, _HIDDEN = 8192, 4096, 14336

_CUDNN_ATTENTION = functools.partial(JAX.dot_product_attention, implementation="cudnn")
WITH_CUDNN = {CUDNN: [jax_with(dot_product_attention=_CUDNN_ATTENTION)]}


def timed_under_auto(name: str, call: Function, *inputs: Any, **fields: Any) -> BenchCase:
    """Times our operations as a user gets them. `bench` otherwise insists on the kernels."""

    def ours(*arrays: jax.Array) -> Any:
        with ck.implementation("auto"):
            return call(ck, *arrays)

    usual = case.timed(name, call, *inputs, **fields)
    return replace(usual, contenders={**usual.contenders, OURS: [ours]})


def benchmarks() -> Iterator[BenchCase]:
    return map(_timed, _SNIPPETS)


def on_meshes() -> Iterator[BenchCase]:
    """Repeats the snippets with their batch split over GPUs, under each type of mesh axis."""
    for name in (x for x in _SNIPPETS if x not in _COMPUTE_BOUND):
        batch = (whole := _timed(name)).inputs[0].shape[:1]
        specs = [jax.P("x") if x.shape[:1] == batch else jax.P() for x in whole.inputs]
        sharded = case.Sharded({"x": case.MESH_SIZE}, _INNER_BATCHES.get(name, specs))
        yield from case.on_each_axis_type(whole, sharded)


def _timed(name: str) -> BenchCase:
    most = math.inf if name in _COMPUTE_BOUND else MOST_TRAFFIC
    return timed_under_auto(f"snippet: {name}", *_SNIPPETS[name], most_traffic=most)


def _wide(x: jax.Array) -> jax.Array:
    return x.astype(F32)


def _rms_norm(ops: Any, x: jax.Array, gain: jax.Array) -> jax.Array:
    power = ops.mean(jnp.square(_wide(x)), -1, keepdims=True)
    return gain * (_wide(x) * lax.rsqrt(power + 1e-6)).astype(x.dtype)


def _layer_norm(ops: Any, x: jax.Array) -> jax.Array:
    deviation = _wide(x) - ops.mean(_wide(x), -1, keepdims=True)
    variance = ops.mean(jnp.square(deviation), -1, keepdims=True)
    return (deviation * lax.rsqrt(variance + 1e-6)).astype(x.dtype)


def _masked_softmax(ops: Any, x: jax.Array, keep: jax.Array) -> jax.Array:
    return ops.softmax(ops.scale_and_mask(x, 0.125, keep))


def _cross_entropy(ops: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    picked = jnp.take_along_axis(x, labels[:, None], -1)[:, 0]
    return (ops.logsumexp(_wide(x), -1) - picked).mean()


def _scaled_fp8(x: jax.Array, weight: jax.Array, scale: jax.Array) -> jax.Array:
    return (scale * jnp.einsum("mk,nk->mn", x, weight, preferred_element_type=F32)).astype(BF16)


def _transposed(ops: Any, x: jax.Array, weight: jax.Array) -> jax.Array:
    return ops.matmul(x, weight.T)


def _decode(ops: Any, query: jax.Array, *caches: jax.Array) -> jax.Array:
    """Attends to a KV cache that is stored as `[batch, heads, length, dim]`."""
    return ops.dot_product_attention(query, *(x.swapaxes(1, 2) for x in caches))


_X, _SCORES, _KEEP = array(_TOKENS, _WIDTH), array(16, 2048, 2048), array(2048, 2048, dtype="bool")
_LOGITS, _LABELS = array(2048, 128256), array(2048, dtype="int32")
_ROWS: dict[str, tuple[Any, ...]] = {
    "RMS norm": (_rms_norm, _X, array(_WIDTH)),
    "layer norm": (_layer_norm, _X),
    "squared error": (lambda ops, x, y: ops.mean(jnp.square(_wide(x) - y)), _X, _X),
    "column sum": (lambda ops, x: ops.sum(x, 0), _X),
    "any of a mask": (lambda ops, keep: ops.any(keep, -1), array(_TOKENS, _WIDTH, dtype="bool")),
    "softmax with a bias": (
        lambda ops, x, bias: ops.softmax(bias + _wide(x)).astype(x.dtype),
        *(_SCORES, array(2048, 2048, dtype=F32)),
    ),
    "softmax with a temperature": (
        lambda ops, x, temperature: ops.softmax(_wide(x) / temperature).astype(x.dtype),
        *(_LOGITS, array(dtype=F32)),
    ),
    "masked scale, then softmax": (_masked_softmax, _SCORES, _KEEP),
    "masked scale, then softmax, with its gradient": (
        lambda ops, ct, x, keep: case.with_gradients(
            lambda x: _masked_softmax(ops, x, keep), ct, x
        ),
        *(_SCORES, _SCORES, _KEEP),
    ),
    "logsumexp of widened logits": (lambda ops, x: ops.logsumexp(_wide(x), -1), _LOGITS),
    "cross-entropy, with its gradient": (jax.value_and_grad(_cross_entropy, 1), _LOGITS, _LABELS),
}

_FEW, _UP, _SQUARE = array(8, _WIDTH), array(_WIDTH, _HIDDEN), array(_WIDTH, _WIDTH)
_UP_F32 = array(_WIDTH, _HIDDEN, dtype=F32)
_INT8 = _FEW, array(_WIDTH, _HIDDEN, dtype="int8"), array(_HIDDEN)
_MATMULS: dict[str, tuple[Any, ...]] = {
    "decoding through w.T": (_transposed, array(8, _HIDDEN), _UP),
    "gradient through w.T": (case.gradients_of(_transposed), _X, _X, _SQUARE),
    "f32 master weights": (lambda ops, x, w: ops.matmul(x, w.astype(x.dtype)), _FEW, _UP_F32),
    "int8 weights": (lambda ops, x, w, scale: scale * ops.matmul(x, w.astype(x.dtype)), *_INT8),
    "int8 weights, scaled first": (
        lambda ops, x, w, scale: ops.matmul(x, scale * w.astype(x.dtype)),
        *_INT8,
    ),
    "batched matmul with odd sides": (calling("matmul"), array(96, 197, 197), array(96, 197, 64)),
    "fp8 decoding": (
        calling("matmul", preferred_element_type=F32),
        *(array(32, _WIDTH, dtype=_FP8), array(_WIDTH, _HIDDEN, dtype=_FP8)),
    ),
    "fp8 with a scale": (
        lambda ops, *xs: ops.with_kernels(_scaled_fp8)(*xs),
        *(array(_TOKENS, _WIDTH, dtype=_FP8), array(_HIDDEN, _WIDTH, dtype=_FP8), array(dtype=F32)),
    ),
    "f32 decoding": (calling("matmul"), array(32, _WIDTH, dtype=F32), _UP_F32),
    "f32 matmul": (calling("matmul"), *[array(_WIDTH, _WIDTH, dtype=F32)] * 2),
    "gradient of an f32 result": (
        case.gradients_of(calling("matmul", preferred_element_type=F32)),
        *(array(_TOKENS, _WIDTH, dtype=F32), _X, _SQUARE),
    ),
    "GPT-2 logits": (_transposed, array(_TOKENS, 768), array(50257, 768)),
    "residual after a matmul": (
        lambda ops, *xs: ops.with_kernels(lambda x, w, residual: x @ w + residual)(*xs),
        *(_X, _SQUARE, _X),
    ),
    "bias and gelu after a matmul": (
        lambda ops, *xs: ops.with_kernels(lambda x, w, bias: jax.nn.gelu(x @ w + bias))(*xs),
        *(array(_TOKENS, 768), array(768, 3072), array(3072)),
    ),
    "half of a fused weight": (lambda ops, x, w: ops.matmul(x, jnp.split(w, 2, 1)[1]), _FEW, _UP),
}
# These move more than XLA on purpose: we estimate that converting an operand once, into a copy,
# is faster than converting each of its tiles many times.
_COMPUTE_BOUND = "f32 matmul", "gradient of an f32 result"

_QUERY = array(32, 1, 32, 128)
_ATTENTION: dict[str, tuple[Any, ...]] = {
    "head-major cache": (_decode, _QUERY, *[array(32, 8, 8192, 128)] * 2),
    "layer of a stacked cache": (
        lambda ops, query, cache: _decode(ops, query, cache[1, 0], cache[1, 1]),
        *(_QUERY, array(2, 2, 32, 8, 4096, 128)),
    ),
    "repeated key heads": (
        lambda ops, q, *kv: ops.dot_product_attention(q, *(jnp.repeat(x, 4, 2) for x in kv)),
        *(_QUERY, *[array(32, 8192, 8, 128)] * 2),
    ),
    "ViT's fused projection": (
        lambda ops, x: ops.dot_product_attention(*jnp.split(x.reshape(256, 197, 36, 64), 3, 2)),
        array(256, 197, 2304),
    ),
}
_SNIPPETS = _ROWS | _MATMULS | _ATTENTION
_INNER_BATCHES = {"layer of a stacked cache": [jax.P("x"), jax.P(None, None, "x")]}
