"""distilgpt2 on real sentences: its logits and gradients against plain JAX."""

import argparse
import functools
import sys
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from tokenizers import Tokenizer

import cubek_jax as ck
import gpt2
import pretrained
from attention_block import Step, compare, compare_steps
from where import kernel_implementation

MODEL = "distilbert/distilgpt2"
FILES = "model.safetensors", "tokenizer.json"
TOKEN_GRANULE = 16  # With a multiple of 16 tokens, no matmul operand needs padding.

SENTENCES = (
    "The ferry left before dawn, and by the time the fog had lifted we could no longer see the "
    "harbour or the hills behind it.",
    "Water boils at a lower temperature on a mountain, because the air pressure there is lower.",
    "She asked whether the library would be open on Sunday.",
    "If the tests pass on Friday, we will ship the new compiler to everyone next week.",
)


def tokenize(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """The sentences' ids, padded on the right, and which of them are real."""
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    if hasattr(tokenizer, "compile"):  # From tokenizers 1.0.
        tokenizer = tokenizer.compile()
    rows = [list(tokenizer.encode(sentence).ids) for sentence in SENTENCES]
    lengths = np.array([len(row) for row in rows])
    padded = lengths.max() + -lengths.max() % TOKEN_GRANULE
    ids = np.array([np.pad(row, (0, padded - len(row))) for row in rows])
    return ids, np.arange(padded) < lengths[:, None]


def training_step(model: Callable[[gpt2.Weights, jax.Array], jax.Array]) -> Step:
    """The logits of the real tokens, and the layers' gradients of the next-token loss."""

    @jax.jit
    def step(weights: gpt2.Weights, ids: jax.Array, is_token: jax.Array) -> dict[str, jax.Array]:
        def loss(layers: gpt2.Weights) -> tuple[jax.Array, jax.Array]:
            logits = model(weights | {"layers": layers}, ids)
            picked = jnp.take_along_axis(jax.nn.log_softmax(logits[:, :-1]), ids[:, 1:, None], -1)
            return -picked[..., 0].mean(where=is_token[:, 1:]), logits * is_token[..., None]

        gradients, logits = jax.grad(loss, has_aux=True)(weights["layers"])
        return {"logits": logits} | {f"gradient of {name}": g for name, g in gradients.items()}

    return step


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help=f"a folder with a GPT-2 model's {' and '.join(FILES)} (default: download {MODEL})",
    )
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick check")
    options = parser.parse_args()
    folder = options.folder or pretrained.download(MODEL, FILES)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} has no {' and no '.join(missing)}")
    ids, is_token = tokenize(folder)
    print(f"{len(ids)} sentences, {is_token.sum()} tokens.")
    weights = gpt2.load(folder, options.layers)

    print("\n1. The first attention layer, built from our unfused operations\n")
    first = {k: x[0] for k, x in weights["layers"].items() if k.startswith(("ln_1", "attn"))}
    agree = compare(first, gpt2.embed(weights, ids), is_token)

    print("\n2. The whole model, with our attention and every matmul ours\n")
    if kernel_implementation() == "interpret":
        print("Skipped: it takes the interpreter too long. Install the `compile` extra.")
    else:
        ours = ck.with_kernels(functools.partial(gpt2.logits, ck.dot_product_attention))
        plain = functools.partial(gpt2.logits, jax.nn.dot_product_attention)
        agree &= compare_steps(training_step(ours), training_step(plain), weights, ids, is_token)
    return 0 if agree else 1


if __name__ == "__main__":
    sys.exit(main())
