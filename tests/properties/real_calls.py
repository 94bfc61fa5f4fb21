"""Draws a call at a real model's size, with the transforms and the mesh that it runs under."""

import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import P

import cubek_jax as ck
from support import BF16, E4M3, F16, F32, OTHER_GPUS, like


class Model(NamedTuple):
    width: int
    hidden: int
    vocabulary: int
    heads: int
    key_heads: int
    dim: int
    value_dim: int | None = None
    cap: float | None = None


MODELS = {
    "GPT-2": Model(768, 3072, 50257, 12, 12, 64),
    "GPT-2, padded": Model(768, 3072, 50304, 12, 12, 64),
    "SmolLM2-135M": Model(576, 1536, 49152, 9, 3, 64),
    "Llama 3 8B": Model(4096, 14336, 128256, 32, 8, 128),
    "Llama 3 405B": Model(16384, 53248, 128256, 128, 8, 128),
    "Qwen2.5 7B": Model(3584, 18944, 152064, 28, 4, 128),
    "Phi-2": Model(2560, 10240, 51200, 32, 32, 80),
    "Gemma 2 9B": Model(3584, 14336, 256000, 16, 8, 256, cap=50.0),
    "gpt-oss": Model(2880, 2880, 201088, 64, 8, 64),
    "DeepSeek-V3": Model(7168, 2048, 129280, 128, 128, 192, 128),
}
TOKENS = 1, 7, 64, 128, 197, 1000, 2048, 8192, 131072, 2**20
TRANSFORMS = "remat", "scan", "vmap", "grad"
MESHES = None, "auto", "explicit", "shard_map"
DEVICES = 2


class Layer(NamedTuple):
    """A function of activations, which have a batch axis first, and then of weights."""

    function: Callable
    activations: list
    weights: list = ()


def _matmul(draw, model, rows, dtype):
    out = draw.choice([model.hidden, model.vocabulary])
    x = like(*rows, model.width, dtype=dtype)
    return Layer(lambda x, w: ck.matmul(x, w.T), [x], [like(out, model.width, dtype=dtype)])


def _linear(draw, model, rows, dtype):
    weights = [like(model.width, model.hidden, dtype=dtype), like(model.hidden, dtype=dtype)]
    function = functools.partial(ck.linear, activation=draw.choice([None, "relu", "gelu"]))
    return Layer(function, [like(*rows, model.width, dtype=dtype)], weights)


def _quantised(draw, model, rows, dtype):
    weight = like(model.width, model.hidden, dtype=draw.choice(["int8", "int4", E4M3]))
    scale = like(*draw.choice([(), (model.width // 64,)]), model.hidden, dtype=F32)
    x = like(*rows, model.width, dtype=dtype)
    return Layer(lambda x, w, s: ck.linear(x, w, weight_scale=s), [x], [weight, scale])


def _gated_mlp(draw, model, rows, dtype):
    def mlp(x, gate, up, down):
        return ck.matmul(ck.gated_linear(x, gate, up), down)

    weight = like(model.width, model.hidden, dtype=dtype)
    weights = [weight, weight, like(model.hidden, model.width, dtype=dtype)]
    return Layer(mlp, [like(*rows, model.width, dtype=dtype)], weights)


def _ragged_dot(draw, model, rows, dtype):
    def experts(x, weight, sizes):
        return ck.ragged_dot(x.reshape(-1, model.width), weight, sizes).reshape(*x.shape[:2], -1)

    count = draw.choice([8, 128])
    weights = [like(count, model.width, model.hidden, dtype=dtype), like(count, dtype="int32")]
    return Layer(experts, [like(*rows, model.width, dtype=dtype)], weights)


def _mixture_of_experts(draw, model, rows, dtype):
    count, choices = draw.choice([(8, 2), (128, 8)])
    routing = like(*rows, choices, dtype="int32"), like(*rows, choices, dtype=F32)
    gate = like(count, model.width, model.hidden, dtype=dtype)
    matrices = [gate, gate, like(count, model.hidden, model.width, dtype=dtype)]
    return Layer(ck.mixture_of_experts, [like(*rows, model.width, dtype=dtype), *routing], matrices)


def _cross_entropy(draw, model, rows, dtype):
    is_tied = draw.random() < 0.5

    def loss(x, labels, weight):
        weight = weight.T if is_tied else weight
        return ck.linear_cross_entropy(x, weight, labels, logits_soft_cap=model.cap)

    weight = like(*(model.width, model.vocabulary)[:: -1 if is_tied else 1], dtype=dtype)
    return Layer(
        loss, [like(*rows, model.width, dtype=dtype), like(*rows, dtype="int32")], [weight]
    )


def _norm(draw, model, rows, dtype):
    function, count = draw.choice([(ck.rms_norm, 1), (ck.layer_norm, 2)])
    weights = [like(model.width, dtype=draw.choice([dtype, F32]))] * count
    return Layer(function, [like(*rows, model.width, dtype=dtype)], weights)


def _rows(draw, model, rows, dtype):
    reductions = ck.sum, ck.mean, ck.max, ck.max_abs, ck.logsumexp
    function = draw.choice(
        [
            ck.softmax,
            ck.log_softmax,
            functools.partial(ck.scale_and_mask, scale=0.5, mask=ck.masks.Causal(), fill=0),
            functools.partial(draw.choice(reductions), axis=draw.choice([1, 2])),
        ]
    )
    return Layer(function, [like(*rows, draw.choice([model.width, model.vocabulary]), dtype=dtype)])


def _attention(draw, model, rows, dtype):
    batch, queries = rows
    keys = queries if queries > 64 else draw.choice([queries, 32768])
    every = {
        "is_causal": lambda *_: True,
        "local_window_size": lambda *_: (1024, 0),
        "segment_ids": lambda ids, *_: (ids[:, :queries], ids),
        "key_value_seq_lengths": lambda ids, *_: ids[:, 0],
        "sinks": lambda ids, per_head: per_head,
        "score_mod": lambda ids, per_head: lambda s, b, h, q, kv: s + per_head[h] * (kv - q),
    }
    options = {name: every[name] for name in draw.sample(list(every), draw.choice([0, 1, 1, 2]))}

    def attend(q, k, v, *others):
        given = {name: make(*others) for name, make in options.items()}
        return ck.dot_product_attention(q, k, v, logits_soft_cap=model.cap, **given)

    shapes = (
        (queries, model.heads, model.dim),
        (keys, model.key_heads, model.dim),
        (keys, model.key_heads, model.value_dim or model.dim),
    )
    arrays = [like(batch, *shape, dtype=dtype) for shape in shapes]
    return Layer(
        attend, [*arrays, like(batch, keys, dtype="int32")], [like(model.heads, dtype=F32)]
    )


LAYERS = (
    _matmul,
    _linear,
    _quantised,
    _gated_mlp,
    _ragged_dot,
    _cross_entropy,
    _norm,
    _rows,
    _attention,
    _mixture_of_experts,
)


class Call(NamedTuple):
    name: str
    layer: Layer
    transforms: list
    mesh: str | None
    device: str

    def program(self, mesh=None):
        """The function, and its arguments' types. On a mesh, the batch is split."""
        function, activations, weights = self.layer
        specs, count = [P("x")] * len(activations) + [P()] * len(weights), len(activations)
        if self.mesh == "shard_map" and mesh:
            function = jax.shard_map(function, mesh=mesh, in_specs=tuple(specs), out_specs=P("x"))
        arrays = [*activations, *weights]
        for transform in self.transforms:
            function = _TRANSFORMS[transform](function, count)
            stacked = {"vmap": range(count), "scan": range(len(arrays))}.get(transform, ())
            for at in stacked:
                arrays[at] = like(2, *arrays[at].shape, dtype=arrays[at].dtype)
                specs[at] = P(None, *specs[at])
        if mesh:
            pairs = zip(arrays, specs, strict=True)
            arrays = [x.update(sharding=jax.NamedSharding(mesh, spec)) for x, spec in pairs]
        return function, arrays


def _grad(function, count):
    def gradients(*arrays):
        moving = [at for at, x in enumerate(arrays) if x.dtype in (BF16, F16, F32)]
        return jax.value_and_grad(lambda *xs: jnp.sum(function(*xs), dtype=F32), moving)(*arrays)

    return gradients


def _vmap(function, count):
    return lambda *xs: jax.vmap(lambda own: function(*own, *xs[count:]))(xs[:count])


_TRANSFORMS = {
    "remat": lambda f, _: jax.checkpoint(f, policy=ck.checkpoint_policies.attention_saveable),
    "scan": lambda f, _: lambda *xs: jax.lax.map(lambda own: f(*own), xs),
    "vmap": _vmap,
    "grad": _grad,
}


def drawn(seed):
    """Seeds take the operations in turn, and then the meshes, so that a few of them cover much."""
    turn, number = divmod(seed, len(LAYERS))
    draw = random.Random(9 * turn + number)  # A further layer leaves the others' calls as they are.
    make, mesh = LAYERS[number], MESHES[(turn + number) % len(MESHES)]
    model, tokens = draw.choice(list(MODELS)), draw.choice(TOKENS)
    dtype = draw.choice([BF16, BF16, F16, F32])
    layer = make(draw, MODELS[model], (DEVICES if mesh else 1, tokens), dtype)
    transforms = [x for x in TRANSFORMS if draw.random() < (0.75 if x == "grad" else 0.3)]
    device = draw.choice(["h100"] * len(OTHER_GPUS) + list(OTHER_GPUS))
    name = f"{make.__name__[1:]} of {model}, {tokens} tokens of {dtype.__name__}"
    return Call(name, layer, transforms, mesh, device)
