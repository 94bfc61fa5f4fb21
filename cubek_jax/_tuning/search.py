"""Checks and times the candidates of a function's calls, within a budget."""

import contextlib
import functools
import math
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from cubek_jax._arch import Device
from cubek_jax._core import AutotuneLevel, Forced, Problem
from cubek_jax._explain import Call
from cubek_jax._runtime.execution.settings import default_settings
from cubek_jax._runtime.operation import Operation
from cubek_jax._runtime.target import KernelPlan
from cubek_jax._runtime.tuning_keys import Entry, Key, Timing, key_of
from cubek_jax._tuning import memory, timers
from cubek_jax._tuning.candidates import candidates

MAX_CANDIDATES = 12
_RUNS = 5
_NOISE = 1.02  # A candidate must beat the selector's choice by more than this.
# The keys are item sizes. Summation orders differ by less than this, and a wrong tile by far more.
_TOLERANCE = {1: 2**-2, 2: 2**-5, 4: 2**-10}
_TF32_BITS = 8, 10  # These are the bits of the exponent and of the mantissa.

type Arrays = Sequence[jax.Array]


def run_on_gpu(
    call: Call,
    plan: KernelPlan[Any, Any],
    operands: Arrays,
    running: Callable[..., Any] = lambda *_: contextlib.nullcontext(),
) -> tuple[Any, Any]:
    """Returns a candidate's results, and a function that times it. `running` guards each run.

    A plan with no blueprint stands for plain XLA.
    """
    run = Operation.kernel if plan.blueprint else _in_xla
    with default_settings():
        program = jax.jit(lambda *arrays: run(call.operation, plan, *arrays))
        compiled = program.lower(*operands).compile()

    watch = functools.partial(running, _name(plan.blueprint))

    def seconds() -> float:
        sets = [list(map(jnp.copy, operands)) for _ in range(timers.input_set_count(operands) - 1)]
        sets.append(list(operands))
        (median,), error = timers.median_seconds([(compiled, sets, watch)], 1, _RUNS)
        if error:
            _warn(f"CUPTI failed, so launches are timed too, on the host clock: {error}")
        return median

    with watch(0):
        return jax.block_until_ready(compiled(*operands)), seconds


def _in_xla(operation: Operation[Any, Any, Any], plan: KernelPlan[Any, Any], *operands: Any) -> Any:
    return operation.reference(plan.problem, *operands)


def _name(blueprint: Any) -> str:
    return str(blueprint or "plain XLA")


@dataclass(frozen=True, kw_only=True)
class Search:
    device: Device
    level: AutotuneLevel
    budget_seconds: float
    done: frozenset[Key] = frozenset()
    run: Callable[[Call, KernelPlan[Any, Any], Arrays], tuple[Any, Any]] = run_on_gpu
    clock: Callable[[], float] = time.monotonic

    def tunable(self, calls: Iterable[Call]) -> dict[Key, Call]:
        """Returns one call for each key, slowest first, so that a short budget goes to those."""
        found: dict[Key, Call] = {}
        for call in sorted(calls, key=lambda call: -(call.plan.estimated_seconds or 0)):
            if call.plan.blueprint is not None and not isinstance(call.strategy, Forced):
                level = getattr(call.strategy.hints, "autotune_level", self.level)
                key = key_of(call.plan.op, call.plan.problem, call.strategy, self.device, level)
                found.setdefault(key, call)
        if not found:
            _warn("the function has no call that runs a kernel and is not forced")
        return {key: call for key, call in found.items() if key not in self.done}

    def entries(self, calls: dict[Key, Call]) -> Iterator[Entry]:
        """Tunes the calls in order, and gives each an even share of the remaining budget."""
        end = self.clock() + self.budget_seconds
        for started, (key, call) in enumerate(calls.items()):
            if (now := self.clock()) >= end:
                _warn(f"the budget ran out with {len(calls) - started} calls untuned")
                return
            try:
                timings, xla = self._time(call, now + (end - now) / (len(calls) - started))
            except Exception as error:  # What has been tuned is worth keeping.
                fate = "skipped" if isinstance(error, memory.TooLargeError) else "left untuned"
                _warn(f"{call.plan.op} of {call.plan.problem} is {fate}: {error}")
                continue
            faster = (each for each in timings if each.seconds * _NOISE < timings[0].seconds)
            winner = min(faster, key=lambda each: each.seconds, default=timings[0])
            yield Entry(key, tuple(call.plan.problem.sizes.values()), winner, timings, xla)

    def _time(self, call: Call, deadline: float) -> tuple[tuple[Timing, ...], float]:
        """Returns the times of the kernels, the selector's choice first, and that of plain XLA.

        A candidate counts only if it gives the values of that choice.
        """
        problem = call.plan.problem.alone
        inputs = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in problem.operands]
        # The selector's results and a candidate's are kept while a third are being made.
        held = 3 * sum(x.nbytes for x in problem.results)
        memory.require_room(timers.input_set_count(inputs) * memory.nbytes(inputs) + held)
        operands = _operands(call.plan.problem)

        def run(blueprint: Any) -> tuple[Any, Any]:
            name = f"cubek_{call.plan.op}"
            plan = KernelPlan(name=name, problem=problem, blueprint=blueprint, device=self.device)
            results, seconds = self.run(call, plan, operands)
            # Any further result is rounding error, which differs between blueprints.
            return jax.tree.leaves(results)[: len(problem.tuned_as.results)], seconds

        usual, *others = (x.blueprint for x in candidates(call, self.device)[0])
        expected, seconds = run(usual)
        times = {usual: seconds()}
        xla = [None] if call.operation.may_choose_xla(call.plan.problem, call.strategy) else []
        for blueprint in *xla, *others[: MAX_CANDIDATES - 1]:
            # XLA is timed however late it is, or the winner might be slower than it.
            if blueprint and self.clock() >= deadline:
                break
            try:
                results, seconds = run(blueprint)
            except Exception as error:
                _warn(f"{_name(blueprint)} did not run for {call.plan.op} of {problem}: {error}")
                continue
            if all(jax.tree.leaves(jax.tree.map(_agree, results, expected))):
                times[blueprint] = seconds()
            else:
                _warn(f"{_name(blueprint)} gave other values for {call.plan.op} of {problem}")
        xla_seconds = times.pop(None, math.inf)
        return tuple(map(Timing._make, times.items())), xla_seconds


def _warn(message: str) -> None:
    warnings.warn(f"ck.autotune: {message}", stacklevel=1)


def _operands(problem: Problem) -> list[jax.Array]:
    keys = jax.random.split(jax.random.key(0), len(problem.operands))
    scales = problem.typical_scales
    return [
        jnp.full(x.shape, problem.typical_values[at], x.dtype)
        if at in problem.typical_values
        else _drawn(keys[at], jax.ShapeDtypeStruct(x.shape, x.dtype), scales.get(at, 1))
        for at, x in enumerate(problem.operands)
    ]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _drawn(key: jax.Array, like: jax.ShapeDtypeStruct, scale: float) -> jax.Array:
    """Draws values that TF32 holds exactly, so candidates agree whether or not they use it."""
    x = timers.random_like(key, like, scale)
    return jax.lax.reduce_precision(x, *_TF32_BITS) if x.dtype == jnp.float32 else x


@jax.jit
def _agree(got: jax.Array, want: jax.Array) -> jax.Array:
    if not jnp.issubdtype(got.dtype, jnp.floating):
        return jnp.array_equal(got, want)
    tolerance = _TOLERANCE[got.dtype.itemsize]
    got, want = got.astype("float32"), want.astype("float32")
    sizes = jnp.abs(jnp.nan_to_num(want, posinf=0, neginf=0))
    # Squares that overflowed would make the tolerance infinite, and so pass anything.
    largest = sizes.max(initial=jnp.finfo(sizes.dtype).tiny)
    typical = largest * jnp.sqrt(jnp.mean(jnp.square(sizes / largest)))
    return jnp.allclose(got, want, rtol=tolerance, atol=tolerance * typical, equal_nan=True)
