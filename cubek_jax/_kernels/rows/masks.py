"""This module computes the mask of one tile in a row kernel."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from cubek_jax._core import MaskedProblem, View, extent
from cubek_jax._expr import masks
from cubek_jax._kernels.common import indexing


def hidden_in_tile(
    problem: MaskedProblem, keep: Sequence[jax.Array], view: View, indices: Callable[[int], Any]
) -> jax.Array | None:
    """Marks the masked elements of a tile, or returns None if there is no mask.

    `keep` holds the tile of any mask array, and `indices(axis)` counts along an axis of `view`.
    """
    if not problem.mask:
        return keep[0] == 0 if keep else None
    sizes = problem.sizes

    def along(letter: str) -> jax.Array:
        for axis, folded in enumerate(view):
            if letter in folded:
                outer, inner = folded.split(letter)
                index, _ = indexing.divide(indices(axis), extent(inner, sizes))
                return indexing.divide(index, sizes[letter])[1] if outer else index
        return indices(0) * 0  # The axis has size 1.

    row, column = map(along, problem.mask_axes)
    return masks.evaluate(problem.mask, row, column)
