"""Runs a score function's steps on a tile in registers."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cubek_jax._expr import operations
from cubek_jax._expr import program as programs
from cubek_jax._kernels.common.online_softmax import TILE
from cubek_jax._kernels.common.registers import fill


def evaluator(
    program: programs.Program,
    score: jax.Array,
    read_term: Callable[[str], jax.Array],
    read_table: Callable[[str, jax.Array], jax.Array],
) -> Callable[[int], jax.Array]:
    """Gives any step's value. Only the steps that it needs are emitted, and each of them once."""

    def constant(x: Any) -> jax.Array:
        if x.dtype == np.bool_:
            return constant(np.int32(x)) != 0
        return fill(score.shape, x.item(), x.dtype, TILE)

    def read_input(name: str) -> jax.Array:
        return score if name == "score" else read_term(name)

    tiles = operations.OnTiles(program.steps, read_input, constant, operations.RULES, read_table)
    return programs.evaluator(program.steps, tiles.compute)
