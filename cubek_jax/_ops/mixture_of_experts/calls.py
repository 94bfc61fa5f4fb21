"""Holds what the primitives that stand for a whole function have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import mlir, partial_eval, xla

from cubek_jax._runtime.execution.executors import emit


class Call(core.Primitive):
    """Its parameter `jaxpr` gives the results' types, and shows `explain` what it runs."""

    multiple_results = True

    def __init__(self, name: str, *, lower: Callable[..., Any]) -> None:
        super().__init__(name)
        self.def_impl(functools.partial(xla.apply_primitive, self))
        self.def_abstract_eval(lambda *avals, jaxpr, **params: jaxpr.out_avals)
        mlir.register_lowering(self, lower)

    def is_high(self, *avals: Any, **params: Any) -> bool:
        """Tells JAX that it need not simplify `jaxpr`, since lowering traces it again."""
        return False


def lower_jaxpr(ctx: Any, *values: Any, jaxpr: Any, **params: Any) -> Any:
    return emit(ctx, values, core.jaxpr_as_fun(jaxpr))


def pruned(function: Callable[..., Any], *arrays: Any) -> Any:
    """Traces a function, without the work that it does not need, such as a gradient's result."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        traced = jax.make_jaxpr(function)(*arrays)
    jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, [True] * len(traced.out_avals), True)
    return core.ClosedJaxpr(jaxpr, traced.consts)


def run_pruned(function: Callable[..., Any], *arrays: Any) -> list[jax.Array]:
    return core.jaxpr_as_fun(pruned(function, *arrays))(*arrays)


def mapped(function: Callable[..., Any], axis_data: Any, positions: Sequence[Any]) -> Any:
    """Repeats the `vmap` that reached a call, with its name, which collectives may use."""
    name = axis_data.name if isinstance(axis_data.name, str) else None
    # A shard may hold only some of the examples, so the operands give the size where they can.
    size = axis_data.size if all(at is None for at in positions) else None
    return jax.vmap(function, tuple(positions), axis_name=name, axis_size=size)
