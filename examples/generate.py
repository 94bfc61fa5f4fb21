"""SmolLM2 answers prompts of different lengths from one paged cache, beside plain JAX."""

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from rich.progress import track

import cubek_jax as ck
import llama
import pretrained
from where import kernel_implementation

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
QUESTIONS = "What is the capital of France?", "Explain in one sentence why the sky is blue."


def our_attention(q: Array, k: Array, v: Array, page_table: Array, lengths: Array) -> Array:
    """Reads only the filled pages, in place."""
    return ck.dot_product_attention(
        q,
        k,
        v,
        page_table=page_table,
        key_value_seq_lengths=lengths,
        is_causal=True,
        query_offset=lengths - q.shape[1],
    )


def plain_attention(q: Array, k: Array, v: Array, page_table: Array, lengths: Array) -> Array:
    k, v = (x[page_table].reshape(len(q), -1, *x.shape[2:]) for x in (k, v))
    positions = lengths[:, None] + jnp.arange(-q.shape[1], 0)
    causal = jnp.arange(k.shape[1]) <= positions[:, None, :, None]
    return jax.nn.dot_product_attention(q, k, v, mask=causal)


def deal_pages(lengths: np.ndarray) -> np.ndarray:
    """A page table for examples that grow together to these lengths. Unused entries are -1."""
    is_needed = np.arange(0, lengths.max(), llama.PAGE_SIZE)[:, None] < lengths
    return np.where(is_needed, is_needed.cumsum().reshape(is_needed.shape) - 1, -1).T


def output_layer(library: Any, x: Array, embedding: Array) -> Array:
    precision = "highest" if x.dtype == jnp.float32 else None
    return library.einsum(
        "bc,vc->bv", x, embedding, precision=precision, preferred_element_type="float32"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=f"default: download {MODEL}")
    parser.add_argument("--tokens", type=int, help="to generate (default: 32, or 2 on a CPU)")
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick check")
    parser.add_argument("--int8", action="store_true", help="keep the layers' weights in int8")
    parser.add_argument("--implementation", default=kernel_implementation(), help="xla is quick")
    options = parser.parse_args()
    count = options.tokens or (2 if options.implementation in ("emulate", "interpret") else 32)
    folder = options.folder or pretrained.download(MODEL, llama.FILES)
    if missing := [name for name in llama.FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} has no {' and no '.join(missing)}")

    config, weights, tokenizer = llama.load(folder, options.layers)
    rows = [list(tokenizer.encode(CHAT.format(question)).ids) for question in QUESTIONS]
    lengths = np.array(list(map(len, rows)))
    tokens = np.array([np.pad(row, (lengths.max() - len(row), 0)) for row in rows])
    page_table = deal_pages(lengths + count)

    # The model's code is the same three times.
    plain = functools.partial(llama.step, llama.PLAIN, config, plain_attention)
    ours = functools.partial(llama.step, ck, config, our_attention)
    in_f32 = jax.default_matmul_precision("highest")(plain)
    models, dtypes = list(map(jax.jit, (ours, plain, in_f32))), ("bfloat16", "bfloat16", "float32")
    heads = [jax.jit(functools.partial(output_layer, each)) for each in (ck, jnp, jnp)]
    if options.implementation == "interpret":  # Interpreting this layer alone would take minutes.
        heads[0] = heads[1]
    copies = [jax.tree.map(functools.partial(jnp.asarray, dtype=each), weights) for each in dtypes]
    copies = list(map(llama.in_int8, copies)) if options.int8 else copies
    caches = [llama.empty_cache(config, page_table.max() + 1, each) for each in dtypes]

    answers, logits = [], []
    for _ in track(range(count), f"Generating under {options.implementation!r}"):
        with ck.implementation(options.implementation):
            runs = zip(models, copies, caches, strict=True)
            latest, caches = zip(
                *(f(w, c, tokens, page_table, lengths) for f, w, c in runs), strict=True
            )
            ends = zip(heads, latest, copies, strict=True)
            logits.append(np.array([head(x, llama.head(w)) for head, x, w in ends]))
        lengths, tokens = lengths + 1, logits[-1][0].argmax(-1)[:, None]
        answers.append(tokens)

    for question, answer in zip(QUESTIONS, np.hstack(answers).tolist(), strict=True):
        end = [*answer, config["eos_token_id"]].index(config["eos_token_id"])
        print(f"{question}\n    {tokenizer.decode(answer[:end])}")
    *rounded, truth = np.swapaxes(logits, 0, 1)
    error, allowed = (np.linalg.norm(x - truth) / np.linalg.norm(truth) for x in rounded)
    print(f"The logits' error against f32: {error:.2e}. Plain JAX's in bf16: {allowed:.2e}.")
    return 0 if error <= 2 * allowed else 1


if __name__ == "__main__":
    sys.exit(main())
