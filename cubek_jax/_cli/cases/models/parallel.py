"""Spreads layers over eight GPUs, to count the bytes that they send beside plain JAX's."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax

import cubek_jax as ck
from cubek_jax._cli.cases.case import F32, BenchCase, Sharded, array, on_each_axis_type
from cubek_jax._cli.cases.models.snippets import timed_under_auto

_BATCH, _LENGTH, _WIDTH, _KEYS, _DIM, _HIDDEN, _VOCABULARY = 8, 4096, 4096, 1024, 128, 14336, 128256
_MICROBATCHES = 4
_MOST_TEMPORARIES = 0.7
_X, _LABELS = array(_BATCH, _LENGTH, _WIDTH), array(_BATCH, _LENGTH, dtype="int32")
_UP, _DOWN, _HEAD = array(_WIDTH, _HIDDEN), array(_HIDDEN, _WIDTH), array(_WIDTH, _VOCABULARY)
_SQUARE, _NARROW, _SCALE = array(_WIDTH, _WIDTH), array(_WIDTH, _KEYS), array(_WIDTH)


@dataclass(frozen=True)
class Layout:
    """Names the mesh axes that shard each part of a model."""

    mesh: dict[str, int]
    batch: Any = None
    weights: Any = None  # FSDP shards the weights' width over this axis.
    model: Any = None  # This shards heads, hidden units and words.
    length: Any = None  # Sequence parallelism shards the tokens between the matmuls.

    @property
    def stream(self) -> P:
        return P(self.batch, self.length, None)

    @property
    def hidden(self) -> P:
        return P(self.batch, None, self.model)

    @property
    def up(self) -> P:
        return P(self.weights, self.model)

    @property
    def down(self) -> P:
        return P(self.model, self.weights)


LAYOUTS = {
    "data": Layout({"data": 8}, "data"),
    "FSDP": Layout({"data": 8}, "data", "data"),
    "tensor": Layout({"model": 8}, model="model"),
    "tensor and sequence": Layout({"model": 8}, model="model", length="model"),
    "FSDP, tensor and sequence": Layout({"data": 2, "model": 4}, "data", "data", "model", "model"),
}
# A layer is slow to compile, and these have every exchange of the others.
_WITH_A_LAYER = "FSDP", "tensor", "FSDP, tensor and sequence"


def project(ops: Any, x: jax.Array, weight: jax.Array, spec: P, **options: Any) -> jax.Array:
    """Multiplies, and shards the result in the way that the mesh's axes allow."""
    if jax.sharding.get_abstract_mesh().explicit_axes:
        return ops.matmul(x, weight, out_sharding=spec, **options)
    return lax.with_sharding_constraint(ops.matmul(x, weight, **options), spec)


def constrained(x: jax.Array, spec: P) -> jax.Array:
    if (mesh := jax.sharding.get_abstract_mesh()).empty:
        return x
    return (jax.reshard if mesh.explicit_axes else lax.with_sharding_constraint)(x, spec)


def mlp(layout: Layout, ops: Any, x: jax.Array, *weights: jax.Array) -> jax.Array:
    hidden = ops.gated_linear(constrained(x, P(layout.batch)), *weights[:2])
    return project(ops, hidden, weights[2], layout.stream)


def attention(layout: Layout, ops: Any, x: jax.Array, *weights: jax.Array) -> jax.Array:
    heads = (project(ops, x, w, layout.hidden).reshape(*x.shape[:2], -1, _DIM) for w in weights[:3])
    out = ops.dot_product_attention(*heads, is_causal=True).reshape(*x.shape[:2], -1)
    return project(ops, out, weights[3], layout.stream)


def layer(layout: Layout, ops: Any, x: jax.Array, *weights: jax.Array) -> jax.Array:
    x += attention(layout, ops, ops.rms_norm(x, weights[0]), *weights[2:6])
    return x + mlp(layout, ops, ops.rms_norm(x, weights[1]), *weights[6:])


def loss(layout: Layout, ops: Any, x: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
    if ops is ck:
        return ops.linear_cross_entropy(x, head, labels).mean()
    # Plain JAX must be told how to shard its logits, and cannot index a sharded vocabulary.
    logits = project(ops, x, head, layout.hidden).astype(F32)
    words = lax.broadcasted_iota(jnp.int32, (1, 1, head.shape[1]), 2)
    labels = constrained(labels, P(layout.batch))[..., None]
    return (jax.nn.logsumexp(logits, -1) - jnp.where(words == labels, logits, 0).sum(-1)).mean()


def both_ways(name: str, function: Any, layout: str, *pairs: tuple[Any, P], **limits: Any) -> Any:
    """Makes the cases that give a loss, and its gradients sharded as their arrays are."""
    inputs, specs = zip(*pairs, strict=True)
    moving = [n for n, x in enumerate(inputs) if jnp.issubdtype(x.dtype, jnp.floating)]

    def step(ops: Any, *arrays: jax.Array) -> Any:
        def total(*arrays: jax.Array) -> jax.Array:
            return jnp.square(function(LAYOUTS[layout], ops, *arrays).astype(F32)).mean()

        own = functools.partial(function, LAYOUTS[layout], ops) if function is loss else total
        return jax.value_and_grad(own, moving)(*arrays)

    sharded = Sharded(LAYOUTS[layout].mesh, specs, (P(), tuple(specs[n] for n in moving)), **limits)
    return on_each_axis_type(
        timed_under_auto(f"parallel: {name}, {layout}", step, *inputs), sharded
    )


def accumulated(ops: Any, xs: jax.Array, labels: jax.Array, *weights: jax.Array) -> Sequence[Any]:
    """Sums the gradients of microbatches. Under Explicit axes, `reduced` defers their exchange."""
    layout, is_explicit = LAYOUTS["data"], jax.sharding.get_abstract_mesh().explicit_axes
    weights = jax.reshard(weights, P(reduced={"data"})) if is_explicit else weights

    def total(weights: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
        return loss(layout, ops, x + mlp(layout, ops, x, *weights[:3]), weights[3], labels)

    def step(sums: Any, batch: Any) -> Any:
        return jax.tree.map(jnp.add, sums, jax.grad(total)(weights, *batch)), None

    spec = P(unreduced={"data"}) if is_explicit else None
    zeros = tuple(jnp.zeros(x.shape, x.dtype, out_sharding=spec) for x in weights)
    sums = lax.scan(step, zeros, (xs, labels))[0]
    return jax.reshard(sums, P()) if is_explicit else sums


def benchmarks() -> Iterator[BenchCase]:
    for name, x in LAYOUTS.items():
        stream, labels = (_X, x.stream), (_LABELS, P(x.batch, x.length))
        mlps = (_UP, x.up), (_UP, x.up), (_DOWN, x.down)
        heads = (_SQUARE, x.up), (_NARROW, x.up), (_NARROW, x.up), (_SQUARE, x.down)
        if name in _WITH_A_LAYER:
            yield from both_ways("layer", layer, name, stream, *[(_SCALE, P())] * 2, *heads, *mlps)
        most = {"most_temporaries": _MOST_TEMPORARIES} if name == "FSDP" else {}
        yield from both_ways("cross-entropy", loss, name, stream, (_HEAD, x.up), labels, **most)
    batches = (array(_MICROBATCHES, *x.shape, dtype=x.dtype) for x in (_X, _LABELS))
    name = "parallel: accumulated gradients"
    case = timed_under_auto(name, accumulated, *batches, _UP, _UP, _DOWN, _HEAD)
    specs = [*[P(None, "data")] * 2, *[P()] * 4]
    yield from on_each_axis_type(case, Sharded(LAYOUTS["data"].mesh, specs, P()))
