"""Fine-tunes SmolLM2 for a few steps on our operations, with its loss beside plain JAX's."""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import jax
import numpy as np
import optax

import cubek_jax as ck
import llama
import pretrained

MODEL = "HuggingFaceTB/SmolLM2-135M"
TEXT = (
    "The ferry to the northern island leaves at dawn, and carries the post, two goats and a crate "
    "of blue umbrellas. Its captain keeps a list of every lighthouse that has ever winked at her, "
    "and reads it aloud to the passengers whenever the fog is too thick to show them the coast."
)
OPTIMIZER = optax.adam(3e-5)
TOLERANCE = 0.03  # Of the first loss. Two runs in bf16 round differently, and so drift apart.


def update(ops: Any, config: dict[str, Any], weights: Any, state: Any, tokens: jax.Array) -> Any:
    """The weights are kept in f32, and used in bf16."""

    def loss(weights: llama.Weights) -> jax.Array:
        return llama.loss(ops, config, optax.tree.cast(weights, "bfloat16"), tokens)

    value, gradients = jax.value_and_grad(loss)(weights)
    changes, state = OPTIMIZER.update(gradients, state)
    return value, optax.apply_updates(weights, changes), state


def losses(ops: Any, config: dict[str, Any], weights: Any, tokens: Any, steps: int) -> list[float]:
    step, state, found = (
        jax.jit(functools.partial(update, ops, config)),
        OPTIMIZER.init(weights),
        [],
    )
    for _ in range(steps):
        value, weights, state = step(weights, state, tokens)
        found.append(float(value))
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=f"default: download {MODEL}")
    parser.add_argument("--steps", type=int, default=3, help="at least 2")
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick check")
    parser.add_argument(
        "--implementation", default="auto", help="emulate runs the kernels on a CPU, slowly"
    )
    options = parser.parse_args()
    if options.steps < 2:
        parser.error("--steps must be at least 2, to show that the loss falls")
    folder = options.folder or pretrained.download(MODEL, llama.FILES)
    if missing := [name for name in llama.FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} has no {' and no '.join(missing)}")

    config, weights, tokenizer = llama.load(folder, options.layers)
    weights, tokens = optax.tree.cast(weights, "float32"), np.int32([tokenizer.encode(TEXT).ids])
    print(f"Training on {tokens.size} tokens under {options.implementation!r}")
    with ck.implementation(options.implementation):
        ours, plain = (losses(x, config, weights, tokens, options.steps) for x in (ck, llama.PLAIN))
    for number, pair in enumerate(zip(ours, plain, strict=True)):
        print("Step {}: loss {:.4f}, and in plain JAX {:.4f}".format(number, *pair))
    agrees = np.abs(np.subtract(ours, plain)).max() <= TOLERANCE * plain[0]
    return 0 if agrees and ours[-1] < ours[0] else 1


if __name__ == "__main__":
    sys.exit(main())
