"""Prints two training runs side by side."""

from collections.abc import Sequence

import numpy as np


def tabulated(losses: Sequence[Sequence[float]]) -> np.ndarray:
    """Prints and returns our mean loss and plain JAX's, over each tenth of the steps."""
    print(f"{'steps':>9} {'cubek_jax':>10} {'plain JAX':>10}")
    parts = np.array_split(np.arange(len(losses)), min(len(losses), 10))
    means = np.array([np.mean(np.take(losses, part, 0), 0) for part in parts])
    for part, (ours, plain) in zip(parts, means, strict=True):
        print(f"{f'{part[0] + 1}-{part[-1] + 1}':>9} {ours:10.4f} {plain:10.4f}")
    return means
