"""t5-small's encoder with its learned bias as a score function, beside the same in plain JAX."""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from safetensors.flax import load_file
from tokenizers import Tokenizer

import cubek_jax as ck
import pretrained
from score_mods import plain_attention, relative
from where import kernel_implementation

MODEL = "google-t5/t5-small"
FILES = "config.json", "model.safetensors", "tokenizer.json"
TABLE = "encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight"
TEXTS = (
    "translate English to German: The river rose all night, and by morning the old bridge, which "
    "had stood for three hundred years, could no longer be seen from either bank.",
    "summarize: Bees find their way home by the sun.",
)


def encode(
    config: dict[str, Any],
    attend: Callable[..., Array],
    weights: dict[str, Array],
    table: Array,
    tokens: Array,
    lengths: Array,
) -> Array:
    """The residual stream is in f32, and the rest in the weights' dtype."""

    def norm(x: Array, name: str) -> Array:
        size = jnp.sqrt(jnp.mean(x * x, -1, keepdims=True) + config["layer_norm_epsilon"])
        return (x / size).astype(weights[name].dtype) * weights[name]

    x = weights["shared.weight"][tokens].astype(jnp.float32)
    for number in range(config["num_layers"]):
        first, second = (f"encoder.block.{number}.layer.{half}." for half in (0, 1))
        q, k, v, o = (weights[f"{first}SelfAttention.{name}.weight"] for name in "qkvo")
        h = norm(x, first + "layer_norm.weight")
        out = attend(
            *((h @ w.T).reshape(*tokens.shape, -1, config["d_kv"]) for w in (q, k, v)),
            score_mod=functools.partial(relative, table),
            scale=1.0,
            key_value_seq_lengths=lengths,
        )
        x += out.reshape(*tokens.shape, -1) @ o.T
        up, down = (weights[f"{second}DenseReluDense.{name}.weight"] for name in ("wi", "wo"))
        x += jax.nn.relu(norm(x, second + "layer_norm.weight") @ up.T) @ down.T
    is_token = jnp.arange(tokens.shape[1]) < lengths[:, None]
    return norm(x, "encoder.final_layer_norm.weight").astype(jnp.float32) * is_token[..., None]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help=f"default: download {MODEL}")
    parser.add_argument("--layers", type=int, help="keep only so many, for a quick check")
    parser.add_argument("--implementation", default=kernel_implementation(), help="xla is quick")
    options = parser.parse_args()
    folder = options.folder or pretrained.download(MODEL, FILES)
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} has no {' and no '.join(missing)}")

    config = json.loads((folder / "config.json").read_text())
    config["num_layers"] = min(filter(None, [options.layers, config["num_layers"]]))
    stored = load_file(folder / "model.safetensors")
    stored = {name: x for name, x in stored.items() if name.startswith(("encoder", "shared"))}
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # From 1.0.
    rows = [list(tokenizer.encode(text).ids) for text in TEXTS]
    lengths = np.array(list(map(len, rows)), np.int32)
    tokens = np.array([np.pad(row, (0, lengths.max() - len(row))) for row in rows])
    cotangent = jax.random.normal(jax.random.key(0), (*tokens.shape, config["d_model"]))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def run(attend: Callable[..., Array], dtype: str, stored: dict[str, Array]) -> list[Array]:
        weights = {name: x.astype(dtype) for name, x in stored.items()}
        model = functools.partial(encode, config, attend, weights, tokens=tokens, lengths=lengths)
        out, pullback = jax.vjp(model, stored[TABLE])
        return [out, *pullback(cotangent)]

    with ck.implementation(options.implementation):
        ours = run(ck.dot_product_attention, "bfloat16", stored)
    plain = run(plain_attention, "bfloat16", stored)
    with jax.default_matmul_precision("highest"):
        truth = run(plain_attention, "float32", stored)
    passed = True
    for name, *rounded, want in zip(
        ("output", "table's gradient"), ours, plain, truth, strict=True
    ):
        error, allowed = (np.linalg.norm(x - want) / np.linalg.norm(want) for x in rounded)
        print(f"The {name} errs by {error:.2e} against f32. Plain JAX's in bf16: {allowed:.2e}.")
        passed &= bool(error <= 2 * allowed)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
