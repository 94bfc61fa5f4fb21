"""Runs a score function's steps on a tile in registers."""

from typing import Any

import jax
import numpy as np

from cubek_jax._expr import operations
from cubek_jax._expr.program import Program, Values
from cubek_jax._kernels.common.online_softmax import TILE
from cubek_jax._kernels.common.registers import fill


def evaluator(
    program: Program, score: jax.Array, read_term: operations.Rule, read_table: operations.Rule
) -> Values[jax.Array]:
    """Returns a function that gives any step's value, and emits only the steps that it needs."""

    def constant(x: Any) -> jax.Array:
        if x.dtype == np.bool_:
            return constant(np.int32(x)) != 0
        return fill(score.shape, x.item(), x.dtype, TILE)

    def read_input(name: str) -> jax.Array:
        return score if name == "score" else read_term(name)

    return operations.evaluator(program.steps, read_input, constant, read=read_table)
