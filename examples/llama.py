"""A Llama-style model with a paged KV cache, in plain JAX. Only its attention is left open."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors.flax import load_file

PAGE_SIZE = 16

type Weights = dict[str, Any]
type Cache = tuple[jax.Array, jax.Array]  # Each [layers, pages, page size, key heads, dim].
type Attend = Callable[[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array], jax.Array]


def load(folder: Path, layers: int | None) -> tuple[dict[str, Any], Weights]:
    """The configuration, and the weights with those of the layers stacked."""
    config = json.loads((folder / "config.json").read_text())
    config["num_hidden_layers"] = min(filter(None, [layers, config["num_hidden_layers"]]))
    stored, first = load_file(folder / "model.safetensors"), "model.layers.0."
    names = [name.removeprefix(first) for name in stored if name.startswith(first)]
    numbers = range(config["num_hidden_layers"])
    return config, {
        "embed": stored["model.embed_tokens.weight"],
        "head": stored.get("lm_head.weight", stored["model.embed_tokens.weight"]),
        "norm": stored["model.norm.weight"],
        "layers": {
            name.split(".")[-2]: jnp.stack([stored[f"model.layers.{n}.{name}"] for n in numbers])
            for name in names
        },
    }


def empty_cache(config: dict[str, Any], pages: int, dtype: Any) -> Cache:
    dim = config["hidden_size"] // config["num_attention_heads"]
    shape = config["num_hidden_layers"], pages, PAGE_SIZE, config["num_key_value_heads"], dim
    return jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)


def step(
    config: dict[str, Any],
    attend: Attend,
    weights: Weights,
    cache: Cache,
    tokens: jax.Array,
    page_table: jax.Array,
    lengths: jax.Array,
) -> tuple[jax.Array, Cache]:
    """The state after `tokens`, which are each example's last, padded on the left.

    With them, the examples have these `lengths`.
    """
    positions = lengths[:, None] + jnp.arange(-tokens.shape[1], 0)
    pages = jnp.take_along_axis(page_table, positions // PAGE_SIZE, 1)
    slots = jnp.where(positions < 0, cache[0].shape[1], pages), positions % PAGE_SIZE

    def norm(x: jax.Array, scale: jax.Array) -> jax.Array:
        square = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
        return (x * jax.lax.rsqrt(square + config["rms_norm_eps"])).astype(x.dtype) * scale

    def rotate(x: jax.Array) -> jax.Array:
        a, b = jnp.split(x, 2, -1)
        rates = config["rope_theta"] ** -(jnp.arange(a.shape[-1]) / a.shape[-1])
        cos, sin = (f(positions[..., None, None] * rates) for f in (jnp.cos, jnp.sin))
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    def layer(x: jax.Array, state: tuple[Weights, Cache]) -> tuple[jax.Array, Cache]:
        w, (keys, values) = state
        h = norm(x, w["input_layernorm"])
        shape = *tokens.shape, -1, keys.shape[-1]
        q, k, v = ((h @ w[f"{name}_proj"].T).reshape(shape) for name in "qkv")
        keys = keys.at[slots].set(rotate(k), mode="drop")  # Padding is aimed past the last page.
        values = values.at[slots].set(v, mode="drop")
        x += attend(rotate(q), keys, values, page_table, lengths).reshape(x.shape) @ w["o_proj"].T
        h = norm(x, w["post_attention_layernorm"])
        x += (jax.nn.silu(h @ w["gate_proj"].T) * (h @ w["up_proj"].T)) @ w["down_proj"].T
        return x, (keys, values)

    x, cache = jax.lax.scan(layer, weights["embed"][tokens], (weights["layers"], cache))
    return norm(x[:, -1], weights["norm"]), cache
