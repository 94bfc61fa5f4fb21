"""This module computes a step as the two calls that it joins, which take four matmuls."""

from collections.abc import Callable, Sequence

import jax
from jax import lax

from cubek_jax._expr import xla
from cubek_jax._ops.cross_entropy.reference import reference as plain
from cubek_jax._ops.cross_entropy.step.problem import StepProblem
from cubek_jax._runtime.frontend.arguments import broadcast


def reference(
    problem: StepProblem, *operands: jax.Array, run: Callable[..., list[jax.Array]] = plain
) -> list[jax.Array]:
    """`run` takes either call's problem and operands."""
    assert not problem.vocabulary_axes, "only a kernel is planned for a shard of the vocabulary"
    _, chosen, row_max = statistics = run(problem.forward, *operands[:3])
    flat = [x.ravel() for x in (*statistics, *per_token(problem, operands, problem.tokens)[1:])]
    changes = (x.reshape(chosen.shape) for x in cotangents(problem, flat))
    return [*run(problem.gradient, *operands[:3], chosen, row_max, *changes), *statistics]


def per_token(problem: StepProblem, operands: Sequence[jax.Array], axes: str) -> list[jax.Array]:
    """Broadcasts the labels and the later operands to `axes`."""
    pairs = zip(operands[2:], problem.signature.inputs[2:], strict=True)
    return [broadcast(*pair, axes, problem.shape_of(axes)) for pair in pairs]


def cotangents(problem: StepProblem, vectors: Sequence[jax.Array]) -> list[jax.Array]:
    """Runs the problem's program on vectors, which have an element for each token."""
    program = problem.cotangents
    value = xla.evaluator(program.steps, dict(enumerate(vectors)), 1)
    program.run(value)
    return [lax.broadcast_in_dim(value(at), vectors[0].shape, [0]) for at in program.results]
