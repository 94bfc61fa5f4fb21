"""distilgpt2's first attention layer on real sentences: output and gradients against plain JAX."""

import argparse
import sys
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from safetensors import safe_open
from tokenizers import Tokenizer

from attention_block import Weights, compare

MODEL = "distilbert/distilgpt2"
FILES = "model.safetensors", "tokenizer.json"
LAYERS = "ln_1", "attn.c_attn", "attn.c_proj"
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


def load(folder: Path, ids: np.ndarray) -> tuple[Weights, np.ndarray]:
    """The first layer's weights, and the embedded sentences."""
    with safe_open(folder / "model.safetensors", "numpy") as file:
        stored = file.keys()
        names = {name.removeprefix("transformer."): name for name in stored}
        weights = {
            f"{layer}.{kind}": file.get_tensor(names[f"h.0.{layer}.{kind}"])
            for layer in LAYERS
            for kind in ("weight", "bias")
        }
        words, positions = (file.get_tensor(names[f"{table}.weight"]) for table in ("wte", "wpe"))
    return weights, words[ids] + positions[: ids.shape[1]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        help=f"a folder with a GPT-2 model's {' and '.join(FILES)} (default: download {MODEL})",
    )
    folder = parser.parse_args().folder or Path(snapshot_download(MODEL, allow_patterns=[*FILES]))
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        parser.error(f"{folder} has no {' and no '.join(missing)}")
    ids, is_token = tokenize(folder)
    print(f"{len(ids)} sentences, {is_token.sum()} tokens.")
    return 0 if compare(*load(folder, ids), is_token) else 1


if __name__ == "__main__":
    sys.exit(main())
