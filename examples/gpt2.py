"""GPT-2 in plain JAX. Only its attention is left open."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from safetensors.flax import load_file

from attention_block import EPSILON, HEAD_DIM

type Weights = dict[str, Any]


def load(folder: Path, layers: int | None) -> Weights:
    """Those of the layers are stacked, by their names within a layer."""
    stored = load_file(folder / "model.safetensors")
    stored = {name.removeprefix("transformer."): x for name, x in stored.items()}
    count = sum(name.endswith(".ln_1.weight") for name in stored)
    numbers = range(min(count, layers or count))
    parts = "ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"
    names = [f"{part}.{kind}" for part in parts for kind in ("weight", "bias")]
    stacked = {name: jnp.stack([stored[f"h.{n}.{name}"] for n in numbers]) for name in names}
    outer = "wte.weight", "wpe.weight", "ln_f.weight", "ln_f.bias"
    return {"layers": stacked} | {name: stored[name] for name in outer}


def embed(weights: Weights, ids: jax.Array) -> jax.Array:
    return weights["wte.weight"][ids] + weights["wpe.weight"][: ids.shape[1]]


def logits(attend: Callable[..., jax.Array], weights: Weights, ids: jax.Array) -> jax.Array:
    def norm(w: Weights, name: str, x: jax.Array) -> jax.Array:
        normed = jax.nn.standardize(x.astype(jnp.float32), epsilon=EPSILON)
        return (normed * w[f"{name}.weight"] + w[f"{name}.bias"]).astype(x.dtype)

    def dense(w: Weights, name: str, x: jax.Array) -> jax.Array:
        return x @ w[f"{name}.weight"] + w[f"{name}.bias"]

    def layer(x: jax.Array, w: Weights) -> tuple[jax.Array, None]:
        qkv = dense(w, "attn.c_attn", norm(w, "ln_1", x)).reshape(*ids.shape, 3, -1, HEAD_DIM)
        x += dense(
            w, "attn.c_proj", attend(*jnp.unstack(qkv, axis=2), is_causal=True).reshape(x.shape)
        )
        hidden = jax.nn.gelu(dense(w, "mlp.c_fc", norm(w, "ln_2", x)))
        return x + dense(w, "mlp.c_proj", hidden), None

    x, _ = jax.lax.scan(layer, embed(weights, ids), weights["layers"])
    x = norm(weights, "ln_f", x)
    return jnp.matmul(x, weights["wte.weight"].T, preferred_element_type=jnp.float32)
