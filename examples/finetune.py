"""Fine-tunes SmolLM2 on packed documents with our kernels, in bf16 and in f32.

The first step's losses and gradients are held against plain JAX in exact f32. Each may err twice as
far as plain JAX does at the same precision, and by one rounding more. Plain JAX's error is its
worst on these weights and on a few that are nearly the same.
"""

import argparse
import functools
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

import cubek_jax as ck
import llama
import pretrained
from where import kernel_implementation

MODEL = "HuggingFaceTB/SmolLM2-135M"
DOCUMENTS = (
    "The ferry to the northern island leaves at dawn, and carries the post, two goats and a crate "
    "of blue umbrellas.",
    "def area(width, height):\n    return width * height\n",
    "Its captain keeps a list of every lighthouse that has ever winked at her, and reads it aloud.",
)
LENGTH = 64
# A few channels dominate a norm's gradient, so luck moves plain JAX's error there fivefold.
TRIALS = 6
OPTIMIZER = optax.adam(3e-5)


def packed(tokenizer: Any) -> llama.Batch:
    """The documents in one row, and then padding, which predicts nothing."""
    batch = llama.Batch(*np.zeros((4, 1, LENGTH), np.int32))
    batch.labels[:], start = -1, 0
    for number, text in enumerate(DOCUMENTS, 1):
        ids = tokenizer.encode(text).ids[: LENGTH - start + 1]
        own = 0, slice(start, start := start + len(ids[1:]))
        batch.tokens[own], batch.labels[own] = ids[:-1], ids[1:]
        batch.segment_ids[own], batch.positions[own] = number, range(len(ids[1:]))
    return batch


def tf32_matmul(a: Array, b: Array, **options: Any) -> Array:
    """As a GPU multiplies f32 by default. A CPU would be exact, which is no fair comparison."""
    tf32 = functools.partial(jax.lax.reduce_precision, exponent_bits=8, mantissa_bits=10)
    rounding_cotangent = jax.custom_vjp(lambda x: x)
    rounding_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (tf32(cotangent),))
    return rounding_cotangent(jnp.matmul(tf32(a), tf32(b), **options))


def loss_in(dtype: str, ops: Any, config: dict[str, Any], batch: llama.Batch) -> Any:
    """From weights that are kept in f32, to the mean loss and each token's."""

    def loss(weights: llama.Weights) -> tuple[Array, Array]:
        losses = llama.losses(ops, config, optax.tree.cast(weights, dtype), batch)
        return losses.sum() / (batch.labels >= 0).sum(), losses

    return loss


def differentiated(loss: Any) -> Any:
    return jax.jit(jax.value_and_grad(loss, has_aux=True))


def errors(step: Any, exact: Any) -> dict[str, float]:
    """The worst in the losses and in each gradient, as a share of its largest element."""
    got, want = (
        {"losses": losses} | {path[-1].key: x for path, x in jax.tree.leaves_with_path(gradients)}
        for (_, losses), gradients in (step, exact)
    )
    return {name: float(abs(got[name] - x).max() / abs(x).max()) for name, x in want.items()}


def nearby(weights: Any) -> Iterator[Any]:
    """These weights, and others that are about one rounding of bf16 away."""
    yield weights
    for key in jax.random.split(jax.random.key(0), TRIALS - 1):
        noise = optax.tree.random_like(key, weights)
        moved = jax.tree.map(lambda x, by: x + x * by / 256, weights, noise)
        yield optax.tree.cast(optax.tree.cast(moved, "bfloat16"), "float32")


def is_accurate(dtype: str, ours: dict[str, float], plain: list[dict[str, float]]) -> bool:
    print(f"  {'Worst error in':26}{'ours':>10}{'plain JAX':>11}{'allowed':>10}")
    verdicts = []
    for name, error in ours.items():
        usual = max(trial[name] for trial in plain)
        allowed = 2 * usual + float(jnp.finfo("float32" if name == "losses" else dtype).eps) / 2
        verdicts.append(error <= allowed)
        verdict = "" if verdicts[-1] else "  FAILED"
        print(f"  {name:26}{error:10.1e}{usual:11.1e}{allowed:10.1e}{verdict}")
    return all(verdicts)


def train(dtype: str, config: dict[str, Any], weights: Any, batch: llama.Batch, steps: int) -> bool:
    """Whether the first step is accurate, and the loss falls."""
    is_tf32 = dtype == "float32" and jax.default_backend() == "cpu"
    loss, plain, exact = (
        loss_in(own, ops, config, batch)
        for own, ops in (
            (dtype, ck),
            (dtype, llama.plain(tf32_matmul) if is_tf32 else llama.PLAIN),
            ("float32", llama.PLAIN),
        )
    )
    step, plain_step, exact_step = map(differentiated, (loss, plain, exact))
    exact_step = jax.default_matmul_precision("highest")(exact_step)
    (first, _), _ = result = step(weights)
    usual = [errors(plain_step(x), exact_step(x)) for x in nearby(weights)]
    passes = is_accurate(dtype, errors(result, exact_step(weights)), usual)
    state = OPTIMIZER.init(weights)
    for number in range(steps):
        (value, _), gradients = step(weights) if number else result
        print(f"  Step {number}: loss {value:.4f}", flush=True)
        changes, state = OPTIMIZER.update(gradients, state)
        weights = optax.apply_updates(weights, changes)
    last, _ = jax.jit(loss)(weights)
    print(f"  At the end: loss {last:.4f}")
    return passes and bool(last < first)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=f"default: download {MODEL}")
    parser.add_argument("--steps", type=int, help="default: 3, or 1 for kernels on a CPU")
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick check")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], help="default: each in turn")
    parser.add_argument("--implementation", help="default: the kernels, emulated if need be")
    options = parser.parse_args()
    if options.steps is not None and options.steps < 1:
        parser.error("--steps must be at least 1, to show that the loss falls")
    folder = options.folder or pretrained.download(MODEL, llama.FILES)
    if missing := [name for name in llama.FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} has no {' and no '.join(missing)}")

    config, weights, tokenizer = llama.load(folder, options.layers)
    weights, batch = optax.tree.cast(weights, "float32"), packed(tokenizer)
    name, verdicts = options.implementation or kernel_implementation(), []
    steps = options.steps or (1 if name in ("emulate", "interpret") else 3)
    for dtype in [options.dtype] if options.dtype else ["bfloat16", "float32"]:
        print(
            f"{len(DOCUMENTS)} documents in {LENGTH} tokens, in {dtype} under {name!r}", flush=True
        )
        with ck.implementation(name):
            verdicts.append(train(dtype, config, weights, batch, steps))
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
