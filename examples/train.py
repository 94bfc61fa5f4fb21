"""Trains a small Flax NNX transformer on packed documents, data-parallel, beside plain JAX."""

import argparse
import functools
import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array
from rich.progress import track

import cubek_jax as ck
import curves
from where import kernel_implementation

VOCABULARY, HEAD_DIM, ROWS_PER_DEVICE = 64, 32, 2
TOLERANCE = 0.05


def attend(q: Array, k: Array, v: Array, documents: Array, *, is_ours: bool) -> Array:
    if is_ours:
        return ck.dot_product_attention(q, k, v, is_causal=True, segment_ids=documents)
    same = documents[:, None, :, None] == documents[:, None, None, :]
    return jax.nn.dot_product_attention(q, k, v, mask=same, is_causal=True)


class Transformer(nnx.Module):
    def __init__(self, width: int, layers: int, *, is_ours: bool) -> None:
        rngs, dot_general = nnx.Rngs(0), ck.dot_general if is_ours else jax.lax.dot_general
        linear = functools.partial(
            nnx.Linear, dtype=jnp.bfloat16, dot_general=dot_general, rngs=rngs
        )
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        self.is_ours, self.embed = is_ours, nnx.Embed(VOCABULARY, width, rngs=rngs)
        self.blocks = nnx.List(
            nnx.Dict({name: linear(m * width, n * width) for name, (m, n) in sizes.items()})
            for _ in range(layers)
        )
        self.head = linear(width, VOCABULARY)

    def __call__(self, tokens: Array, documents: Array) -> Array:
        x = self.embed(tokens)
        for block in self.blocks:
            qkv = block["qkv"](jax.nn.standardize(x)).reshape(*tokens.shape, -1, HEAD_DIM)
            mixed = attend(*jnp.split(qkv, 3, 2), documents, is_ours=self.is_ours)
            x += block["out"](mixed.reshape(x.shape))
            x += block["down"](jax.nn.gelu(block["up"](jax.nn.standardize(x))))
        return self.head(jax.nn.standardize(x)).astype(jnp.float32)


@nnx.jit
def train_step(model: Transformer, optimizer: nnx.Optimizer, tokens: Array, ids: Array) -> Array:
    def loss_of(model: Transformer) -> Array:
        logits = model(tokens, ids)[:, :-1]
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:])
        return losses.mean(where=ids[:, 1:] == ids[:, :-1])

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def batches(rows: int, length: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Tokens and document ids. Each document counts upwards, by a stride of its own."""
    random = np.random.default_rng(0)
    while True:
        ids = (random.random((rows, length)) < 4 / length).cumsum(1)
        first, stride = (
            np.take_along_axis(random.integers(1, limit, (rows, length + 1)), ids, 1)
            for limit in (VOCABULARY, 4)
        )
        yield (first + stride * np.arange(length)) % VOCABULARY, ids


def main() -> int:
    jax.config.update("jax_num_cpu_devices", 2)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, help="default: 200, or 4 on a CPU")
    parser.add_argument("--implementation", default=kernel_implementation(), help="xla is quick")
    options = parser.parse_args()
    is_slow = options.implementation in ("emulate", "interpret")
    steps, length, width, layers = (4, 32, 64, 1) if is_slow else (200, 128, 128, 2)

    # The batch is split over the devices, and XLA sums the gradients of the shared weights.
    mesh = jax.sharding.Mesh(jax.devices(), "data")
    data, losses = batches(ROWS_PER_DEVICE * mesh.size, length), []
    with jax.set_mesh(mesh), ck.implementation(options.implementation):
        models = [Transformer(width, layers, is_ours=is_ours) for is_ours in (True, False)]
        runs = [(each, nnx.Optimizer(each, optax.adam(3e-3), wrt=nnx.Param)) for each in models]
        for _ in track(range(options.steps or steps), f"Training on {mesh.size} devices"):
            batch = jax.device_put(next(data), jax.P("data"))
            losses.append([float(train_step(*run, *batch)) for run in runs])

    follows = np.allclose(*curves.tabulated(losses).T, rtol=TOLERANCE)
    print(f"The loss {'follows' if follows else 'DEPARTS from'} plain JAX's.")
    return 0 if follows else 1


if __name__ == "__main__":
    sys.exit(main())
