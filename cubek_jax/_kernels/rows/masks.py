"""Computes a mask object on a tile of a row kernel."""

from collections.abc import Callable, Mapping

import jax

from cubek_jax._core import View, extent
from cubek_jax._expr import masks
from cubek_jax._expr.program import Program
from cubek_jax._kernels.common import indexing


def hidden_in_tile(
    program: Program,
    letters: str,
    view: View,
    sizes: Mapping[str, int],
    indices: Callable[[int], jax.Array],
) -> jax.Array:
    """`letters` name the row and the column, and `indices(axis)` counts along an axis of `view`."""

    def along(letter: str) -> jax.Array:
        for axis, folded in enumerate(view):
            if letter in folded:
                outer, inner = folded.split(letter)
                index, _ = indexing.divide(indices(axis), extent(inner, sizes))
                return indexing.divide(index, sizes[letter])[1] if outer else index
        return indices(0) * 0  # The axis has size 1.

    return masks.evaluate(program, along(letters[0]), along(letters[1]))
