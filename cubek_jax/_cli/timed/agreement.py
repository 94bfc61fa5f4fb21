"""Checks that a peer computes what we do. If not, a ratio of the two times means nothing."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Sixteen layers in bf16 round far less than this, and a wrong scale, mask or dtype errs by more.
MOST_DIFFERENCE = 0.25
_SAMPLES = 2**14

type Sample = Sequence[np.ndarray]


def sample(results: Any) -> Sample:
    """Returns a few elements from fixed places, as two whole results may not fit in memory."""
    leaves = jax.tree.leaves(results)
    # A choice among rounded values, such as a decoded token, may differ with neither at fault.
    leaves = [x for x in leaves if jnp.issubdtype(x.dtype, jnp.floating)] or leaves
    random = np.random.default_rng(0)
    places = [
        tuple(random.integers(n, size=_SAMPLES, dtype="int32") for n in x.shape) for x in leaves
    ]
    return [np.asarray(x, np.float64) for x in jax.device_get(_taken(leaves, places))]


@jax.jit
def _taken(leaves: Sequence[jax.Array], places: Sequence[Any]) -> list[jax.Array]:
    return [x[at] for x, at in zip(leaves, places, strict=True)]


def difference(theirs: Sample, ours: Sample) -> float:
    """Returns the largest difference as a share of the norm, or 1 if the shapes differ."""
    if [x.shape for x in theirs] != [x.shape for x in ours]:
        return 1.0
    return max(map(_difference, theirs, ours))


def _difference(theirs: np.ndarray, ours: np.ndarray) -> float:
    finite = np.isfinite(theirs) & np.isfinite(ours)
    if not np.array_equal(theirs[~finite], ours[~finite]):  # NaN never agrees.
        return 1.0
    error = np.linalg.norm(theirs[finite] - ours[finite])
    return float(error and error / max(np.linalg.norm(x[finite]) for x in (theirs, ours)))
