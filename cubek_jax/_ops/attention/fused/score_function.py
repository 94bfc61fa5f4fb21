"""Runs a score function's steps on a tile in registers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from cubek_jax._kernels.common import elementwise
from cubek_jax._kernels.common.online_softmax import TILE
from cubek_jax._kernels.common.registers import fill
from cubek_jax._ops.attention.score_mod.program import ScoreProgram
from cubek_jax._ops.attention.score_mod.recording import constant_of


def evaluator(
    program: ScoreProgram,
    score: jax.Array,
    read_term: Callable[[str], jax.Array],
    read_table: Callable[[str, jax.Array], jax.Array],
) -> Callable[[int], jax.Array]:
    """Gives any step's value. Only the steps that it needs are emitted, and each of them once."""

    def constant(x: Any) -> jax.Array:
        dtype = elementwise.held_as(x.dtype)
        if dtype == np.bool_:
            return constant(np.int32(x)) != 0
        return fill(score.shape, x.astype(dtype).item(), dtype, TILE)

    @functools.cache
    def value(number: int) -> jax.Array:
        step = program.steps[number]
        inputs = [program.steps[x] for x in step.inputs]
        if step.op == "input":
            return score if step.value == "score" else read_term(step.value)
        if step.op == "constant":
            return constant(constant_of(step))
        if step.op == "read":
            return read_table(inputs[0].value, value(step.inputs[1]))
        if step.op == "div" and inputs[1].op == "constant" and "float" in step.dtype.name:
            x, divisor = value(step.inputs[0]), constant_of(inputs[1]).astype(np.float32)
            with np.errstate(divide="ignore", over="ignore"):
                reciprocal = constant(1 / divisor)
            if abs(np.frexp(divisor)[0]) == 0.5:  # A power of two's reciprocal is exact.
                return elementwise.apply("mul", {}, step.dtype, x, reciprocal)
            return elementwise.apply("div", {}, step.dtype, x, constant(divisor), reciprocal)
        return elementwise.apply(step.op, dict(step.value), step.dtype, *map(value, step.inputs))

    return value
