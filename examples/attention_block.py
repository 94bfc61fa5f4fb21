"""GPT-2's attention block, once on cubek_jax and once in plain JAX, and a comparison of the two."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import cubek_jax as ck
from where import kernel_implementation

HEAD_DIM = 64
EPSILON = 1e-5

type Weights = dict[str, jax.Array]
type Block = Callable[[Weights, jax.Array], jax.Array]
type Step = Callable[..., dict[str, jax.Array]]


def split_heads(qkv: jax.Array) -> jax.Array:
    """[tokens, 3 * width] to [3, tokens, heads, HEAD_DIM]."""
    return qkv.reshape(len(qkv), 3, -1, HEAD_DIM).swapaxes(0, 1)


def our_block(weights: Weights, x: jax.Array) -> jax.Array:
    """Layer norm and causal self-attention for one sentence, `[tokens, width]`."""
    centred = x - ck.mean(x, -1, keepdims=True, dtype=jnp.float32)
    normed = centred * jax.lax.rsqrt(ck.mean(centred**2, -1, keepdims=True) + EPSILON)
    normed = (normed * weights["ln_1.weight"] + weights["ln_1.bias"]).astype(x.dtype)

    qkv = ck.linear(normed, weights["attn.c_attn.weight"], weights["attn.c_attn.bias"])
    q, k, v = split_heads(qkv)
    scores = ck.einsum("thd,shd->hts", q, k)
    # An f32 scale widens the scores, so the softmax is in f32.
    logits = ck.scale_and_mask(scores, jnp.float32(HEAD_DIM**-0.5), ck.masks.Causal())
    odds = jnp.exp(logits - ck.max(jax.lax.stop_gradient(logits), -1, keepdims=True))
    probabilities = (odds / ck.sum(odds, -1, keepdims=True)).astype(x.dtype)

    mixed = ck.einsum("hts,shd->thd", probabilities, v).reshape(x.shape)
    return ck.linear(mixed, weights["attn.c_proj.weight"], weights["attn.c_proj.bias"])


def plain_block(weights: Weights, x: jax.Array) -> jax.Array:
    """The same, written with `jax.nn`."""
    normed = jax.nn.standardize(x.astype(jnp.float32), epsilon=EPSILON)
    normed = (normed * weights["ln_1.weight"] + weights["ln_1.bias"]).astype(x.dtype)
    q, k, v = split_heads(normed @ weights["attn.c_attn.weight"] + weights["attn.c_attn.bias"])
    logits = jnp.einsum("thd,shd->hts", q, k).astype(jnp.float32) * HEAD_DIM**-0.5
    probabilities = jax.nn.softmax(logits, where=jnp.tri(len(x), dtype=bool)).astype(x.dtype)
    mixed = jnp.einsum("hts,shd->thd", probabilities, v).reshape(x.shape)
    return mixed @ weights["attn.c_proj.weight"] + weights["attn.c_proj.bias"]


def training_step(block: Block) -> Step:
    """A batch's output, and each weight's gradient of its squares over the real tokens."""

    def loss(weights: Weights, x: jax.Array, is_token: jax.Array) -> tuple[jax.Array, jax.Array]:
        output = jnp.where(is_token[..., None], jax.vmap(block, (None, 0))(weights, x), 0)
        return jnp.sum(output.astype(jnp.float32) ** 2) / is_token.sum(), output

    @jax.jit
    def step(weights: Weights, x: jax.Array, is_token: jax.Array) -> dict[str, jax.Array]:
        gradients, output = jax.grad(loss, has_aux=True)(weights, x, is_token)
        return {"output": output} | {f"gradient of {name}": g for name, g in gradients.items()}

    return step


def compare(weights: Weights, x: jax.Array, is_token: jax.Array) -> bool:
    return compare_steps(training_step(our_block), training_step(plain_block), weights, x, is_token)


def compare_steps(our_step: Step, plain_step: Step, *inputs: Any) -> bool:
    """Runs both in bf16, and prints their errors against plain JAX in f32.

    Returns whether each of ours is within twice plain JAX's own error in bf16.
    """
    implementation = kernel_implementation()
    print(f"Running under {implementation!r} on {jax.devices()[0].device_kind}.")

    inputs = _with_floats_as(jnp.bfloat16, inputs)
    with ck.implementation(implementation):
        ours = jax.block_until_ready(our_step(*inputs))
    baseline = plain_step(*inputs)
    with jax.default_matmul_precision("highest"):
        truth = plain_step(*_with_floats_as(jnp.float32, inputs))

    print(f"{'relative error against f32':32} {'cubek_jax':>10} {'JAX in bf16':>12}")
    agree = True
    for name in sorted(truth, key=lambda name: name.startswith("gradient")):
        error, allowed = (_relative_error(run[name], truth[name]) for run in (ours, baseline))
        agree &= error <= 2 * allowed
        print(f"{name:32} {error:10.2e} {allowed:12.2e}")
    print("They agree." if agree else "They DISAGREE: an error is over twice plain JAX's.")
    return agree


def _with_floats_as(dtype: Any, arrays: Any) -> Any:
    return jax.tree.map(
        lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, arrays
    )


def _relative_error(got: jax.Array, want: jax.Array) -> float:
    return float(np.linalg.norm(np.asarray(got, np.float64) - want) / np.linalg.norm(want))
