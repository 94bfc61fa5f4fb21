"""A Llama whose MLPs are mixtures of experts, written once for our operations and plain JAX's.

Only `initial` mentions the mesh. The operations find the rest from their arrays' shardings.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, P

import llama

GROUP = 2  # This many heads of queries share their keys.
LEAST_WIDTH = 32 * GROUP
CHOICES = 2
BALANCE = 0.01  # This weighs the load-balancing loss.


def configured(vocabulary: int, width: int, layers: int, experts: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_local_experts": experts,
        "num_attention_heads": width // math.gcd(width // GROUP, 128),
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e4,
    }


def initial(config: dict[str, Any]) -> llama.Weights:
    """Random weights in f32. Each device has its own experts, and a copy of everything else."""
    width, layers = config["hidden_size"], config["num_hidden_layers"]
    experts, hidden = config["num_local_experts"], 2 * width
    keys = iter(jax.random.split(jax.random.key(0), 16))

    def normal(*shape: int, spec: P | None = None, deviation: float = 0.02) -> Array:
        return deviation * jax.random.normal(next(keys), shape, out_sharding=spec)

    of_experts = functools.partial(normal, layers, experts, spec=P(None, "experts"))
    columns = {"q_proj": width, "k_proj": width // GROUP, "v_proj": width // GROUP}
    columns |= {"o_proj": width, "router": experts}
    return {
        # The first updates would swamp a small embedding, and stall training for a random time.
        "embed": normal(config["vocab_size"], width, deviation=1.0),
        "head": normal(config["vocab_size"], width),
        "norm": jnp.ones(width),
        "layers": {
            **{name: normal(layers, width, count) for name, count in columns.items()},
            "input_layernorm": jnp.ones((layers, width)),
            "post_attention_layernorm": jnp.ones((layers, width)),
            "gate": of_experts(width, hidden),
            "up": of_experts(width, hidden),
            "down": of_experts(hidden, width),
        },
    }


def route(x: Array, router: Array) -> tuple[Array, Array, Array]:
    """Each token's experts and their weights, and the Switch Transformer's load-balancing loss.

    That loss is 1 when the whole batch is spread evenly, and grows as the router favours a few.
    """
    chances = jax.nn.softmax(jnp.matmul(x, router, preferred_element_type=jnp.float32))
    weights, chosen = jax.lax.top_k(chances, CHOICES)
    count = chances.shape[-1]
    load = jax.nn.one_hot(chosen, count).mean((0, 1, 2))
    imbalance = count * jnp.sum(load * chances.mean((0, 1)))
    return chosen, weights / weights.sum(-1, keepdims=True), imbalance


def objective(
    ops: Any, config: dict[str, Any], weights: llama.Weights, batch: llama.Batch
) -> tuple[Array, tuple[Array, Array]]:
    """What training lowers, then its parts: the cross-entropy and the load-balancing loss."""
    norm = functools.partial(ops.rms_norm, epsilon=config["rms_norm_eps"])
    masks = {"is_causal": True, "segment_ids": batch.segment_ids}
    attend = functools.partial(ops.dot_product_attention, **masks)

    def layer(x: Array, w: llama.Weights) -> tuple[Array, Array]:
        x = llama.attention_block(ops, config, attend, batch.positions, x, w)
        h = norm(x, w["post_attention_layernorm"])
        *routing, imbalance = route(h, w["router"])
        return x + ops.mixture_of_experts(h, *routing, w["gate"], w["up"], w["down"]), imbalance

    # The embedding is read in f32, so that its gradient's many small terms are summed in f32.
    x = weights["embed"].at[batch.tokens].get(out_sharding=jax.typeof(batch.tokens).sharding)
    x, weights = jax.tree.map(lambda each: each.astype(jnp.bfloat16), (x, weights))
    x, imbalances = jax.lax.scan(layer, x, weights["layers"])
    x = norm(x, weights["norm"])
    loss = ops.linear_cross_entropy(x, llama.head(weights).T, batch.labels).mean()
    return loss + BALANCE * imbalances.mean(), (loss, imbalances.mean())
