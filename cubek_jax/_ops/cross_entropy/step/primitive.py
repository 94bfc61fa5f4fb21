"""This module defines a step's primitive. Only the rewriting pass binds it, after `grad`."""

import functools
from dataclasses import replace
from typing import Any

import jax

from cubek_jax._arch import Device
from cubek_jax._core import BlueprintStrategy
from cubek_jax._ops.cross_entropy import primitive as parts
from cubek_jax._ops.cross_entropy.problem import VOCABULARY, CrossEntropyProblem
from cubek_jax._ops.cross_entropy.step import selector
from cubek_jax._ops.cross_entropy.step.problem import STATISTICS, StepProblem
from cubek_jax._ops.cross_entropy.step.reference import reference
from cubek_jax._ops.cross_entropy.step.schedule import schedule_of
from cubek_jax._runtime.define import define
from cubek_jax._runtime.derivatives import inherited_by, jvp_by_reference
from cubek_jax._runtime.notes import noted
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.sharding.shard import Shard


def why_apart(problem: StepProblem, strategy: BlueprintStrategy, device: Device) -> str | None:
    """Says why one device should run this step as two calls, or returns None if it should not."""
    kind = getattr(strategy.blueprint or strategy.hints, "tile_matmul", None)
    return problem.why_no_kernel() or schedule_of(problem, device, kind).why_not


def note_apart(reason: object) -> str:
    return noted(f"it computes the logits again, as {reason}")


def _per_shard(shard: Shard[StepProblem], *operands: jax.Array) -> list[jax.Array]:
    """Runs one shard. Only now is its size known, and so whether three matmuls have room."""
    problem, placement = shard.problem, shard.placement
    # The call itself sums dx over the vocabulary, a chunk at a time, unless dx is scattered.
    at = problem.wrt.index(0) if 0 in problem.wrt else None
    sums_dx = at is None or not shard.scatters[at]
    dtypes = list(parts.gradient_dtypes(shard))
    if at is not None and sums_dx:
        dtypes[at] = problem.result_dtypes[at]
    first, *further = *dtypes, *problem.result_dtypes[-STATISTICS:]
    own = replace(
        problem,
        out_dtype=first,
        further_dtypes=tuple(further),
        vocabulary_axes=shard.mesh_axes(VOCABULARY),
        sums_dx=sums_dx,
    )
    if reason := why_apart(own, shard.strategy, placement.executor.limited(placement.device)):
        with jax.named_scope(note_apart(reason)):
            results = reference(problem, *operands, run=functools.partial(_run_part, shard))
    else:
        results = replace(shard, problem=own).run(*parts.with_local_labels(shard, *operands))
        for n in (n for n in range(len(problem.wrt)) if n != at or not sums_dx):
            results[n] = parts.summed_gradient(shard, n, results[n], operands[1])
    return [x if n < len(problem.wrt) else shard.own_part(x, n) for n, x in enumerate(results)]


def _run_part(
    shard: Shard[Any], problem: CrossEntropyProblem, *operands: jax.Array
) -> list[jax.Array]:
    scatters = shard.scatters[: len(problem.wrt)]  # The gradient's call needs whole statistics.
    shard = replace(shard, primitive=parts.cross_entropy_p, problem=problem, scatters=scatters)
    if problem.is_gradient:
        primitive = parts.cross_entropy_gradient_p
        strategy = inherited_by(primitive, {"strategy": shard.strategy})
        shard = replace(shard, primitive=primitive, strategy=strategy)
    return parts.per_shard(shard, *operands)


cross_entropy_step_p = define(
    Operation(
        name="cross_entropy_step",
        problem_type=StepProblem,
        selector=selector,
        reference=reference,
        per_shard=_per_shard,
        multiple_results=True,
        scatters=True,
        choose_split=parts.split_for,
        saves_memory=lambda problem: True,
    ),
    jvp=jvp_by_reference,
)
